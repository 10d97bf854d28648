"""Timing decisions, on a fake clock."""

import pytest

from genswap.protocol import messages, values
from genswap.protocol.outcomes import Outcome, Reason, State
from genswap.supervisor.tables import job_tables


@pytest.fixture
def world(world):
    world.serve("a1")
    return world


def test_an_outcome_cannot_be_made_without_a_reason():
    with pytest.raises(TypeError):
        Outcome(State.CANCELLED)


def test_retries_double_up_to_ten_seconds_and_honour_retry_after(world):
    tools = world.core.routing.live.seats["a"].tools
    tools["work"] = messages.Handler("work", "work", False, False, 300, retries=9)
    call = world.call("a.work")
    for retry_after in [None] * 8 + [42]:
        world.finish(*world.running()[0], Reason.ABORT, retry_after)
        world.wait(call.events[-1].delay * 0.99)
        assert not world.running()
        world.wait(1)
    assert [event.delay for event in call.events] == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10, 42]


def test_an_attempt_starts_only_after_the_one_before_has_returned(world):
    call = world.call("a.watched")
    world.wait(6)
    ((worker, first),) = world.running()
    assert call.state == "retrying"
    world.finish(worker, first)
    assert [run.number for _, run in world.running()] == [2]


def test_time_spent_waiting_for_the_user_is_free(world):
    call = world.call("a.work")
    world.wait(200)
    world.request(*world.running()[0], "ask")
    world.wait(10_000)
    world.begin(world.core.asks.answer(call.id, True, None))
    world.wait(99)
    assert call.outcome is None
    world.wait(2)
    assert call.outcome.reason == "timeout"


def test_a_worker_is_never_given_up_and_a_steady_one_restarts_at_once(world):
    for _ in range(30):
        world.exit(*world.processes, 1)
        while not world.processes:
            world.wait(0.1)
        world.settle()
    assert max(each.get("delay", 0) for each in world.records) == 10
    world.wait(11)
    world.exit(*world.processes, 1)
    assert world.processes


def test_a_job_waits_out_a_backoff_using_no_attempt(world):
    for _ in range(2):
        world.settle()
        world.exit(*world.processes, 1)
    refused, job = world.call("a.work"), world.job("a.work")
    world.settle()
    assert (refused.outcome.error.code, world.running()) == ("PLUGIN_UNAVAILABLE", [])
    world.wait(1)
    world.settle()
    assert [(run.call_id, run.number) for _, run in world.running()] == [(job.value, 1)]


def test_a_full_queue_is_refused_at_once(world):
    calls = [world.call("a.work") for _ in range(10_003)]
    assert [call.outcome.error.code for call in calls if call.outcome] == ["OVERLOADED"]


def test_a_job_fails_after_five_deaths_in_a_row_and_a_checkpoint_resets_the_count(world):
    job = world.job("a.work")
    for deaths in range(1, 10):
        world.settle()
        assert world.stored_jobs() == {job.value: "running"}
        if deaths == 5:
            world.request(*world.running()[0], "checkpoint")
            world.settle()
        world.boot()
    world.settle()
    assert (world.stored_jobs(), world.running()) == ({job.value: "failed"}, [])


def test_ended_jobs_are_kept_for_seven_days(world):
    world.job("a.work")
    world.settle()
    world.finish(*world.running()[0])
    world.settle()
    for seconds, count in ((job_tables.KEEP_SECONDS - 10, 1), (7200, 0)):
        world.wait(seconds)
        world.settle()
        assert len(world.stored_jobs()) == count
    assert not world.db.execute("SELECT * FROM job_notes").fetchall()


def test_on_a_full_disk_a_cancel_changes_nothing_and_a_result_is_not_lost(world):
    job = world.job("a.work")
    world.settle()
    cancel = world.begin(world.core.jobs.cancel(job.value))
    world.commit(disk_full=True)
    assert cancel.error.code == "STORAGE_FAILED"
    ((worker, run),) = world.running()
    assert not world.processes[worker].halted
    world.finish(worker, run)
    world.commit(disk_full=True)
    world.wait(1)
    world.settle()
    assert world.stored_jobs() == {job.value: "completed"}


def test_a_plain_call_never_touches_the_journal(world):
    call = world.call("a.work")
    world.request(*world.running()[0], "checkpoint")
    world.finish(*world.running()[0], Reason.ABORT)
    world.wait(1)
    world.finish(*world.running()[0])
    assert (call.state, len(world.transactions)) == ("completed", 0)


def test_a_retry_waits_for_the_nested_calls_of_the_attempt_before(world):
    world.call("a.watched")
    outer = world.running()[0]
    world.request(*outer, "call", "a.work")
    world.wait(3)
    world.finish(*outer)
    (inner,) = world.running()
    world.finish(*inner)
    world.wait(0)
    assert [(run.key, run.number) for _, run in world.running()] == [("watched", 2)]


def test_a_nested_call_that_is_retried_finds_its_child_job_again(world):
    world.call("a.work")
    world.request(*world.running()[0], "call", "a.watched")
    for _ in range(3):
        inner = next(each for each in world.running() if each[1].key == "watched")
        world.request(*inner, "spawn", "a.work")
        world.settle()
        world.finish(*inner, Reason.ABORT)
        world.wait(1)
    assert len(world.stored_jobs()) == 1


def test_a_cancel_after_a_plain_calls_end_leaves_its_child_job_alone(world):
    call = world.call("a.work")
    world.request(*world.running()[0], "spawn", "a.work")
    world.settle()
    world.finish(*world.running()[0])
    world.begin(world.core.jobs.cancel(call.id))
    world.settle()
    assert list(world.stored_jobs().values()) == ["running"]


def test_a_job_outlives_the_death_of_its_gate_and_moves_to_a_mended_one(world):
    world.serve("a1 h1")
    job = world.job("a.work")
    world.commit()
    for _ in range(9):
        gate = next((each for each in world.processes if each.seat.name == "h"), None)
        world.exit(gate, 1) if gate else world.wait(0.1)
    world.serve("a1 h2")
    assert [(run.call_id, run.generation) for _, run in world.running()] == [(job.value, "a1 h2")]


def test_the_next_deploy_waits_for_a_rejected_worker_of_the_same_plugin(world):
    world.deploy("a2 b1")
    _, a, b = world.processes
    world.step(a), world.step(a), world.commit()
    world.exit(b, 1)
    world.commit()
    world.deploy("a3")
    world.wait(0)
    assert [worker.seat.spec.revision for worker in world.processes] == ["a1", "a2"]
    world.settle()
    assert world.core.routing.live.id == "a3"


def test_a_session_whose_end_is_being_stored_when_a_stop_begins_is_told_once(world):
    world.deploy("a1 h1")
    world.begin(world.core.sessions.start("chat"))
    world.settle()
    told = []
    world.on_run = lambda worker, run: told.append(values.unpack(run.payload))
    world.begin(world.core.sessions.end("chat", "deleted"))
    world.core.stop.begin(Reason.SHUTDOWN)
    world.pass_time(3)
    world.boot()
    world.settle()
    assert [each for each in told if "session" in each] == [
        {"session": "chat", "reason": "deleted"}
    ]
