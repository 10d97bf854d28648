"""Nothing that one plugin, one deploy or one client does holds up the rest."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from raw import Raw
from rig import until, version

import genswap

EXPRESSIONS = """
import pydantic
class Add(pydantic.BaseModel):
    left: "Add | Mul | Neg"
    right: "Add | Mul | Neg"
class Mul(pydantic.BaseModel):
    left: "Add | Mul | Neg"
    right: "Add | Mul | Neg"
class Neg(pydantic.BaseModel):
    left: "Add | Mul | Neg"
    right: "Add | Mul | Neg"
@plugin.tool
def evaluate(tree: Add | Mul | Neg{}): ...
"""


def test_a_tool_whose_types_contain_each_other_can_be_changed(rig):
    rig.serve(app=EXPRESSIONS.format(""))
    receipt = rig.deploy(app=EXPRESSIONS.format(", digits: int = 2"))
    assert (receipt.started, receipt.breaking) == (["app"], [])


def test_a_large_payload_passes_both_gates_whole(rig):
    hooks = """
    @plugin.hook("before_call", tools="a.*")
    def before(call): call["args"]["rows"].append({"id": 2}); return call
    @plugin.hook("after_call", tools="a.*")
    def after(call): return [len(call["args"]["rows"]), call["result"]]
    """
    client = rig.serve(a="@plugin.tool\ndef last(rows): return rows[-1]", gate=hooks)
    rows = [{"id": 1, "tags": []}] * 20_000
    assert client.call("a.last", {"rows": rows}) == [20_001, {"id": 2}]


def test_a_payload_that_cannot_be_read_passes_no_gate(rig):
    rig.serve(
        a="@plugin.tool\ndef work(): note('ran')",
        gate="@plugin.hook('before_call')\ndef it(call): note('gate')",
    )
    with Raw(rig.state) as raw:
        for payload in (b"", b"\x81", b"\x80\x80", b"\xc1", b"\xd4\x07\x00"):
            raw.send_packed("call", payload, name="a.work")
            assert raw.receive()[0]["error"]["code"] == "INVALID_ARGUMENTS", payload
    assert rig.notes() == []


def test_an_exclusive_plugin_with_an_open_ask_and_a_stuck_handler_serves_again(rig):
    source = """
    @plugin.tool
    def asks(ctx: Context): ctx.ask("Sure?")
    @plugin.tool
    def stuck(): note("stuck"); gate("never")
    """
    rig.config("drain_budget = 0.5\n[plugins.bot]\nexclusive = true\nhandover_timeout = 0.5")
    client = rig.serve(bot=version(1, source))
    old, asking, stuck = rig.pid("bot"), client.start("bot.asks"), client.start("bot.stuck")
    until(lambda: asking.info().ask)
    rig.noted("stuck")
    stuck.cancel()
    rig.logged("worker_replaced")
    assert client.call("bot.version", timeout=30) == 1
    assert rig.pid("bot") != old
    with pytest.raises(genswap.CallInterruptedError, match="had to be replaced"):
        asking.result()


def test_an_abandoned_forced_deploy_leaves_the_running_call_alone(rig):
    waits = "@plugin.tool\ndef waits(ctx): note('waiting'); gate('go', ctx.sleep); return 'done'"
    config = "[plugins.bot]\nexclusive = true\nhandover_timeout = 3"
    rig.config(config)
    client = rig.serve(bot=version(1, waits))
    running = client.start("bot.waits")
    rig.noted("waiting")
    rig.plugin("bot", version(2, waits), rig.folder / "next")
    rig.file("genswap.toml", config, rig.folder / "next")
    with Raw(rig.state) as raw, ThreadPoolExecutor() as pool:
        order = {"path": str(rig.folder / "next"), "force": True, "provisional": True}
        raw.send("deploy", order, events=True)
        while raw.receive()[1] != "handing over bot":
            pass
        mended = pool.submit(client.deploy, rig.bundle)
        assert raw.receive()[0]["error"]["code"] == "CANCELLED"
        assert not mended.result().changed
    # A later handover gives up only after the abandoned one's time-out has passed too.
    with pytest.raises(genswap.DeployFailedError, match="handover_timeout"):
        client.deploy(rig.folder / "next")
    rig.open("go")
    assert running.result() == "done"


FLOOD = "@plugin.tool\ndef flood(ctx):\n    for _ in range(3000): ctx.log.info('x' * 20_000)"


def test_a_follower_that_is_behind_loses_log_lines_but_no_event_that_it_acts_on(rig):
    client = rig.serve(app=version(1, FLOOD))
    with Raw(rig.state, rcvhwm=1) as raw:
        raw.send("events", id="log", events=True)
        raw.send("events", {"only": ["generation_live"]}, id="acts", events=True)
        assert {raw.receive()[0]["id"], raw.receive()[0]["id"]} == {"log", "acts"}
        client.call("app.flood")
        live = rig.deploy(app=version(2)).generation
        lines = 0
        while (message := raw.receive())[0]["id"] == "log":
            lines += 1
        assert (message[1]["generation"], lines < 3000) == (live, True)


def test_a_follower_that_never_reads_the_events_that_it_acts_on_is_told_so(rig):
    client = rig.serve(app=FLOOD)
    with Raw(rig.state, rcvhwm=1) as raw:
        raw.ask("events", {"only": ["plugin_log"]}, events=True)
        for _ in range(2):
            client.call("app.flood")
        while (header := raw.receive()[0]).get("event"):
            pass
        assert header["error"]["code"] == "OVERLOADED"


REPORTS = """
@plugin.tool
def report(count: int, size: int, ctx: Context):
    for number in range(count): ctx.progress([number, "x" * size])
