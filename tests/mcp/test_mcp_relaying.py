"""What must get through the front: the notice of old code, and the ways of an unusual server."""

import asyncio
import contextlib
import json
import sys

import pytest
from mcp_http import Served, Session, envelope, with_constants
from mcp_rig import Lines
from rig import Rig, until

from genswap._mcp.clients.caller import Caller
from genswap._mcp.clients.conversation import Conversations, Request
from genswap._mcp.clients.notices import Notices
from genswap.worker.mcp.jsonrpc import HANDSHAKE_VERSIONS, STATELESS_VERSION

# It answers each method from REPLIES, after it has sent the messages in a call's `say`.
SERVER = """
import json, sys
offer = {"tools": {}, "logging": {}, "resources": {"subscribe": True}, "tasks": {"list": {}}}
hello = {"protocolVersion": "2025-11-25", "capabilities": offer}
REPLIES = {"initialize": {"result": hello}, "tools/list": {"result": {"tools": []}}} | %r
def send(message): print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
for line in sys.stdin:
    message = json.loads(line)
    method, params = message.get("method"), message.get("params") or {}
    say = (params.get("arguments") or {}).get("say", [])
    for each in say:
        send(each | {"params": each["params"] | params.get("_meta", {})})
    if say and "id" in say[-1]:
        asker = message["id"]
    elif method is None:
        send({"id": asker, "result": {"content": []}})
    elif "id" in message and method != "tasks/unanswered":
        send({"id": message["id"], **REPLIES.get(method, {"error": {"code": -32601}})})
"""
WATCHED = ("--watch", "server.py", "--", sys.executable, "-S", "server.py")
TASK = {"taskId": "1", "status": "working"}
MAKES_TASK = {"tools/call": {"result": {"task": TASK}}, "tasks/get": {"result": TASK}}
ASKS = {
    "name": "any",
    "arguments": {"say": [{"id": "q", "method": "elicitation/create", "params": {}}]},
}
REFUSAL = {"error": {"code": -32000, "message": "No."}}


def save(rig, replies=None, before=""):
    rig.file("server.py", before + SERVER % (replies or {}), rig.folder)


@pytest.fixture(scope="module")
def lines(shared_rig):
    save(shared_rig)
    with Lines(shared_rig, "--wait", "600", "--start-timeout", "600", *WATCHED) as lines:
        yield lines


@pytest.fixture
def on_stdio(shared_rig, lines):
    """A rig and its front. The handshake is made anew, since a test may have changed the era."""
    save(shared_rig)
    lines.shake_hands()
    return shared_rig, lines


@pytest.fixture(scope="module")
def over_http(tmp_path_factory):
    """A rig and its front, which gives up at once on a stateless client's answer."""
    bounds = {"front._HELLO_PATIENCE": 60, "clients.conversation._SHARED_PATIENCE": 0}
    with contextlib.closing(Rig(tmp_path_factory.mktemp("http"))) as rig:
        save(rig)
        yield rig, Served(rig, *WATCHED, program=with_constants(bounds))


def test_the_notice_outlasts_a_question_which_only_the_same_call_can_answer(on_stdio):
    rig, front = on_stdio

    def call(**params):
        return front.ask("tools/call", _meta=envelope({"elicitation": {}}), **ASKS | params)

    save(rig, before="undefined")
    state = call()["result"]["requestState"]
    save(rig, before="# Mended.")
    assert "another request's" in call(requestState=state, arguments={})["error"]["message"]
    (notice,) = call(requestState=state)["result"]["content"]
    assert "NameError" in notice["text"] and "when this call began" in notice["text"]


def test_a_result_with_no_content_gets_the_notice(on_stdio):
    rig, front = on_stdio
    save(rig, {"tools/call": {"result": {"structuredContent": {}}}})
    assert front.call("any") == {"structuredContent": {}}
    save(rig, before="undefined")
    assert "the old code" in front.call("any")["content"][0]["text"]


@pytest.mark.parametrize(
    ("method", "response"),
    [
        ("tasks/result", REFUSAL),
        ("tasks/get", {"result": TASK | REFUSAL}),
        ("tasks/get", {"result": TASK | {"result": {}}}),
    ],
)
def test_a_task_gets_its_notice_however_it_ends(method, response):
    notices = Notices()
    notices.attach("Old code.", "tools/call", {}, MAKES_TASK["tools/call"])
    assert "Old code." in json.dumps(notices.attach("", method, TASK, response))
    notices.attach("", "tools/call", {}, MAKES_TASK["tools/call"])  # The ID is used again.
    assert notices.attach("", method, TASK, response) == response


