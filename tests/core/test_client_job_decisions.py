"""One attempt at a job that its client stores, on a fake clock."""

import pytest

from genswap.protocol.outcomes import Reason
from genswap.supervisor.model.client_job import ClientJob


def attempt(world, name="a.work", after=None):
    """The first attempt, or the one `after` another."""
    job, fields = ClientJob(), {}
    if after is not None:
        retries, grants, items = job.restore(checkpoints(after)[-1])
        fields = {"retries": retries, "grants": grants, "items": items}
        fields["earlier_attempts"] = after.all_attempts
    call = world.call(name, client_job=job, **fields)
    world.wait(0)
    return call


def checkpoints(call):
    return [event.value for event in call.events if event.kind == "checkpoint"]


def test_the_supervisor_never_repeats_it_and_its_delays_double_from_call_to_call(world):
    world.serve("a1")
    call, delays = None, []
    for number in range(1, 5):
        call = attempt(world, after=call)
        worker, run = world.run_of(call)
        assert run.number == number
        world.finish(worker, run, Reason.ABORT)
        world.wait(0)
        delays.append(call.outcome.error.details.get("delay"))
        world.pass_time(60)
        assert not world.running()
    assert call.outcome.error.code == "ABORTED" and delays[3] is None
    assert all(0.1 * 2**n <= delay <= 0.125 * 2**n for n, delay in enumerate(delays[:3]))


def test_it_is_handed_back_only_once_its_stalled_handler_has_returned(world):
    world.serve("a1")
    call = attempt(world, "a.watched")
    running = world.run_of(call)
    world.wait(4)
    assert world.is_halted(*running) and call.outcome is None
    world.finish(*running)
    assert (call.outcome.error.code, call.outcome.reason) == ("INTERRUPTED", Reason.STALL)


@pytest.mark.parametrize(("asks", "retries"), [(False, 1), (True, 0)])
def test_a_crash_uses_a_retry_unless_it_only_waited_for_its_user(world, asks, retries):
    world.serve("a1")
    call = attempt(world)
    worker, run = world.run_of(call)
    if asks:
        world.request(worker, run, "ask", value="May I?")
    world.exit(worker, -9)
    world.settle()
    assert (call.outcome.error.code, call.outcome.reason) == ("INTERRUPTED", Reason.CRASH)
    assert call.retries.used == retries


def test_a_crash_under_its_gate_does_not_end_the_job(world):
    world.serve("a1 h1")
    call = attempt(world)
    [(worker, _)] = world.running()
    world.exit(worker, -9)
    world.settle()
    assert (call.outcome.error.code, call.attempts) == ("INTERRUPTED", 0)


def test_a_handler_goes_on_from_a_checkpoint_only_when_its_client_has_confirmed(world):
    world.serve("a1")
    call = attempt(world)
    worker, run = world.run_of(call)
    for _ in range(2):
        world.request(worker, run, "checkpoint")
    world.settle()
    for waiting in (2, 1, 0, 0):
        assert len(world.handling(worker, run).requests) == waiting
        call.client_job.confirm()
    assert len(set(checkpoints(call))) == 2


def test_an_ask_has_the_same_id_only_for_an_equal_question_at_the_same_place(world):
    world.serve("a1")

    def ids(*steps):
        call = attempt(world)
        worker, run = world.run_of(call)
        for step in steps:
            world.request(worker, run, "checkpoint" if step is None else "ask", value=step)
            world.settle()
        found = [each.id for each in call.asks.open]
        world.finish(worker, run)
        return found

    first, second, after_checkpoint = ids("Pay?", "Pay?", None, "Pay?")
    assert len({first, second, after_checkpoint, *ids("Go?")}) == 4
    assert ids("Pay?") == [first] and ids(None, "Pay?") == [after_checkpoint]
