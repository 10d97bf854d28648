"""Room, gates, retries and time-outs of streams, on a fake clock."""

import pytest
from simulation import World

from genswap.protocol import values
from genswap.protocol.outcomes import Reason


def stream(world, name, count):
    """A reader, and the run of a generator that has tried to yield `count` items."""
    reader = world.stream(name)
    world.settle()
    running = world.run_of(reader.call)
    world.generate(*running, count)
    return reader, running


def gate(world):
    (running,) = [each for each in world.running() if each[1].key == "after_call#0"]
    return running


def indexes(items):
    return [index for _, _, index in items]


def test_a_generator_stops_1024_items_ahead_and_goes_on_once_half_are_taken(world):
    world.serve("a1")
    reader, running = stream(world, "a.work", 5000)
    world.take(reader, 511)
    assert (reader.ahead, world.can_act(*running)) == (513, False)
    world.take(reader, 1)
    world.generate(*running, 5000)
    assert indexes(reader.items) == list(range(1536))


def test_waiting_for_a_reader_counts_against_no_time_out(world):
    world.serve("a1")
    reader, running = stream(world, "a.work", 1)
    world.wait(200)
    world.generate(*running, 5000)
    world.wait(10_000)
    world.take(reader, 1024)
    world.wait(99)
    assert reader.call.outcome is None
    world.wait(2)
    assert reader.call.outcome.error.code == "TIMEOUT"


def test_waiting_for_a_reader_is_no_stall_and_is_logged_once(world):
    world.serve("a1")
    reader, _ = stream(world, "a.watched", 5000)
    world.wait(29)
    assert not world.logged("stream_stalled")
    world.wait(1000)
    assert (reader.call.state, len(world.logged("stream_stalled"))) == ("running", 1)


def test_the_callers_own_time_out_does_count_the_wait(world):
    world.serve("a1")
    reader = world.stream("a.work", deadline=world.now + 50)
    world.generate(*world.run_of(reader.call), 5000)
    world.wait(51)
    assert (reader.call.outcome.error.code, world.core.calls.streams.open) == ("TIMEOUT", 0)


@pytest.mark.parametrize("reader_is_first", [True, False])
def test_a_clock_stands_still_until_both_the_user_and_the_reader_are_done(world, reader_is_first):
    world.serve("a1")
    reader, running = stream(world, "a.watched", 1)
    world.request(*running, "ask")
    world.generate(*running, 5000)
    steps = [
        lambda: world.begin(world.core.asks.answer(reader.call.id, True, None)),
        lambda: world.take(reader, 1024),
    ]
    for step in reversed(steps) if reader_is_first else steps:
        world.wait(1000)
        assert reader.call.outcome is None
        step()
    world.wait(3)
    assert reader.call.outcome.reason == "stall"


def test_a_waiting_generator_leaves_the_only_thread_to_others(world):
    world.serve("a1/1")
    _, running = stream(world, "a.work", 1)
    other = world.call("a.work")
    assert other.state == "queued"
    world.generate(*running, 5000)
    assert other.state == "running"


def test_a_generator_that_waits_to_get_the_only_thread_back_is_not_timed_out(world):
    world.serve("a1/1")
    reader, running = stream(world, "a.work", 1)
    world.wait(290)
    world.generate(*running, 5000)
    other, queued = world.call("a.work"), world.call("a.work")
    world.take(reader, 1024)
    world.wait(100)
    assert (reader.call.outcome, world.logged("stream_stalled")) == (None, [])
    world.finish(*world.run_of(other))
    assert (world.can_act(*running), queued.state) == (True, "queued")
    world.wait(11)
    assert reader.call.outcome.error.code == "TIMEOUT"


def test_a_generator_has_its_time_to_stop_once_it_has_the_only_thread_back(world):
    world.serve("a1/1")
    reader, (worker, _) = stream(world, "a.work", 5000)
    other = world.call("a.work")
    world.core.calls.abandon(reader.call)
    world.wait(100)
    world.finish(*world.run_of(other))
    world.wait(4.9)
    assert not worker.unfit.done
    world.wait(0.2)
    assert worker.unfit.done


def test_generators_that_have_waited_go_on_as_slots_come_free(world):
    world.serve("a1")
    streams = [stream(world, "a.work", 5000) for _ in range(4)]
    for reader, _ in streams:
        world.take(reader, 1024)
    assert [world.can_act(*running) for _, running in streams] == [True, True, False, False]
    world.finish(*streams[0][1])
    assert [world.can_act(*running) for _, running in streams[1:]] == [True, True, False]


def test_a_generator_waits_only_five_seconds_for_handlers_that_may_need_its_lock(world):
    world.serve("a1")
    reader, running = stream(world, "a.work", 5000)
    world.call("a.work"), world.call("a.work")
    world.take(reader, 1024)
    world.wait(4.9)
    assert not world.can_act(*running)
    world.wait(0.2)
    assert world.can_act(*running)


@pytest.mark.parametrize("bundle", ["a1/1 h1", "h1/1"])
def test_a_gate_lets_no_more_calls_begin_than_there_are_threads(world, bundle):
    world.serve(bundle)
    calls = [world.call(f"{bundle[0]}.work") for _ in range(2)]
    world.settle()
    (running,) = world.running()
    for asks in (True, False, True):
        world.generate(*running, asks=asks)
        world.settle()
    assert (calls[0].items.count, calls[1].attempts) == (3, 0)


