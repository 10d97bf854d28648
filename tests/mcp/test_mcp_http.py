"""`genswap mcp --http`: several clients of both eras, and what keeps them apart."""

import asyncio
import contextlib
import json
import sys

import pytest
from mcp import Client, types
from mcp_http import META, Served, Session, envelope, with_constants
from mcp_rig import SESSION_SECONDS, eventually, texts
from rig import PATIENCE, REPO, Rig, until, version

from genswap._mcp.http.streams import BACKLOG, Outbox

ECHO = ("--", sys.executable, "-S", REPO / "tests/support/mcp_echo.py")
APP = """
@plugin.tool
def asks(ctx: Context, who: str): ctx.progress(who); ctx.ask(who); return who
@plugin.tool
def waits(ctx: Context, name: str):
    note(name)
    try: gate("go", ctx.sleep)
    finally: note(f"{name} {ctx.reason or 'done'}")
"""
EXTRA = "@plugin.tool\ndef extra(): ...\n"
SERVER = """
import json, sys
number, names = %r, %r
hello = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
for request in map(json.loads, sys.stdin):
    result = {
        "initialize": hello,
        "tools/list": {"tools": [{"name": it, "inputSchema": {"type": "object"}} for it in names]},
        "tools/call": {"content": [{"type": "text", "text": str(number)}]},
    }.get(request["method"], {})
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


def log(level, data=""):
    return {"method": "notifications/message", "params": {"level": level, "data": data}}


def updated(uri):
    return {"method": "notifications/resources/updated", "params": {"uri": uri}}


def told(session, *say, **more):
    return session.call("act", say=say, **more).last()["result"]


@pytest.fixture(scope="module")
def echo(shared_rig):
    return Served(shared_rig, *ECHO)


@pytest.fixture(scope="module")
def attached(tmp_path_factory):
    """The rig of a running supervisor, and a front that is attached to it."""
    with (
        contextlib.closing(Rig(tmp_path_factory.mktemp("supervisor"))) as rig,
        contextlib.closing(Rig(tmp_path_factory.mktemp("front"))) as beside,
    ):
        rig.serve(app=APP)
        yield rig, Served(beside, "--state", rig.state)


@pytest.fixture
def join(echo):
    sessions = []
    yield lambda **params: sessions.append(Session(echo, **params)) or sessions[-1]
    for session in sessions:
        session.end()


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_client_of_each_era_gets_the_new_code_and_outlasts_the_other(rig, is_wrapped):
    def save(number):
        rig.plugin("app", version(number, EXTRA * (number > 1)))
        names = ["app_version"] + ["app_extra"] * (number > 1)
        rig.file("server.py", SERVER % (number, names), rig.folder)

    save(1)
    wrapped = ("--watch", "server.py", "--", sys.executable, "server.py")
    served = Served(rig, *(wrapped if is_wrapped else ("plugins", "--watch")))

    async def use():
        heard = asyncio.Event()

        async def hear(message):
            if isinstance(message, types.ToolListChangedNotification):
                heard.set()

        async with asyncio.timeout(SESSION_SECONDS), Client(served.url) as new:
            async with (
                Client(served.url, mode="legacy", message_handler=hear) as old,
                new.listen(tools_list_changed=True) as events,
            ):
                assert (new.protocol_version, old.protocol_version) == ("2026-07-28", "2025-11-25")
                assert await texts(new, "app_version") == await texts(old, "app_version") == ["1"]
                save(2)
                await anext(aiter(events))
                await heard.wait()
                for client in (new, old):
                    assert "app_extra" in [tool.name for tool in (await client.list_tools()).tools]
                    assert await texts(client, "app_version") == ["2"]
            save(3)
            await eventually(lambda: texts(new, "app_version"), ["3"].__eq__)

    asyncio.run(use())


def test_each_client_of_a_running_supervisor_gets_its_own_progress_and_asks(attached):
    _, served = attached

    async def use(who, mode, all_are_asked):
        heard = []

        async def progress(number, total, message):
            heard.append(message)

        async def elicit(context, params):
            heard.append(params.message)
            await all_are_asked.wait()
            return types.ElicitResult(action="accept", content={})

        async with Client(served.url, mode=mode, elicitation_callback=elicit) as client:
            got = await texts(client, "app_asks", {"who": who}, progress_callback=progress)
        assert got + heard == [who] * 3

    async def use_all():
        modes, barrier = ["auto", "auto", "legacy", "legacy"], asyncio.Barrier(4)
        async with asyncio.timeout(SESSION_SECONDS):
            await asyncio.gather(*map(use, "abcd", modes, [barrier] * 4))

    asyncio.run(use_all())


def test_what_cancels_a_call_in_each_era(attached):
    rig, served = attached
    stays, leaves = Session(served), Session(served)
    # Each of these is its session's request 1.
    hung_up, deleted = stays.call("app_waits", name="a"), leaves.call("app_waits", name="b")
    cancelled = stays.call("app_waits", name="c")
    arguments = {"name": "app_waits", "arguments": {"name": "d"}, "_meta": envelope()}
    headers = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call"}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": arguments}
    stateless = served.connect("POST", json.dumps(message), headers | {"Mcp-Name": "app_waits"})
    for name in "abcd":
        rig.noted(name)
    hung_up.close()
    stateless.close()
    assert leaves.end() == 200
    assert stays.post(method="notifications/cancelled", params={"requestId": 2}).status == 202
    assert list(deleted) == list(cancelled) == []
    for name in "bcd":
        rig.noted(f"{name} user")
    rig.open("go")
    rig.noted("a done")
    assert (leaves.start("ping").status, leaves.end()) == (404, 404)


def test_a_stop_ends_the_open_streams_in_good_order(rig):
    rig.plugin("app", version(1))
    served = Served(rig, "plugins")
    news, listen = Session(served).news(), served.stateless("subscriptions/listen")
    assert listen.next()["method"] == "notifications/subscriptions/acknowledged"
    served.process.terminate()
    assert (list(news), listen.last()["result"]["_meta"][META + "subscriptionId"]) == ([], 1)
    assert served.process.wait(PATIENCE) == 0 and "Traceback" not in rig.stderr()


def test_each_session_gets_its_own_version_and_a_batch_one_array(echo, join):
    old = join(protocolVersion="2025-03-26")
    assert old.hello["protocolVersion"] == "2025-03-26" and old.hello["instructions"] == "Act."
    assert join(protocolVersion="1999").hello["protocolVersion"] == "2025-11-25"
    batch = [{"id": 1, "method": "ping"}, {"method": "x"}, {"id": 2, "method": "tools/list"}]
    for accept in ("application/json", "text/event-stream"):
        response = echo.send("POST", json.dumps(batch), old.headers | {"Accept": accept})
        assert response.headers.get_content_type() == accept
        assert [each["id"] for each in response.last()] == [1, 2]
    assert echo.send("POST", json.dumps(batch[1:2]), old.headers).status == 202


def test_the_server_has_all_subscriptions_and_each_client_hears_its_own(echo, join):
    one, two = join(), join()
    for session, uri in ((one, "note://a"), (two, "note://a"), (two, "note://b")):
        assert session.start("resources/subscribe", uri=uri).last()["result"] == {}
    assert one.start("resources/subscribe", uri="note://none").last()["error"]["code"] == -32002
    wanted = {"resourceSubscriptions": ["note://c"]}
    listen = echo.stateless("subscriptions/listen", notifications=wanted)
    assert listen.next()["params"]["notifications"] == wanted
    private = {"method": "notifications/x-private", "params": {"uri": "note://a"}}
    said = [private, *map(updated, ("note://c", "note://b", "note://a"))]
    assert told(one, *said)["subscriptions"] == ["note://a", "note://b", "note://c"]
    # It was said before any of these streams was opened.
    assert one.news().next() == {"jsonrpc": "2.0", **updated("note://a")}
    assert two.news().next()["params"]["uri"] == "note://b"
    assert listen.next()["params"]["uri"] == "note://c"
    two.end()
    listen.close()
    until(lambda: told(one)["subscriptions"] == ["note://a"])
    one.start("resources/unsubscribe", uri="note://a").last()
    assert told(one)["subscriptions"] == []


def test_the_server_logs_for_the_most_curious_client_and_each_gets_its_level(echo, join):
    def heard(response):
        return [each["params"]["level"] for each in response if "method" in each]

    quiet, curious, say = join(), join(), [log("debug"), log("info"), log("error")]
    for session, level in ((curious, "info"), (quiet, "error")):
        session.start("logging/setLevel", level=level).last()
    assert told(quiet)["level"] == "info"
    assert heard(quiet.call("act", say=say)) == ["error"]
    assert heard(curious.call("act", say=say)) == ["info", "error"]
    assert heard(echo.stateless("tools/call", name="act", arguments={"say": say})) == []
    curious.end()
    until(lambda: told(quiet)["level"] == "error")
    join()  # It has set no level, and must not lose messages by another's choice.
    until(lambda: told(quiet)["level"] == "debug")


def test_a_question_goes_to_its_caller_if_that_one_can_be_asked(echo, join):
    def ask(method, **params):
        return [{"id": "q", "method": method, "params": params}]

    able = join(capabilities={"elicitation": {}, "roots": {}})
    unable = join()
    assert told(unable)["capabilities"].keys() == {"elicitation", "sampling"}
    for method, answer in (
        ("elicitation/create", {"action": "accept"}),
        ("roots/list", {"roots": [{"uri": "file:///mine"}]}),
    ):
        call = able.call("act", say=ask(method))
        question = call.next()
        assert question["method"] == method
        assert able.post(id=question["id"], result=answer).status == 202
        assert call.last()["result"]["got"]["result"] == answer
    call = join(capabilities={"elicitation": {}}).call("act", say=ask("elicitation/create"))
    call.next()
    call.close()  # Its client is gone, and its question must not stand in the way of the next.
    until(lambda: "hung up" in json.dumps(told(able)["last_answer"]))
    declined = {"action": "decline"}
    assert told(unable, *ask("elicitation/create"))["got"]["result"] == declined
    assert told(able, *ask("elicitation/create", mode="url"))["got"]["result"] == declined
    for method in ("roots/list", "sampling/createMessage"):
        assert told(unable, *ask(method))["got"]["error"]["code"] == -32601

    call = {"meta": envelope({"sampling": {}}), "arguments": {"say": ask("sampling/createMessage")}}
    parked = echo.stateless("tools/call", name="act", **call).last()["result"]
    call |= {"requestState": parked["requestState"], "inputResponses": {"ask": {"model": "m"}}}
    assert echo.stateless("tools/call", name="second", **call).last()["error"]["code"] == -32602
    resumed = echo.stateless("tools/call", name="act", **call).last()["result"]
    assert resumed["got"]["result"] == {"model": "m"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Origin": "http://localhost:5173"}, 200),
        ({"Origin": "http://[::1]", "Host": "LOCALHOST:1"}, 200),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1.other.example"}, 403),
        ({"Origin": "http://other.example@localhost"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://["}, 403),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example:80"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Accept": "text/html"}, 406),
        ({"Accept": None}, 200),
    ],
    ids=str,
)
def test_who_may_come_in(echo, headers, status):
    response = echo.initialize(headers)
    assert (response.status, "result" in response.last()) == (status, status == 200)
    echo.send("DELETE", headers={"Mcp-Session-Id": response.headers["Mcp-Session-Id"]})


def test_odd_requests_get_their_status_and_the_front_goes_on(echo, join):
    session, ping = join(), '{"jsonrpc": "2.0", "id": 1, "method": "ping"}'
    ours, piece = session.headers, b" " * 2**20
    for status, *request in (
        (400, "POST", ping),
        (404, "POST", ping, {"Mcp-Session-Id": "unknown"}),
        (400, "POST", ping, ours | {"MCP-Protocol-Version": "1999-01-01"}),
        (404, "POST", ping, ours, "/other"),
        *((400, "POST", body, ours) for body in ("", b"\xff", "[]", "5", "[" * 100_000)),
        (400, "POST", f"[{','.join([ping] * 1001)}]", ours),
        (413, "POST", None, ours | {"Content-Length": str(61 * 2**20)}),
        (413, "POST", (piece for _ in range(61)), ours),
        (405, "GET"),
        (405, "PUT", ping, ours),
        (406, "GET", None, ours | {"Accept": "application/json"}),
        (403, "DELETE", None, ours | {"Origin": "http://other.example"}),
    ):
        response = echo.send(*request)
        assert (response.status, "error" in response.last()) == (status, True), request[:1]
    assert session.start("ping").last()["result"] == {}


def test_a_stateless_request_must_agree_with_its_headers(echo):
    def outcome(method="tools/call", headers=None, meta=None, **params):
        response = echo.stateless(method, headers, meta, **{"name": "act", **params})
        assert "Mcp-Session-Id" not in response.headers
        return response.status, response.last().get("error", {}).get("code")

    fine, mismatch = (200, None), (400, -32020)
    assert outcome(headers={"Mcp-Name": "=?base64?YWN0?=", "Mcp-Session-Id": "old"}) == fine
    for header in ("MCP-Protocol-Version", "Mcp-Method", "Mcp-Name"):
        for value in (None, "2025-11-25", "=?base64?!?="):
            assert outcome(headers={header: value}) == mismatch
    region = {"Mcp-Param-Region": "west"}
    assert outcome(headers=region, arguments={"region": "west"}) == fine
    assert outcome(headers=region, arguments={"region": "east"}) == mismatch
    assert outcome(headers=region) == outcome(arguments={"region": "west"}) == mismatch
    future = {"MCP-Protocol-Version": "2099-01-01"}, envelope(protocolVersion="2099-01-01")
    assert outcome("tools/list", *future) == (400, -32022)
    for meta in ({}, {META + "protocolVersion": "2026-07-28"}, envelope(logLevel="loud")):
        assert outcome(meta=meta) == (400, -32602)
    assert outcome("no/such") == outcome("ping") == outcome("initialize") == (404, -32601)
    assert outcome("resources/read", name=None, uri="note://x") == (200, -32602)


def test_a_token_is_needed_once_it_is_set_and_goes_no_further(rig):
    secret = "s3cr3t-t0ken"
    served = Served(rig, *ECHO, env={"GENSWAP_MCP_TOKEN": secret})
    for given in (None, secret, "Bearer", f"Bearer {secret}x", f"Basic {secret}", "Bearer é"):
        response = served.initialize({"Authorization": given})
        assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    session = Session(served, {"Authorization": f"Bearer {secret}"})
    assert served.send("GET", headers=session.headers | {"Authorization": None}).status == 401
    assert served.initialize({"Authorization": f"Bearer {secret}{'x' * 10_000}"}).status == 400
    assert secret not in json.dumps(told(session)) + rig.stderr()


def test_an_address_that_cannot_be_used_is_refused_before_anything_starts(rig, echo, monkeypatch):
    monkeypatch.delenv("GENSWAP_MCP_TOKEN", raising=False)
    for address, said in (
        ("0.0.0.0:0", "GENSWAP_MCP_TOKEN"),
        (f"127.0.0.1:{echo.port}", "in use"),
        ("8000", "the host is missing"),
        ("127.0.0.1:65536", "the port is not"),
    ):
        assert said in rig.cli("mcp", "--http", address, "plugins", state=False, code=1).stderr
    rig.file("lacking/sitecustomize.py", "import sys; sys.modules['aiohttp'] = None", rig.folder)
    monkeypatch.setenv("PYTHONPATH", str(rig.folder / "lacking"))
    refused = rig.cli("mcp", "--http", "127.0.0.1:0", "plugins", state=False, code=1)
    assert "pip install aiohttp" in " ".join(refused.stderr.split())
    assert not (rig.folder / ".genswap").exists()
    rig.cli("mcp", "plugins", state=False)  # On stdio it is not needed.


def test_an_idle_session_makes_room_and_a_busy_one_does_not(rig):
    served = Served(rig, *ECHO, program=with_constants({"http.sessions.MOST_SESSIONS": 2}))
    busy, idle = Session(served), Session(served)
    streams = [busy.news()]
    streams.append(Session(served).news())
    assert idle.start("ping").status == 404
    assert served.initialize().status == 503
    assert busy.start("ping").last()["result"] == {}


def test_a_session_that_is_left_ends_with_its_subscriptions(rig):
    served = Served(rig, *ECHO, program=with_constants({"http.sessions.IDLE": 0.5}))

    def subscriptions():
        return served.stateless("tools/call", name="act").last()["result"]["subscriptions"]

    def listening():
        headers = {"Mcp-Session-Id": served.initialize().headers["Mcp-Session-Id"]}
        news = served.send("GET", headers=headers)
        return news.status == 200 and (headers, news)

    headers, news = until(listening)
    served.post(headers, id=1, method="resources/subscribe", params={"uri": "note://a"}).last()
    assert subscriptions() == ["note://a"]
    news.close()
    until(lambda: subscriptions() == [])
    assert served.post(headers, id=2, method="ping").status == 404


def test_a_client_that_misses_too_much_news_loses_its_session(echo, join):
    deaf, other = join(), join()
    deaf.start("resources/subscribe", uri="note://a").last()
    told(other, updated(f"note://a/{'x' * 2**18}"), times=20)
    until(lambda: deaf.start("ping").status == 404)
    until(lambda: told(other)["subscriptions"] == [])


def test_a_slow_reader_loses_log_messages_but_no_news_and_no_response():
    async def read_late():
        outbox = Outbox()
        for message in (*[log("info", "x" * 2**20)] * 10, updated("note://a"), {"id": 1}):
            outbox.put(message)
        outbox.close()
        return [json.loads(event.partition(b"data:")[2]) async for event in outbox.events()]

    *logs, news, response = asyncio.run(read_late())
    assert (len(logs), news, response) == (BACKLOG // 2**20, updated("note://a"), {"id": 1})
