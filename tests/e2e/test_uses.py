"""A plugin with `uses` is restarted for those files alone, and can see no others."""

import os
import shutil
import signal
import sys

import pytest
from rig import alive, until, version
from wheels import USES_SAMPLE, offline_settings, write_project

import genswap
from genswap import Client

SEES = """
@plugin.tool
def files():
    import pathlib
    root = pathlib.Path(__file__).parent
    paths = (it for it in root.rglob("*") if it.is_file() and "__pycache__" not in it.parts)
    return {str(it.relative_to(root)): it.read_text() for it in paths if it.name != "app.py"}
@plugin.tool
def write(name: str):
    with open(os.path.join(os.path.dirname(__file__), name), "w") as file: file.write("written")
"""
SHARED = ("lib/__init__.py", "lib/a.py", "lib/notes.md", "data/prices.csv", "data/b.csv", "top.py")


def warned(warnings):
    """On a crowded machine, any start may be slow."""
    return [each for each in warnings if "ms to import" not in each]


def prepare(rig, uses):
    for name in SHARED:
        rig.file(name, "# 1")
    rig.config(f"[plugins.app]\nuses = {uses}")
    rig.plugin("app", version(1, SEES))
    rig.plugin("other", version(1))


def test_only_a_change_to_what_it_uses_restarts_it(rig):
    prepare(rig, ["lib/", "data/prices.csv"])
    client = rig.start()
    pid = rig.pid("app")
    for name in ("top.py", "data/b.csv", "new.py"):
        rig.file(name, "# 2")
        receipt = rig.deploy()
        assert (receipt.started, receipt.kept, warned(receipt.warnings)) == (["other"], ["app"], [])
    assert rig.pid("app") == pid
    for name in ("lib/a.py", "data/prices.csv", "lib/new.py"):
        rig.file(name, "# 2")
        assert rig.deploy().started == ["app", "other"]
        assert client.call("app.files")[name] == "# 2"
    (rig.bundle / "lib/notes.md").unlink()
    assert rig.deploy().started == ["app", "other"]
    assert "lib/notes.md" not in client.call("app.files")
    assert rig.deploy(app=version(2, SEES)).started == ["app"]
    assert rig.problems() == set()


@pytest.mark.parametrize(
    ("uses", "seen"),
    [
        ([], ""),
        (["*"], " ".join(SHARED)),
        (["*.csv"], "data/prices.csv data/b.csv"),
        (["lib", "!*.md"], "lib/__init__.py lib/a.py"),
        (["*", "!data/**", "!lib/*"], "top.py"),
        (["/top.py", "lib/a.py"], "top.py lib/a.py lib/__init__.py"),
    ],
    ids=str,
)
def test_it_sees_what_the_patterns_fit_and_no_other_plugin(rig, uses, seen):
    prepare(rig, uses)
    assert sorted(rig.start().call("app.files")) == sorted(seen.split())
    assert not rig.log("deploy_warning")


def test_it_sees_no_more_after_a_crash_a_rollback_an_upload_or_a_restart(rig):
    prepare(rig, ["data/prices.csv"])
    rig.cli("keygen", "keys", "--client", "ci", "--role", "deploy", state=False)
    client = rig.start("--listen", "tcp://127.0.0.1:*", "--keys", "keys")
    old, new = {"data/prices.csv": "# 1"}, {"data/prices.csv": "# 2"}

    client.call("app.write", {"name": "data/prices.csv"})
    assert rig.problems() == {"files"}
    os.kill(pid := rig.pid("app"), signal.SIGKILL)
    until(lambda: rig.pid("app") not in (None, pid))
    assert client.call("app.files") == old

    rig.file("data/prices.csv", "# 2")
    with Client(rig.logged("listening")["endpoint"], key=rig.folder / "keys/ci.key_secret") as far:
        far.deploy(rig.bundle)
    assert client.call("app.files") == new
    client.deploy(rig.bundle, force=True)
    assert client.call("app.files") == new

    rig.kill()
    shutil.rmtree(rig.bundle)
    assert rig.start(bundle=False).call("app.files") == new
    client.rollback()
    assert client.call("app.files") == old


