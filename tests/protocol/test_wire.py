"""The raw wire, as a deploy hook in any language sees it."""

import stat
from pathlib import Path

import msgpack
import psutil
import pytest
import zmq
from raw import Raw
from rig import until, version

ECHO = "@plugin.tool\ndef echo(value): return value\n@plugin.tool\ndef big(): return b'x' * 2**20"
STATUS = msgpack.packb({"v": 1, "id": 7, "op": "status"})
CALL = msgpack.packb({"v": 1, "id": 7, "op": "call", "name": "app.echo"})


@pytest.fixture(scope="module")
def state(shared_rig):
    shared_rig.serve(app=version(1, ECHO))
    return shared_rig.state


@pytest.mark.parametrize(
    "options", [{}, {"kind": zmq.REQ}, {"kind": zmq.REQ, "req_correlate": 1, "req_relaxed": 1}]
)
def test_the_contracts_examples(state, shared_rig, options):
    with Raw(state, **options) as raw:
        header, receipt = raw.ask("deploy", {"path": str(shared_rig.bundle)}, unknown="ignored")
        live = receipt["generation"]
        assert header == {"v": 1, "id": "1", "ok": True, "generation": live}
        assert raw.ask("call", {"value": 5}, name="app.echo", id=2, generation=live) == (
            {"v": 1, "id": 2, "ok": True, "generation": live},
            5,
        )
        header, _ = raw.ask("call", name="app.version", generation="41aa")
        assert (header["ok"], header["generation"]) == (False, live)
        assert header["error"].keys() == {"code", "message", "remedy", "details"}
        assert header["error"]["details"] == {"loaded": "41aa", "deployed": live}
        status = raw.ask("status")[1]
        assert status.keys() >= {"generation", "pid", "plugins", "draining", "last_deploy"}
        assert status["plugins"]["app"].keys() >= {
            "state",
            "pid",
            "revision",
            "restarts",
            "in_flight",
        }


@pytest.mark.parametrize(
    ("frames", "code", "id"),
    [
        ([b""], "BAD_REQUEST", None),
        ([b"\xc0"], "BAD_REQUEST", None),
        ([b"\xc1"], "BAD_REQUEST", None),
        ([msgpack.packb([1, 2])], "BAD_REQUEST", None),
        ([b"\x81\xa1x" + b"\x91" * 5000 + b"\xc0"], "BAD_REQUEST", None),
        ([msgpack.packb({"v": 2, "id": 7, "op": "status"})], "BAD_REQUEST", 7),
        ([msgpack.packb({"v": 1, "id": 7, "op": "explode"})], "BAD_REQUEST", 7),
        ([msgpack.packb({"v": 1, "id": 7, "op": "call"})], "BAD_REQUEST", 7),
        ([msgpack.packb({"v": 1, "id": 7, "op": "call", "name": 5})], "BAD_REQUEST", 7),
        ([STATUS, b"\x80", b"\x80"], "BAD_REQUEST", 7),
        ([STATUS, b"\x91\x01"], "BAD_REQUEST", 7),
        ([CALL, b"\xc1"], "INVALID_ARGUMENTS", 7),
        ([CALL, b"\xdd\xff\xff\xff\xff" * 900], "INVALID_ARGUMENTS", 7),
        ([CALL, b"\x81\xa5value" + b"\x91" * 500 + b"\xc0"], "TOO_LARGE", 7),
        ([CALL, b"\x81\xa5value" + b"\x91" * 100_000 + b"\xc0"], "INVALID_ARGUMENTS", 7),
        ([CALL, b"\x81\xa5value\xd4\x05\x00"], "INVALID_ARGUMENTS", 7),
        ([CALL, bytes(65 * 2**20)], "TOO_LARGE", 7),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_odd_message_gets_a_typed_error_and_the_next_one_works(state, frames, code, id):
    with Raw(state) as raw:
        raw.socket.send_multipart(frames)
        header, _ = raw.receive()
        assert (header["error"]["code"], header["id"]) == (code, id)
        assert raw.ask("call", name="app.version")[1] == 1


@pytest.mark.parametrize(
    "payload", [{}, {"path": "relative"}, {"path": "/x", "dryrun": True}, {"path": "/\0"}]
)
def test_a_deploy_that_is_not_clear_is_refused(state, payload):
    with Raw(state) as raw:
        assert raw.ask("deploy", payload)[0]["error"]["code"] == "BAD_REQUEST"


@pytest.mark.parametrize(
    ("tool", "args", "count"), [("echo", {"value": bytes(10_000)}, 5000), ("big", {}, 2000)]
)
def test_a_client_that_does_not_read_loses_no_reply(state, shared_rig, tool, args, count):
    with Raw(state, sndhwm=0, rcvhwm=10) as raw:
        for id in range(count):
            raw.send("call", args, name=f"app.{tool}", id=id)
        for _ in range(20):
            assert shared_rig.client.call("app.version") == 1
        until(lambda: not (it := shared_rig.client.status().plugins["app"]).queued + it.in_flight)
        assert psutil.Process(shared_rig.process.pid).memory_info().rss < 600 * 2**20
        headers = [raw.receive()[0] for _ in range(count)]
    assert sorted(header["id"] for header in headers) == list(range(count))
    assert {header["error"]["code"] for header in headers if not header["ok"]} <= {"OVERLOADED"}


def test_only_the_user_can_reach_the_sockets_and_the_journal(state):
    sockets = Path((state / "endpoint").read_text().removeprefix("ipc://")).parent
    for path in (sockets, state / "journal.sqlite"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_large_payloads_arrive_whole_among_small_ones_by_every_path(rig):
    """They travel in frames of their own, and the supervisor holds them as views."""
    client = rig.serve(
        app="""
        @plugin.tool
        def echo(value): return value
        @plugin.tool
        def nested(value, ctx: Context): return ctx.call("app.echo", {"value": value})
        @plugin.tool
        def gated(value): return value
        @plugin.hook("before_call", tools="app.gated")
        def before(call): return call["args"]
        @plugin.hook("after_call", tools="app.gated")
        def after(call): return call["result"]
        @plugin.hook("same")
        def same(value): return value
        @plugin.hook("settings")
        def settings(value): return {"large": bytes(100_000)}
        """
    )
    sent = [bytes([n]) * size for n, size in enumerate([5, 2**20, 2**16, 5, 5, 2**16 - 3, 2**21])]
    for tool in ("echo", "nested", "gated"):
        for durable in (False, True):
            calls = [client.start(f"app.{tool}", {"value": each}, durable=durable) for each in sent]
            assert [call.result() for call in calls] == sent
    assert client.transform("same", sent[1]) == client.emit("same", sent[1])["app"].value == sent[1]
    assert client.settings() == {"large": bytes(100_000)}
