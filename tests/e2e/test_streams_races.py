"""Streams and turns that are under way while something else takes their ground away."""

import pytest
from rig import version

import genswap

REDACT = '@plugin.hook("after_call")\ndef redact(value): return "[redacted]"\n'
SECRETS = """
@plugin.tool
def talk(): yield "secret"; gate("go"); yield "secret"
@plugin.tool
def slow(): note("began"); gate("go"); return "secret"
"""
READERS = """
@plugin.tool
def quiet(ctx: Context): ctx.sleep(600); yield 1

@plugin.tool
async def closed_by_a_task(ctx: AsyncContext):
    items = ctx.stream("app.quiet")
    reading = asyncio.create_task(anext(items))
    await asyncio.sleep(0)  # This lets the task begin to wait.
    await items.aclose()
    await reading

@plugin.tool
async def read_by_two(ctx: AsyncContext):
    items = ctx.stream("app.quiet")
    return await asyncio.gather(anext(items), anext(items))
"""


@pytest.fixture
def gated(rig):
    rig.config("[plugins.bot]\nexclusive = true\n")
    return rig.serve(bot=REDACT + version(1), app=SECRETS)


def test_a_stream_ends_when_its_gate_moves_out_of_an_exclusive_plugin(rig, gated):
    items = gated.stream("app.talk")
    assert next(items) == "[redacted]"
    rig.deploy(bot=version(2), guard=REDACT)
    rig.open("go")
    with pytest.raises(genswap.CallInterruptedError, match="after_call"):
        next(items)


@pytest.mark.parametrize(("gate", "item"), [(REDACT, "[redacted]"), ("", "secret")])
def test_a_stream_goes_on_if_that_gate_stays_or_is_dropped_for_all(rig, gated, gate, item):
    items = gated.stream("app.talk")
    next(items)
    rig.deploy(bot=gate + version(2))
    rig.open("go")
    assert list(items) == [item]


def test_a_held_call_gives_no_result_once_its_gate_has_been_handed_over(rig, gated):
    with gated.hold() as turn:
        call = turn.start("app.slow")
        rig.noted("began")
        rig.deploy(bot=version(2, "@plugin.tool\ndef new(): pass"))
        rig.open("go")
        with pytest.raises(genswap.PluginBundleStaleError) as caught:
            call.result()
        assert caught.value.details["ran"]
        assert "bot.new" not in [tool.name for tool in turn.tools()]


def test_closing_a_nested_stream_wakes_the_task_that_waits_for_it(rig):
    with pytest.raises(genswap.CallCancelledError, match="closed before its end"):
        rig.serve(app=READERS).call("app.closed_by_a_task", timeout=30)


def test_a_second_reader_of_a_nested_stream_is_refused(rig):
    with pytest.raises(genswap.PluginError, match="one reader at a time"):
        rig.serve(app=READERS).call("app.read_by_two", timeout=30)
