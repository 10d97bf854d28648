"""The time-outs of a call or a start that waits at a breakpoint."""

import pytest

from genswap.protocol import messages
from genswap.protocol.outcomes import Reason


@pytest.fixture
def world(world):
    world.serve("a1 b1")
    return world


def pause(world, worker, run=None, id="000001"):
    world.core.receive(worker, messages.Paused(id, run and run.attempt, "a.py, line 1"))
    return lambda: world.core.receive(worker, messages.Resumed(id))


@pytest.mark.parametrize(("deadline", "left"), [(10, 6), (float("inf"), 296)])
def test_a_time_out_goes_on_where_it_stood(world, deadline, left):
    call = world.call("a.work", deadline=deadline)
    world.wait(4)
    resume = pause(world, *world.run_of(call))
    world.wait(10_000)
    resume()
    world.wait(left - 0.1)
    assert call.outcome is None
    world.wait(0.2)
    assert call.outcome.reason is Reason.TIMEOUT


def test_the_clocks_stand_until_the_last_reason_is_gone(world):
    call = world.call("a.work")
    worker, run = world.run_of(call)
    first, second = (pause(world, worker, run, id) for id in ("000001", "000002"))
    world.request(worker, run, "ask")
    world.begin(world.core.asks.answer(call.id, True, None))
    first()
    world.wait(10_000)
    world.request(worker, run, "ask", value="again")
    second()
    world.wait(10_000)
    assert call.outcome is None


def test_other_calls_keep_their_time_outs(world):
    paused, other = world.call("a.work"), world.call("a.work", deadline=5)
    pause(world, *world.run_of(paused))
    world.wait(6)
    assert other.outcome.reason is Reason.TIMEOUT


def test_a_callers_clock_goes_on_if_the_paused_worker_dies(world):
    call = world.call("a.work")
    world.request(*world.run_of(call), "call", "b.work")
    pause(world, *world.running()[1])
    world.wait(10_000)
    world.exit(world.running()[1][0], -9)
    assert call.outcome is None
    world.pass_time(301)
    assert call.outcome.reason is Reason.TIMEOUT


@pytest.mark.parametrize("allow_breaking", [True, False])
def test_a_start_has_its_time_out_again_afterwards(world, allow_breaking):
    answer = world.deploy("a2 b1", allow_breaking=allow_breaking)
    worker = list(world.processes)[-1]
    resume = pause(world, worker)
    world.wait(10_000)
    resume()
    world.step(worker)
    world.wait(29)
    assert not worker.ready.done
    world.wait(2)
    world.settle()
    assert "start_timeout" in answer.error.message
