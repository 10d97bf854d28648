"""Deploys under running bridges, and calls that name their generation."""

import asyncio

import pytest
from fleet_rig import activities, agents, eventually
from rig import version
from temporalio.client import WorkflowFailureError

import genswap

pytestmark = pytest.mark.anyio
WHERE = """
@plugin.tool
def where():
    return os.environ["MACHINE"]

@plugin.tool
def hold(ctx: Context, name="go"):
    note(f"holding {name}")
    gate(name, ctx.sleep)
    return os.environ["MACHINE"]
"""


async def test_the_incident_a_worker_left_on_the_previous_bundle_says_so_at_once(fleet):
    """The workflows were redeployed with a new bundle, and the machine that runs tools was not."""
    fleet.plugin("app", version(1))
    machine = fleet.add()
    fleet.plugin("app", version(2))
    built = fleet.cli("build", fleet.bundle, state=False)
    stamp = genswap.read_generation(fleet.bundle)
    assert stamp in built.stdout
    async with agents(fleet) as start:
        asked = {"name": "app.version", "generation": stamp, "timeout": 3600}
        with pytest.raises(WorkflowFailureError) as failure:
            await (await start(asked)).result()
        cause = failure.value.cause
        assert cause.type == "PLUGIN_BUNDLE_STALE" and cause.non_retryable
        [said] = cause.details
        assert said["details"] == {"loaded": stamp, "deployed": machine.generation}
        assert stamp in cause.message and machine.generation in cause.message
        assert "genswap deploy" in said["remedy"]

        bridge = machine.bridge.pid
        machine.deploy()
        assert await (await start(asked)).result() == [2]
        assert machine.bridge.poll() is None and machine.bridge.pid == bridge


async def test_deploys_under_load_fail_no_call_and_the_next_call_gets_the_new_code(fleet):
    fleet.plugin("app", version(0))
    machines, answers, going = [fleet.add(), fleet.add()], [], True

    async def load():
        while going:
            answers.append(await fleet.call("app.version"))

    callers = [asyncio.create_task(load()) for _ in range(4)]
    for number in range(1, 6):
        fleet.plugin("app", version(number))
        stamp = (await asyncio.to_thread(fleet.command, "deploy", fleet.bundle))["generation"]
        assert await fleet.call("app.version") == number
        assert await fleet.call("app.version", generation=stamp) == number
    going = False
    await asyncio.gather(*callers)
    assert len(set(answers)) > 1 and all(each.bridge.poll() is None for each in machines)


async def test_a_stamp_finds_the_one_machine_that_serves_it(fleet):
    fleet.plugin("app", version(1, WHERE))
    *old, new = (fleet.add() for _ in range(3))
    stamp = new.deploy(app=version(2, WHERE)).generation
    calls = [fleet.call("app.where", generation=stamp) for _ in range(40)]
    assert set(await asyncio.gather(*calls)) == {new.name}
    calls = [fleet.call("app.version", generation=old[0].generation) for _ in range(10)]
    assert set(await asyncio.gather(*calls)) == {1}


async def test_a_stamp_is_not_stale_while_its_only_machine_is_busy(fleet):
    fleet.plugin("app", version(1, WHERE))
    _, busy = fleet.add(), fleet.add("--slots", "1")
    stamp = busy.deploy(app=version(2, WHERE)).generation
    holding = fleet.begin("app.hold", generation=stamp)
    await fleet.noted("holding go")
    waiting = [fleet.begin("app.version", generation=stamp) for _ in range(5)]
    for _ in range(3):  # Each takes the time in which a stamp can be called stale.
        with pytest.raises(genswap.PluginBundleStaleError):
            await fleet.call("app.version", generation="0" * 16)
    assert not any(each.done() for each in waiting)
    fleet.open("go")
    assert await asyncio.gather(holding, *waiting) == [busy.name, 2, 2, 2, 2, 2]


async def test_a_stale_stamp_is_refused_even_if_every_slot_is_taken(fleet):
    fleet.plugin("app", version(1, WHERE))
    machine = fleet.add("--slots", "1")
    holding = fleet.begin("app.hold")
    await fleet.noted("holding go")
    with pytest.raises(genswap.PluginBundleStaleError) as stale:
        await fleet.call("app.version", generation="0" * 16)
    assert stale.value.details == {"loaded": "0" * 16, "deployed": machine.generation}
    fleet.open("go")
    await holding


async def test_a_call_that_waits_for_a_slot_learns_that_its_stamp_has_gone_stale(fleet):
    fleet.plugin("app", version(1, WHERE))
    machine = fleet.add("--slots", "1")
    stamp = machine.generation
    holding = fleet.begin("app.hold", generation=stamp)
    await fleet.noted("holding go")
    waiting = fleet.begin("app.version", generation=stamp)
    machine.deploy(app=version(2, WHERE))
    with pytest.raises(genswap.PluginBundleStaleError):
        await waiting
    fleet.open("go")
    assert await holding == machine.name  # It had begun, and drains as any call does.


async def test_a_call_on_its_generations_queue_outlives_a_swap_and_a_rollback(fleet):
    fleet.plugin("app", version(1, WHERE))
    machine = fleet.machine()
    stamp = machine.start().status().generation
    machine.start_bridge("--slots", "2")
    first = [fleet.begin("app.hold", {"name": "first"}) for _ in range(2)]
    await fleet.noted("holding first", 2)
    second = fleet.begin("app.hold", {"name": "second"}, generation=stamp, key="second")

    async def has_turned():
        async for each in fleet.temporal.list_workflows(f"TaskQueue = '{fleet.queue}'"):
            if len(await activities(fleet.temporal.get_workflow_handle(each.id))) > 1:
                return True

    await eventually(has_turned)
    fleet.open("first")
    await fleet.noted("holding second")
    machine.polls(machine.deploy(app=version(2, WHERE)).generation)
    machine.client.rollback()
    machine.polls(stamp)
    fleet.open("second")
    assert await asyncio.gather(*first, second) == ["a"] * 3
    assert fleet.notes().count("holding second") == 1


