"""Each row of the table of how a call ends, for plain calls and for jobs."""

import asyncio
import os
import pty
import signal
import subprocess

import pytest
from commands import GENSWAP
from raw import Raw
from rig import alive, frozen, until, version

import genswap

APP = """
@plugin.tool(retries=2)
def aborts(how: str, times: int, ctx: Context):
    if ctx.attempt <= times:
        raise eval(how)
    return ctx.attempt

@plugin.tool(stall_timeout=0.3, retries=1)
def silent(ctx: Context): ctx.sleep(600)

@plugin.tool(stall_timeout=1, retries=0)
def talkative(ctx: Context):
    for step in range(30):
        ctx.progress(step); ctx.sleep(0.05)

@plugin.tool
def crashes(ctx: Context): return ctx.attempt if ctx.attempt > 1 else os._exit(3)

@plugin.tool(retry_on_crash=True)
def may_crash(ctx: Context): return crashes(ctx)

@plugin.tool
def nests(name: str, ctx: Context, args: dict = {}): return ctx.call(name, args)

@plugin.tool(timeout=0.1)
def overdue(ctx: Context): ctx.sleep(600)

@plugin.tool
def waits(ctx: Context):
    if ctx.restored is None:
        ctx.checkpoint("half")
    try:
        note("waiting")
        ctx.progress("begun")
        gate("go", ctx.sleep)
    except BaseException:
        note(f"stopped: {ctx.cancelled} {ctx.reason}")
        raise
    return [version(), ctx.attempt, ctx.restored]

@plugin.tool
async def awaits(ctx: AsyncContext):
    note("waiting")
    try:
        await asyncio.sleep(600)
    finally:
        note(f"stopped: {ctx.cancelled} {ctx.reason}")

@plugin.tool(timeout=1)
def asks(ctx: Context):
    try:
        ctx.ask("Sure?")
    except BaseException:
        return "went on regardless"
    return "allowed"

@plugin.tool
def stubborn(): note("waiting"); time.sleep(600)
"""


@pytest.fixture(params=[False, True], ids=["plain", "job"])
def durable(request):
    return request.param


@pytest.fixture
def start(rig, durable):
    rig.plugin("app", version(1, APP))

    def start(tool, **args):
        if rig.process is None:
            rig.start()
        return rig.client.start(f"app.{tool}", args, durable=durable)

    return start


def ends(call, error, state, reason):
    with pytest.raises(error) as caught:
        call.result()
    assert (call.info().state, call.info().reason) == (state, reason)
    return caught.value


def reach(call, state):
    until(lambda: call.info().state == state)


def test_an_abort_is_retried_visibly_and_then_given_up(rig, start):
    of_a_future = "sys.modules['concurrent.futures'].CancelledError"
    for how in ("Abort()", "asyncio.CancelledError", of_a_future, "ConnectionAbortedError"):
        assert start("aborts", how=how, times=1).result() == 2
    call = start("aborts", how="Abort('busy')", times=9)
    assert ends(call, genswap.AbortedError, "failed", "abort").details["attempts"] == 3
    first, second, done = call.events()
    assert (first.attempt, second.attempt, first.reason, done.kind) == (2, 3, "abort", "done")
    assert 0.1 <= first.delay < 0.2 <= second.delay < 0.4
    assert rig.logged("call_retrying", 5).keys() >= {"attempt", "delay", "reason", "plugin"}


def test_silence_is_retried_and_progress_is_not_silence(start):
    assert ends(start("silent"), genswap.AbortedError, "failed", "stall").details["attempts"] == 2
    call = start("talkative")
    call.result()
    assert [event.value for event in call.events() if event.kind == "progress"] == list(range(30))


def test_a_crash_is_retried_only_for_a_job_or_with_leave(start, durable):
    if durable:
        assert start("crashes").result() == 2
    else:
        ends(start("crashes"), genswap.WorkerCrashedError, "failed", "crash")
    assert start("may_crash").result() == 2


def test_a_call_that_the_dead_worker_never_took_uses_no_attempt(rig, start):
    start("version").result()
    pid = rig.pid("app")
    with frozen(pid):
        call = start("aborts", how="", times=0)
        reach(call, "running")
        os.kill(pid, signal.SIGKILL)
    assert (call.result(), call.info().attempt) == (1, 1)


