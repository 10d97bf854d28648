"""Progress and asks on their way to a caller, and answers that outlive a machine."""

import asyncio

import pytest
from fleet_rig import agents, eventually
from temporalio.api.enums.v1 import EventType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice import v1 as requests
from temporalio.client import WorkflowFailureError
from temporalio.exceptions import ApplicationError
from temporalio.worker import Interceptor, WorkflowInboundInterceptor

import genswap

pytestmark = pytest.mark.anyio
ASKED = EventType.EVENT_TYPE_WORKFLOW_EXECUTION_UPDATE_ACCEPTED
SETTLED = EventType.EVENT_TYPE_WORKFLOW_EXECUTION_UPDATE_COMPLETED
TOOLS = """
HERE = os.environ["MACHINE"]

@plugin.tool
def reports(ctx: Context):
    for step in ("one", "two"):
        ctx.progress({"step": step, "a": b"\\xff"})
        gate(step, ctx.sleep)
    ctx.progress("last")
    return "done"

@plugin.tool
def deletes(ctx: Context, what="it"):
    note(f"began on {HERE}")
    ctx.ask(f"Delete {what}?")
    note(f"allowed on {HERE}")
    gate("go", ctx.sleep)
    return what

@plugin.tool
def hesitates(ctx: Context):
    note("hesitates")
    gate("ask", ctx.sleep)
    note("asks")
    ctx.ask("Now?")
    return "done"

@plugin.tool
def pays(ctx: Context):
    for number in range(ctx.restored or 0, 3):
        ctx.ask("Pay?")
        ctx.checkpoint(number + 1)

@plugin.tool
async def wavers(ctx: AsyncContext, times):
    for number in range(times):
        asking = asyncio.ensure_future(ctx.ask(f"Number {number}?"))
        await asyncio.to_thread(gate, f"enough of {number}")
        asking.cancel()
    await ctx.ask("Really?")
    await asyncio.to_thread(gate, "go")
    return "done"

@plugin.tool(retries=0)
async def dies(ctx: AsyncContext):
    note("dies")
    asyncio.get_running_loop().call_later(0.3, os._exit, 1)
    await ctx.ask("May I?")

@plugin.tool
def rambles(ctx: Context):
    ctx.progress("x" * 3_000_000)
    ctx.ask("x" * 3_000_000)
"""


@pytest.fixture
def machine(fleet):
    fleet.plugin("app", TOOLS)
    return fleet.add()


async def recorded(agent, kind, count=1):
    """Wait until the workflow's history has that many events of a kind.

    A query would not do: when the server refuses an eleventh open update, it can lose one.
    """

    async def has_enough():
        return sum(it.event_type == kind for it in (await agent.fetch_history()).events) >= count

    await eventually(has_enough, f"{count} of {EventType.Name(kind)}")


async def test_progress_reaches_the_caller_once_and_in_order(fleet, machine):
    seen = []

    async def on_progress(value):
        seen.append(value)
        if value != "last":
            fleet.open(value["step"])

    assert await fleet.call("app.reports", on_progress=on_progress) == "done"
    assert seen == [{"step": "one", "a": "/w=="}, {"step": "two", "a": "/w=="}, "last"]


async def test_an_ask_is_allowed_or_declined_and_without_a_callback_declined(fleet, machine):
    fleet.open("go")
    asked = []
    assert await fleet.call("app.deletes", on_ask=lambda it: not asked.append(it)) == "it"
    assert asked == ["Delete it?"]
    for on_ask in (lambda question: False, lambda question: None, None):
        with pytest.raises(genswap.DeclinedError):
            await fleet.call("app.deletes", on_ask=on_ask)
    with pytest.raises(TypeError, match="True or False"):
        await fleet.call("app.deletes", on_ask=lambda question: "no", key="unclear")
    with pytest.raises(genswap.CallCancelledError):
        await fleet.call("app.deletes", key="unclear")
    assert fleet.notes() == ["began on a", "allowed on a", *["began on a"] * 4]


async def test_the_same_question_after_a_checkpoint_is_asked_again(fleet, machine):
    asked = []
    await fleet.call("app.pays", on_ask=lambda it: not asked.append(it))
    assert asked == ["Pay?"] * 3


async def test_an_approval_outlives_the_machine(fleet, machine):
    asked = []
    call = fleet.begin("app.deletes", on_ask=lambda it: not asked.append(it))
    await fleet.noted("allowed on a")
    fleet.add()
    machine.lose()
    await fleet.noted("allowed on b")
    fleet.open("go")
    assert await call == "it" and asked == ["Delete it?"]


@pytest.mark.parametrize("allow", [True, False])
async def test_an_answer_counts_though_the_machine_that_asked_is_lost(fleet, machine, allow):
    asked = []

    def on_ask(question):
        asked.append(question)
        fleet.add()
        machine.lose()
        return allow

    fleet.open("go")
    [end] = await asyncio.gather(fleet.call("app.deletes", on_ask=on_ask), return_exceptions=True)
    assert asked == ["Delete it?"]
    if allow:
        assert end == "it" and fleet.notes() == ["began on a", "began on b", "allowed on b"]
    else:
        assert isinstance(end, genswap.DeclinedError) and fleet.notes() == ["began on a"]