def test_its_folders_are_reused_clean_and_go_with_the_key(rig):
    prepare(rig, ["top.py"])
    client = rig.start()
    for number in range(2, 6):
        client.call("app.write", {"name": f"made{number}"})
        pid = rig.pid("app")
        (warning,) = warned(rig.deploy(app=version(number, SEES)).warnings)
        assert f"made{number} " in warning and list(client.call("app.files")) == ["top.py"]
        until(lambda pid=pid: not alive(pid) and (rig.state / "generations/.spare.app").exists())
    rig.config("")
    rig.deploy()
    assert client.call("app.files").keys() >= set(SHARED)
    until(lambda: len(os.listdir(rig.state / "generations")) == 3)  # Each plugin's, and the spare.


def test_a_pattern_that_brings_in_nothing_is_a_warning_when_the_plugin_starts(rig):
    prepare(rig, ["lib/", "dta/", "other.py"])
    rig.start()
    rig.logged("deploy_warning", 2)
    assert ["'dta/'" in it["message"] for it in rig.log("deploy_warning")] == [True, False]
    assert warned(rig.deploy(other=version(2)).warnings) == []
    rig.file("dta/x", "")
    (warning,) = warned(rig.deploy().warnings)
    assert "'other.py' in the `uses` of app" in warning
    (rig.bundle / "dta/x").unlink()
    assert len(warned(rig.deploy(app=version(2)).warnings)) == 2


def test_a_bad_pattern_is_refused_with_its_cause(rig):
    prepare(rig, [])
    rig.start()
    for uses in ('"lib/"', "[1]", '[""]', '["!"]', '["#a"]', '["./lib"]', '["../a"]', "['a\\']"):
        rig.config(f"[plugins.app]\nuses = {uses}")
        with pytest.raises(genswap.BundleInvalidError, match=r"plugins\.app\.uses") as caught:
            rig.deploy()
        assert caught.value.remedy and caught.value.details["path"].endswith("genswap.toml")


def test_a_local_requirement_needs_no_pattern(rig):
    block = ["/// script", 'dependencies = ["sample"]', "[tool.uv.sources]"]
    block += ['sample = { path = "libs/sample" }', "///"]
    rig.plugin("app", "".join(f"# {line}\n" for line in block) + USES_SAMPLE)
    rig.config("[plugins.app]\nuses = []")
    write_project(rig, rig.bundle / "libs/sample", "old")
    client = rig.start(env=offline_settings(rig))
    rig.file("libs/unused", "")
    assert rig.deploy().started == []
    write_project(rig, rig.bundle / "libs/sample", "new")
    assert (rig.deploy().started, client.call("app.which")) == (["app"], "new")
    client.rollback()
    assert client.call("app.which") == "old"


SERVER = """
import json, os, sys
for request in map(json.loads, sys.stdin):
    result = {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "server", "version": "1"},
        "tools": [{"name": "files", "inputSchema": {"type": "object"}}],
        "content": [{"type": "text", "text": " ".join(sorted(os.listdir(sys.argv[1])))}],
    }
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


def test_a_command_gets_the_files_that_it_names_and_those_that_it_uses(rig):
    for name in ("server.py", "used", "unused"):
        rig.file(name, SERVER)
    command = [sys.executable, "{bundle}/server.py", "{bundle}"]
    rig.config(f'[plugins.app]\ncommand = {command}\nuses = ["used"]')
    assert rig.start().call("app.files") == "server.py used"
    for name, started in (("unused", []), ("used", ["app"]), ("server.py", ["app"])):
        rig.file(name, f"{SERVER}\n")
        assert rig.deploy().started == started
