"""Streams: what a generator's reader gets, by each way of reading it."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from raw import Raw
from rig import PRELUDE, until, version

import genswap
from genswap import AsyncClient, Client

COUNTS = """
import contextvars, functools, threading
from collections.abc import AsyncIterator, Generator, Iterator
from dataclasses import dataclass

@plugin.tool
def plain(n: int) -> Iterator[int]: yield from range(n)

@plugin.tool
async def coroutine(n: int) -> AsyncIterator[int]:
    for each in range(n): yield each

def hands_back(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs): return function(*args, **kwargs)
    return wrapper

def passes_on(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        async for each in function(*args, **kwargs): yield each
    return wrapper

@plugin.tool
@hands_back
def wrapped(n: int, ctx: Context) -> Iterator[int]:
    ctx.sleep(0)
    yield from range(n)

@plugin.tool
@hands_back
async def wrapped_coroutine(n: int, ctx: AsyncContext) -> AsyncIterator[int]:
    await ctx.sleep(0)
    for each in range(n): yield each

@plugin.tool
@passes_on
async def relayed(n: int) -> AsyncIterator[int]:
    for each in range(n): yield each

@plugin.tool
def expression(n: int) -> Iterator[int]: return (each for each in range(n))

@plugin.tool
def echo(items: list): yield from items

@plugin.tool
def single(value): return value

@plugin.tool
def reuses():
    row = []
    for each in range(100):
        row.append(each)
        yield row

@dataclass
class Token:
    text: str

@plugin.tool
def tokens() -> Generator[Token, None, str]:
    yield Token("a")
    return "dropped"

@plugin.tool
def waits():
    yield "first"
    gate("go")
    yield "second"

@plugin.tool
def chatty(n: int, ctx: Context):
    for each in range(n):
        ctx.progress(f"before {each}")
        yield each
    ctx.ask("More?")
    yield "allowed"

@plugin.tool
def whose(ctx: Context): yield ctx.session

mine = contextvars.ContextVar("mine")
@plugin.tool
def keeps(tag: int):
    mine.set(tag)
    thread = threading.get_ident()
    for _ in range(3000): yield [mine.get(), thread == threading.get_ident()]
"""
KINDS = ["plain", "coroutine", "wrapped", "wrapped_coroutine", "relayed", "expression"]
MANY = 3000  # The generator must wait for its reader several times.


@pytest.fixture(scope="module")
def served(shared_rig):
    shared_rig.config("[plugins.lone]\nthreads = 1")
    shared_rig.serve(app=COUNTS, lone=COUNTS)
    return shared_rig


@pytest.fixture
def client(served):
    return served.client


@pytest.mark.parametrize("plugin", ["app", "lone"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_generator_gives_every_item_in_order(client, plugin, kind):
    for n in (0, 1, MANY):
        assert list(client.stream(f"{plugin}.{kind}", {"n": n})) == list(range(n))
        assert client.call(f"{plugin}.{kind}", {"n": n}) == list(range(n))


def test_an_item_arrives_while_the_generator_is_still_at_work(served):
    with served.client.stream("app.waits") as items:
        assert next(items) == "first"
        served.open("go")
        assert list(items) == ["second"]
        assert list(items) == []


def test_an_item_may_be_any_value(client):
    items = [None, False, 0, "", b"\xff", [], {1: [2.5]}, datetime.now(UTC), "x" * 300_000, None]
    assert list(client.stream("app.echo", {"items": items})) == items
    assert list(client.stream("app.tokens")) == client.call("app.tokens") == [{"text": "a"}]


def test_an_item_is_sent_as_it_was_when_it_was_yielded(client):
    assert [len(row) for row in client.stream("app.reuses")] == list(range(1, 101))


@pytest.mark.parametrize("value", [None, [1, 2], "text"])
def test_a_plain_tool_gives_its_result_as_the_one_item(client, value):
    assert list(client.stream("app.single", {"value": value})) == [value]


def test_start_and_a_job_give_the_list(client):
    for durable in (False, True):
        assert client.start("app.plain", {"n": MANY}, durable=durable).result() == [*range(MANY)]


def test_a_refusal_is_raised_by_the_first_read(served):
    for client, tool, args, error in (
        (served.client, "app.nope", {}, genswap.NotFoundError),
        (served.client, "app.plain", {"n": "many"}, genswap.InvalidArgumentsError),
        (Client(served.state, generation="0"), "app.plain", {}, genswap.PluginBundleStaleError),
    ):
        with client.stream(tool, args) as items, pytest.raises(error):
            next(items)
    assert served.client.status().streams == 0


@pytest.mark.parametrize("kind", ["plain", "coroutine", "relayed", "expression"])
def test_the_output_schema_is_that_of_the_list(client, kind):
    schemas = {tool.name: tool.output_schema for tool in client.tools()}
    schema = schemas[f"app.{kind}"]
    assert schema and (schema["type"], schema["items"]) == ("array", {"type": "integer"})


def test_a_plain_wrapper_has_no_schema_since_it_might_join_the_items(client):
    schemas = {tool.name: tool.output_schema for tool in client.tools()}
    assert schemas["app.wrapped"] is schemas["app.wrapped_coroutine"] is None


def test_progress_and_asks_keep_their_places_among_the_items(client):
    seen = []

    def allow(question):
        seen.append(question)
        return True

    for item in client.stream("app.chatty", {"n": 200}, on_progress=seen.append, on_ask=allow):
        seen.append(item)
    expected = [each for n in range(200) for each in (f"before {n}", n)]
    assert seen == [*expected, "More?", "allowed"]


@pytest.mark.parametrize("on_ask", [None, lambda _: False], ids=["nobody to ask", "a no"])
def test_a_decline_comes_after_the_items_before_it(client, on_ask):
    seen = []
    with pytest.raises(genswap.DeclinedError):
        seen.extend(client.stream("app.chatty", {"n": 50}, on_ask=on_ask))
    assert seen == list(range(50))


def test_a_session_streams_under_its_id(client):
    session = client.open_session()
    assert list(session.stream("app.whose")) == [session.id]
    session.end()


@pytest.mark.parametrize("plugin", ["app", "lone"])
def test_a_generator_keeps_its_thread_and_context_across_its_waits(client, plugin):
    streams = [client.stream(f"{plugin}.keeps", {"tag": tag}) for tag in range(3)]
    assert list(zip(*streams, strict=True)) == [([0, True], [1, True], [2, True])] * 3000


def test_an_async_client_reads_many_streams_at_once(served):
    async def read(caller, kind):
        async with caller.stream(f"app.{kind}", {"n": MANY}) as items:
            return [item async for item in items]

    async def main():
        async with AsyncClient(served.state) as client:
            session = await client.open_session()
            reads = [read(caller, kind) for caller in (client, session) for kind in KINDS]
            assert await asyncio.gather(*reads) == [list(range(MANY))] * len(reads)
            await session.end()

    asyncio.run(main())


def test_an_async_client_awaits_its_callbacks_in_order(served):
    seen = []

    async def hear(value):
        await asyncio.sleep(0)
        seen.append(value)
        return True

    async def main():
        async with AsyncClient(served.state) as client:
            async for item in client.stream("app.chatty", {"n": 2}, on_progress=hear, on_ask=hear):
                seen.append(item)

    asyncio.run(main())
    assert seen == ["before 0", 0, "before 1", 1, "More?", "allowed"]


def test_many_threads_share_one_client(client):
    def read(index):
        tool = f"{('app', 'lone')[index % 2]}.{KINDS[index % 5]}"
        return list(client.stream(tool, {"n": MANY + index})) == list(range(MANY + index))

    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(read, range(24)))


def test_the_wire_has_an_event_for_each_item_and_needs_no_acknowledgement(served):
    with Raw(served.state) as raw:
        raw.send("call", {"n": MANY}, name="app.plain", stream=True)
        for n in range(MANY):
            header, event = raw.receive()
            assert (header["id"], header["event"]) == ("1", True)
            assert event == {"kind": "item", "value": n}
        header, result = raw.receive()
        assert (header["ok"], header.get("event", False), result) == (True, False, None)
        assert raw.ask("call", {"n": 2}, name="app.plain")[1] == [0, 1]


@pytest.mark.parametrize(
    ("op", "more"), [("call", {"durable": True}), ("transform", {}), ("emit", {})]
)
def test_only_a_plain_call_can_be_a_stream(served, op, more):
    with Raw(served.state) as raw:
        header, _ = raw.ask(op, {"n": 1}, name="app.plain", stream=True, **more)
    assert header["error"]["code"] == "BAD_REQUEST" and "`stream`" in header["error"]["message"]


FORKER = """
import os, genswap
client = genswap.Client("state")
inherited = client.stream("app.plain", {"n": 5000})
first = next(inherited)
if os.fork() == 0:
    try: list(inherited)
    except genswap.BadRequestError as error: print("fork" in error.message)
    del inherited
    print(sum(1 for _ in client.stream("app.plain", {"n": 2000})), flush=True)
    os._exit(0)
os.wait()
print([first, *inherited] == list(range(5000)))
"""


def test_a_fork_of_the_reader_leaves_the_parents_stream_alone(served):
    said = subprocess.check_output([sys.executable, "-c", FORKER], cwd=served.folder, timeout=60)
    assert said.split() == [b"True", b"2000", b"True"]


def test_a_fork_of_the_generator_adds_no_items(rig):
    source = """
    @plugin.tool
    def forks():
        yield "before"
        if pid := os.fork(): os.waitpid(pid, 0)
        yield "after"
    """
    assert list(rig.serve(app=source).stream("app.forks")) == ["before", "after"]


@pytest.mark.parametrize("threads", [1, 16])
def test_generators_work_in_a_worker_that_gevent_has_patched(rig, threads):
    rig.config(f"[plugins.app]\nthreads = {threads}")
    rig.file("app.py", "from gevent import monkey\nmonkey.patch_all()\n" + PRELUDE + COUNTS)
    client = rig.start()
    streams = [client.stream(f"app.{kind}", {"n": MANY}) for kind in KINDS]
    assert list(zip(*streams, strict=True)) == [(n,) * len(KINDS) for n in range(MANY)]


def test_a_remote_key_that_may_only_call_can_stream_and_leave(rig):
    rig.cli("keygen", "keys", "--client", "app", "--role", "call", state=False)
    rig.plugin("app", COUNTS)
    rig.start("--listen", "tcp://127.0.0.1:*", "--keys", "keys")
    endpoint = rig.logged("listening")["endpoint"]
    with Client(endpoint, key=rig.folder / "keys/app.key_secret") as remote:
        assert list(remote.stream("app.plain", {"n": MANY})) == list(range(MANY))
        with remote.stream("app.plain", {"n": 10**9}) as items:
            assert (next(items), rig.client.status().streams) == (0, 1)
        until(lambda: rig.client.status().streams == 0)


@pytest.mark.parametrize("decorator", ["hook('prompt')", "cleanup"])
def test_a_hook_or_a_cleanup_cannot_be_a_generator(served, tmp_path, decorator):
    served.plugin("bad", f"@plugin.{decorator}\ndef odd(value=None): yield 1", tmp_path)
    with pytest.raises(genswap.DeployFailedError, match="odd is a generator"):
        served.client.deploy(tmp_path)


def test_a_plain_wrapper_that_collects_an_async_generator_gives_it_a_plain_context(rig):
    source = """
    import functools
    def collected(function):
        @functools.wraps(function)
        def wrapper(**arguments):
            async def collect(): return [item async for item in function(**arguments)]
            return asyncio.run(collect())
        return wrapper
    @plugin.tool
    @collected
    async def relay(ctx): yield ctx.call("app.version")
    """
    assert rig.serve(app=version(1, source)).call("app.relay") == [1]


def test_a_paced_stream_that_could_never_be_acknowledged_is_refused(served):
    with Raw(served.state) as raw:
        header, _ = raw.ask("call", {"n": 1}, name="app.plain", stream=True, paced=True)
    assert header["error"]["code"] == "BAD_REQUEST" and "call_id" in header["error"]["message"]
