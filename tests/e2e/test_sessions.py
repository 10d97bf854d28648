"""Sessions, and the drain budget at a stop."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from rig import REPO, alive, until, version

import genswap
from genswap.protocol.outcomes import SESSION_END_REASONS

WATCHES = """
@plugin.hook("session_start")
def started(value): note(f"start {value['session']} {value['resumed']}")
@plugin.hook("session_end")
async def ended(value): note(f"end {value['session']} {value['reason']}")
@plugin.tool
def whose(ctx: Context, wait: bool = False):
    if wait: note("waiting"); gate("go", ctx.sleep)
    return [ctx.session, version()]
"""


def test_a_session_outlives_swaps_and_clients_and_ends_for_each_reason(rig):
    client = rig.serve(app=version(1, WATCHES))
    session = client.open_session("s")
    client.close()
    rig.deploy(app=version(2, WATCHES))
    assert session.call("app.whose") == ["s", 2]
    with pytest.raises(genswap.BadRequestError, match="Did you mean 'idle'"):
        session.end("idel")
    assert len(SESSION_END_REASONS) == 9
    for reason in SESSION_END_REASONS:
        session.end(reason)
        for refused in (session.end, lambda: session.call("app.whose")):
            with pytest.raises(genswap.NotFoundError):
                refused()
        assert client.open_session("s").resumed
    cycles = [line for why in SESSION_END_REASONS for line in (f"end s {why}", "start s True")]
    assert rig.notes() == ["start s False", *cycles]


@pytest.mark.parametrize(("reason", "state"), [("reset", "cancelled"), ("idle", "completed")])
def test_only_reset_and_deleted_cancel_a_sessions_work(rig, reason, state):
    client = rig.serve(app=version(1, WATCHES))
    session, other = client.open_session(), client.open_session()
    calls = [session.start("app.whose", {"wait": True}, durable=each) for each in (False, True)]
    bystander = other.start("app.whose", {"wait": True}, durable=True)
    rig.noted("waiting", 3)
    session.end(reason)
    rig.open("go")
    assert [list(call.events())[-1].state for call in calls] == [state, state]
    assert bystander.result() == [other.id, 1]


def test_each_session_gets_one_end_at_a_stop_or_after_a_kill(rig):
    client = rig.serve(app=version(1, WATCHES))
    client.open_session("ended").end()
    client.open_session("killed")
    rig.kill()
    rig.start().open_session("stopped")
    rig.stop("restart")
    rig.start().open_session("last").end("new")
    ends = [note for note in rig.notes() if note.startswith("end")]
    assert ends == [
        "end ended deleted",
        "end killed unknown",
        "end stopped restart",
        "end last new",
    ]


def test_a_stop_goes_through_calls_then_sessions_then_cleanups(rig):
    rig.config("drain_budget = 40")
    cleans = "@plugin.cleanup\ndef down(ctx): note(f'cleanup {30 < ctx.remaining < 40}')\n"
    client = rig.serve(app=version(1, WATCHES + cleans), idle=cleans)
    call = client.open_session("s").start("app.whose", {"wait": True})
    rig.noted("waiting")
    rig.process.terminate()
    rig.noted("cleanup True")  # The idle plugin waits for nobody.
    with pytest.raises(genswap.SupervisorUnavailableError, match="stopping"):
        client.call("app.whose")
    rig.open("go")
    assert (call.result(), rig.process.wait()) == (["s", 1], 0)
    assert rig.notes()[-2:] == ["end s shutdown", "cleanup True"]
    assert not rig.log("drain_budget_exceeded")


def test_each_plugin_that_overruns_gets_one_warning_and_the_others_finish(rig):
    everywhere = """
    @plugin.tool
    def stuck(): note("stuck"); time.sleep(600)
    @plugin.hook("session_end")
    async def dawdle(value): await asyncio.sleep(600)
    @plugin.cleanup
    def linger(): note("cleanup ran"); time.sleep(600)
    """
    endless = """
    import signal, threading
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    def forever(): time.sleep(600)
    threading.Thread(target=forever).start()
    """
    hog = "@plugin.cleanup\ndef hold_gil(): __import__('ctypes').PyDLL(None).sleep(600)"
    rig.config("[plugins.everywhere]\nthreads = 2")
    client = rig.serve(everywhere=everywhere, endless=endless, hog=hog, good=version(1, WATCHES))
    for name in "ab":
        client.open_session(name).start("everywhere.stuck")
    rig.noted("stuck", 2)
    family = rig.family()
    rig.stop()
    assert not any(map(alive, family))
    warnings = sorted(rig.log("drain_budget_exceeded"), key=lambda each: each["plugin"])
    assert [each["plugin"] for each in warnings] == ["endless", "everywhere", "hog"]
    assert len(warnings[1]["cut"]) == 3
    for warning, names in zip(
        warnings, ("forever", "stuck dawdle linger", "hold_gil"), strict=True
    ):
        assert [name for name in names.split() if f"in {name}" not in warning["stack"]] == []
    assert {"end a shutdown", "end b shutdown", "cleanup ran"} <= set(rig.notes())
    rig.start().open_session("c")
    assert not [note for note in rig.notes() if "unknown" in note]
    rig.kill()


def test_a_failing_session_hook_is_logged_and_harms_nobody(rig):
    client = rig.serve(app=version(1, WATCHES), bad="@plugin.hook('session_end')\ndef no(v): 1 / 0")
    client.open_session("s").end()
    assert rig.logged("hook_failed")["plugin"] == "bad"
    until(lambda: "end s deleted" in rig.notes())


def test_the_pytest_plugin_covers_a_swap_a_stop_and_a_kill(serve_bundle):
    served = serve_bundle(
        REPO / "examples/agent/plugins", builtins=REPO / "examples/agent/builtins"
    )

    def saved():
        return [path.read_text() for path in sorted(served.data_dir("transcript").glob("s/*"))]

    session = served.client.open_session("s")
    session.emit("message", "one")
    served.swap()
    assert saved() == ["one\n"]
    session.emit("message", "two")
    served.stop("restart")
    assert (saved(), served.log("drain_budget_exceeded")) == (["one\n", "two\n"], [])
    served.start()
    served.client.open_session("s").emit("message", "lost")
    served.kill()
    assert (len(saved()), served.log("stopping")[0].reason) == (2, "restart")


def test_no_plugins_trouble_costs_another_its_session_end_or_itself_its_cleanups(rig):
    blocks_loop = """
    @plugin.hook("session_end")
    async def block(value): time.sleep(600)
    @plugin.cleanup
    async def down(): note("cleanup ran")
    """
    client = rig.serve(
        asks="@plugin.hook('session_end')\ndef ask(value, ctx): ctx.ask('Sure?')",
        blocks=blocks_loop,
        watches=version(1, WATCHES + "@plugin.hook('after_call')\ndef audit(call): pass"),
    )
    client.open_session("s")
    rig.stop()
    assert rig.notes()[1:] == ["end s shutdown", "cleanup ran"]
    assert [each["plugin"] for each in rig.log("drain_budget_exceeded")] == ["blocks"]
    assert [each["plugin"] for each in rig.log("hook_failed")] == ["asks"]


def test_at_a_stop_running_work_still_reaches_the_idle_plugins_that_it_needs(rig):
    cleans = "\n@plugin.cleanup\ndef down(): pass"
    pauses = """
    @plugin.hook("before_call", tools="app.*")
    @plugin.hook("prompt")
    def pause(value): note("paused"); gate("go")
    @plugin.hook("session_end")
    def ended(value, ctx): note(ctx.call("store.version"))
    """
    rig.config("drain_budget = 100")
    client = rig.serve(
        a=pauses,
        app=version(1, cleans),
        later="@plugin.hook('prompt')\ndef more(value): return value + 1" + cleans,
        store=version("saved"),
    )
    client.open_session()
    with ThreadPoolExecutor() as pool:
        running = (
            pool.submit(client.call, "app.version"),
            pool.submit(client.transform, "prompt", 1),
        )
        rig.noted("paused", 2)
        rig.process.terminate()
        rig.logged("stopping")
        rig.open("go")
        assert [each.result() for each in running] == [1, 2]
    assert (rig.process.wait(30), rig.notes()[2:]) == (0, ["saved"])
