"""`pytest --cov=plugins` reports the user's own files, with no settings."""

import json
import subprocess
import sys

import pytest
from forked_start import FORKS

APP = """\
import lib
from genswap import Plugin
plugin = Plugin()
@plugin.tool
def plain(yes=True):
    if yes:
        return lib.used()
    return "missed"
@plugin.tool
async def coroutine():
    return 1
@plugin.cleanup
def close():
    return 1
"""
LIB = "def used():\n    return 1\ndef unused():\n    return 2\n"
TESTS = """
def test_plain(serve_bundle):
    served = serve_bundle("plugins")
    served.swap()
    assert served.client.call("app.plain") == 1
def test_coroutine(serve_bundle):
    served = serve_bundle("plugins")
    served.stop()
    served.start()
    assert served.client.call("app.coroutine") == 1
"""
MISSING = {"plugins/app.py": [8], "plugins/lib.py": [4], "plugins/never.py": [1]}


def report(rig, *options, table="", env=None):
    for name, text in {"app.py": APP, "lib.py": LIB, "never.py": "x = 1"}.items():
        rig.file(name, text)
    rig.config(f"[plugins.app]\n{table}")
    rig.file("test_it.py", TESTS, rig.folder)
    unneeded = ["-p", "no:hypothesispytest", "-p", "no:anyio"]  # They are slow to import.
    pytest = [sys.executable, "-m", "pytest", *unneeded, "-Werror", "--cov-report=json", *options]
    done = subprocess.run(["env", *(env or ()), *pytest], cwd=rig.folder, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()
    assert b"Warning" not in done.stdout + done.stderr
    assert not list(rig.folder.glob(".coverage.*"))
    return json.loads((rig.folder / "coverage.json").read_text())["files"]


def missing(files):
    return {name: each["missing_lines"] for name, each in files.items()}


@pytest.mark.parametrize(
    "table",
    ["", "preload = ['lib']", "threads = 1\nuses = ['lib.py']", "sandbox.best_effort = true"],
)
def test_the_lines_of_imports_handlers_helpers_and_cleanups(rig, table):
    assert missing(report(rig, "--cov=plugins", table=table)) == MISSING


@pytest.mark.skipif(not FORKS, reason="the other tests have taken this path")
def test_without_forking(rig):
    assert missing(report(rig, "--cov=plugins", env=["GENSWAP_FORK=0"])) == MISSING


def test_a_plugin_whose_environment_lacks_coverage(rig):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", rig.folder / "bare"], check=True)
    assert missing(report(rig, "--cov=plugins", table="python = '../bare'")) == MISSING


def test_branches_under_xdist(rig):
    files = report(rig, "--cov=plugins", "--cov-branch", "-n2")
    assert missing(files) == MISSING and files["plugins/app.py"]["missing_branches"] == [[6, 8]]


def test_the_users_settings_hold(rig):
    rig.file(".coveragerc", "[run]\nrelative_files = true\nomit = plugins/lib.py", rig.folder)
    assert set(report(rig, "--cov=plugins")) == {"plugins/app.py", "plugins/never.py"}
    rig.file("src/host.py", "x = 1", rig.folder)
    assert set(report(rig, "--cov=src")) == {"src/host.py"}
