"""Where a held call runs, and when it is refused, on a fake clock."""

import pytest

from genswap.supervisor.calls import hooks


@pytest.fixture
def world(world):
    world.serve("a1 h1 x1")
    world.core.routing.hold("turn")
    return world


def swap(world, name):
    deploy = world.serve(name)
    world.wait(1)
    world.settle()
    assert deploy.value.generation == name


def served_by(world, name, **fields):
    call = world.call(name, **fields)
    world.settle()
    if call.outcome is not None:
        return call.outcome.error.code if call.outcome.error else "nothing"
    ((worker, run),) = world.running()
    world.finish(worker, run)
    world.settle()
    return worker.seat.spec.revision


def test_a_held_call_stays_in_its_generation_which_retires_at_the_release(world):
    swap(world, "a2 h1 x1")
    swap(world, "a3 h1 x1")
    assert [served_by(world, "a.work", hold=hold) for hold in ("turn", None)] == ["a1", "a3"]
    assert [each.id for each in world.core.routing.draining] == ["a1 h1 x1"]
    world.core.routing.release("turn")
    assert served_by(world, "a.work", hold="turn") == "PLUGIN_BUNDLE_STALE"
    world.wait(1)
    assert world.core.routing.draining == []


def test_a_call_that_has_begun_outlasts_its_hold(world):
    swap(world, "a2 h1 x1")
    call = world.call("a.work", hold="turn")
    world.core.routing.release("turn")
    world.wait(1)
    world.settle()
    world.finish(*world.running()[0])
    world.settle()
    assert (call.state, call.generation.id) == ("completed", "a1 h1 x1")


def test_a_hold_ends_at_retire_after_which_counts_from_the_swap(world):
    world.wait(1000)
    swap(world, "a2 h1 x1")
    world.wait(58)
    assert served_by(world, "a.work", hold="turn") == "a1"
    world.wait(2)
    assert served_by(world, "a.work", hold="turn") == "PLUGIN_BUNDLE_STALE"
    assert (world.core.routing.draining, world.core.routing.holds) == ([], {})


def test_a_hold_does_not_outlast_a_restart_or_excuse_a_stale_pin(world):
    swap(world, "a2 h1 x1")
    assert served_by(world, "a.work", hold="turn", pinned="a1 h1 x1") == "PLUGIN_BUNDLE_STALE"
    world.boot()
    assert served_by(world, "a.work", hold="turn") == "PLUGIN_BUNDLE_STALE"


def test_a_held_call_never_reaches_the_successor_of_an_exclusive_plugin(world):
    world.deploy("a2 h1 x2")
    busy = world.call("x.work")
    world.settle()
    queued = world.call("x.work", hold="turn")
    world.settle()
    for running in world.running():
        world.finish(*running)
    world.settle()
    for running in world.running():
        world.finish(*running)
    world.settle()
    assert (busy.state, queued.outcome.error.code) == ("completed", "PLUGIN_BUNDLE_STALE")
    assert served_by(world, "x.work", hold="turn") == "PLUGIN_BUNDLE_STALE"
    assert served_by(world, "a.work", hold="turn") == "a1"
    assert served_by(world, "anything", hold="turn", plan=hooks.emit) == "nothing"

    outer = world.call("a.work", hold="turn")
    world.settle()
    world.request(*world.running()[0], "call", "x.work")
    world.settle()
    assert [run.call_id for _, run in world.running()] == [outer.id]
