"""Who reaches a candidate, and how its trial ends, on a fake clock."""

from collections import Counter

import pytest
from simulation import World

from genswap.protocol import messages
from genswap.protocol.outcomes import Reason

LIVE, CANDIDATE = "a1 b1", "a2"


@pytest.fixture
def world(world):
    world.folders["bundle"] = LIVE
    world.boot("bundle")
    world.settle()
    return world


def try_out(world, share=1, name=CANDIDATE, **options):
    answer = world.serve(name, canary=share, **options)
    return answer


def side_of(world, name="a.work", reason=None, **fields):
    call = world.call(name, **fields)
    world.finish(*world.run_of(call), reason)
    return call.generation.id


def sides(world):
    return world.core.routing.live_id, world.core.routing.candidate_id


def candidates_worker(world):
    return world.core.routing.candidate.generation.seats["a"].serving[0]


def restart(world):
    world.boot("bundle")
    world.settle()
    return sides(world)


# Its share.


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 1])
def test_a_candidate_gets_its_share_of_each_of_two_callers_that_alternate(world, share):
    try_out(world, share)
    served = [side_of(world) for _ in range(400)]
    for caller in (served[::2], served[1::2]):
        assert Counter(caller)[CANDIDATE] == pytest.approx(200 * share, abs=3)


def test_a_larger_share_moves_sessions_only_toward_the_candidate(world):
    try_out(world, 0.2)
    ids = [f"chat {n}" for n in range(100)]
    before = {id for id in ids if side_of(world, session=id) == CANDIDATE}
    world.core.deployer.canary.set_share(None, 0.6)
    assert set() < before < {id for id in ids if side_of(world, session=id) == CANDIDATE}


def test_jobs_live_pins_and_tools_that_it_lacks_stay_with_the_live_generation(world):
    try_out(world)
    assert (side_of(world, pinned=LIVE), side_of(world, "b.work")) == (LIVE, LIVE)
    world.job("a.work")
    world.settle()
    assert [run.generation for _, run in world.running()] == [LIVE]


def test_a_job_that_a_candidate_spawns_runs_on_the_live_generation(world):
    try_out(world)
    world.request(*world.run_of(world.call("a.work")), "spawn", "a.work")
    world.settle()
    assert {run.generation for _, run in world.running()} == {LIVE, CANDIDATE}


def test_a_discarded_candidate_serves_its_holds_and_is_then_cleaned_up_as_rejected(world):
    try_out(world)
    world.core.routing.hold("turn")
    process = world.processes[candidates_worker(world)]
    world.discard()
    world.pass_time(10)
    assert (side_of(world), side_of(world, hold="turn")) == (LIVE, CANDIDATE)
    assert world.call("a.work", pinned=CANDIDATE).outcome.error.code == "PLUGIN_BUNDLE_STALE"
    world.core.routing.release("turn")
    world.pass_time(1)
    assert [it.reason for it in process.said if isinstance(it, messages.Stop)] == ["rejected"]


# Its probation.


def test_a_candidate_that_passes_its_probation_is_promoted(world):
    answer = try_out(world, probation=60)
    world.pass_time(59)
    assert (answer.done, sides(world)) == (False, (LIVE, CANDIDATE))
    world.pass_time(2)
    assert (answer.value.canary, sides(world)) == (None, (CANDIDATE, None))


def test_five_failures_in_a_row_of_a_tool_that_works_in_live_code_discard_it(world):
    answer = try_out(world, probation=60)
    side_of(world, pinned=LIVE)
    for reason in [Reason.ERROR] * 4 + [None] + [Reason.ERROR] * 5:
        assert side_of(world, reason=reason) == CANDIDATE
    assert (answer.error.details["phase"], sides(world)) == ("probation", (LIVE, None))
    assert [entry.generation for entry in world.core.history.entries] == [LIVE]


def test_a_tool_that_fails_in_live_code_too_is_not_held_against_the_candidate(world):
    side_of(world)
    try_out(world, probation=60)
    side_of(world, reason=Reason.ERROR, pinned=LIVE)
    for _ in range(10):
        side_of(world, reason=Reason.ERROR)
    assert sides(world) == (LIVE, CANDIDATE)


def test_a_crash_of_any_of_its_replicas_fails_the_probation(world):
    answer = try_out(world, name="a2*3", probation=60)
    world.exit([*world.processes][-1], -11)
    assert (answer.error.code, sides(world)) == ("DEPLOY_FAILED", (LIVE, None))


def test_a_crash_of_a_worker_that_it_shares_with_the_live_generation_does_not(world):
    try_out(world, name="a2 b1", probation=60)
    world.exit(world.core.routing.live.seats["b"].serving[0], -11)
    assert sides(world) == (LIVE, "a2 b1")


