"""`genswap mcp -- COMMAND`, around servers that others wrote and one that misbehaves."""

import asyncio
import json
import os
import sys

import pytest
from mcp import types
from mcp_rig import Lines, both_eras, connect, eventually, texts
from rig import until

SDK_SERVER = """
import asyncio, os, sys
from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
import words

server = MCPServer("demo", instructions="Be kind.")

@server.tool()
def word() -> str: return words.WORD

@server.tool()
def place() -> str: return " ".join([os.getcwd(), os.environ["PATH"], *sys.argv, __file__[0]])

@server.tool()
async def waits(ctx: Context) -> str:
    await ctx.report_progress(1, 2)
    while not os.path.exists("go"): await asyncio.sleep(0.01)
    return words.WORD

@server.tool()
async def asks(ctx: Context) -> str | types.InputRequiredResult:
    schema = {"type": "object", "properties": {"name": {"type": "string"}}}
    if ctx.protocol_version < "2026":
        answer = await ctx.session.elicit_form("Name?", schema)
    elif not ctx.input_responses:
        form = types.ElicitRequestFormParams(message="Name?", requested_schema=schema)
        asked = {"q": types.ElicitRequest(params=form)}
        return types.InputRequiredResult(input_requests=asked, request_state="s")
    else:
        answer = ctx.input_responses["q"]
    return f"{words.WORD} {answer.content['name']}"

@server.tool()
def dies() -> str: os._exit(3)

@server.prompt()
def review(code: str) -> str: return f"Review {code}"

@server.resource("note://one")
def note() -> str: return words.WORD

server.run()
"""
# Only the handshake era, and no library.
BARE_SERVER = """
import json, os, sys
told = {"pid": os.getpid(), "word": %r}
def send(**message): print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
print("starting up...")
for line in sys.stdin:
    message = json.loads(line)
    id, method, params = message.get("id"), message.get("method"), message.get("params")
    told[method or "answer"] = params or message.get("result")
    if method == "initialize":
        capabilities = {"tools": {}, "logging": {}, "x-new": {}}
        info = {"name": "bare", "version": "1"}
        send(id=id, result={**params, "capabilities": capabilities, "serverInfo": info})
    elif method == "notifications/initialized" or method == "notifications/roots/list_changed":
        send(id="roots", method="roots/list")
    elif method == "tools/list":
        tool = {"name": "a.b", "inputSchema": {"type": "object"}, "x-new": 10**30}
        send(id=id, result={"tools": [tool]})
    elif method == "tools/call" and params["name"] == "huge":
        send(id=id, result={"content": [{"type": "text", "text": "x" * 61 * 2**20}]})
    elif method == "tools/call" and params["name"] == "torn":
        print('{"jsonrpc": "2.0", "id": %%d, "result": {' %% id, flush=True)
    elif method == "tools/call" and params["name"] == "asker":
        asker = id
    elif method == "tools/call" and params["name"] == "bystander":
        bystander = id
        send(id="ask", method="elicitation/create", params={"message": "?"})
    elif method == "tools/call" and params["name"] == "release":
        send(id=id, result={"content": []})
        send(id=bystander, result={"content": []})
    elif id == "ask":
        send(id=asker, result={"content": [], "got": message["result"]})
    elif method == "tools/call":
        print('[debug] {"no": "line end"}', end="")
        send(method="notifications/message", params={"level": "info", "data": "hi"})
        send(id=id, result={"content": [{"type": "text", "text": json.dumps(told)}], "x-new": 1})
    elif method == "resources/subscribe" and params["uri"] == "note://none":
        send(id=id, error={"code": -32002, "message": "no such resource"})
    elif method == "server/discover":
        send(id=id, error={"code": -32601, "message": "unknown"})
    elif id is not None and method:
        send(id=id, result={})
"""
CAPABILITIES = {"roots": {}, "elicitation": {}, "x-mine": {}}


