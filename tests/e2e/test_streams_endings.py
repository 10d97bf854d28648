"""How a stream ends before its time: its reader leaves, or its generator fails."""

import asyncio
import contextlib
import itertools
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from raw import Raw
from rig import until

import genswap
from genswap import AsyncClient, Client

APP = """
import itertools

@plugin.tool
def endless(tag: str, ctx: Context):
    try: yield from itertools.count()
    finally: note(f"{tag} {ctx.reason}")

@plugin.tool
async def endless_coroutine(tag: str, ctx: AsyncContext):
    try:
        for each in itertools.count(): yield each
    finally:
        await asyncio.sleep(0)
        note(f"{tag} {ctx.reason}")

@plugin.tool
async def computes(tag: str):
    try:
        while True:
            time.sleep(0.002)
            yield 0
    finally:
        await asyncio.sleep(0.01)
        note(tag)

@plugin.tool
def sleepy(tag: str, ctx: Context):
    try:
        yield 0
        ctx.sleep(600)
    finally: note(f"{tag} {ctx.reason}")

@plugin.tool
async def sleepy_coroutine(tag: str, ctx: AsyncContext):
    try:
        yield 0
        await asyncio.sleep(600)
    finally: note(f"{tag} {ctx.reason}")

@plugin.tool
def reports(tag: str, ctx: Context):
    ctx.progress("begun")
    yield from endless(tag, ctx)

@plugin.tool
def fails(n: int):
    yield from range(n)
    raise ValueError("out of tokens")

@plugin.tool
async def fails_coroutine(n: int):
    for each in range(n): yield each
    raise ValueError("out of tokens")

@plugin.tool
def aborts(n: int, ctx: Context):
    yield from ([ctx.attempt, each] for each in range(n))
    if ctx.attempt == 1: raise Abort("dropped")
    yield "done"

@plugin.tool(stall_timeout=0.5)
def stalls(ctx: Context):
    yield ctx.attempt
    ctx.sleep(600)

@plugin.tool(timeout=0.5)
def overruns(ctx: Context):
    yield 0
    ctx.sleep(600)

@plugin.tool(retry_on_crash=True)
def crashes(n: int, ctx: Context):
    yield from ([ctx.attempt, each] for each in range(n))
    if ctx.attempt == 1:
        gate("go")
        os._exit(7)
    yield "done"

@plugin.tool
def unsendable(what: str, tag: str):
    try:
        yield 0
        yield object() if what == "object" else b"x" * (64 * 2**20 + 1)
        yield 1
    finally: note(tag)

@plugin.tool
def heavy(n: int):
    for _ in range(n): yield b"x" * 2**20
"""
WAITING = ["endless", "endless_coroutine", "sleepy", "sleepy_coroutine"]


@pytest.fixture(scope="module")
def served(shared_rig):
    shared_rig.config("[plugins.lone]\nthreads = 1")
    shared_rig.serve(app=APP, lone=APP)
    return shared_rig


@pytest.fixture
def tag():
    return uuid.uuid4().hex


def until_failure(stream, error):
    """The items that came, and the error that followed them."""
    items = []
    with pytest.raises(error) as caught:
        items.extend(stream)
    return items, caught.value


@pytest.mark.parametrize("plugin", ["app", "lone"])
@pytest.mark.parametrize("tool", WAITING)
def test_leaving_the_with_block_runs_the_generators_finally(served, plugin, tool, tag):
    with served.client.stream(f"{plugin}.{tool}", {"tag": tag}) as items:
        assert next(items) == 0
    served.noted(f"{tag} user")
    assert list(items) == [] and served.client.status().streams == 0


def test_an_await_in_the_finally_is_not_cut_short(served, tag):
    with served.client.stream("app.computes", {"tag": tag}) as items:
        assert (next(items), next(items)) == (0, 0)
    served.noted(tag)


def test_a_break_out_of_a_plain_for_cancels_with_no_further_use_of_the_client(served, tag):
    for _ in served.client.stream("app.endless", {"tag": tag}):
        break
    served.noted(f"{tag} user")


def test_a_stream_that_is_dropped_unread_is_cancelled(served, tag):
    with Client(served.state) as client:
        items = client.stream("app.endless", {"tag": tag})
        until(lambda: served.client.status().streams == 1)
        del items
        until(lambda: served.client.status().streams == 0)


def test_a_failing_callback_cancels_the_stream(served, tag):
    items = served.client.stream("app.reports", {"tag": tag}, on_progress=lambda _: 1 / 0)
    until_failure(items, ZeroDivisionError)
    until(lambda: served.client.status().streams == 0)
    until_failure(items, genswap.CallCancelledError)


def test_closing_the_client_ends_its_streams_with_an_error(served, tag):
    with Client(served.state) as client:
        items = client.stream("app.endless", {"tag": tag})
        next(items)
    served.noted(f"{tag} disconnect")
    rest, _ = until_failure(items, genswap.GenswapError)
    assert rest == list(range(1, len(rest) + 1))


def test_another_thread_may_close_a_stream_that_is_being_waited_for(served, tag):
    items = served.client.stream("app.sleepy", {"tag": tag})
    next(items)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(list, items)
        until(waiting.running)
        served.client.status()
        items.close()
        with contextlib.suppress(genswap.CallCancelledError):
            assert waiting.result(30) == []
    served.noted(f"{tag} user")


