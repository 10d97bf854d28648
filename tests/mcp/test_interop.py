"""Against programs that others wrote for Node. `make interop` runs these."""

import json
import subprocess

import pytest
from commands import GENSWAP
from opencode_rig import PROGRAMS, opencode
from rig import REPO, version
from typed_tools import CASES, DESCRIBED, SOURCE

pytestmark = pytest.mark.interop


def test_server_everything_is_the_same_wrapped_as_direct_before_and_after_a_swap(rig):
    def survey(*command):
        script = REPO / "tests/interop/survey.mjs"
        return json.loads(subprocess.check_output(["node", script, *command], cwd=rig.folder))

    server = [PROGRAMS / "mcp-server-everything", "stdio"]
    (direct,) = survey(*server)
    assert len(direct["tools"]) >= 16 and direct["progressed"]
    assert [bool(each.get("isError")) for each in direct["results"]].count(True) == 1
    assert survey(*GENSWAP, "mcp", "--", *server) == [direct, direct]


def test_the_typescript_client_accepts_a_plugins_tools_and_results(rig):
    more = """
@plugin.tool(name="get-photo", title="A photo", annotations={"readOnlyHint": True})
def photo() -> list[str | Image]: return ["Here", Image(b"png", "image/png")]
@plugin.tool
def wrong() -> int: return "one"
"""
    rig.plugin("app", SOURCE + more)
    script = REPO / "tests/interop/call_each.mjs"
    command = ["node", script, *GENSWAP, "mcp", "plugins", "--no-admin-tools"]
    seen = json.loads(subprocess.check_output(command, cwd=rig.folder))
    for number, case in enumerate(CASES):
        tool, result = seen[f"app_case{number}"].values()
        assert ("outputSchema" in tool, result["structuredContent"]) == (case in DESCRIBED, case[2])
    tool, result = seen["app_get-photo"].values()
    assert (tool["title"], tool["annotations"]) == ("A photo", {"readOnlyHint": True})
    assert result["content"][1] == {"type": "image", "data": "cG5n", "mimeType": "image/png"}
    wrong = seen["app_wrong"]["result"]
    assert wrong["isError"] and wrong["content"][0]["text"] == "one"


def test_opencode_connects(rig):
    rig.plugin("app", version(1))
    shown = opencode(rig, [*GENSWAP, "mcp", "plugins", "--watch"], "mcp", "list")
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
