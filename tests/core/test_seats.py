"""How a seat is kept filled when a worker has to be replaced, on a fake clock."""

import pytest

from genswap.protocol import messages


@pytest.fixture
def world(world):
    world.serve("a1 x1")
    return world


def seat_of(world, name):
    return world.core.routing.live.seats[name]


def leak_under_an_ask(world, name):
    world.request(*world.running()[0], "ask")
    world.settle()
    (worker,) = seat_of(world, name).serving
    worker.unfit.keep("it leaks")
    return worker


def test_an_exclusive_worker_gives_its_calls_the_handover_timeout_and_is_then_replaced(world):
    asking = world.call("x.work")
    old = leak_under_an_ask(world, "x")
    held = world.call("x.work")
    world.wait(4.9)
    assert (seat_of(world, "x").state, held.state, asking.state) == (
        "restarting",
        "queued",
        "waiting",
    )
    world.wait(0.2)
    world.settle()
    assert (asking.outcome.error.code, asking.outcome.reason) == ("INTERRUPTED", "restart")
    assert [run.call_id for worker, run in world.running() if worker is not old] == [held.id]


def test_a_job_keeps_its_ask_and_its_retries_when_its_worker_is_replaced(world):
    job = world.job("x.work")
    world.settle()
    leak_under_an_ask(world, "x")
    world.wait(6)
    world.settle()
    call = world.core.calls.open[job.value]
    assert (call.state, call.retries.used) == ("waiting", 0)
    world.begin(world.core.asks.answer(job.value, True, None))
    world.settle()
    assert [run.number for _, run in world.running()] == [2]


def test_a_job_that_makes_each_exclusive_worker_unfit_runs_out_of_retries(world):
    job = world.job("x.work")
    for _ in range(4):
        world.settle()
        world.wait(1)
        world.settle()
        world.running()[0][0].unfit.keep("it leaks")
        world.wait(6)
    world.settle()
    assert world.stored_jobs() == {job.value: "failed"}


def test_a_shared_worker_serves_until_its_successor_does_and_finishes_its_calls(world):
    asking = world.call("a.work")
    old = leak_under_an_ask(world, "a")
    assert seat_of(world, "a").serving == [old]
    world.settle()
    world.wait(100)
    assert (seat_of(world, "a").state, asking.state) == ("ready", "waiting")
    assert old not in seat_of(world, "a").serving


def fail_successor(world, name):
    successor = seat_of(world, name).workers[-1]
    world.core.receive(successor, messages.StartFailed("setup", "the port is in use", ""))
    world.step(successor)


def test_a_failed_successor_neither_wedges_the_seat_nor_cuts_a_call_short(world):
    asking = world.call("a.work")
    old = leak_under_an_ask(world, "a")
    fail_successor(world, "a")
    held = world.call("a.work")
    world.wait(7.1)
    world.settle()
    assert [run.call_id for worker, run in world.running() if worker is not old] == [held.id]
    assert asking.state == "waiting"


def test_if_no_successor_can_start_beside_the_old_worker_calls_are_refused(world):
    world.call("a.work")
    leak_under_an_ask(world, "a")
    fail_successor(world, "a")
    held = world.call("a.work")
    world.wait(7.1)
    for _ in range(2):
        fail_successor(world, "a")
    assert (held.outcome.error.code, seat_of(world, "a").state) == ("PLUGIN_UNAVAILABLE", "backoff")


def test_a_successor_that_failed_beside_the_old_worker_adds_nothing_to_the_backoff(world):
    seat = seat_of(world, "a")
    seat.serving[0].unfit.keep("it leaks")
    fail_successor(world, "a")
    world.settle()
    world.exit(*seat.serving, 1)
    assert (seat.state, len(seat.workers)) == ("restarting", 1)


def test_each_record_about_a_worker_names_its_plugin_and_its_generation(world):
    seat_of(world, "a").serving[0].unfit.keep("it leaks")
    world.settle()
    world.exit(*seat_of(world, "a").serving, 1)
    fail_successor(world, "a")
    events = "worker_replaced worker_restarted worker_crashed restart_failed worker_backoff"
    for event in events.split():
        assert [(it["plugin"], it["generation"]) for it in world.logged(event)] == [("a", "a1 x1")]


def test_an_abandoned_forced_deploy_touches_no_call_afterwards(world):
    call = world.call("x.work")
    abandoned = world.serve("a1 x2", force=True, provisional=True)
    world.deploy("a1 x1")
    world.wait(1.5)
    world.settle()
    assert abandoned.error.code == "CANCELLED"
    world.wait(60)
    assert (call.state, world.tasks()) == ("running", [])
