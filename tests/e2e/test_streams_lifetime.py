"""Streams and a generator's jobs across swaps, stops and kills."""

import itertools

import pytest
from rig import alive, until, version

import genswap

APP = """
import itertools

@plugin.tool
def endless(ctx: Context):
    try: yield from ([version(), n] for n in itertools.count())
    finally: note(f"finally {ctx.reason}")

@plugin.tool
def late(ctx: Context):
    yield version()
    gate("go", ctx.sleep)
    yield from ctx.stream("app.version")

@plugin.tool
def pages(ctx: Context, then: str = "wait"):
    for page in range(ctx.restored or 0, 3):
        yield [page, ctx.attempt]
        if page == ctx.attempt:  # So each attempt but the third stops one page further on.
            note(f"page {page}")
            if then == "abort": raise Abort()
            if then == "crash": os._exit(1)
            gate("go", ctx.sleep)
        ctx.checkpoint(page + 1)

@plugin.tool
def saves_last(ctx: Context):
    if not ctx.restored:
        yield "kept"
        ctx.checkpoint(True)
        note("saved")
        gate("go", ctx.sleep)

@plugin.cleanup
def down(ctx: Context): note(f"cleanup {ctx.reason}")
"""
PAGES = [[0, 1], [1, 2], [2, 3]]


def rest_of(stream, error):
    """The numbers that come after the first, which must have no gap, and then `error`."""
    numbers = []
    with pytest.raises(error) as caught:
        numbers.extend(number for _, number in stream)
    assert numbers == list(range(1, len(numbers) + 1))
    return caught.value


def test_a_stream_ends_in_the_generation_in_which_it_began(rig):
    client = rig.serve(app=version(1, APP))
    endless, late, old = client.stream("app.endless"), client.stream("app.late"), rig.pid("app")
    assert (next(endless), next(late)) == ([1, 0], 1)
    rig.deploy(app=version(2, APP))
    assert (client.call("app.version"), client.status().draining[0].in_flight) == (2, 2)
    rig.open("go")
    assert list(late) == [1]
    assert list(itertools.islice(endless, 3000)) == [[1, n] for n in range(1, 3001)]
    endless.close()
    until(lambda: not alive(old))
    assert rig.notes() == ["finally user", "cleanup swap"]


@pytest.mark.parametrize("threads", [1, 16])
def test_retire_after_interrupts_a_stalled_stream(rig, threads):
    rig.config(f"retire_after = 0.1\n[plugins.app]\nthreads = {threads}")
    stream = rig.serve(app=version(1, APP)).stream("app.endless")
    next(stream)
    rig.deploy(app=version(2, APP))
    rig.noted("cleanup swap")
    rest_of(stream, genswap.CallInterruptedError)
    assert rig.notes() == ["finally swap", "cleanup swap"]


def test_a_stalled_stream_outlasts_a_handover_that_it_makes_fail(rig):
    rig.config("handover_timeout = 0.2\n[plugins.app]\nexclusive = true")
    client = rig.serve(app=version(1, APP))
    stream = client.stream("app.endless")
    next(stream)
    with pytest.raises(genswap.DeployFailedError, match="endless was still running"):
        rig.deploy(app=version(2, APP))
    assert list(itertools.islice(stream, 3000)) == [[1, n] for n in range(1, 3001)]


@pytest.mark.parametrize("threads", [1, 16])
def test_a_stop_interrupts_a_stalled_stream_and_lets_it_unwind(rig, threads):
    rig.config(f"[plugins.app]\nthreads = {threads}")
    stream = rig.serve(app=version(1, APP)).stream("app.endless")
    next(stream)
    rig.stop()
    rest_of(stream, genswap.CallInterruptedError)
    assert rig.notes() == ["finally shutdown", "cleanup shutdown"]


def test_a_kill_of_the_supervisor_is_an_error_and_never_a_clean_end(rig):
    stream = rig.serve(app=version(1, APP)).stream("app.endless")
    next(stream)
    rig.kill()
    client = rig.start()
    rest_of(stream, genswap.SupervisorUnavailableError)
    assert client.status().streams == 0


@pytest.mark.parametrize(("then", "durable"), [("abort", False), ("abort", True), ("crash", True)])
def test_a_retry_adds_to_the_items_up_to_the_checkpoint(rig, then, durable):
    client = rig.serve(app=version(1, APP))
    assert client.start("app.pages", {"then": then}, durable=durable).result() == PAGES


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_a_job_keeps_its_items_across_restarts(rig, end):
    job = rig.serve(app=version(1, APP)).start("app.pages", durable=True)
    for page in (1, 2):
        rig.noted(f"page {page}")
        getattr(rig, end)()
        rig.start()
    assert job.result() == PAGES
    rig.kill()
    assert rig.start().job(job.id).result() == PAGES


def test_a_job_whose_last_attempt_yields_nothing_gives_what_was_saved(rig):
    job = rig.serve(app=version(1, APP)).start("app.saves_last", durable=True)
    rig.noted("saved")
    rig.kill()
    rig.start()
    assert job.result() == ["kept"]


def test_saved_items_are_those_that_passed_the_gate_and_pass_it_only_once(rig):
    marks = '@plugin.hook("after_call")\ndef mark(call): return [*call["result"], "seen"]'
    job = rig.serve(app=version(1, APP), guard=marks).start("app.pages", durable=True)
    rig.noted("page 1")
    rig.kill()
    rig.open("go")
    rig.start()
    assert job.result() == [[0, 1, "seen"], [1, 2, "seen"], [2, 2, "seen"]]


def test_a_job_takes_its_items_into_the_next_generation(rig):
    rig.config("retire_after = 0")
    job = rig.serve(app=version(1, APP)).start("app.pages", durable=True)
    for page in (1, 2):
        rig.noted(f"page {page}")
        rig.deploy(app=version(1 + page, APP))
    assert job.result() == PAGES
