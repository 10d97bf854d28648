"""A held turn stays in one generation, from either client, from a session and from a shell."""

import asyncio
import json
import os
import shlex
import signal
import subprocess

import pytest
from commands import GENSWAP
from rig import PATIENCE, alive, until, version

import genswap
from genswap import AsyncClient, Client, PluginBundleStaleError

RELAY = """
@plugin.tool
def relay(ctx: Context): return [ctx.call("app.version"), ctx.generation]
@plugin.tool
def session(ctx: Context): return ctx.session
"""


def app(number):
    """All that it has tells `number`, and one tool is in no other version."""
    return version(
        number,
        f"""
        @plugin.tool
        def only_in_{number}(text: str = ""): return text
        @plugin.tool
        def twice(): yield from [{number}, {number}]
        @plugin.tool
        def slow(): note("began"); gate("go"); return {number}
        @plugin.hook("stamp")
        def stamp(value): return {number}
        @plugin.hook("settings")
        def settings(value): return {{"number": {number}}}
        @plugin.cleanup
        def down(ctx: Context): note(f"{number} ends for {{ctx.reason}}")
        """,
    )


@pytest.fixture
def client(rig):
    return rig.serve(app=app(1), front=RELAY)


@pytest.mark.parametrize("owner", ["client", "session"])
def test_all_that_a_turn_does_stays_in_its_generation(rig, client, owner):
    first = client.status().generation
    with (client.open_session("s") if owner == "session" else client).hold() as turn:
        rig.deploy(app=app(2))
        rig.deploy(app=app(3))
        assert (turn.generation, client.call("app.version")) == (first, 3)
        assert turn.call("front.relay") == [1, first]
        assert turn.call("front.session") == {"session": "s", "client": None}[owner]
        assert turn.start("app.version").result() == turn.transform("stamp") == 1
        assert list(turn.stream("app.twice")) == [1, 1]
        assert turn.emit("stamp")["app"].value == 1
        assert turn.settings() == {"number": 1}
        assert [each.name for each in turn.tools() if "only" in each.name] == ["app.only_in_1"]
        with pytest.raises(genswap.NotFoundError, match=first):
            turn.call("app.only_in_3")
        rig.noted("2 ends for swap")
        assert "1 ends for swap" not in rig.notes()
    rig.noted("1 ends for swap")


@pytest.mark.parametrize("owner", ["client", "session"])
def test_all_that_an_async_turn_does_stays_in_its_generation(rig, client, owner):
    async def main():
        async with AsyncClient(rig.state) as host:
            holder = await host.open_session() if owner == "session" else host
            async with holder.hold() as turn:
                rig.plugin("app", app(2))
                assert (await host.deploy(rig.bundle)).previous == turn.generation
                assert await turn.call("front.relay") == [1, turn.generation]
                assert await (await turn.start("app.version")).result() == 1
                assert [item async for item in turn.stream("app.twice")] == [1, 1]
                assert await turn.transform("stamp") == (await turn.emit("stamp"))["app"].value == 1
                assert await turn.settings() == {"number": 1}
                assert "app.only_in_1" in [each.name for each in await turn.tools()]
            with pytest.raises(PluginBundleStaleError):
                await turn.call("app.version")
            assert (await host.status()).holds == 0

    asyncio.run(main())


def test_a_task_that_is_cancelled_leaves_no_hold_behind(rig, client):
    async def take_turn(host):
        async with host.hold():
            await asyncio.Event().wait()

    async def main():
        async with AsyncClient(rig.state) as host:
            await host.status()
            for steps in range(1, 30):  # Some are cancelled before their hold comes, some after.
                task = asyncio.create_task(take_turn(host))
                for _ in range(steps):
                    await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task])
            await asyncio.to_thread(until, lambda: client.status().holds == 0)

    asyncio.run(main())


def test_an_async_turn_that_was_never_entered_says_how_to_enter_it(rig, client):
    async def main():
        async with AsyncClient(rig.state) as host:
            with pytest.raises(genswap.GenswapError, match="async with"):
                await host.hold().call("app.version")

    asyncio.run(main())


def test_status_and_the_log_show_what_a_deploy_has_left_held(rig, client):
    with client.hold() as turn, client.hold():
        rig.deploy(app=app(2))
        with client.hold():
            status, shown = client.status(), rig.cli("status").stdout
    (old,) = status.draining
    assert (status.holds, old.generation, old.holds) == (3, turn.generation, 2)
    assert "Held turns: 3." in shown and "holds: 2." in shown
    held = rig.logged("generation_held")
    assert (held["generation"], held["holds"]) == (turn.generation, 2)


@pytest.mark.parametrize("ending", ["an error", "release", "being dropped", "its client closing"])
def test_a_turn_ends_with(rig, client, ending):
    with Client(rig.state) as host:
        turn = host.hold()
        rig.deploy(app=app(2))
        if ending == "an error":
            with pytest.raises(genswap.NotFoundError), turn:
                turn.call("app.absent")
        elif ending == "release":
            turn.release()
            turn.release()
        elif ending == "being dropped":
            del turn
        else:
            host.close()
        rig.noted("1 ends for swap")


def test_a_call_that_has_begun_outlives_its_turn_and_no_later_one_begins(rig, client):
    with client.hold() as turn:
        rig.deploy(app=app(2))
        slow = turn.start("app.slow")
    with pytest.raises(PluginBundleStaleError, match=r"released.*new hold"):
        turn.call("app.version")
    rig.open("go")
    assert slow.result() == 1