def test_an_error_a_nested_abort_and_a_time_out_are_not_retried(start):
    failing = {
        genswap.PluginError: start("aborts", how="ValueError", times=1),
        genswap.AbortedError: start("nests", name="app.aborts", args={"how": "Abort", "times": 9}),
        genswap.CallTimeoutError: start("overdue"),
    }
    for error, call in failing.items():
        ends(call, error, "failed", "timeout" if error is genswap.CallTimeoutError else "error")
        assert call.info().attempt == 1


def test_a_cancel_works_in_every_state(rig, start):
    rig.config("[plugins.app]\nthreads = 2")
    retrying, waiting = start("aborts", how="Abort(retry_after=600)", times=1), start("asks")
    reach(retrying, "retrying")
    assert [(each.attempt, each.delay) for each in rig.client.status().retrying] == [(2, 600)]
    reach(waiting, "waiting")
    running = [start("waits"), start("nests", name="app.waits"), start("awaits")]
    rig.noted("waiting", 3)
    queued = start("stubborn")
    assert queued.info().state == "queued"
    for call in (queued, retrying, waiting, *running):
        assert call.cancel() is True
        ends(call, genswap.CallCancelledError, "cancelled", "user")
        assert call.cancel() is False
    rig.noted("stopped: True user", 3)
    start("version").result()
    assert rig.notes().count("waiting") == 3


def test_a_decline_ends_the_call_whatever_the_handler_does(start):
    call = start("nests", name="app.asks")
    ask = next(call.events())
    assert (ask.kind, ask.question, call.info().ask.ask_id) == ("ask", "Sure?", ask.ask_id)
    with pytest.raises(genswap.BadRequestError, match="open ask"):
        call.answer(True, ask_id="another")
    call.answer(False, ask_id=ask.ask_id)
    ends(call, genswap.DeclinedError, "declined", "user")
    with pytest.raises(genswap.BadRequestError, match="no open ask"):
        call.answer(True)


def test_waiting_is_free_and_results_time_out_only_stops_waiting(start):
    call = start("asks")
    with pytest.raises(TimeoutError):
        call.result(timeout=1.5)
    call.answer(True)
    assert call.result() == "allowed"


def test_a_client_that_leaves_cancels_its_calls_and_not_its_jobs(rig, start, durable):
    call = start("waits")
    rig.noted("waiting")
    rig.client.close()
    if durable:
        rig.open("go")
        assert rig.client.job(call.id).result() == [1, 1, None]
    else:
        rig.noted("stopped: True disconnect")


@pytest.mark.parametrize("cause", ["swap", "shutdown", "restart", "kill"])
def test_an_interruption_fails_a_plain_call_and_resumes_a_job(rig, start, durable, cause):
    rig.config("retire_after = 0.1\ndrain_budget = 1")
    call = start("waits")
    rig.noted("waiting")
    rig.plugin("app", version(2, APP))
    {"swap": rig.deploy, "kill": rig.kill}.get(cause, lambda: rig.stop(cause))()
    if durable:
        if cause != "swap":
            rig.start()
        rig.noted("waiting", 2)
        rig.open("go")
        assert call.result() == [2, 2, "half"]
        assert not rig.log("call_retrying")
    elif cause == "kill":
        assert ends(call, genswap.SupervisorUnavailableError, "failed", "error").details["sent"]
    else:
        assert ends(call, genswap.CallInterruptedError, "failed", cause).details["reason"] == cause


def test_a_handler_that_ignores_a_stop_costs_its_worker_and_not_its_neighbours(rig, start):
    neighbour, stubborn = start("waits"), start("stubborn")
    rig.noted("waiting", 2)
    old = rig.pid("app")
    stubborn.cancel()
    until(lambda: rig.pid("app") not in (old, None))
    assert alive(old) and "ignored a stop" in rig.logged("worker_replaced")["reason"]
    rig.open("go")
    assert neighbour.result() == [1, 1, None]
    until(lambda: not alive(old))