@both_eras
def test_mcp_server_time_is_the_same_wrapped_as_direct(rig, mode):
    server = [os.path.join(os.path.dirname(sys.executable), "mcp-server-time")]
    convert = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}

    async def look(*words, **options):
        async with connect(rig, *words, mode=mode, **options) as client:
            result = await client.call_tool("convert_time", convert)
            tools = (await client.list_tools()).tools
            return client.protocol_version, client.server_info, tools, result.content

    assert asyncio.run(look("--no-admin-tools", "--", *server)) == asyncio.run(look(front=server))


@both_eras
def test_an_sdk_server_through_good_and_broken_edits_and_a_crash(rig, mode):
    def edit(text):
        rig.file("src/words.py", text, rig.folder)

    rig.file("src/server.py", SDK_SERVER, rig.folder)
    edit("WORD = 'one'")

    async def use():
        running = asyncio.Event()

        async def elicit(context, params):
            edit("WORD = 'two'")
            await eventually(lambda: texts(client, "word"), ["two"].__eq__)
            return types.ElicitResult(action="accept", content={"name": "Ada"})

        async def progress(*update):
            running.set()

        words = ("--watch", "src", "--", sys.executable, "src/server.py", "-x")
        async with connect(rig, *words, mode=mode, elicitation_callback=elicit) as client:
            assert (client.instructions, client.server_info.name) == ("Be kind.", "demo")
            place = f"{rig.folder.resolve()} {os.environ['PATH']} src/server.py -x /"
            assert await texts(client, "place") == [place]
            prompt = await client.get_prompt("review", {"code": "this"})
            assert prompt.messages[0].content.text == "Review this"

            old = asyncio.ensure_future(texts(client, "waits", progress_callback=progress))
            await running.wait()
            assert await texts(client, "asks") == ["one Ada"]
            rig.open("go")
            assert await old == ["one"]
            assert (await client.read_resource("note://one")).contents[0].text == "two"

            edit("\nWORD = undefined")
            answer, notice = await eventually(lambda: texts(client, "word"), lambda got: got[1:])
            assert answer == "two" and 'words.py", line 2' in notice and "NameError" in notice
            edit("WORD = 'three'")
            await eventually(lambda: texts(client, "word"), ["three"].__eq__)

            assert "WORKER_CRASHED" in (await texts(client, "dies"))[0]
            assert await texts(client, "word") == ["three"]
            assert "runs in place" in rig.cli("rollback", state=False, code=1).stderr

    asyncio.run(use())
    assert "genswap: src/words.py changed; swapped in" in rig.stderr()


def bare(rig, word="one"):
    rig.file("server.py", BARE_SERVER % word, rig.folder)
    return "--watch", "server.py", "--", sys.executable, "-S", "server.py"


def told(front):
    return json.loads(front.call("a.b")["content"][0]["text"])


@pytest.fixture(scope="module")
def front(shared_rig):
    """It wraps `src/server.py`, which may import a library from `site-packages`."""
    rig = shared_rig
    library = "try: from local_settings import WORD\nexcept ImportError: WORD = 'default'"
    folder = rig.file("site-packages/library.py", library, rig.folder).parent
    rig.file("src/server.py", BARE_SERVER % "one", rig.folder)
    (rig.folder / "src/dangling").symlink_to("nowhere")
    words = ("--watch", "src", "--", sys.executable, "src/server.py")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PYTHONPATH", str(folder))
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        front = Lines(rig, *words, capabilities=CAPABILITIES)
    with front:
        yield front


