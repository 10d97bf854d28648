"""A reader that is slow or has stopped: it holds back its own generator, and nothing else."""

import asyncio
import itertools
import uuid

import psutil
import pytest
from raw import Raw
from rig import until, version

import genswap
from genswap import AsyncClient, Client

APP = """
import itertools
made = {}

def make(tag, size):
    for made[tag] in itertools.count(1): yield [made[tag], b"x" * size]

@plugin.tool
def endless(tag: str = "", size: int = 0): yield from make(tag, size)

@plugin.tool
async def endless_coroutine(tag: str = "", size: int = 0):
    for each in make(tag, size): yield each

@plugin.tool
def relay(tag: str, size: int, ctx: Context):
    with ctx.stream("app.endless", {"tag": tag, "size": size}) as items:
        yield next(items)
        ctx.sleep(600)

@plugin.tool
def count(tag: str): return made.get(tag, 0)

@plugin.tool(timeout=2, stall_timeout=2)
def hasty(): yield from range(3000)

@plugin.tool(timeout=2, stall_timeout=2)
def hasty_relay(ctx: Context): yield from ctx.stream("app.hasty")

@plugin.tool(stall_timeout=1, retries=0)
def steady(ctx: Context):
    for each in range(30):
        ctx.sleep(0.05)
        yield each

@plugin.tool
def occupies(seconds: float, tag: str = ""):
    note(tag)
    time.sleep(seconds)

running = []
@plugin.tool
def crowded():
    yield from range(1100)
    running.append(1)
    time.sleep(0.1)
    crowd = len(running)
    running.pop()
    yield crowd
"""
MIB = 2**20


@pytest.fixture(scope="module")
def served(shared_rig):
    shared_rig.config("[plugins.lone]\nthreads = 1\n[plugins.pair]\nthreads = 2")
    shared_rig.serve(app=version(1, APP), lone=version(1, APP), pair=version(1, APP))
    return shared_rig


@pytest.fixture
def tag():
    return uuid.uuid4().hex


def made_in_the_end(rig, tag, plugin="app"):
    """How many items the generator has made, once fifty calls in a row have seen no more."""

    def settled():
        counts = {rig.client.call(f"{plugin}.count", {"tag": tag}) for _ in range(50)}
        return len(counts) == 1 and counts.pop()

    return until(settled, "the generator waits")


def numbers(stream, count):
    return [number for number, _ in itertools.islice(stream, count)]


@pytest.mark.parametrize("tool", ["app.endless", "app.endless_coroutine", "lone.endless"])
@pytest.mark.parametrize(("size", "most"), [(0, 1024), (MIB - 100, 16), (20 * MIB, 1)])
def test_a_generator_is_at_most_1024_items_or_16_mib_ahead(served, tool, size, most, tag):
    taken = 0
    with served.client.stream(tool, {"tag": tag, "size": size}) as items:
        for more in (0, 1, most, most // 3):
            assert numbers(items, more) == list(range(taken + 1, taken + more + 1))
            taken += more
            assert made_in_the_end(served, tag, tool.partition(".")[0]) <= taken + most


@pytest.mark.parametrize(("size", "most"), [(0, 1024), (MIB - 100, 16)])
def test_a_handler_that_stops_reading_holds_its_nested_stream_back(served, size, most, tag):
    with served.client.stream("app.relay", {"tag": tag, "size": size}) as items:
        next(items)
        assert made_in_the_end(served, tag) <= 1 + most


def test_an_async_client_that_reads_its_socket_still_holds_the_generator_back(served, tag):
    async def main():
        async with AsyncClient(served.state) as client:
            items = client.stream("app.endless", {"tag": tag})
            await anext(items)
            assert await asyncio.to_thread(made_in_the_end, served, tag) <= 1 + 1024

    asyncio.run(main())


@pytest.mark.parametrize("size", [100, 30_000, MIB])
def test_a_raw_reader_that_never_reads_costs_bounded_memory_and_loses_nothing(rig, size):
    rig.serve(app=APP)
    memory = psutil.Process(rig.process.pid).memory_info
    before = memory().rss
    # ZeroMQ reads ahead for its user, by default up to 1,000 messages.
    with Raw(rig.state, rcvhwm=1) as raw:
        raw.send("call", {"tag": "raw", "size": size}, name="app.endless", stream=True)
        made = made_in_the_end(rig, "raw")
        assert made * size <= 32 * MIB and memory().rss - before < 64 * MIB
        for number in range(1, 2 * made):
            assert raw.receive()[1]["value"][0] == number


@pytest.mark.parametrize("plugin", ["lone", "pair"])
@pytest.mark.parametrize("tool", ["endless", "endless_coroutine"])
def test_more_stalled_readers_than_threads_hold_up_no_call_of_that_plugin(served, plugin, tool):
    with Client(served.state) as client:
        stalled = [client.stream(f"{plugin}.{tool}", {"tag": str(n)}) for n in range(6)]
        assert [numbers(each, 1) for each in stalled] == [[1]] * 6
        assert client.call(f"{plugin}.version") == 1
        assert list(client.stream(f"{plugin}.hasty")) == list(range(3000))
        assert [numbers(each, 2000) for each in stalled] == [list(range(2, 2002))] * 6


def test_stalled_streams_of_large_items_get_their_client_no_refusal(served, tag):
    with Client(served.state) as client:
        tags = [f"{tag}{n}" for n in range(6)]
        stalled = [client.stream("app.endless", {"tag": each, "size": 16_000}) for each in tags]
        for each in tags:
            made_in_the_end(served, each)
        assert client.call("app.version") == 1
        assert [numbers(each, 1100) for each in stalled] == [list(range(1, 1101))] * 6


def test_the_wait_for_a_reader_counts_against_no_time_out_of_the_tool(served):
    client = served.client
    streams = [client.stream(tool) for tool in ("app.hasty", "lone.hasty", "app.hasty_relay")]
    assert [next(each) for each in streams] == [0, 0, 0]
    client.call("app.occupies", {"seconds": 2.2})
    assert [list(each) for each in streams] == [list(range(1, 3000))] * 3


def test_the_wait_for_the_only_thread_counts_against_no_time_out_either(served, tag):
    items = served.client.stream("lone.hasty")
    next(items)
    served.client.start("lone.occupies", {"seconds": 2.5, "tag": tag})
    served.noted(tag)
    assert list(items) == list(range(1, 3000))


def test_a_stream_that_is_closed_while_the_only_thread_is_busy_costs_no_worker(served, tag):
    with served.client.stream("lone.endless") as items:
        next(items)
        # This is longer than a handler may take to heed a stop.
        busy = served.client.start("lone.occupies", {"seconds": 5.5, "tag": tag})
        served.noted(tag)
    busy.result()
    assert served.log("worker_replaced") == []


def test_generators_that_have_waited_still_run_only_as_many_at_once_as_there_are_threads(served):
    streams = [served.client.stream("pair.crowded") for _ in range(6)]
    for each in streams:
        next(each)
    *_, crowds = zip(*streams, strict=True)
    assert max(crowds) <= 2


def test_each_item_resets_the_stall_timer(served):
    assert served.client.call("app.steady") == list(range(30))


def test_the_callers_time_out_does_end_a_stalled_stream(served):
    items, seen = served.client.stream("app.endless", timeout=0.5), []
    until(lambda: served.client.status().streams == 0)
    with pytest.raises(genswap.CallTimeoutError):
        seen.extend(number for number, _ in items)
    assert seen == list(range(1, len(seen) + 1))
