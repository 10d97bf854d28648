"""The op `attempt`: a job that its client stores and retries, with nothing but the wire."""

import pytest
from raw import Raw
from rig import until

TOOLS = """
@plugin.tool(retries=1)
def work(ctx: Context, name):
    if ctx.restored is None:
        ctx.checkpoint({"rows": 7})
        note(f"{name} went on")
    if not os.path.exists(name):
        raise Abort("busy", retry_after=30)
    return [ctx.attempt, ctx.restored]

@plugin.tool
def spawns(ctx: Context):
    ctx.spawn("app.child")
    gate("never", ctx.sleep)

@plugin.tool
def child(ctx: Context):
    gate("go", ctx.sleep)
"""


@pytest.fixture
def raw(rig):
    rig.serve(app=TOOLS)
    with Raw(rig.state) as raw:
        yield raw


def attempt(raw, name="app.work", **payload):
    raw.send("attempt", payload, name=name, call_id="mine", events=True)


def ending(raw):
    """The reply, and the last checkpoint before it."""
    checkpoint = None
    while True:
        header, payload = raw.receive()
        if header["id"] == "1" and not header.get("event"):
            return header, payload, checkpoint
        if header.get("event") and payload["kind"] == "checkpoint":
            checkpoint = payload["value"]


def test_the_client_keeps_the_checkpoint_and_makes_the_next_attempt(rig, raw):
    attempt(raw, args={"name": "a"})
    assert raw.receive()[1]["kind"] == "checkpoint"
    with Raw(rig.state) as other:
        assert other.ask("confirm", {"id": "mine"})[0]["ok"]  # Only its own client's counts.
        attempt(other, args={"name": "a"})
        assert other.receive()[0]["error"]["code"] == "OVERLOADED"
    assert rig.notes() == []
    raw.send("confirm", {"id": "mine"}, id="2")
    header, _, checkpoint = ending(raw)
    assert (header["error"]["code"], header["reason"]) == ("INTERRUPTED", "abort")
    assert header["error"]["details"] == {"reason": "abort", "delay": 30}

    attempt(raw, args={"name": "a"}, number=2, checkpoint=checkpoint)
    error = ending(raw)[0]["error"]
    assert (error["code"], error["details"]["attempts"]) == ("ABORTED", 2)
    rig.open("a")
    attempt(raw, args={"name": "a"}, number=5, checkpoint=checkpoint)
    assert ending(raw)[1] == [5, {"rows": 7}] and rig.notes() == ["a went on"]


def test_abandon_ends_the_attempt_and_leaves_its_child(rig, raw):
    attempt(raw, "app.spawns")
    assert raw.receive()[1]["kind"] == "checkpoint"
    raw.send("abandon", {"id": "mine"}, id="2")
    assert ending(raw)[0]["reason"] == "disconnect"
    rig.open("go")
    until(lambda: rig.client.jobs()[0].state == "completed")


def test_a_malformed_attempt_is_refused(raw):
    whole = {"name": "app.work", "call_id": "mine", "events": True}
    for payload, header in (
        ({"checkpoint": b"\xc1"}, whole),
        ({"number": 0}, whole),
        ({"name": "a"}, whole),
        ({}, {**whole, "events": False}),
        ({}, {**whole, "call_id": None}),
        ({}, {**whole, "stream": True}),
        ({}, {**whole, "durable": True}),
    ):
        assert raw.ask("attempt", payload, **header)[0]["error"]["code"] == "BAD_REQUEST"
