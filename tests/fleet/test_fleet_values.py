"""What goes through Temporal, for our callers and for those in other languages."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from fleet_rig import agents
from opentelemetry.sdk.trace import TracerProvider
from temporalio import workflow
from temporalio.client import WorkflowFailureError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

import genswap
from genswap.temporal import call, call_tool

pytestmark = pytest.mark.anyio
TOOLS = """
import datetime, opentelemetry.trace

@plugin.tool
def echo(value=None):
    note("echo")
    return value

@plugin.tool
def typed(data: bytes, when: datetime.datetime):
    return [data.hex(), when.year, data, when, float("nan"), {7: "seven"}]

@plugin.tool(retries=3)
def large(ctx: Context, result=0, checkpoint=0):
    note("large")
    if checkpoint:
        ctx.checkpoint("x" * checkpoint)
        note("went on")
    return "x" * result

@plugin.tool
def refuses(ctx: Context):
    from genswap import ToolError
    traced = str(opentelemetry.trace.get_current_span().get_span_context().trace_id)
    raise ToolError("No entry", kind="forbidden", data=[ctx.meta, traced])

@plugin.tool
def waits(ctx: Context):
    note("waits")
    gate("go", ctx.sleep)
"""


@pytest.fixture
def machine(fleet):
    fleet.plugin("app", TOOLS)
    return fleet.add()


async def test_values_are_json_as_the_command_prints_it(fleet, machine):
    value = {"z": [1, 2.5, None, 2**63], "a": "ü" * 500_000}
    echoed = await fleet.call("app.echo", {"value": value})
    assert echoed == value and list(echoed) == ["z", "a"]
    given = {"data": b"\xff\x00", "when": datetime(2026, 1, 2, tzinfo=UTC)}
    printed = ["ff00", 2026, "/wA=", "2026-01-02T00:00:00Z", None, {"7": "seven"}]
    assert await fleet.call("app.typed", given) == printed
    with pytest.raises(genswap.InvalidArgumentsError, match="object"):
        await fleet.call("app.echo", {"value": object()})


async def test_a_value_over_the_limit_is_refused_and_the_tool_does_not_run_again(fleet, machine):
    with pytest.raises(genswap.TooLargeError, match=r"arguments of app\.echo take 1,048,5"):
        await fleet.call("app.echo", {"value": "x" * 2**20})
    for part in ("result", "checkpoint"):
        with pytest.raises(genswap.TooLargeError, match=rf"{part} of app\.large") as refusal:
            await fleet.call("app.large", {part: 3_000_000})
        assert refusal.value.details == {"ran": True}
    assert fleet.notes() == ["large", "large"]
    assert len(await fleet.call("app.large", {"result": 10**6, "checkpoint": 10**6})) == 10**6


async def test_meta_and_the_trace_reach_the_tool_and_a_tool_error_comes_back(fleet, machine):
    tracer = TracerProvider().get_tracer("host")
    with (
        tracer.start_as_current_span("request") as span,
        pytest.raises(genswap.ToolError) as caught,
    ):
        await fleet.call("app.refuses", meta={"user": "ada"})
    assert (caught.value.message, caught.value.kind) == ("No entry", "forbidden")
    assert caught.value.data == [{"user": "ada"}, str(span.get_span_context().trace_id)]


async def test_the_same_tool_and_key_give_the_same_call(fleet, machine):
    both = [fleet.call("app.echo", {"value": 1}, key="k" * 2000) for _ in range(2)]
    assert await asyncio.gather(*both) == [1, 1]
    assert await fleet.call("app.echo", {"value": 2}, key="k" * 2000) == 1
    assert await fleet.call("app.large", key="k" * 2000) == ""
    assert await fleet.call("app.echo", {"value": 3}, key="") == 3
    assert fleet.notes() == ["echo", "large", "echo"]


async def test_slots_cap_the_open_calls(fleet):
    fleet.plugin("app", TOOLS)
    machine = fleet.add("--slots", "2")
    calls = [fleet.begin("app.waits", generation=it) for it in (None, machine.generation) * 3]
    with pytest.raises(genswap.PluginBundleStaleError):  # By now the stamped ones have moved.
        await fleet.call("app.waits", generation="0" * 16)
    await fleet.noted("waits", 2)
    assert fleet.notes() == ["waits"] * 2
    fleet.open("go")
    await asyncio.gather(*calls)
    assert fleet.notes() == ["waits"] * 6


async def test_bad_options_are_refused_before_anything_is_sent(fleet):
    for options in (
        *({"queue": each} for each in ("", "a" * 201, None, "a\nb")),
        *({"timeout": each} for each in (float("nan"), "5", timedelta(1))),
        *({"generation": each} for each in ("", 7, "0" * 300)),
        {"key": 7},
        {"meta": {"id": 7}},
    ):
        with pytest.raises(genswap.BadRequestError):
            await call(fleet.temporal, "app.echo", **{"queue": fleet.queue, **options})
    async with agents(fleet) as start:
        [caught] = await (await start({"name": "", "catches": True})).result()
    assert caught["type"] == "BAD_REQUEST"


async def test_call_tool_outside_a_workflow_points_to_call():
    with pytest.raises(genswap.BadRequestError, match=r"use `genswap\.temporal\.call`"):
        await call_tool("app.echo", queue="tools")


async def test_any_language_can_start_the_workflow(fleet, machine):
    def execute(*given):
        return fleet.temporal.execute_workflow(
            "genswap.call", args=given, id=f"{fleet.queue}-plain", task_queue=fleet.queue
        )

    asked = {"name": "app.echo", "args": {"value": 1}, "generation": None, "timeout": 60}
    assert await execute(asked) == {"value": 1, "generation": machine.generation}
    assert (await execute({"name": "app.echo", "args": None}))["value"] is None
    for given, code in (
        ({"name": "app.nothing"}, "NOT_FOUND"),
        ({"name": "app.echo", "args": [1]}, "INVALID_ARGUMENTS"),
        ({"name": "app.echo", "args": {"value": 10**30}}, "INVALID_ARGUMENTS"),
        ({"name": "app.echo", "args": {"value": "x" * 1_500_000}}, "TOO_LARGE"),
        ({"name": "app.echo", "timeout": "soon"}, "BAD_REQUEST"),
        ({"args": {}}, "BAD_REQUEST"),
        ({"name": "app.echo", "generaton": "0" * 16}, "BAD_REQUEST"),
        ("app.echo", "BAD_REQUEST"),
        (b"\x00", "BAD_REQUEST"),
    ):
        with pytest.raises(WorkflowFailureError) as failure:
            await execute(given)
        [said] = failure.value.cause.details
        assert failure.value.cause.type == said["code"] == code
        assert said.keys() == {"code", "message", "remedy", "details"}
    for given in ((), ("app.echo", {})):
        with pytest.raises(WorkflowFailureError):
            await execute(*given)


@workflow.defn
class Direct:
    @workflow.run
    async def run(self, kind: str, queue: str, given: dict) -> dict:
        limit = timedelta(minutes=1)
        return await workflow.execute_activity(
            kind, given, task_queue=queue, start_to_close_timeout=limit
        )


async def test_any_language_can_schedule_the_activity(fleet, machine):
    queue, runner = f"{fleet.queue}-own", UnsandboxedWorkflowRunner()

    def execute(kind, **given):
        args = [kind, fleet.queue, given]
        return fleet.temporal.execute_workflow(Direct.run, args=args, id=queue, task_queue=queue)

    async with Worker(fleet.temporal, task_queue=queue, workflows=[Direct], workflow_runner=runner):
        result = await execute("genswap.call", name="app.echo", args={"value": 1})
        assert result == {"value": 1, "generation": machine.generation}
        for kind, code in (("genswap.call", "PLUGIN_BUNDLE_STALE"), ("mine", "NOT_FOUND")):
            with pytest.raises(WorkflowFailureError) as failure:
                await execute(kind, name="app.echo", generation="0" * 16)
            cause = failure.value.cause.cause
            assert cause.type == code and cause.non_retryable and len(cause.details) == 1