def test_unknown_fields_pass_and_what_the_client_said_is_replayed(shared_rig, front):
    roots = {"roots": [{"uri": "file:///here"}]}
    assert "x-new" in front.hello["capabilities"]
    assert front.ask("tools/list")["result"]["tools"][0]["x-new"] == 10**30
    assert front.call("a.b")["x-new"] == 1
    front.expect(lambda message: message.get("method") == "notifications/message")
    front.send(id=front.expect(lambda each: each.get("method") == "roots/list")["id"], result=roots)
    front.ask("logging/setLevel", level="debug")
    for uri in ("note://one", "note://none"):
        front.send(id=uri, method="resources/subscribe", params={"uri": uri})
    assert front.expect(lambda each: each.get("id") == "note://one")["result"] == {}
    assert front.expect(lambda each: each.get("id") == "note://none")["error"]["code"] == -32002
    until(lambda: told(front)["answer"] == roots)
    shared_rig.file("src/server.py", BARE_SERVER % "two", shared_rig.folder)
    now = until(lambda: (now := told(front))["word"] == "two" and now)
    assert (now["initialize"]["capabilities"], now["answer"]) == (CAPABILITIES, roots)
    assert now["logging/setLevel"] == {"level": "debug"}
    assert now["resources/subscribe"] == {"uri": "note://one"}


def take_word_from(rig, module):
    source = f"import {module}\n" + BARE_SERVER.replace("%r", f"{module}.WORD") % ()
    rig.file("src/server.py", source, rig.folder)


def test_what_a_server_garbles_fails_only_that_call(shared_rig, front):
    pid = told(front)["pid"]
    assert "60 MiB" in front.ask("tools/call", name="huge")["error"]["message"]
    assert "not JSON" in front.ask("tools/call", name="torn")["error"]["message"]
    assert told(front)["pid"] == pid
    until(lambda: all(it in shared_rig.stderr() for it in ("starting up...", "print to stderr")))


def test_a_server_that_never_shakes_hands_is_reported_and_can_be_mended(rig):
    words = bare(rig)
    rig.file("server.py", "import time; time.sleep(600)", rig.folder)
    with Lines(rig, "--start-timeout", "3", *words) as front:
        assert len(front.ask("tools/list")["result"]["tools"]) == 3
        assert "handshake" in front.call("genswap_status")["content"][-1]["text"]
        bare(rig)
        front.expect(lambda message: message.get("method") == "notifications/tools/list_changed")
        assert told(front)["word"] == "one"


def test_without_a_watch_the_agent_learns_what_a_reload_or_a_restart_made_of_an_edit(rig):
    with Lines(rig, *bare(rig)[2:]) as front:
        bare(rig, "two")
        assert front.call("genswap_reload")["structuredContent"]["changed"]
        rig.file("server.py", "\nundefined", rig.folder)
        now = told(front)
        assert now["word"] == "two"
        os.kill(now["pid"], 9)
        until(lambda: 'server.py", line 2' in front.call("a.b")["content"][-1]["text"])


def test_an_ask_is_not_lost_with_the_call_that_it_was_taken_to_belong_to(front):
    def is_ask(message):
        return message.get("method") == "elicitation/create"

    for name in ("asker", "bystander"):
        front.send(id=name, method="tools/call", params={"name": name})
    front.expect(is_ask)
    front.call("release")
    front.send(id=front.expect(is_ask)["id"], result={"action": "accept"})
    assert front.expect(lambda each: each.get("id") == "asker")["result"]["got"] == {
        "action": "accept"
    }


def test_an_edit_of_the_same_size_and_second_is_not_served_from_old_bytecode(shared_rig, front):
    rig = shared_rig

    def edit(word):
        os.utime(draft := rig.file("src/.draft", f"WORD = {word!r}", rig.folder), (1e9, 1e9))
        draft.replace(rig.folder / "src/words.py")

    edit("old")
    take_word_from(rig, "words")
    assert told(front)["word"] == "old"
    edit("new")
    assert told(front)["word"] == "new"


def test_a_library_finds_the_module_beside_the_server_that_it_looks_for(shared_rig, front):
    take_word_from(shared_rig, "library")
    for word in ("mine", "second", "third"):
        shared_rig.file("src/local_settings.py", f"WORD = {word!r}", shared_rig.folder)
        assert told(front)["word"] == word