@plugin.tool
def when_told(ctx: Context):
    gate("go", ctx.sleep); report(3000, 20_000, ctx)
"""


def read_to_reply(raw):
    """For one request: the numbers of the events that came, and how many are said to be missed."""
    numbers, missed = [], 0
    while (message := raw.receive())[0].get("event"):
        missed += message[1].get("missed", 0)
        numbers.append(message[1]["value"][0])
        assert numbers[-1] == len(numbers) - 1 + missed
    assert message[0]["ok"]
    return numbers, missed + message[0].get("missed", 0)


@pytest.mark.parametrize(("count", "size"), [(50_000, 0), (3000, 20_000)])
def test_a_late_reader_is_told_of_each_gap_and_a_quiet_call_has_none(rig, count, size):
    rig.config("[plugins.app]\nthreads = 1")
    client = rig.serve(app=REPORTS + "@plugin.tool\ndef mark(): note('done')")
    with Raw(rig.state, rcvhwm=1) as raw:
        raw.send("call", {"count": count, "size": size}, name="app.report", events=True)
        raw.send("call", {"count": 5, "size": size}, name="app.report", events=True)
        raw.send("call", name="app.mark")
        rig.noted("done")
        client.call("app.mark")
        numbers, missed = read_to_reply(raw)
        assert (len(numbers) + missed, missed > 0) == (count, size > 0)
        assert read_to_reply(raw) == ([0, 1, 2, 3, 4], 0)


def test_a_job_tells_of_the_events_that_it_has_dropped_or_no_longer_keeps(rig):
    client = rig.serve(app=REPORTS)
    job = client.start("app.when_told", durable=True)
    with Raw(rig.state, rcvhwm=1) as raw:
        raw.send("result", {"id": job.id}, events=True)
        raw.ask("ping", id="2")
        rig.open("go")
        until(lambda: job.info().state == "completed")
        numbers, missed = read_to_reply(raw)
    assert len(numbers) + missed == 3000 and missed
    first, *rest, _ = client.job(job.id).events()
    assert first.missed == first.value[0] == 2999 - len(rest)