def test_a_handshake_and_a_subscription_wait_for_a_save(over_http):
    rig, served = over_http

    def offer(name):
        hello = {"capabilities": {"resources": {"subscribe": True}}, "instructions": name}
        save(rig, {"initialize": {"result": hello}, "resources/subscribe": {"result": {name: 1}}})

    save(rig)
    session = Session(served)
    offer("a")
    assert Session(served).hello["instructions"] == "a"
    offer("b")
    assert session.start("resources/subscribe", uri="note://b").last()["result"] == {"b": 1}
    save(rig, before="undefined")
    assert "NameError" in session.start("logging/setLevel", level="info").last()["error"]["message"]


def test_a_request_about_a_task_does_not_wait_for_a_save(on_stdio):
    rig, front = on_stdio
    save(rig, MAKES_TASK)
    front.ask("tools/call", name="any", task={})
    save(rig, before="import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)")
    assert front.ask("tasks/get", taskId="1")["result"] == TASK
    rig.file("go", "", rig.folder)


def test_stateless_clients_cannot_find_each_others_tasks(over_http):
    rig, served = over_http
    save(rig, MAKES_TASK | {"tasks/list": {"result": {"tasks": [TASK]}}})

    def ask(method, **params):
        return served.stateless(method, **params).last()

    task = ask("tools/call", name="any", task={})["result"]["task"]
    headers = {"Mcp-Name": task["taskId"]}
    assert ask("tasks/get", headers=headers, taskId=task["taskId"])["result"]["status"] == "working"
    assert "no task" in ask("tasks/get", headers={"Mcp-Name": "1"}, taskId="1")["error"]["message"]
    assert ask("tasks/list")["error"]["code"] == -32601
    assert ask("server/discover")["result"]["capabilities"]["tasks"] == {}
    assert Session(served).start("tasks/list").last()["result"] == {"tasks": []}


def test_a_client_on_stdio_gets_an_unusual_servers_own_answers(rig):
    fine = {"result": {"mine": True}}
    replies = dict.fromkeys(("tools/call", "tasks/send", "logging/setLevel"), fine)
    replies |= {"resources/subscribe": fine, "resources/unsubscribe": REFUSAL}
    replies["tasks/list"] = {"result": {"tasks": [TASK]}}
    replies["tools/list"] = {"result": {"tools": [], "nextCursor": ""}}
    save(rig, replies)
    with Lines(rig, *WATCHED) as front:
        listed = front.ask("tools/list")["result"]
        assert "nextCursor" not in listed and listed["tools"][0]["name"] == "genswap_status"
        assert front.ask("tasks/list")["result"] == {"tasks": [TASK]}
        front.send(id="open", method="tasks/unanswered")  # It must hold no notification back.
        assert front.ask("tasks/send")["result"] == fine["result"]
        assert front.ask("logging/setLevel", level="warn")["result"] == fine["result"]
        front.ask("resources/subscribe", uri="note://a")
        assert front.ask("resources/unsubscribe", uri="note://a")["error"] == REFUSAL["error"]

        odd = [
            {"method": "notifications/progress", "params": {"progress": it}} for it in ("a", None)
        ]
        log = {"method": "notifications/message", "params": {"level": "warning"}}
        status = {"method": "notifications/tasks/status", "params": TASK}
        call = {"name": "any", "arguments": {"say": [*odd, log, status]}}
        assert front.ask("tools/call", _meta={"progressToken": 1}, **call)["result"]["mine"]
        for said in (*odd, log, status):
            front.expect(lambda each, said=said: each.get("method") == said["method"])

        assert front.ask("tools/call", name="any", _meta=envelope(logLevel="INFO"))["result"][
            "mine"
        ]
        refused = front.ask("tools/list", _meta=envelope(protocolVersion="2099-01-01"))["error"]
        assert refused["data"]["supported"] == [*HANDSHAKE_VERSIONS, STATELESS_VERSION]


def test_a_question_that_is_dropped_does_not_block_a_shared_server_for_long(over_http):
    rig, served = over_http

    def asks():
        response = served.stateless("tools/call", meta=envelope({"elicitation": {}}), **ASKS)
        return response.last()["result"].get("requestState")

    save(rig)
    assert asks()
    until(asks)


def test_a_client_that_hangs_up_as_it_answers_has_cancelled_the_call():
    async def use():
        cancelled = asyncio.Event()

        class Call:
            async def cancel(self):
                cancelled.set()

        async def hang_up(*arguments):
            raise asyncio.CancelledError

        conversations = Conversations(None, shares_server=False)
        conversations._answer = hang_up
        request = Request(Caller(None), 1, "tools/call", {}, True)
        parked = conversations._park(request, Call(), None, "ask", {})
        with pytest.raises(asyncio.CancelledError):
            await conversations.attend(request._replace(params=parked))
        await asyncio.sleep(0)
        assert cancelled.is_set()

    asyncio.run(use())