@pytest.mark.parametrize(
    ("event", "code"),
    [
        (World.discard, "CANCELLED"),
        (lambda world: world.deploy("a3"), "CANCELLED"),
        (lambda world: world.core.stop.begin(Reason.SHUTDOWN), "SUPERVISOR_UNAVAILABLE"),
    ],
    ids=["discard", "deploy", "stop"],
)
def test_a_probation_that_is_cut_short_promotes_nothing(world, event, code):
    answer = try_out(world, probation=60)
    event(world)
    world.pass_time(100)
    assert answer.error.code == code
    assert CANDIDATE not in world.core.history.was_live


def test_a_promotion_that_is_being_stored_overrules_a_failed_probation(world):
    answer = try_out(world, probation=60)
    side_of(world, pinned=LIVE)
    promoted = world.promote()
    for _ in range(5):
        side_of(world, reason=Reason.ERROR)
    world.settle()
    assert answer.value == promoted.value and sides(world) == (CANDIDATE, None)


# Promoting and discarding.


def test_a_discard_that_finds_a_promotion_being_stored_comes_too_late(world):
    try_out(world)
    promoted, discarded = world.promote(), world.discard()
    world.settle()
    assert (promoted.error, discarded.error.code) == (None, "NOT_FOUND")
    assert sides(world) == (CANDIDATE, None)


def test_that_discard_goes_through_if_the_promotion_cannot_be_stored(world):
    try_out(world)
    promoted, discarded = world.promote(), world.discard()
    world.commit(disk_full=True)
    assert (promoted.error.code, discarded.value.generation) == ("STORAGE_FAILED", CANDIDATE)
    assert restart(world) == (LIVE, None)


def test_a_discard_overtakes_a_promotion_that_waits_for_a_deploy(world):
    try_out(world)
    world.deploy("a3", dry_run=True)
    promoted, discarded = world.promote(), world.discard()
    assert discarded.value.generation == CANDIDATE
    world.settle()
    assert (promoted.error.code, sides(world)) == ("NOT_FOUND", (LIVE, None))


@pytest.mark.parametrize("later", ["a3", CANDIDATE])
def test_a_promotion_never_takes_a_candidate_that_came_after_it_was_asked_for(world, later):
    try_out(world)
    world.deploy(later, canary=0)
    promoted = world.promote()
    world.settle()
    assert (promoted.error is None, sides(world)) == (False, (LIVE, later))


def test_a_candidate_is_promoted_only_while_it_has_a_worker(world):
    try_out(world)
    world.exit(candidates_worker(world), -11)
    assert world.promote().error.code == "DEPLOY_FAILED"
    world.settle()
    world.promote()
    world.settle()
    assert sides(world) == (CANDIDATE, None)


def test_a_promotion_is_taken_back_if_the_worker_dies_while_it_is_being_stored(world):
    try_out(world)
    promoted = world.promote()
    world.exit(candidates_worker(world), -11)
    world.settle()
    assert (promoted.error.code, restart(world)) == ("DEPLOY_FAILED", (LIVE, None))


def test_a_rollback_to_the_candidate_is_pointed_to_promote(world):
    try_out(world)
    assert "promote" in world.deploy("", generation=CANDIDATE, kind="rollback").error.remedy


def test_a_failed_deploy_leaves_the_candidate_and_an_unchanged_one_discards_it(world):
    try_out(world)
    world.deploy("a3")
    world.commit(disk_full=True)
    world.pass_time(2)
    assert sides(world) == (LIVE, CANDIDATE)
    world.serve("bundle")
    assert sides(world) == (LIVE, None)


def test_a_candidate_may_share_an_exclusive_plugin_but_not_change_it(world):
    world.deploy("a1 x1")
    assert try_out(world, name="a2 x2").error.code == "BAD_REQUEST"
    assert try_out(world, name="a2 x1").value.kept == ["x"]


# Restarts.


@pytest.mark.parametrize("is_discarded", [False, True])
def test_no_restart_serves_a_candidate_that_is_still_in_the_bundle(world, is_discarded):
    world.folders["bundle"] = CANDIDATE
    try_out(world, name="bundle")
    if is_discarded:
        world.discard()
    assert [restart(world), restart(world)] == [(LIVE, None)] * 2
    assert len(world.logged("candidate_not_resumed")) == 2


def test_nor_does_one_that_follows_a_kill_while_the_candidate_was_starting(world):
    world.folders["bundle"] = CANDIDATE
    world.deploy("bundle", canary=0.1)
    world.commit()
    assert restart(world) == (LIVE, None)


def test_a_restart_serves_a_promoted_candidate_and_any_later_edit(world):
    world.folders["bundle"] = CANDIDATE
    try_out(world, name="bundle")
    world.promote()
    world.settle()
    assert restart(world) == (CANDIDATE, None)
    world.folders["bundle"] = "a3"
    assert restart(world) == ("a3", None)
    world.folders["bundle"] = CANDIDATE
    assert restart(world) == (CANDIDATE, None)
