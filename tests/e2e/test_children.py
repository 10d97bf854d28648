"""The processes that a plugin starts find the plugin, its helpers and its environment."""

import subprocess
import sys

import pytest

POOLS = """
import concurrent.futures, multiprocessing, os, subprocess, sys
import packaging
from genswap import Plugin
plugin = Plugin()
def square(number):
    import calendar
    return [number**2, packaging.WORD, calendar.isleap(2024), os.path.basename(__file__)]
@plugin.tool
def squares(method: str):
    context = multiprocessing.get_context(method)
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return list(pool.map(square, [2, 3]))
@plugin.tool
def prefix():
    code = "import sys; print(sys.prefix)"
    return subprocess.check_output(["python", "-c", code], text=True).strip()
"""


def use_bare_environment(rig, plugin):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", rig.folder / "venv"], check=True)
    rig.config(f'[plugins.{plugin}]\npython = "../venv"')


@pytest.mark.parametrize("is_bare", [False, True], ids=["our environment", "a bare one"])
@pytest.mark.parametrize("entry", ["app.py", "calendar.py", "calendar/__init__.py"])
def test_a_pool_runs_the_plugins_own_function(rig, entry, is_bare):
    name = entry.removesuffix(".py").removesuffix("/__init__")
    if is_bare:
        use_bare_environment(rig, name)
    rig.file(entry, POOLS)
    rig.file("packaging.py", "")
    client = rig.start()
    for word in ("one", "two"):
        # This helper has the name of an installed package, and each edit keeps its size.
        rig.file("packaging.py", f"WORD = {word!r}")
        assert rig.deploy().warnings == []
        for method in ("spawn", "forkserver", "fork"):
            rest = [word, True, entry.rpartition("/")[2]]
            assert client.call(f"{name}.squares", {"method": method}) == [[4, *rest], [9, *rest]]


def test_the_programs_of_a_plugins_environment_come_first(rig):
    use_bare_environment(rig, "app")
    rig.file("packaging.py", "")
    rig.file("app.py", POOLS)
    assert rig.start().call("app.prefix") == str(rig.folder / "venv")