@pytest.mark.parametrize("threads", [1, 2])
def test_stuck_handlers_block_no_later_call_and_an_expired_one_never_runs(rig, threads):
    rig.config(f"[plugins.app]\nthreads = {threads}")
    client = rig.serve(app=version(1, APP))
    stuck = [client.start("app.stubborn") for _ in range(threads)]
    rig.noted("waiting", threads)
    with pytest.raises(genswap.CallTimeoutError):
        client.call("app.stubborn", timeout=0.05)
    for call in stuck:
        call.cancel()
    assert client.call("app.version") == 1
    assert rig.notes() == ["waiting"] * threads


def test_callbacks_and_an_ask_with_nobody_to_answer(rig):
    client, seen = rig.serve(app=version(1, APP)), []
    client.call("app.nests", {"name": "app.talkative"}, on_progress=seen.append)
    assert seen == list(range(30))
    assert client.call("app.asks", on_ask=lambda question: question == "Sure?") == "allowed"
    for options in ({}, {"on_progress": print}, {"on_ask": lambda question: False}):
        with pytest.raises(genswap.DeclinedError):
            client.call("app.asks", **options)
    with Raw(rig.state) as raw:
        assert raw.ask("call", name="app.asks")[0]["error"]["code"] == "DECLINED"


def test_the_async_client_follows_answers_and_cancels(rig):
    rig.serve(app=version(1, APP))

    async def allow(question):
        return True

    async def use():
        async with genswap.AsyncClient(rig.state) as client:
            assert await client.call("app.asks", on_ask=allow) == "allowed"
            job = await client.job((await client.start("app.asks", durable=True)).id)
            async for event in job.events():
                if event.kind == "ask":
                    await job.answer(True)
            assert (await job.result(), (await job.info()).state) == ("allowed", "completed")
            task = asyncio.ensure_future(client.call("app.awaits"))
            await asyncio.to_thread(rig.noted, "waiting")
            task.cancel()
            await asyncio.to_thread(rig.noted, "stopped: True user")

    asyncio.run(use())


def test_the_command_puts_asks_to_a_terminal_and_ctrl_c_cancels(rig):
    rig.serve(app=version(1, APP))
    assert "retry: attempt 2" in rig.cli("call", "app.aborts", "how=Abort", "times=1").stderr
    assert rig.json("call", "app.asks", code=1)["error"]["code"] == "DECLINED"
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"y\n")
    command = [*GENSWAP, "call", "--state", rig.state]
    assert b"allowed" in subprocess.check_output([*command, "app.asks"], stdin=terminal)
    with subprocess.Popen([*command, "app.waits"], stderr=subprocess.PIPE, text=True) as process:
        assert "progress" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().startswith("CANCELLED")
    rig.noted("stopped: True user")


def test_a_base_exception_is_never_taken_for_a_cancel_and_spares_a_slow_neighbour(rig):
    raises = "@plugin.tool(retries=0)\nasync def raises(how): raise eval(how)"
    client = rig.serve(app=version(1, APP + raises))
    slow = [client.start("app.waits"), client.start("app.awaits")]
    rig.noted("waiting", 2)
    for how, reason in (
        ("SystemExit", "error"),
        ("KeyboardInterrupt", "error"),
        ("asyncio.CancelledError", "abort"),
    ):
        ends(client.start("app.raises", {"how": how}), genswap.GenswapError, "failed", reason)
    rig.open("go")
    assert (slow[0].result(), slow[1].info().state) == ([1, 1, None], "running")
    slow[1].cancel()


def test_only_a_clear_yes_approves(rig):
    client = rig.serve(app="@plugin.tool\ndef act(ctx): ctx.ask('Sure?'); note('acted')")
    for answer in ({"allow": False}, (False, "why"), [False], [], "no", b"", 2, object()):
        with pytest.raises(TypeError, match="True or False"):
            client.call("app.act", on_ask=lambda question, answer=answer: answer)
    for answer in (False, 0, None):
        with pytest.raises(genswap.DeclinedError):
            client.call("app.act", on_ask=lambda question, answer=answer: answer)
    until(lambda: not client.status().plugins["app"].in_flight)
    assert rig.notes() == []
    for answer in (True, 1):
        client.call("app.act", on_ask=lambda question, answer=answer: answer)
    assert rig.notes() == ["acted", "acted"]
