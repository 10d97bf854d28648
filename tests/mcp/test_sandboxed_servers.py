"""A third party's MCP server, confined as a `command` plugin and under `--sandbox`."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from mcp_rig import Lines
from rig import until
from sandboxed import needs_sandbox

import genswap
from genswap._mcp.wrapping.sandbox_file import read_table

pytestmark = needs_sandbox
WRITES_OUT = "sandbox = {write = ['out']}"
SERVER = """
import json, sys
def result_of(method, params):
    if method == "initialize":
        info = {"name": "server", "version": "1"}
        return {**params, "capabilities": {"tools": {}}, "serverInfo": info}
    if method == "tools/list":
        return {"tools": [{"name": "touch", "inputSchema": {"type": "object"}}]}
    try:
        open(params["arguments"]["path"], "a").close()
    except OSError as error:
        return {"content": [{"type": "text", "text": str(error)}], "isError": True}
    return {"content": [{"type": "text", "text": "version 1"}]}
for message in map(json.loads, sys.stdin):
    if "id" in message:
        result = result_of(message["method"], message.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
"""


@pytest.fixture(scope="module")
def commands(shared_rig):
    """The rig of a supervisor that serves each way of naming a server as a plugin."""
    rig, server = shared_rig, "{bundle}/files/server.py"
    rig.file("files/server.py", f"#!{sys.executable}{SERVER}").chmod(0o755)
    shim = f'#!/bin/sh\ntrue > {rig.folder}/mark\nexec {sys.executable} "$@"\n'
    rig.file("bin/python", shim).chmod(0o755)
    (rig.folder / "out").mkdir()
    tables = {
        "free": ([sys.executable, server], ""),
        "python": ([sys.executable, server], WRITES_OUT),
        "shebang": ([server], WRITES_OUT),
        "shell": (["sh", "-c", f'exec {sys.executable} "$0"', server], WRITES_OUT),
        "shim": (["{bundle}/bin/python", server], "sandbox = {}"),
    }
    rig.config(
        "".join(
            f"[plugins.{name}]\ncommand = {json.dumps(command)}\n{sandbox}\n"
            for name, (command, sandbox) in tables.items()
        )
    )
    rig.start()
    return rig


@pytest.mark.parametrize("kind", ["python", "shebang", "shell"])
def test_a_command_plugin_is_confined(commands, kind):
    client = commands.client
    assert client.call(f"{kind}.touch", {"path": f"out/{kind}"}) == "version 1"
    with pytest.raises(genswap.PluginError, match=r"Permission denied.*`write`"):
        client.call(f"{kind}.touch", {"path": kind})
    assert not (commands.folder / kind).exists()
    assert client.call("free.touch", {"path": kind}) == "version 1"


def test_an_installed_server_runs_under_the_strictest_table(rig):
    program = Path(sys.executable).with_name("mcp-server-time")
    rig.config(f"[plugins.clock]\ncommand = ['{program}']\nsandbox = {{}}")
    answer = rig.start().call("clock.get_current_time", {"timezone": "Asia/Tokyo"})
    assert "+09:00" in str(answer)


def test_a_shim_is_not_run_to_find_out_what_it_starts(commands):
    assert "shim.touch" in [tool.name for tool in commands.client.tools()]
    assert not (commands.folder / "mark").exists()


@pytest.fixture
def outside(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("outside")
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    return folder


def test_a_wrapped_server_is_confined_by_a_file_and_still_swaps(rig, outside):
    server = rig.file("server.py", SERVER, rig.folder)
    (outside / "sandbox.toml").write_text("write = ['.']\r\n", encoding="utf-8-sig")
    words = ("--sandbox", outside / "sandbox.toml", "--watch", server)
    with Lines(rig, *words, "--", sys.executable, "server.py") as agent:
        assert agent.call("touch", path="inside")["content"][0]["text"] == "version 1"
        assert agent.call("touch", path=str(outside / "sandbox.toml"))["isError"]
        rig.file("draft", SERVER.replace("version 1", "version 2"), rig.folder).replace(server)
        assert agent.call("touch", path="inside")["content"][0]["text"] == "version 2"
        assert "with read server.py; write ." in rig.cli("status", state=False).stdout


def test_an_empty_file_allows_only_the_files_that_the_command_names(rig, outside):
    server = rig.file("server.py", SERVER, rig.folder)
    rig.file("sandbox.toml", "", rig.folder)
    words = ("--sandbox", "sandbox.toml", "--watch", server)
    with Lines(rig, *words, "--", sys.executable, "server.py") as agent:
        assert agent.call("touch", path="beside")["isError"]
        rig.file("draft", SERVER.replace("version 1", "version 2"), rig.folder).replace(server)
        assert agent.call("touch", path="/dev/null")["content"][0]["text"] == "version 2"


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_a_server_that_is_refused_at_its_start_is_told_where_to_lift_that(rig, outside):
    rig.file("server.js", "require('fs').readFileSync('secret')", rig.folder)
    rig.file("secret", "", rig.folder)
    rig.file("sandbox.toml", "[sandbox]", rig.folder)
    with Lines(rig, "--sandbox", "sandbox.toml", "--", "node", "server.js"):
        failure = until(lambda: rig.log("deploy_failed"))[0]
    assert "EACCES: permission denied, open 'secret'" in failure["traceback"]
    assert "`read`" in failure["remedy"] and "--sandbox" in failure["remedy"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("raed = []", "Did you mean 'read'"),
        ("read = [", "cannot be read"),
        ("write = ['.']", "loosen that file"),
    ],
)
def test_a_file_that_will_not_do_is_refused(rig, monkeypatch, content, words):
    monkeypatch.chdir(rig.folder)
    rig.file("sandbox.toml", content, rig.folder)
    with pytest.raises(genswap.GenswapError, match=words):
        read_table("sandbox.toml", [sys.executable, "server.py"])


def test_the_command_refuses_a_missing_file_at_once(rig):
    command = ("mcp", "--sandbox", "sandbox.toml", "--", sys.executable, "server.py")
    assert "No such file" in rig.cli(*command, code=1, state=False).stderr


def test_a_bundle_cannot_pose_as_a_wrapped_server_under_an_overlay(rig):
    source = """
        from genswap.protocol.messages import McpNotification
        @plugin.tool
        def speak(ctx: Context):
            for said in (b"garbage", b'["notifications/resources/updated", {"uri": "made:up"}]'):
                ctx._activity.home.send(McpNotification(said))
    """
    rig.config("[plugins.app]\nconfig = {genswap_mcp = 'x'}")
    rig.file("prod.toml", '[plugins."*".sandbox]', rig.folder)
    rig.plugin("app", source)
    rig.start("--overlay", "prod.toml")
    with Lines(rig, "--state", rig.state) as agent:
        agent.call("app_speak")
        rig.deploy(more="@plugin.tool\ndef more(): pass")
        agent.expect(lambda message: message.get("method", "").endswith("list_changed"))
        assert "made:up" not in str(agent.others)
