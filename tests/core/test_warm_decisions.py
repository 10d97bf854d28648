"""Which replaced workers `keep_warm` keeps, and for how long, on a fake clock."""

import pytest
from simulation import KEEP_WARM

from genswap.protocol import messages
from genswap.protocol.outcomes import Reason


def deploy(world, *bundles, **options):
    for bundle in bundles:
        answer = world.deploy(bundle, **options)
        world.pass_time(1)
    return answer.value


def roll_back(world):
    return deploy(world, "", kind="rollback")


def alive(world):
    return sorted(worker.seat.spec.revision for worker in world.processes)


def warm(world):
    return [each.generation for each in world.core.deployer.retirement.warm()]


def oldest(world):
    return next(iter(world.processes))


def test_a_rollback_to_a_warm_generation_starts_no_worker(world):
    deploy(world, "a1*2")
    workers = list(world.processes)
    deploy(world, "a2 +warm")
    assert (roll_back(world).started, list(world.processes)) == ([], workers)
    world.pass_time(2 * KEEP_WARM)
    assert list(world.processes) == workers


def test_cleanups_wait_until_the_time_is_up(world):
    deploy(world, "a1", "a2 +warm")
    process = world.processes[oldest(world)]
    world.pass_time(KEEP_WARM - 2)
    assert (warm(world), process.was_told(messages.Stop)) == (["a1"], False)
    world.pass_time(2)
    assert (warm(world), alive(world), process.said[-1].reason) == ([], ["a2"], "swap")
    assert roll_back(world).started == ["a"]


def test_the_time_counts_from_the_swap_and_cuts_no_call_short(world):
    deploy(world, "a1")
    call = world.call("a.work")
    deploy(world, "a2 +warm")
    world.pass_time(KEEP_WARM + 10)
    world.finish(*world.run_of(call))
    world.pass_time(1)
    assert (call.state, alive(world)) == ("completed", ["a2"])


def test_a_rollback_that_has_taken_warm_workers_keeps_them_past_their_time(world):
    deploy(world, "a1", "a2 +warm")
    answer = world.deploy("", kind="rollback")
    world.wait(KEEP_WARM)
    world.pass_time(1)
    assert (answer.value.started, alive(world)) == ([], ["a1"])


def test_an_exclusive_worker_is_never_kept_even_if_its_plugin_is_removed(world):
    deploy(world, "a1 x1", "a2 +warm")
    assert alive(world) == ["a1", "a2"]
    assert roll_back(world).started == ["x"]


def test_a_generation_that_differs_only_in_an_exclusive_plugin_is_not_warm(world):
    deploy(world, "a1 x1", "a1 x2 +warm")
    assert (warm(world), alive(world)) == ([], ["a1", "x2"])


def test_a_warm_generation_does_not_keep_an_exclusive_worker_that_it_once_shared(world):
    deploy(world, "a1 x1", "a2 x1 +warm", "a3 +warm")
    assert alive(world) == ["a1", "a2", "a3"]


def test_a_deploy_without_keep_warm_ends_those_that_were_kept(world):
    deploy(world, "a1", "a2 +warm", "a3")
    assert (warm(world), alive(world)) == ([], ["a3"])


def test_force_keeps_none_and_ends_those_that_were_kept(world):
    deploy(world, "a1", "a2 +warm")
    deploy(world, "a3 +warm", force=True)
    assert (warm(world), alive(world)) == ([], ["a3"])


@pytest.mark.parametrize(("force", "kept"), [(False, ["a1"]), (True, [])])
def test_a_promotion_keeps_what_the_candidates_deploy_would_have_kept(world, force, kept):
    deploy(world, "a1")
    deploy(world, "a2 +warm", canary=0, force=force)
    world.promote()
    world.pass_time(1)
    assert (warm(world), alive(world)) == (kept, [*kept, "a2"])


def test_a_discarded_candidate_is_not_kept(world):
    deploy(world, "a1 +warm")
    deploy(world, "a2 +warm", canary=0)
    world.discard()
    world.pass_time(1)
    assert alive(world) == ["a1"]


def test_only_generations_that_a_rollback_can_name_are_kept(world):
    deploy(world, *(f"a{n} +warm" for n in range(12)))
    assert warm(world) == world.core.history.kept()[1:]
    assert len(world.processes) == 10


@pytest.mark.parametrize(
    "mishap",
    [lambda world, worker: world.exit(worker, -11), lambda _, worker: worker.unfit.keep("a leak")],
    ids=["crash", "leak"],
)
def test_a_warm_plugin_that_loses_a_worker_is_given_up_and_no_longer_shown(world, mishap):
    deploy(world, "a1*2", "a2 +warm")
    mishap(world, oldest(world))
    world.pass_time(1)
    assert (warm(world), alive(world)) == ([], ["a2"])
    assert roll_back(world).started == ["a"]


def test_a_warm_worker_that_dies_right_after_the_swap_is_not_set_up_again(world):
    deploy(world, "a1")
    world.deploy("a2 +warm")
    world.pass_time(0.001)
    assert warm(world) == ["a1"]
    world.exit(oldest(world), -11)
    world.pass_time(1)
    assert (warm(world), alive(world)) == ([], ["a2"])


def test_a_stop_runs_the_cleanups_of_warm_workers(world):
    deploy(world, "a1", "a2 +warm")
    process = world.processes[oldest(world)]
    world.core.stop.begin(Reason.SHUTDOWN)
    world.pass_time(2)
    assert (process.said[-1].reason, world.core.stop.done.done) == ("shutdown", True)


def test_a_rollback_says_once_for_each_plugin_that_its_libraries_have_changed(world):
    for number in range(3):  # Each deploy finds `a1` outdated, and so leaves one more seat of it.
        deploy(world, f"a1 b{number} +warm")
        world.stale_seats.add(world.core.routing.live.seats["a"])
    world.records.clear()
    assert roll_back(world).started == ["a"]
    assert [each["plugin"] for each in world.logged("libraries_changed")] == ["a"]