def test_a_job_of_a_turn_runs_on_the_live_generation(rig, client):
    with client.hold() as turn:
        rig.deploy(app=app(2))
        assert turn.start("app.version", durable=True).result() == 2


def test_a_pinned_client_is_refused_in_a_turn_too(rig, client):
    with Client(rig.state, generation=client.status().generation) as pinned, pinned.hold() as turn:
        rig.deploy(app=app(2))
        for act in (lambda: turn.call("app.version"), turn.tools, turn.settings, pinned.hold):
            with pytest.raises(PluginBundleStaleError, match="re-pin"):
                act()


def test_a_turn_that_outlasts_retire_after_is_refused_and_logged(rig):
    rig.config("retire_after = 0.05")
    client = rig.serve(app=app(1))
    with client.hold() as turn:
        rig.deploy(app=app(2))
        expired = rig.logged("holds_expired")
        assert (expired["generation"], expired["holds"]) == (turn.generation, 1)
        for act in (lambda: turn.call("app.version"), lambda: next(turn.stream("app.twice"))):
            with pytest.raises(PluginBundleStaleError, match="retire_after"):
                act()
        rig.noted("1 ends for swap")
    assert (client.call("app.version"), client.status().holds) == (2, 0)


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_turn_holds_up_no_stop_and_is_refused_after_the_restart(rig, client, ending):
    with client.hold() as turn:
        rig.deploy(app=app(2))
        getattr(rig, ending)()
        assert ("1 ends for shutdown" in rig.notes()) == (ending == "stop")
        assert not rig.log("drain_budget_exceeded")
        rig.start()
        with pytest.raises(PluginBundleStaleError, match="restarted"):
            turn.call("app.version")
    assert client.call("app.version") == 2


def test_a_turn_loses_only_the_exclusive_plugin_that_was_handed_over(rig):
    rig.config("[plugins.app]\nexclusive = true")
    client = rig.serve(app=app(1), front=version(1, RELAY))
    with client.hold() as turn:
        rig.deploy(app=app(2), front=version(2, RELAY))
        for tool in ("app.version", "front.relay"):
            with pytest.raises(PluginBundleStaleError, match="exclusive"):
                turn.call(tool)
        with pytest.raises(PluginBundleStaleError):
            turn.transform("stamp")
        assert turn.call("front.version") == 1


def test_a_held_worker_that_crashes_comes_back_with_the_held_code(rig, client):
    old = rig.pid("app")
    with client.hold() as turn:
        rig.deploy(app=app(2))
        os.kill(old, signal.SIGKILL)
        rig.logged("worker_crashed")
        assert turn.call("app.version") == 1


def test_a_turn_keeps_the_plugin_and_the_gate_that_a_deploy_removed(rig):
    guard = "@plugin.hook('before_call', tools='app.slow')\ndef no(call): raise Deny('never')"
    client = rig.serve(app=app(1), guard=version("guard", guard))
    with client.hold() as turn:
        (rig.bundle / "guard.py").unlink()
        assert rig.deploy().removed == ["guard"]
        assert turn.call("guard.version") == "guard"
        with pytest.raises(genswap.DeniedError):
            turn.call("app.slow")


def test_a_turn_stays_with_a_generation_that_is_rolled_back(rig, client):
    rig.deploy(app=app(2))
    with client.hold() as turn:
        client.rollback()
        assert (turn.call("app.version"), client.call("app.version")) == (2, 1)


def test_there_is_nothing_to_hold_before_the_first_deploy(rig):
    rig.launch(bundle=False)
    rig.logged("waiting_for_deploy")
    with pytest.raises(genswap.PluginUnavailableError, match="Deploy first"):
        rig.client.hold()


def test_the_command_keeps_a_script_in_one_generation(rig, client):
    first, command = client.status().generation, shlex.join(GENSWAP)
    rig.plugin("app", app(2))
    script = f"""
    {command} deploy plugins >&2
    echo $GENSWAP_GENERATION
    {command} call app.only_in_1 text=7 --json
    {command} call app.twice --stream
    {command} tools | grep -o only_in_.
    exit 7
    """
    shown = rig.cli("hold", "--", "sh", "-c", script, code=7).stdout
    assert shown.split() == [first, '"7"', "1", "1", "only_in_1"]
    rig.noted("1 ends for swap")


def test_a_hold_inside_the_command_stays_in_the_outer_turn(rig, client):
    rig.plugin("app", app(2))
    command = shlex.join(GENSWAP)
    script = f"{command} deploy plugins >&2; {command} hold -- {command} call app.version"
    assert rig.cli("hold", "--", "sh", "-c", script).stdout == "1\n"


def test_the_command_runs_nothing_if_it_cannot_hold(rig, client):
    touch = ("--json", "--", "touch", "ran")
    stale = rig.cli("hold", "--generation", "0" * 16, *touch, code=3)
    assert json.loads(stale.stdout)["error"]["code"] == "PLUGIN_BUNDLE_STALE"
    assert "absent cannot be run" in rig.cli("hold", "--", "./absent", code=2).stderr
    rig.cli("hold", code=2)
    rig.stop()
    rig.cli("hold", *touch, code=4)
    assert not (rig.folder / "ran").exists()


def test_sigterm_to_the_command_reaches_its_script(rig, client):
    script = "trap 'kill $!; exit 9' TERM; sleep 60 & echo $$; wait"
    command = [*GENSWAP, "hold", "--state", rig.state, "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        shell = int(holder.stdout.readline())
        try:
            holder.terminate()
            assert (holder.wait(PATIENCE), alive(shell)) == (9, False)
        finally:
            if alive(shell):
                os.kill(shell, signal.SIGTERM)
