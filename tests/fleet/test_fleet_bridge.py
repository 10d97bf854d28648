"""The bridge says what it is waiting for, and goes on by itself once that is there."""

import contextlib
import subprocess

import pytest
from fleet_rig import ENVIRONMENT, TEMPORAL, Fleet, Server, eventually
from rig import until, version
from temporalio.client import Client

import genswap
from genswap.temporal import call

pytestmark = pytest.mark.anyio


def waits_for(machine, words):
    def said():
        last = [it for it in machine.log() if it["event"].startswith("bridge_")][-1:]
        return next((it for it in last if words in it.get("error", "")), None)

    record = until(said, f"the bridge says {words!r}")
    assert record["event"] == "bridge_waiting" and record["remedy"]
    return record


async def test_a_server_that_is_unreachable_at_the_start_and_later(needs_server, tmp_path):
    server = Server(tmp_path, "--db-filename", tmp_path / "temporal.db")
    fleet = Fleet(tmp_path, server.address)
    source = """
    @plugin.tool
    def waits(ctx: Context):
        note("waits")
        gate("go", ctx.sleep)
        ctx.checkpoint(1)
        return "done"
    """
    try:
        fleet.plugin("app", version(1, source))
        machine = fleet.machine()
        machine.start()
        machine.launch_bridge()
        waits_for(machine, f"Temporal cannot be reached at {server.address}")
        server.start()
        await fleet.connect()
        assert await fleet.call("app.version") == 1

        running = fleet.begin("app.waits", key="kept")
        await fleet.noted("waits")
        server.stop()
        waits_for(machine, "Temporal cannot be reached")
        fleet.open("go")
        for failing in (fleet.call("app.version", timeout=1), running):
            with pytest.raises(genswap.SupervisorUnavailableError, match=server.address):
                await failing
        server.start()
        assert await fleet.call("app.waits", key="kept") == "done"
        assert await fleet.call("app.version", generation=machine.generation) == 1
    finally:
        try:
            fleet.close()
        finally:
            server.stop()


async def test_a_namespace_that_is_not_there_yet(fleet):
    fleet.plugin("app", version(1))
    machine, namespace = fleet.machine(), fleet.queue
    machine.start()
    machine.launch_bridge(env={"TEMPORAL_NAMESPACE": namespace})
    assert "TEMPORAL_NAMESPACE" in waits_for(machine, f"no namespace {namespace!r}")["remedy"]
    client = await Client.connect(fleet.address, namespace=namespace)
    with pytest.raises(genswap.NotFoundError, match=f"no namespace '{namespace}'"):
        await call(client, "app.version", queue=fleet.queue)
    create = [TEMPORAL, "operator", "namespace", "create", "-n", namespace]
    subprocess.run([*create, "--address", fleet.address], env=ENVIRONMENT, check=True)
    machine.polls(machine.generation)

    async def answer():
        with contextlib.suppress(genswap.NotFoundError):  # The server's parts learn of it in turn.
            return await call(client, "app.version", queue=fleet.queue)

    assert await eventually(answer) == 1


async def test_a_supervisor_that_is_away_empty_killed_or_stopped(fleet):
    fleet.plugin("app", version(1))
    machine = fleet.machine()
    machine.launch_bridge()
    waits_for(machine, f"No supervisor is running at {machine.state}")
    early = fleet.begin("app.version")
    machine.launch(bundle=False)
    waits_for(machine, "Nothing has been deployed")
    machine.deploy()
    assert await early == 1
    for end in (machine.kill, machine.stop):
        end()
        waits_for(machine, "No supervisor is running")
        waiting = fleet.begin("app.version")
        machine.start()
        assert await waiting == 1


async def test_a_bridge_whose_supervisor_is_away_takes_no_calls_from_the_others(fleet):
    fleet.plugin("app", version(1))
    gone, _ = fleet.add(), fleet.add()
    gone.kill()
    waits_for(gone, "No supervisor is running")
    for number in range(10):
        id = f"{fleet.queue}-{number}"
        handle = await fleet.temporal.start_workflow(
            "genswap.call", {"name": "app.version"}, id=id, task_queue=fleet.queue
        )
        await handle.result()
        events = [each async for each in handle.fetch_history_events()]
        assert max(each.activity_task_started_event_attributes.attempt for each in events) == 1


async def test_the_bridge_as_the_host_hands_its_calls_on_at_a_stop(fleet):
    source = """
    @plugin.tool(retries=0)
    def waits(ctx: Context):
        note(os.environ["MACHINE"])
        gate("go", ctx.sleep)
        return os.environ["MACHINE"]
    """
    fleet.plugin("app", version(1, source))
    machine = fleet.machine()
    machine.start("--", *machine.bridge_words())
    assert await fleet.call("app.version") == 1
    machine.deploy(app=version(2, source))  # The host's $GENSWAP_GENERATION pins nothing.
    assert await fleet.call("app.version") == 2
    call = fleet.begin("app.waits")
    await fleet.noted("a")
    fleet.add()
    machine.stop()
    handle = None

    async def has_moved():
        nonlocal handle
        query = f"TaskQueue = '{fleet.queue}' AND ExecutionStatus = 'Running'"
        async for each in fleet.temporal.list_workflows(query):
            handle = fleet.temporal.get_workflow_handle(each.id)
        return handle and "b" in fleet.notes()

    await eventually(has_moved)
    [pending] = (await handle.describe()).raw_description.pending_activities
    assert pending.last_failure.application_failure_info.type == "INTERRUPTED"
    fleet.open("go")
    assert await call == "b"


async def test_tls_against_a_server_that_has_none(fleet):
    machine = fleet.machine()
    machine.launch_bridge(env={"TEMPORAL_TLS": "true"})
    assert "TLS" in waits_for(machine, "Temporal cannot be reached")["remedy"]


@pytest.mark.parametrize(
    ("words", "variables", "said"),
    [
        (["--queue", ""], {}, "cannot be the name of a queue"),
        (["--queue", "q", "--address", "127.0.0.1:abc"], {}, "HOST:PORT"),
        (["--queue", "q"], {"TEMPORAL_PROFILE": "absent"}, "absent"),
        (["--queue", "q"], {"TEMPORAL_TLS_CLIENT_CERT_PATH": "absent.pem"}, "absent.pem"),
    ],
)
def test_bad_settings_end_the_bridge_at_once(rig, words, variables, said):
    done = rig.cli(
        "temporal", "--address", "127.0.0.1:1", *words, code=1, env=ENVIRONMENT | variables
    )
    assert "BAD_REQUEST" in done.stderr and said in done.stderr
