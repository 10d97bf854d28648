"""How a candidate is judged: its count of failures, its probation, and workers that die."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from raw import Raw
from rig import until, version

import genswap
from genswap import Client, DeployFailedError, GenswapError

BROKEN = "@plugin.tool\ndef version(): raise ValueError('a bug')\n"
DIES = "@plugin.tool\ndef die(): os._exit(1)\n"


@pytest.fixture
def client(rig):
    client = rig.serve(app=version(1))
    client.call("app.version")  # Probation judges only the tools that are known to work.
    return client


@pytest.fixture
def on_probation(rig, client):
    """Begins a deploy, and returns its future once there is a candidate."""

    def begin(source, share=1, seconds=600):
        count = len(rig.log("candidate_ready"))
        rig.plugin("app", source)
        verdict = pool.submit(deployer.deploy, rig.bundle, canary=share, probation=seconds)
        rig.logged("candidate_ready", count + 1)
        return verdict

    with ThreadPoolExecutor() as pool, Client(rig.state) as deployer:
        yield begin
        with contextlib.suppress(GenswapError):
            client.discard()


def failures(client, calls):
    count = 0
    for _ in range(calls):
        try:
            client.call("app.version")
        except genswap.PluginError:
            count += 1
    return count


def test_a_candidate_that_lasts_is_promoted(rig, client):
    rig.plugin("app", version(2))
    receipt = client.deploy(rig.bundle, canary=0.1, probation=0.1)
    status = client.status()
    assert (receipt.canary, status.candidate, status.generation) == (None, None, receipt.generation)
    assert client.call("app.version") == 2


@pytest.mark.parametrize("share", [0.2, 1])
def test_a_candidate_that_fails_is_discarded_after_five_calls(rig, client, on_probation, share):
    live, pid = client.status().generation, rig.pid("app")
    verdict = on_probation(BROKEN, share)
    assert failures(client, 100) == 5
    with pytest.raises(DeployFailedError, match=r"5 times in a row.*a bug") as caught:
        verdict.result()
    assert (caught.value.details["phase"], caught.value.details["serving"]) == ("probation", live)
    status = client.status()
    assert (status.candidate, status.last_deploy.ok, rig.pid("app")) == (None, False, pid)
    assert [each.generation for each in client.history()] == [live]
    assert rig.logged("candidate_discarded")["failures"] == 5


def test_a_crash_ends_the_probation(client, on_probation):
    verdict = on_probation(version(2, DIES))
    with pytest.raises(genswap.WorkerCrashedError):
        client.call("app.die")
    with pytest.raises(DeployFailedError, match="probation: its worker"):
        verdict.result()
    assert client.call("app.version") == 1


def test_a_tool_that_fails_on_both_sides_is_not_held_against_the_candidate(rig, on_probation):
    flaky = "@plugin.tool\ndef version(): assert not os.path.exists('outage')\n"
    rig.deploy(app=flaky)
    verdict = on_probation(flaky + "# Changed.", 0.5)
    rig.open("outage")
    assert failures(rig.client, 30) == 30
    assert rig.client.promote().generation == verdict.result().generation


@pytest.mark.parametrize("by", ["a discard", "a deploy", "another candidate"])
def test_a_probation_is_cancelled_by(rig, client, on_probation, by):
    verdict = on_probation(version(2))
    rig.plugin("app", version(3))
    if by == "a discard":
        client.discard()
    else:
        client.deploy(rig.bundle, canary=None if by == "a deploy" else 1)
    with pytest.raises(genswap.CallCancelledError, match="discarded in its probation"):
        verdict.result()
    assert client.call("app.version") == (1 if by == "a discard" else 3)


def test_a_promotion_ends_the_probation_for_good(rig, client, on_probation):
    verdict = on_probation(BROKEN)
    assert client.promote().generation == verdict.result().generation
    assert (failures(client, 10), rig.log("rolled_back")) == (10, [])


def test_a_probation_goes_on_when_its_client_leaves_and_when_the_share_changes(rig, client):
    rig.plugin("app", BROKEN)
    with Raw(rig.state) as raw:
        raw.send("deploy", {"path": str(rig.bundle), "canary": 0, "probation": 600})
        rig.logged("candidate_ready")
    client.promote(canary=1)
    assert (failures(client, 10), client.status().candidate) == (5, None)


def test_a_stop_answers_the_probation_and_promotes_nothing(rig, on_probation):
    verdict = on_probation(version(2))
    rig.stop()
    with pytest.raises(genswap.SupervisorUnavailableError):
        verdict.result()
    assert rig.start().call("app.version") == 1


def test_only_what_is_the_candidates_fault_counts_as_a_failure(rig, client):
    tools = """
    @plugin.tool
    def fail(): 1 / 0
    @plugin.tool
    def wait(ctx: Context): note("waiting"); ctx.sleep(600)
    @plugin.tool
    def secret(): pass
    @plugin.hook("before_call", tools="app.secret")
    def refuse(call): raise Deny("no")
    """
    rig.plugin("app", version(2, tools))
    client.deploy(rig.bundle, canary=1)
    for tool, args in (("fail", {}), ("secret", {}), ("version", {"unknown": 1})):
        with pytest.raises(GenswapError):
            client.call(f"app.{tool}", args)
    waiting = client.start("app.wait")
    rig.noted("waiting")
    waiting.cancel()
    until(lambda: client.status().candidate.calls == 4)
    assert client.discard().failures == 1


def test_a_tool_that_neither_side_has_is_no_failure_of_the_candidate(rig, client):
    rig.plugin("app", version(2))
    client.deploy(rig.bundle, canary=1)
    with client.hold() as turn, pytest.raises(genswap.NotFoundError):
        turn.call("app.typo")
    assert client.discard().failures == 0


def test_a_candidates_worker_is_restarted_and_can_then_be_promoted(rig, client):
    rig.plugin("app", version(2, DIES))
    client.deploy(rig.bundle, canary=1)
    with pytest.raises(genswap.WorkerCrashedError):
        client.call("app.die")
    assert client.call("app.version") == 2
    client.promote()
    assert client.call("app.version") == 2


def test_a_candidate_whose_worker_keeps_dying_is_not_promoted(rig, client):
    rig.plugin("app", version(2, DIES + "assert not os.path.exists('cursed')"))
    made = client.deploy(rig.bundle, canary=1)
    rig.open("cursed")
    with pytest.raises(genswap.WorkerCrashedError):
        client.call("app.die")
    rig.logged("worker_backoff", 2)
    with pytest.raises(DeployFailedError, match=r"app.*[Dd]iscard"):
        client.promote()
    assert client.discard().generation == made.generation
    assert client.call("app.version") == 1


def test_a_candidate_whose_worker_cannot_get_through_its_restart_is_not_promoted(rig, client):
    slow_to_fail = """
@plugin.setup
def connect():
    if os.path.exists("cursed"):
        note("connecting")
        if open("notes").read().count("connecting") > 2: gate("never")
        raise ConnectionError
"""
    rig.plugin("app", version(2, DIES + slow_to_fail))
    client.deploy(rig.bundle, canary=1)
    rig.open("cursed")
    with pytest.raises(genswap.WorkerCrashedError):
        client.call("app.die")
    rig.noted("connecting", 3)
    with pytest.raises(DeployFailedError, match=r"app.*[Dd]iscard"):
        client.promote()


def test_a_candidate_that_lacks_a_tool_in_use_fails_though_no_call_does(client, on_probation):
    verdict = on_probation(DIES)
    assert failures(client, 5) == 0
    with pytest.raises(DeployFailedError, match="The candidate lacks it"):
        verdict.result(30)