def test_a_reader_that_exits_without_a_word_cancels_its_stream(served, tag):
    script = f"""if True:
        import os, genswap
        items = genswap.Client("state").stream("app.endless", {{"tag": {tag!r}}})
        next(items)
        os._exit(0)
    """
    subprocess.run([sys.executable, "-c", script], cwd=served.folder, check=True, timeout=60)
    served.noted(f"{tag} disconnect")


def test_a_reset_of_the_session_cancels_its_stream(served, tag):
    session = served.client.open_session()
    items = session.stream("app.sleepy", {"tag": tag})
    next(items)
    session.end("reset")
    until_failure(items, genswap.CallCancelledError)


def test_a_raw_cancel_ends_the_stream_after_an_unbroken_run_of_items(served, tag):
    with Raw(served.state) as raw:
        raw.send("call", {"tag": tag}, name="app.endless", stream=True, call_id=tag)
        assert raw.receive()[1]["value"] == 0
        raw.send("cancel", {"id": tag}, id="2")
        replies = (each for each in iter(raw.receive, None) if each[0]["id"] == "1")
        for n, (header, event) in enumerate(replies, 1):
            if not header.get("event"):
                break
            assert event["value"] == n
    assert header["error"]["code"] == "CANCELLED"
    served.noted(f"{tag} user")


async def leave_by_break(client, tool, args):
    async for _ in client.stream(tool, args):
        break


async def leave_the_block(client, tool, args):
    async with client.stream(tool, args) as items:
        await anext(items)
    return items


async def leave_by_cancel(client, tool, args):
    items = client.stream(tool, args)
    await anext(items)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(items), 0.01)
    with pytest.raises(genswap.CallCancelledError):
        await anext(items)  # It must not look as if the generator had ended.
    return items


@pytest.mark.parametrize("leave", [leave_by_break, leave_the_block, leave_by_cancel])
def test_an_async_reader_that_leaves_cancels_the_call(served, leave, tag):
    async def main():
        async with AsyncClient(served.state) as client:
            kept = await leave(client, "app.sleepy_coroutine", {"tag": tag})
            await asyncio.to_thread(served.noted, f"{tag} user")
            del kept

    asyncio.run(main())


@pytest.mark.parametrize("tool", ["app.fails", "app.fails_coroutine", "lone.fails"])
@pytest.mark.parametrize("n", [0, 1, 2500])
def test_an_error_comes_after_the_items_before_it(served, tool, n):
    items, error = until_failure(served.client.stream(tool, {"n": n}), genswap.PluginError)
    assert items == list(range(n))
    assert "out of tokens" in error.message and "raise ValueError" in error.details["traceback"]


def test_an_abort_before_the_first_item_is_retried(served):
    assert list(served.client.stream("app.aborts", {"n": 0})) == ["done"]


def test_an_abort_after_an_item_is_not_retried(served):
    items, error = until_failure(served.client.stream("app.aborts", {"n": 1}), genswap.AbortedError)
    assert (items, error.details["attempts"]) == ([[1, 0]], 1)
    assert "repeat its items" in error.message


@pytest.mark.parametrize("durable", [False, True])
def test_a_call_or_a_job_is_retried_and_gives_only_the_last_attempts_items(served, durable):
    started = served.client.start("app.aborts", {"n": 2}, durable=durable)
    assert started.result() == [[2, 0], [2, 1], "done"]


@pytest.mark.parametrize(
    ("tool", "timeout", "error"),
    [
        ("stalls", None, genswap.AbortedError),
        ("overruns", None, genswap.CallTimeoutError),
        ("overruns", 0.3, genswap.CallTimeoutError),
    ],
)
def test_a_generator_that_goes_silent_meets_its_time_outs(served, tool, timeout, error):
    items, _ = until_failure(served.client.stream(f"app.{tool}", timeout=timeout), error)
    assert len(items) <= 1


def test_a_crash_before_the_first_item_is_retried(rig):
    rig.open("go")
    assert list(rig.serve(app=APP).stream("app.crashes", {"n": 0})) == ["done"]


def test_a_crash_after_an_item_is_not_retried_and_is_logged(rig):
    stream = rig.serve(app=APP).stream("app.crashes", {"n": 100})
    assert list(itertools.islice(stream, 100)) == [[1, n] for n in range(100)]
    rig.open("go")
    rest, error = until_failure(stream, genswap.WorkerCrashedError)
    assert (rest, error.details["exit_code"]) == ([], 7)
    broken = rig.logged("stream_broken")
    assert (broken["name"], broken["items"], broken["code"]) == ("app.crashes", 100, error.code)
    assert rig.client.call("app.crashes", {"n": 1}) == [[2, 0], "done"]


@pytest.mark.parametrize(("what", "said"), [("object", "object"), ("large", "64 MiB")])
def test_an_item_that_cannot_be_sent_ends_the_stream(served, what, said, tag):
    stream = served.client.stream("app.unsendable", {"what": what, "tag": tag})
    items, error = until_failure(stream, genswap.PluginError)
    assert items == [0] and "app.unsendable yielded" in error.message and said in error.message
    served.noted(tag)


def test_a_list_past_64_mib_is_refused_and_a_stream_of_it_is_not(served):
    with pytest.raises(genswap.PluginError, match="64 MiB") as caught:
        served.client.call("app.heavy", {"n": 70})
    assert "`stream`" in caught.value.remedy
    assert sum(map(len, served.client.stream("app.heavy", {"n": 70}))) == 70 * 2**20
