"""Jobs: what was acknowledged survives SIGKILL, and what a user stopped stays stopped."""

import os
import subprocess

import pytest
from rig import can_unshare, until, version

import genswap

APP = """
@plugin.tool
def waits(ctx: Context, tag: str = ""):
    note(f"run {tag}")
    gate("go", ctx.sleep)
    return ctx.attempt

@plugin.tool
def steps(ctx: Context):
    if ctx.restored is None:
        ctx.checkpoint({"done": 1})
        note("saved")
    gate("go", ctx.sleep)
    return ctx.restored

@plugin.tool
def asks(ctx: Context):
    note("run ask")
    ctx.ask(open("question").read() if os.path.exists("question") else "Sure?")
    note("allowed")
    gate("go", ctx.sleep)

@plugin.tool
async def parent(child: str, ctx: AsyncContext):
    note(await ctx.spawn(child))
    await ctx.ask("Go on?")

@plugin.tool
def middle(ctx: Context): return ctx.spawn("app.waits")

@plugin.tool
def backs_off(): note("run backs_off"); raise Abort(retry_after=600)

@plugin.tool(retries=3)
def poison(): os.abort()

@plugin.tool
def brief(ctx: Context): ctx.sleep(0.3); return "fine"

@plugin.tool
def echo(value): return value
"""


@pytest.fixture
def client(rig):
    return rig.serve(app=version(1, APP))


def start(client, tool, **args):
    return client.start(f"app.{tool}", args, durable=True)


def revive(rig):
    rig.kill()
    start(rig.start(), "version").result()  # By now, older jobs have had their turn.


def states(client):
    return sorted((each.name, each.state) for each in client.jobs() if each.name != "app.version")


def test_a_kill_right_after_the_start_and_after_the_result(rig, client):
    job = start(client, "waits")
    revive(rig)
    rig.open("go")
    result = job.result()
    runs = rig.notes()
    revive(rig)
    assert (client.job(job.id).result(), rig.notes()) == (result, runs)


def test_a_kill_right_after_a_checkpoint(rig, client):
    job = start(client, "steps")
    rig.noted("saved")
    revive(rig)
    rig.open("go")
    assert (job.result(), job.info().attempt) == ({"done": 1}, 2)


def test_a_kill_right_after_a_cancel_in_each_state(rig):
    rig.config("[plugins.app]\nthreads = 2")
    client = rig.serve(app=version(1, APP))
    jobs = [start(client, "backs_off"), *(start(client, "waits", tag=tag) for tag in "abc")]
    until(
        lambda: [job.info().state for job in jobs] == ["retrying", "running", "running", "queued"]
    )
    until(lambda: len(rig.notes()) == 3)
    assert all(job.cancel() for job in reversed(jobs))
    revive(rig)
    assert {(job.info().state, job.info().reason) for job in jobs} == {("cancelled", "user")}
    assert len(rig.notes()) == 3


def test_an_open_ask_survives_a_kill_and_a_stop_and_so_does_its_approval(rig, client):
    job = start(client, "asks")
    ask = next(job.events())
    revive(rig)
    rig.stop()
    rig.start()
    assert (job.info().state, job.info().ask.ask_id) == ("waiting", ask.ask_id)
    assert (next(job.events()).question, rig.notes()) == ("Sure?", ["run ask"])
    job.answer(True, ask.ask_id)
    revive(rig)
    rig.open("go")
    assert [event.kind for event in job.events()] == ["done"]
    assert job.info().state == "completed"


def test_an_approval_is_not_reused_for_another_question(rig, client):
    job = start(client, "asks")
    next(job.events())
    job.answer(True)
    rig.noted("allowed")
    (rig.folder / "question").write_text("Something else?")
    revive(rig)
    assert next(job.events()).question == "Something else?"
    assert rig.notes().count("allowed") == 1


def test_a_kill_right_after_a_spawn_makes_no_second_child(rig, client):
    job = start(client, "parent", child="app.steps")
    next(job.events())
    revive(rig)
    job.answer(True)
    job.result()
    first, again = [note for note in rig.notes() if note != "saved"]
    assert (first, client.job(first).info().parent) == (again, job.id)


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("how", ["cancel", "decline"])
def test_a_users_stop_cancels_all_below_even_through_an_ended_job(rig, client, how, durable):
    call = client.start("app.parent", {"child": "app.middle"}, durable=durable)
    next(call.events())
    rig.noted("run ")
    until(lambda: ("app.middle", "completed") in states(client))
    call.cancel() if how == "cancel" else call.answer(False)
    revive(rig)
    assert ("app.waits", "cancelled") in states(client)
    assert rig.notes().count("run ") == 1