def test_a_gate_that_asks_the_user_leaves_its_generators_slot_to_others(world):
    world.serve("a1/1 h1")
    other = world.call("a.work")
    reader = world.stream("a.work")
    world.settle()
    world.generate(*world.run_of(other))
    world.request(*gate(world), "ask")
    world.settle()
    assert world.run_of(reader.call)


@pytest.mark.parametrize(("count", "state"), [(0, "retrying"), (1, "failed")])
def test_a_stream_is_retried_only_before_its_first_item(world, count, state):
    world.serve("a1")
    reader, running = stream(world, "a.work", count)
    world.finish(*running, Reason.ABORT)
    assert (reader.call.state, len(world.logged("stream_broken"))) == (state, count)


def test_an_item_that_is_still_at_its_gate_does_not_prevent_a_retry(world):
    world.serve("a1 h1")
    reader, (worker, _) = stream(world, "a.watched", 1)
    world.exit(worker, -11)
    world.pass_time(1)
    world.generate(*world.run_of(reader.call))
    world.settle()
    assert reader.items == [(reader.call.id, 2, 0)]


def test_a_retry_of_a_call_keeps_the_items_up_to_its_checkpoint(world):
    world.serve("a1")
    call = world.call("a.work")
    world.generate(*world.run_of(call), 2)
    world.request(*world.run_of(call), "checkpoint")
    world.generate(*world.run_of(call), 2)
    world.finish(*world.run_of(call), Reason.ABORT)
    world.wait(1)
    world.generate(*world.run_of(call), 1)
    world.finish(*world.run_of(call))
    assert [item[1:] for item in values.unpack(call.outcome.value)] == [[1, 0], [1, 1], [2, 2]]


def test_a_job_keeps_the_items_of_its_checkpoints_across_a_kill(world):
    world.serve("a1")
    job = world.job("a.work")
    world.settle()
    for _ in range(2):
        world.generate(*world.running()[0], 2)
        world.request(*world.running()[0], "checkpoint")
        world.settle()
    world.generate(*world.running()[0], 3)
    world.boot()
    world.settle()
    call = world.core.calls.open[job.value]
    world.generate(*world.run_of(call), 1)
    world.finish(*world.run_of(call))
    world.settle()
    assert indexes(values.unpack(call.outcome.value)) == [0, 1, 2, 3, 4]


def test_a_gate_sees_each_item_before_the_reader_does_and_before_the_next_is_made(world):
    world.serve("a1 h1")
    reader, running = stream(world, "a.work", 5)
    assert (reader.items, world.handling(*running).yielded) == ([], 1)
    world.finish(*gate(world), value=values.pack("redacted"))
    world.generate(*running, 5)
    assert (reader.items, world.handling(*running).yielded) == (["redacted"], 2)
    world.finish(*gate(world), Reason.ERROR)
    assert (reader.items, reader.call.state) == (["redacted"], "failed")
    assert world.is_halted(*running)


def test_a_plugin_with_one_thread_can_gate_its_own_generator(world):
    world.serve("h1/1")
    reader, running = stream(world, "h.work", 1)
    world.settle()
    world.generate(*running)
    world.settle()
    assert (indexes(reader.items), reader.call.outcome) == ([0, 1], None)


def test_a_stalled_stream_holds_its_generation_only_until_retire_after(world):
    world.serve("a1")
    reader, _ = stream(world, "a.work", 5000)
    world.serve("a2")
    world.pass_time(59)
    assert reader.call.outcome is None
    world.pass_time(2)
    assert (reader.call.outcome.error.code, world.core.routing.draining) == ("INTERRUPTED", [])


def test_a_handler_that_reads_slowly_holds_a_nested_generator_back(world):
    world.serve("a1 b1")
    outer = world.run_of(world.call("a.work"))
    reader = world.pull(*outer, "b.work")
    inner = world.running()[-1]
    world.generate(*inner, 5000)
    assert (len(reader.items), world.handling(*inner).yielded) == (1, 1024)
    world.pull(*outer)
    assert (len(reader.items), world.can_act(*inner)) == (1024, False)
    world.pull(*outer)
    assert world.can_act(*inner)


def test_a_nested_streams_error_comes_after_its_items(world):
    world.serve("a1 b1")
    outer = world.run_of(world.call("a.work"))
    reader = world.pull(*outer, "b.work")
    world.generate(*world.running()[-1], 3)
    world.finish(*world.running()[-1], Reason.ERROR)
    world.pull(*outer)
    assert (indexes(reader.items), reader.error) == ([0, 1, 2], None)
    world.pull(*outer)
    assert reader.error == "PLUGIN_ERROR"


@pytest.mark.parametrize("leave", [World.leave_stream, World.finish])
def test_a_nested_generator_is_stopped_when_its_reader_leaves_or_returns(world, leave):
    world.serve("a1 b1")
    outer = world.run_of(world.call("a.work"))
    world.pull(*outer, "b.work")
    inner = world.running()[-1]
    world.generate(*inner, 5000)
    leave(world, *outer)
    assert world.is_halted(*inner)


def test_a_generator_that_has_had_its_turn_keeps_no_slot_when_it_waits_again(world):
    world.serve("a1")
    reader, running = stream(world, "a.work", 5000)
    cancelled, _ = world.call("a.work"), world.call("a.work")
    world.take(reader, 512)
    world.core.calls.abandon(cancelled)
    world.take(reader, 1)  # This finds the free slot before the dispatcher has given it out.
    world.generate(*running, 5000)
    assert world.call("a.work").state == "running"
