"""What a plugin meets when it reaches for a file that `uses` hides."""

import shutil

import pytest
from rig import version

import genswap

RUNS = """
@plugin.tool
def run(code: str): exec(code, {"os": os, "here": os.path.dirname(__file__)})
"""
REACHES = {
    "import top": "top.py",
    "import pack.a": "pack/",
    "import loose.a": "loose/",
    "import lib.b": "lib/b.py",
    "from lib import b": "lib/b.py",
    "import idna": "idna.py",
    "open(f'{here}/data/my prices.csv')": "data/my prices.csv",
    "open(f'{here}/lib/../top.py')": "top.py",
    "os.listdir(f'{here}/data')": "data",
    "raise ValueError(f'{here}/top.py not found.')": "top.py",
}


def remedy(client, code):
    with pytest.raises(genswap.PluginError) as caught:
        client.call("app.run", {"code": code})
    return caught.value.remedy


def serve(rig):
    names = "top.py idna.py lib/__init__.py lib/a.py lib/b.py pack/__init__.py pack/a.py pack/used"
    for name in (*names.split(), "loose/a.py", "data/my prices.csv"):
        rig.file(name, "")
    rig.config('[plugins.app]\nuses = ["lib/a.py", "pack/used"]')
    return rig.serve(app=RUNS)


def test_the_remedy_names_uses_and_the_file(rig):
    client = serve(rig)
    for code, path in REACHES.items():
        assert f'Add "{path}" to `uses`' in remedy(client, code)
    for code in ("import absent", "open(f'{here}/absent')", "from os import absent", "1 / 0"):
        assert "`uses`" not in remedy(client, code)


def test_it_names_uses_even_with_no_source_to_look_in(rig):
    client = serve(rig)
    shutil.rmtree(rig.bundle)
    for code in REACHES:
        assert "`uses`" in remedy(client, code)
    assert "`requires`" in remedy(client, "import absent")


@pytest.mark.parametrize("preload", ["true", "false", '["idna"]'])
def test_a_new_hidden_helper_does_not_give_way_to_the_library_of_its_name(rig, preload):
    rig.config(f"[plugins.app]\nuses = []\npreload = {preload}")
    rig.file("app.py", "import idna, genswap\nplugin = genswap.Plugin()")
    rig.start()
    rig.file("idna.py", "")
    with pytest.raises(genswap.DeployFailedError, match="idna") as caught:
        rig.deploy()
    assert 'Add "idna.py" to `uses`' in caught.value.remedy


def test_a_child_process_does_not_get_that_library_either(rig):
    child = """
import subprocess, sys
code = f"import sys; sys.path = {sys.path}; import idna"
subprocess.run([sys.executable, "-c", code], check=True)
"""
    with pytest.raises(genswap.PluginError, match="CalledProcessError"):
        serve(rig).call("app.run", {"code": child})


def test_a_preloaded_package_does_not_bring_hidden_modules_along(rig):
    rig.file("lib/__init__.py", "try:\n    from . import b\nexcept ImportError:\n    b = None")
    rig.file("lib/b.py", "")
    tables = '[plugins.whole]\npreload = ["lib"]\n[plugins.part]\npreload = ["lib"]\n'
    rig.config(tables + 'uses = ["lib/__init__.py"]')
    has_b = "import lib\n@plugin.tool\ndef has_b(): return bool(lib.b)\n"
    client = rig.serve(whole=has_b, part=has_b)
    for number, name in enumerate(["whole", "part", "whole", "part"]):
        rig.deploy(**{name: version(number, has_b)})
        assert (client.call("whole.has_b"), client.call("part.has_b")) == (True, False)


def test_its_cleanup_is_told_of_a_rejected_deploy(rig):
    rig.config("[plugins.app]\nuses = []")
    rig.serve(app=version(1))
    hooks = "@plugin.setup\ndef up(): note('up')\n@plugin.cleanup\ndef down(ctx): note(ctx.reason)"
    fails = "@plugin.hook('settings')\ndef settings(value): raise ValueError"
    with pytest.raises(genswap.DeployFailedError):
        rig.deploy(app=hooks, bad=fails)
    rig.noted("rejected")
