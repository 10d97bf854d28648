"""Streams between plugins: `ctx.stream`, and an `after_call` gate on each item."""

import os
import signal
import uuid

import pytest

import genswap

SOURCE = """
import itertools

@plugin.tool
def count(n: int, fails: bool = False):
    yield from range(n)
    if fails: raise Deny("enough")

@plugin.tool
def endless(tag: str):
    try: yield from itertools.count()
    finally: note(tag)

@plugin.tool
def single(): return [1, 2]

@plugin.tool
def aborts(n: int, ctx: Context):
    yield from range(n)
    if ctx.attempt == 1: raise Abort("dropped")
    yield "done"

@plugin.tool
def asks(ctx: Context):
    yield "before"
    yield ctx.ask("More?")
"""
READER = """
@plugin.tool
def relay(tool: str, args: dict, ctx: Context): yield from ctx.stream(tool, args)

@plugin.tool
async def relay_coroutine(tool: str, args: dict, ctx: AsyncContext):
    async with ctx.stream(tool, args) as items:
        async for each in items: yield each

@plugin.tool
def hands_back(tool: str, args: dict, ctx: Context): return ctx.stream(tool, args)

@plugin.tool
def collects(tool: str, args: dict, ctx: Context): yield from ctx.call(tool, args)

@plugin.tool
def leaves(tag: str, how: str, ctx: Context):
    if how == "break":
        for _ in ctx.stream("source.endless", {"tag": tag}): break
    else:
        with ctx.stream("source.endless", {"tag": tag}) as items: next(items)
    while tag not in open("notes").read(): ctx.sleep(0.005)

@plugin.tool
async def leaves_coroutine(tag: str, how: str, ctx: AsyncContext):
    if how == "break":
        async for _ in ctx.stream("source.endless", {"tag": tag}): break
    else:
        async with ctx.stream("source.endless", {"tag": tag}) as items: await anext(items)
    while tag not in open("notes").read(): await ctx.sleep(0.005)

kept = []
@plugin.tool
def keeps(tag: str, ctx: Context):
    kept.append(ctx.stream("source.endless", {"tag": tag}))
    return next(kept[-1])

@plugin.tool
def zips(ctx: Context):
    yield from zip(*[ctx.stream("source.count", {"n": 3000}) for _ in range(3)])
"""
GUARDED = """
@plugin.tool
def words(items: list, tag: str = ""):
    try: yield from items
    finally: note(tag)

@plugin.tool
async def words_coroutine(items: list):
    for each in items: yield each

@plugin.tool
def aborts(ctx: Context):
    yield f"secret {ctx.attempt}"
    if ctx.attempt == 1: raise Abort("dropped")

@plugin.tool
def single(): return "secret"
"""
GATE = """
@plugin.hook("after_call", tools="{}.*")
def redact(call, ctx: Context):
    item = call["result"]
    if item == "forbidden": raise Deny("not that word")
    if item == "breaks": raise ValueError("the gate broke")
    if item == "doubtful": ctx.ask("Show it?")
    if isinstance(item, str) and "secret" in item: return item.replace("secret", "***")
"""
RELAYS = ["reader.relay", "reader.relay_coroutine", "lone.relay"]


@pytest.fixture(scope="module")
def served(shared_rig):
    shared_rig.config("[plugins.lone]\nthreads = 1\n[plugins.selfish]\nthreads = 1")
    shared_rig.file("notes", "", shared_rig.folder)
    shared_rig.serve(
        source=SOURCE,
        reader=READER,
        lone=SOURCE + READER,
        guarded=GUARDED,
        guard=GATE.format("guarded"),
        selfish=GUARDED + GATE.format("selfish"),
    )
    return shared_rig


@pytest.fixture
def client(served):
    return served.client


@pytest.fixture
def tag():
    return uuid.uuid4().hex


def relayed(client, relay, tool, on_ask=None, **args):
    return client.stream(relay, {"tool": tool, "args": args}, on_ask=on_ask)


@pytest.mark.parametrize("relay", [*RELAYS, "reader.collects"])
def test_a_handler_relays_every_item_in_order(client, relay):
    for n in (0, 1, 3000):
        assert list(relayed(client, relay, "source.count", n=n)) == list(range(n))


def test_the_remedy_for_a_returned_iterator_is_yield_from(client):
    with pytest.raises(genswap.PluginError) as caught:
        next(relayed(client, "reader.hands_back", "source.count", n=2))
    assert "`yield from`" in caught.value.remedy


def test_a_handler_reads_several_streams_in_turn(client):
    assert client.call("reader.zips") == [[n] * 3 for n in range(3000)]


