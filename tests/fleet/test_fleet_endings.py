"""Each ending means on a fleet what it means on one machine."""

import asyncio
import gc
import os
import re
import signal

import pytest
from fleet_ledger import Asked, Books, audit
from fleet_rig import activities, agents, eventually
from rig import frozen, version
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError
from temporalio.exceptions import CancelledError

import genswap

pytestmark = pytest.mark.anyio
TOOLS = """
HERE = os.environ["MACHINE"]

@plugin.tool
def fails():
    note("fails")
    raise ValueError("No such user")

@plugin.tool
async def counts(ctx: AsyncContext, name):
    number, until = 0, time.monotonic() + 17  # The SDK ends a silent activity after 15 s.
    while time.monotonic() < until:
        await ctx.checkpoint(f"<{name} {(number := number + 1)}>")
        note(f"{name} {number}")
        await asyncio.sleep(number % 7 / 30)
    return ctx.attempt

@plugin.tool
def denies():
    note("denies")
    raise Deny("not today")

@plugin.tool(timeout=0.1)
def slow(ctx: Context):
    note("slow")
    gate("never", ctx.sleep)

@plugin.tool(retries=2)
def aborts(ctx: Context, until=99):
    note(f"abort {ctx.attempt}")
    if ctx.attempt < until:
        raise Abort("the model is busy")
    return ctx.attempt

@plugin.tool(retries=1, stall_timeout=0.1)
def stalls(ctx: Context):
    note(f"stall {ctx.attempt}")
    gate("never", ctx.sleep)

@plugin.tool(retries=1)
def crashes(ctx: Context):
    note(f"crash {ctx.attempt}")
    os._exit(3)

@plugin.tool(retries=3)
def relays(ctx: Context):
    note("relays")
    return ctx.call("app.aborts")

@plugin.tool(retries=0)
def steps(ctx: Context):
    done = ctx.restored or []
    for step in range(len(done), 4):
        if step == 2:
            note(f"halfway on {HERE}")
            try:
                gate("go", ctx.sleep)
            finally:
                note(f"left {HERE}")
        done = [*done, HERE]
        ctx.checkpoint(done)
    return {"done": done, "attempt": ctx.attempt}

@plugin.tool(retries=1)
def yields(ctx: Context):
    for number in range(ctx.restored or 0, 4):
        yield number
        if number == 1:
            ctx.checkpoint(2)
        if number == 2 and ctx.attempt == 1:
            raise Abort()

@plugin.tool(retries=1)
def spawns(ctx: Context, waits=False):
    note(f"child {ctx.spawn('app.child')}")
    note(f"call {ctx.call_id}")
    if waits:
        gate("never", ctx.sleep)
    if ctx.attempt == 1:
        raise Abort()

@plugin.tool
def child(ctx: Context):
    gate("child may end", ctx.sleep)

@plugin.tool
def poisons(ctx: Context, saves=False):
    import signal
    if saves:
        ctx.checkpoint(ctx.attempt)
        if ctx.attempt == 7:
            return "done"
    note("poison")
    os.kill(os.getppid(), signal.SIGKILL)
    gate("never")
"""


@pytest.fixture
def machine(fleet):
    fleet.plugin("app", TOOLS)
    return fleet.add()


async def test_an_error_a_denial_a_bad_call_and_a_tools_time_out_are_final(fleet, machine):
    with pytest.raises(genswap.PluginError, match="No such user") as failure:
        await fleet.call("app.fails")
    assert "in fails" in failure.value.details["traceback"]
    with pytest.raises(genswap.DeniedError, match="not today"):
        await fleet.call("app.denies")
    with pytest.raises(genswap.CallTimeoutError, match="its time-out of 0"):
        await fleet.call("app.slow")
    with pytest.raises(genswap.NotFoundError, match="Did you mean"):
        await fleet.call("app.fail")
    with pytest.raises(genswap.InvalidArgumentsError):
        await fleet.call("app.fails", {"surplus": 1})
    assert fleet.notes() == ["fails", "denies", "slow"]


async def test_an_abort_a_stall_and_a_crash_use_the_tools_retries_and_no_more(fleet, machine):
    fleet.add()
    ends = await asyncio.gather(
        *map(fleet.call, ["app.aborts", "app.stalls"]), return_exceptions=True
    )
    with pytest.raises(genswap.WorkerCrashedError) as crash:
        await fleet.call("app.crashes")
    assert [(it.code, it.details["attempts"]) for it in (*ends, crash.value)] == [
        ("ABORTED", 3),
        ("ABORTED", 2),
        ("WORKER_CRASHED", 2),
    ]
    assert sorted(fleet.notes()) == [
        *("abort 1", "abort 2", "abort 3", "crash 1", "crash 2", "stall 1", "stall 2")
    ]
    assert await fleet.call("app.aborts", {"until": 3}) == 3


