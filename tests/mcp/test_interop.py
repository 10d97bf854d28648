"""Against programs that others wrote for Node. `make interop` runs these."""

import json
import os
import subprocess

import pytest
from rig import GENSWAP, REPO, version

pytestmark = pytest.mark.interop
PROGRAMS = REPO / "tests/interop/node_modules/.bin"


def test_server_everything_is_the_same_wrapped_as_direct_before_and_after_a_swap(rig):
    def survey(*command):
        script = REPO / "tests/interop/survey.mjs"
        return json.loads(subprocess.check_output(["node", script, *command], cwd=rig.folder))

    server = [PROGRAMS / "mcp-server-everything", "stdio"]
    (direct,) = survey(*server)
    assert len(direct["tools"]) >= 16 and direct["progressed"]
    assert [bool(each.get("isError")) for each in direct["results"]].count(True) == 1
    assert survey(*GENSWAP, "mcp", "--", *server) == [direct, direct]


def test_opencode_connects(rig):
    rig.plugin("app", version(1))
    server = {"type": "local", "command": [*GENSWAP, "mcp", "plugins", "--watch"]}
    rig.file("opencode.json", json.dumps({"mcp": {"tools": server}}), rig.folder)
    (rig.folder / "home").mkdir()
    offline = {
        f"OPENCODE_DISABLE_{what}": "1"
        for what in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS")
    }
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(rig.folder / "home"),
        "npm_config_offline": "true",
    }
    command = [PROGRAMS / "opencode", "mcp", "list"]
    shown = subprocess.check_output(
        command, cwd=rig.folder, env=env | offline, stdin=subprocess.DEVNULL, text=True
    )
    assert "connected" in shown and "failed" not in shown


def test_the_node_deploy_hook(rig):
    client = rig.serve(app=version(1))
    hook = ["node", REPO / "examples/node/deploy-hook.mjs", rig.state, rig.bundle]
    for number in (3, 2):
        rig.plugin("app", version(number))
        assert "is live" in subprocess.check_output(hook, text=True)
        assert client.call("app.version") == number
    rig.plugin("app", "1 / 0")
    failed = subprocess.run(hook, capture_output=True, text=True)
    assert (failed.returncode, failed.stderr.partition(":")[0]) == (1, "DEPLOY_FAILED")
    assert client.call("app.version") == 2