def test_a_childs_decline_ends_only_the_child(rig, client):
    job = start(client, "parent", child="app.asks")
    child = until(lambda: [each for each in client.jobs() if each.parent and each.ask])[0]
    client.job(child.id).answer(False)
    next(job.events())
    job.answer(True)
    job.result()
    assert states(client) == [("app.asks", "declined"), ("app.parent", "completed")]


def test_a_key_gives_the_same_job_for_the_same_tool(rig, client):
    def keyed(tool):
        return client.start(f"app.{tool}", durable=True, key="'; DROP TABLE jobs; --").id

    first = keyed("version")
    revive(rig)
    assert first == keyed("version") != keyed("brief")


def test_a_job_whose_tool_is_gone_fails_and_an_unknown_one_is_refused(rig, client):
    job = start(client, "waits")
    rig.noted("run ")
    rig.kill()
    rig.serve(app=version(2))
    for refused in (job.result, lambda: start(client, "waits"), lambda: client.job("nope")):
        with pytest.raises(genswap.NotFoundError):
            refused()
    assert job.info().state == "failed"


def test_a_poison_job_fails_at_its_cap_and_its_neighbours_complete(rig, client):
    neighbours = [start(client, "brief") for _ in range(3)]
    poison = start(client, "poison")
    until(lambda: poison.info().state == "retrying")
    rig.kill()
    rig.start()
    with pytest.raises(genswap.WorkerCrashedError):
        poison.result()
    assert poison.info().attempt in (4, 5)  # The kill may have cut one short, which is free.
    assert [job.result() for job in neighbours] == ["fine"] * 3


def test_the_jobs_command(rig, client):
    ids = [rig.cli("call", "app.asks", "--durable").stdout.strip() for _ in range(3)]
    until(lambda: states(client) == [("app.asks", "waiting")] * 3)
    assert rig.cli("jobs").stdout.count("asks: Sure?") == 3
    rig.open("go")
    for action, id in zip(("approve", "decline", "cancel"), ids, strict=True):
        rig.cli("jobs", action, id)
    client.job(ids[0]).result()
    shown = [rig.json("jobs", "show", id)["state"] for id in ids]
    assert shown == ["completed", "declined", "cancelled"]
    assert "ended already" in rig.cli("jobs", "cancel", ids[0], code=1).stderr
    assert "no open ask" in rig.cli("jobs", "approve", ids[1], code=1).stderr
    assert "no job" in rig.cli("jobs", "show", "nope", code=1).stderr


@pytest.mark.skipif(not can_unshare("-rm"), reason="needs mount namespaces")
def test_a_full_disk_is_a_clear_error_and_loses_nothing(rig):
    rig.plugin("app", version(1, APP))
    rig.state.mkdir()
    # The sockets of a long path lie outside the state folder, where the test can reach them.
    rig.state = rig.state / ("long" * 30)
    script = 'mount -t tmpfs -o size=6m tmpfs state && exec "$@"'
    rig.launch(prefix=["unshare", "-rm", "sh", "-c", script, "sh"])
    rig.client = client = genswap.Client(rig.logged("starting")["endpoint"])
    waiting = start(client, "waits")
    filler = f"/proc/{rig.process.pid}/root{rig.state}/filler"
    subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=4k"], capture_output=True)

    rig.file("data", "x" * 100_000)
    with pytest.raises(genswap.StorageFailedError):
        rig.deploy(app=version(2, APP))
    accepted = []
    with pytest.raises(genswap.StorageFailedError):
        for _ in range(100):
            accepted.append(start(client, "echo", value="x" * 100_000))
    assert client.call("app.version") == 1

    os.unlink(filler)
    rig.open("go")
    assert all(job.result() for job in (waiting, *accepted))
    assert len(client.jobs()) == len(accepted) + 1
    rig.deploy()
    assert client.call("app.version") == 2