async def test_a_nested_call_that_was_given_up_is_not_retried_by_temporal_too(fleet, machine):
    with pytest.raises(genswap.AbortedError):
        await fleet.call("app.relays")
    assert fleet.notes() == ["relays", "abort 1", "abort 2", "abort 3"]


async def test_a_later_attempt_keeps_a_generators_items_its_child_and_its_id(fleet, machine):
    assert await fleet.call("app.yields") == [0, 1, 2, 3]
    await fleet.call("app.spawns")
    assert len(fleet.notes()) == 4 and len(set(fleet.notes())) == 2
    assert len(machine.client.jobs()) == 1
    fleet.open("child may end")


@pytest.mark.parametrize("mishap", ["lose", "kill", "stop", "stop_bridge"])
async def test_a_call_resumes_elsewhere_from_its_checkpoint_using_no_retry(fleet, machine, mishap):
    call = fleet.begin("app.steps")
    await fleet.noted("halfway on a")
    fleet.add()
    getattr(machine, mishap)()
    await fleet.noted("halfway on b")
    fleet.open("go")
    assert await call == {"done": ["a", "a", "b", "b"], "attempt": 2}


async def test_a_call_that_brings_its_machine_down_five_times_is_given_up(fleet, machine):
    call = fleet.begin("app.poisons")
    for count in range(1, 6):
        await fleet.noted("poison", count)
        assert machine.process.wait() == -signal.SIGKILL
        machine.start()
    with pytest.raises(genswap.AbortedError, match="5 times in a row") as failure:
        await call
    assert failure.value.details == {"attempts": 5} and len(fleet.notes()) == 5
    # The chaos ledger knows this ending only by its words.
    asked = Asked("plain", None, 0, code="ABORTED", message=failure.value.message)
    assert "fewer than five machines" in audit(Books({"poison": asked}))[0]


async def test_a_call_that_gets_further_each_time_is_not(fleet, machine):
    call = fleet.begin("app.poisons", {"saves": True})
    for count in range(1, 7):
        await fleet.noted("poison", count)
        machine.process.wait()
        machine.start()
    assert await call == "done"


async def test_a_plugin_that_is_down_costs_a_call_no_attempt(fleet):
    fleet.plugin(
        "app",
        """
        if os.path.exists("broken"):
            os._exit(1)

        @plugin.tool(retries=0)
        def attempt(ctx: Context):
            return ctx.attempt
        """,
    )
    machine = fleet.add()
    fleet.open("broken")
    os.kill(machine.pid("app"), signal.SIGKILL)
    machine.logged("worker_backoff", 2)
    call = fleet.begin("app.attempt")
    handle = await fleet.workflow()

    async def was_turned_away():
        pending = (await handle.describe()).raw_description.pending_activities
        return pending and "keeps dying" in pending[0].last_failure.message

    await eventually(was_turned_away)
    (fleet.folder / "broken").unlink()
    assert await call == 1


async def test_a_call_that_has_begun_waits_for_a_plugin_that_it_calls(fleet):
    source = "if os.path.exists('broken'):\n    os._exit(1)\n" + version(7)
    fleet.plugin("db", source)
    fleet.plugin("app", "@plugin.tool\ndef read(ctx: Context):\n    return ctx.call('db.version')")
    machine = fleet.add()
    fleet.open("broken")
    os.kill(machine.pid("db"), signal.SIGKILL)
    machine.logged("worker_backoff", 2)
    call = fleet.begin("app.read")
    await eventually(lambda: machine.client.status().plugins["db"].queued)
    machine.logged("worker_backoff", len(machine.log("worker_backoff")) + 1)
    (fleet.folder / "broken").unlink()
    assert await call == 7


async def test_a_frozen_supervisor_loses_its_calls_and_takes_no_more(fleet, machine):
    call = fleet.begin("app.steps")
    await fleet.noted("halfway on a")
    fleet.add()
    with frozen(machine.process.pid):
        await fleet.noted("halfway on b")
        assert "does not answer" in machine.logged("bridge_waiting")["error"]
    await fleet.noted("left a")
    fleet.open("go")
    assert (await call)["done"] == ["a", "a", "b", "b"]
    machine.polls(machine.generation)


async def test_the_server_never_goes_back_to_an_older_checkpoint(fleet, machine):
    async with agents(fleet) as start:
        agent = await start(*({"name": "app.counts", "args": {"name": it}} for it in "abcdefghij"))
        ends, compared = asyncio.create_task(agent.result()), 0
        while not ends.done():
            saved = dict(map(str.split, fleet.notes()))
            for activity in (await agent.describe()).raw_description.pending_activities:
                held = activity.heartbeat_details.SerializeToString()
                for name, number in re.findall(r"<(\w) (\d+)>", held.decode("latin-1")):
                    assert int(number) >= int(saved.get(name, 0))
                    compared += 1
    assert compared and ends.result() == [1] * 10