async def test_a_workflow_answers_the_asks_of_many_calls_each_by_itself(fleet, machine):
    fleet.open("go")
    answers = {f"file {number}": True for number in range(11)}  # Temporal has ten open at most.
    answers |= {"no": False, "unclear": "no", "away": "raise"}
    async with agents(fleet) as start:
        asked = {"name": "app.deletes", "asks": True, "catches": True}
        agent = await start(*({**asked, "args": {"what": what}} for what in answers))
        await recorded(agent, ASKED, 10)
        for what, answer in answers.items():
            await agent.signal("answer", args=[f"Delete {what}?", answer])
        ends = await agent.result()
        assert sorted(await agent.query("questions")) == sorted(f"Delete {it}?" for it in answers)
    assert ends[:11] == list(answers)[:11]
    assert [each["type"] for each in ends[11:]] == ["DECLINED", "BAD_REQUEST", "Away"]
    assert fleet.notes().count("allowed on a") == 11


@pytest.fixture
async def unattended(fleet, machine):
    """A workflow whose tool is about to ask. It has no worker, so a test can take its tasks."""
    async with agents(fleet, max_cached_workflows=0) as start:
        agent = await start({"name": "app.hesitates", "asks": True})
        await fleet.noted("hesitates")
    return agent


async def next_task(fleet):
    queue = TaskQueue(name=f"{fleet.queue}-agents")
    return await fleet.temporal.workflow_service.poll_workflow_task_queue(
        requests.PollWorkflowTaskQueueRequest(namespace="default", task_queue=queue)
    )


async def test_an_ask_that_the_workflows_worker_drops_is_put_again(fleet, unattended):
    fleet.open("ask")
    for _ in range(2):  # The SDK does this too, though rarely.
        task = await next_task(fleet)
        assert task.messages
        await fleet.temporal.workflow_service.respond_workflow_task_completed(
            requests.RespondWorkflowTaskCompletedRequest(task_token=task.task_token)
        )
    async with agents(fleet):
        await unattended.signal("answer", args=["Now?", True])
        assert await unattended.result() == ["done"]
    assert fleet.notes() == ["hesitates", "asks"]


async def test_an_ask_waits_until_a_failing_workflow_is_mended(fleet, unattended):
    await unattended.signal("answer", args=["Now?", True])
    for _ in range(3):  # The server then refuses updates.
        task = await next_task(fleet)
        await fleet.temporal.workflow_service.respond_workflow_task_failed(
            requests.RespondWorkflowTaskFailedRequest(task_token=task.task_token)
        )
    fleet.open("ask")
    await fleet.noted("asks")
    heartbeats = set()

    async def has_waited():
        [activity] = (await unattended.describe()).raw_description.pending_activities
        heartbeats.add(activity.last_heartbeat_time.ToNanoseconds())
        return len(heartbeats) > 3

    await eventually(has_waited)
    async with agents(fleet):
        assert await unattended.result() == ["done"]


class RefusesUpdates(Interceptor):
    class Inbound(WorkflowInboundInterceptor):
        async def handle_update_handler(self, input):
            raise ApplicationError("No updates here")

    def workflow_interceptor_class(self, input):
        return self.Inbound


async def test_an_ask_that_the_workflow_refuses_is_an_error_and_no_decline(fleet, machine):
    async with agents(fleet, interceptors=[RefusesUpdates()]) as start:
        agent = await start({"name": "app.deletes", "asks": True, "catches": True})
        [end] = await agent.result()
    assert end["type"] == "BAD_REQUEST" and "No updates here" in end["details"][0]["message"]
    assert fleet.notes() == ["began on a"]


async def test_a_workflow_that_is_cancelled_during_an_ask_ends_the_call(fleet, machine):
    async with agents(fleet) as start:
        agent = await start({"name": "app.deletes", "asks": True})
        await recorded(agent, ASKED)
        await agent.cancel()
        with pytest.raises(WorkflowFailureError):
            await agent.result()
    await eventually(lambda: not machine.client.status().plugins["app"].in_flight)
    assert fleet.notes() == ["began on a"]


async def test_a_withdrawn_question_takes_no_room_and_its_answer_ends_nothing(fleet, machine):
    async with agents(fleet) as start:
        agent = await start({"name": "app.wavers", "args": {"times": 11}, "asks": True})
        for number in range(11):
            await recorded(agent, ASKED, number + 1)
            fleet.open(f"enough of {number}")
        await recorded(agent, SETTLED, 11)
        await agent.signal("answer", args=["Number 10?", False])
        await agent.signal("answer", args=["Really?", True])
        fleet.open("go")
        assert await agent.result() == ["done"]
        withdrawn = await agent.query("withdrawn")
    assert sorted(withdrawn) == sorted(f"Number {number}?" for number in range(11))


async def test_a_worker_that_keeps_dying_during_an_ask_is_not_tried_for_ever(fleet, machine):
    async with agents(fleet) as start:
        agent = await start({"name": "app.dies", "asks": True, "catches": True})
        [caught] = await agent.result()
    assert caught["type"] == "ABORTED" and fleet.notes() == ["dies"] * 5


async def test_progress_that_is_too_large_is_left_out_and_such_a_question_refused(fleet, machine):
    seen = []
    with pytest.raises(genswap.TooLargeError, match=r"A question of app\.rambles"):
        await fleet.call("app.rambles", on_progress=seen.append, on_ask=seen.append)
    assert seen == []