async def test_a_stamp_reaches_a_candidate_until_it_is_discarded(fleet):
    fleet.plugin("app", version(1))
    _, machine = fleet.add(), fleet.add()
    fleet.plugin("app", version(2))
    stamp = machine.client.deploy(fleet.bundle, canary=0).generation
    assert {await fleet.call("app.version", generation=stamp) for _ in range(6)} == {2}
    assert {await fleet.call("app.version") for _ in range(6)} == {1}
    machine.client.discard()
    with pytest.raises(genswap.PluginBundleStaleError):
        await fleet.call("app.version", generation=stamp)


async def test_a_stamped_call_takes_its_checkpoint_from_queue_to_queue(fleet):
    source = """
    @plugin.tool(retries=1)
    def work(ctx: Context, padding):
        if ctx.restored is None:
            ctx.checkpoint("x" * 900_000)
            note("saved")
            gate("never", ctx.sleep)
        return [os.environ["MACHINE"], ctx.attempt, len(ctx.restored), len(padding)]
    """
    fleet.plugin("app", version(1, source))
    first = fleet.add()
    call = fleet.begin("app.work", {"padding": "y" * 900_000}, generation=first.generation)
    await fleet.noted("saved")
    later = fleet.machine()
    later.start()
    fleet.plugin("app", version(2, source))
    fleet.add()  # This one refuses it.
    first.stop_bridge()
    later.start_bridge()
    assert await call == [later.name, 2, 900_000, 900_000]


@pytest.mark.parametrize("timeout", [2, 3])
async def test_a_short_time_out_does_not_hide_that_a_stamp_is_stale(fleet, timeout):
    fleet.plugin("app", version(1))
    fleet.add()
    async with agents(fleet) as start:
        asked = {"name": "app.version", "generation": "0" * 16, "timeout": timeout, "catches": True}
        [caught] = await (await start(asked)).result()
    # On a machine too crowded to decide in time, the time-out has the refusal's words.
    assert caught["details"][0]["details"]["loaded"] == "0" * 16
    assert "genswap deploy" in caught["details"][0]["remedy"]


async def test_a_stamp_that_was_deployed_while_its_workflow_had_no_worker_is_not_stale(fleet):
    fleet.plugin("app", version(1))
    _, late = fleet.add(), fleet.add()
    fleet.plugin("app", version(2))
    stamp = late.client.deploy(fleet.bundle, dry_run=True).generation
    async with agents(fleet) as start:
        agent = await start(*[{"name": "app.version", "generation": stamp}] * 6)

        async def have_turned():
            return len(await activities(agent)) >= 12

        await eventually(have_turned)

    async def have_lain_in_vain():
        return not (await agent.describe()).raw_description.pending_activities

    await eventually(have_lain_in_vain)
    late.deploy()
    with pytest.raises(genswap.PluginBundleStaleError):  # Meanwhile its polls grow old.
        await fleet.call("app.version", generation="0" * 16)
    async with agents(fleet):
        assert await agent.result() == [2] * 6


async def test_a_refusal_leaves_the_key_free_unless_the_tool_has_run(fleet):
    source = """
    @plugin.tool
    def work(ctx: Context):
        note("work")
        gate("go", ctx.sleep)
        raise Abort()
    """
    fleet.plugin("app", version(1))
    machine = fleet.add()
    fleet.plugin("app", version(2, source))
    stamp = machine.client.deploy(fleet.bundle, dry_run=True).generation
    with pytest.raises(genswap.NotFoundError):
        await fleet.call("app.work", key="k")
    with pytest.raises(genswap.PluginBundleStaleError) as stale:
        await fleet.call("app.work", generation=stamp, key="k")
    assert "ran" not in stale.value.details
    machine.deploy()
    call = fleet.begin("app.work", generation=stamp, key="k")
    await fleet.noted("work")
    machine.deploy(app=version(3, source))
    fleet.open("go")
    for again in (call, fleet.call("app.work", key="k")):
        with pytest.raises(genswap.PluginBundleStaleError) as stale:
            await again
        assert stale.value.details["ran"]
    assert fleet.notes() == ["work"]


async def test_a_machine_lost_before_its_first_heartbeat_still_counts_as_an_attempt(fleet):
    source = """
    @plugin.tool
    def work(ctx: Context, bridge):
        if not os.path.exists("notes"):
            note("kills")
            os.kill(bridge, 9)
        return ctx.attempt
    """
    fleet.plugin("app", version(1, source))
    machine = fleet.add()
    async with agents(fleet) as start:
        args = {"bridge": machine.bridge.pid}
        agent = await start({"name": "app.work", "args": args, "generation": machine.generation})
        await fleet.noted("kills")
        before = len(await activities(agent))

        async def has_turned():
            return len(await activities(agent)) > before

        await eventually(has_turned)
        machine.kill_bridge()
        machine.start_bridge()
        assert await agent.result() == [2]


async def test_with_no_bridge_a_stamped_call_waits_and_is_not_stale(fleet):
    fleet.plugin("app", version(1))
    machine = fleet.machine()
    stamp = machine.start().status().generation
    async with agents(fleet) as start:
        agent = await start({"name": "app.version", "generation": stamp})

        async def is_checking():
            return "genswap.check" in dict(await activities(agent))

        await eventually(is_checking)
        machine.start_bridge()
        assert await agent.result() == [1]