async def test_a_frozen_bridge_does_not_run_a_call_that_was_cancelled_meanwhile(fleet, machine):
    async with agents(fleet) as start:
        await (await start({"name": "app.aborts", "args": {"until": 1}})).result()
        with frozen(machine.bridge.pid):
            agent = await start({"name": "app.fails"})

            async def was_handed_over():
                pending = (await agent.describe()).raw_description.pending_activities
                return pending and pending[0].last_started_time.seconds

            await eventually(was_handed_over)
            await agent.cancel()
            with pytest.raises(WorkflowFailureError):
                await agent.result()
    with pytest.raises(genswap.DeniedError):
        await fleet.call("app.denies")
    machine.stop_bridge()
    assert fleet.notes() == ["abort 1", "denies"]


async def test_cancelling_the_task_stops_the_tool_and_its_child_for_good(fleet, machine):
    call = fleet.begin("app.spawns", {"waits": True}, key="once")
    await eventually(lambda: len(fleet.notes()) == 2)
    call.cancel()
    await asyncio.wait([call])
    assert call.cancelled()
    with pytest.raises(genswap.CallCancelledError):
        await fleet.call("app.spawns", key="once")
    assert (await (await fleet.workflow()).describe()).status is WorkflowExecutionStatus.CANCELED
    await eventually(lambda: machine.client.jobs()[0].state == "cancelled")
    assert len(fleet.notes()) == 2


async def test_a_call_that_is_cancelled_as_it_starts_never_runs(fleet):
    call = fleet.begin("app.fails", key="once")
    await asyncio.sleep(0)
    call.cancel()
    await asyncio.wait([call])
    fleet.plugin("app", TOOLS)
    fleet.add()
    with pytest.raises(genswap.CallCancelledError):
        await fleet.call("app.fails", key="once")
    assert fleet.notes() == []


async def test_a_cancel_that_crosses_a_failure_logs_no_error(fleet, caplog):
    async with agents(fleet, max_cached_workflows=0) as start:
        agent = await start({"name": "app.fails", "asks": True})
        await eventually(lambda: activities(agent))
    await agent.cancel()
    fleet.plugin("app", TOOLS)
    fleet.add()

    async def has_failed():
        events = (await agent.fetch_history()).events
        return any(each.HasField("activity_task_failed_event_attributes") for each in events)

    await eventually(has_failed)
    async with agents(fleet):
        with pytest.raises(WorkflowFailureError) as ended:
            await agent.result()
    gc.collect()  # A future tells of an error that nobody has read only when it is collected.
    assert isinstance(ended.value.cause, CancelledError)
    assert not [each.message for each in caplog.records if each.levelname == "ERROR"]


async def test_a_cancelled_workflow_does_not_resume_after_its_machine_is_lost(fleet, machine):
    async with agents(fleet) as start:
        agent = await start({"name": "app.steps"})
        await fleet.noted("halfway on a")
        fleet.add()
        machine.lose()
        await agent.cancel()
        with pytest.raises(WorkflowFailureError) as failure:
            await agent.result()
    assert isinstance(failure.value.cause, CancelledError)
    assert "halfway on b" not in fleet.notes()


async def test_the_callers_time_out_ends_the_tool_but_not_its_child(fleet, machine):
    with pytest.raises(genswap.CallTimeoutError):
        await fleet.call("app.spawns", {"waits": True}, timeout=3)
    await eventually(lambda: machine.client.status().plugins["app"].in_flight == 1)
    fleet.open("child may end")
    await eventually(lambda: machine.client.jobs()[0].state == "completed")
    assert len(fleet.notes()) == 2


async def test_a_terminated_workflow_stops_its_tool(fleet, machine):
    call = fleet.begin("app.steps")
    await fleet.noted("halfway on a")
    await (await fleet.workflow()).terminate()
    with pytest.raises(genswap.CallCancelledError, match="terminated"):
        await call
    await fleet.noted("left a")


@pytest.mark.parametrize("generation", [None, "0" * 16])
async def test_with_no_bridge_the_time_out_names_the_queue(fleet, generation):
    with pytest.raises(genswap.CallTimeoutError, match=fleet.queue):
        await fleet.call("app.fails", timeout=0.5, generation=generation)
    async with agents(fleet) as start:
        asked = {"name": "app.fails", "timeout": 0.5, "generation": generation, "catches": True}
        [caught] = await (await start(asked)).result()
    assert caught["type"] == "TIMEOUT" and fleet.queue in caught["details"][0]["message"]
    fleet.plugin("app", TOOLS)
    fleet.add()
    with pytest.raises(genswap.CallTimeoutError):
        await fleet.call("app.fails", timeout=0)
    with pytest.raises(genswap.DeniedError):
        await fleet.call("app.denies")
    assert fleet.notes() == ["denies"]  # A bridge that comes late runs nothing that has timed out.