@pytest.mark.parametrize("relay", RELAYS)
def test_a_nested_plain_tool_gives_one_item(client, relay):
    assert list(relayed(client, relay, "source.single")) == [[1, 2]]


@pytest.mark.parametrize("relay", RELAYS)
def test_a_nested_error_follows_its_items_and_keeps_its_code(client, relay):
    seen = []
    with pytest.raises(genswap.DeniedError, match="enough"):
        seen.extend(relayed(client, relay, "source.count", n=1500, fails=True))
    assert seen == list(range(1500))
    with pytest.raises(genswap.NotFoundError):
        next(relayed(client, relay, "source.nope"))


def test_a_nested_abort_is_retried_only_before_the_first_item(client):
    assert list(relayed(client, "reader.relay", "source.aborts", n=0)) == ["done"]
    items = relayed(client, "reader.relay", "source.aborts", n=1)
    assert next(items) == 0
    with pytest.raises(genswap.AbortedError):
        next(items)


def test_a_nested_ask_reaches_the_reader(client):
    assert list(relayed(client, "reader.relay", "source.asks", lambda _: True)) == ["before", True]


@pytest.mark.parametrize("tool", ["leaves", "leaves_coroutine"])
@pytest.mark.parametrize("how", ["break", "with"])
def test_a_handler_that_leaves_cancels_the_nested_call_and_goes_on(served, tool, how, tag):
    served.client.call(f"reader.{tool}", {"tag": tag, "how": how}, timeout=30)
    assert tag in served.notes()


def test_a_nested_stream_ends_with_the_call_that_began_it(served, tag):
    assert served.client.call("reader.keeps", {"tag": tag}) == 0
    served.noted(tag)


@pytest.mark.parametrize("relay", RELAYS)
def test_a_reader_that_leaves_ends_the_whole_chain(served, relay, tag):
    with relayed(served.client, relay, "source.endless", tag=tag) as items:
        next(items)
    served.noted(tag)


def test_a_stream_from_the_only_thread_to_itself_is_a_deadlock(client):
    with pytest.raises(genswap.DeadlockError):
        next(relayed(client, "lone.relay", "lone.count", n=1))


WAYS = {
    "stream": lambda client, tool, args: client.stream(tool, args),
    "call": lambda client, tool, args: client.call(tool, args),
    "job": lambda client, tool, args: client.start(tool, args, durable=True).result(),
    "nested": lambda client, tool, args: relayed(client, "reader.relay", tool, **args),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("tool", ["guarded.words", "guarded.words_coroutine", "selfish.words"])
def test_after_call_sees_each_item_however_the_generator_is_called(client, way, tool):
    items = ["secret", None, *range(50), "a secret"]
    assert list(WAYS[way](client, tool, {"items": items})) == ["***", None, *range(50), "a ***"]
    assert list(WAYS[way](client, tool, {"items": []})) == []


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("word", "error"), [("forbidden", genswap.DeniedError), ("breaks", genswap.PluginError)]
)
def test_a_gates_failure_ends_the_call_and_nobody_sees_that_item(served, way, word, error, tag):
    seen = []
    with pytest.raises(error) as caught:
        args = {"items": ["fine", word, "later"], "tag": tag}
        seen.extend(WAYS[way](served.client, "guarded.words", args))
    assert seen == (["fine"] if way in ("stream", "nested") else [])
    assert caught.value.details["ran"] is True
    served.noted(tag)


def test_a_gate_may_ask_about_each_item(client):
    answers, seen = iter([True, False]), []
    args = {"items": ["doubtful", "fine", "doubtful", "later"]}
    with pytest.raises(genswap.DeclinedError):
        seen.extend(client.stream("guarded.words", args, on_ask=lambda _: next(answers)))
    assert seen == ["doubtful", "fine"]


@pytest.mark.parametrize("victim", ["guard", "guarded"])
def test_a_job_whose_item_awaits_the_user_survives_a_crash_of_either_worker(rig, victim):
    client = rig.serve(guarded=GUARDED, guard=GATE.format("guarded"))
    job = client.start("guarded.words", {"items": ["secret", "doubtful", 1]}, durable=True)
    ask = next(job.events())
    os.kill(rig.pid(victim), signal.SIGKILL)
    rig.logged("worker_restarted")
    job.answer(True, ask.ask_id)
    assert job.result() == ["***", "doubtful", 1]


@pytest.mark.parametrize("way", ["call", "job"])
def test_the_items_of_a_retry_pass_the_gate_too(client, way):
    assert WAYS[way](client, "guarded.aborts", {}) == ["*** 2"]


def test_the_one_item_of_a_plain_tool_passes_the_gate(client):
    assert list(client.stream("guarded.single")) == ["***"]
