"""When an `every` function runs. The simulation's has an interval of 10 s."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulation import TICK, World

from genswap.protocol.outcomes import Reason


class Ticking(World):
    def __init__(self, bundle):
        super().__init__()
        self.began = []  # The time and the revision of each run.
        self.on_run = self._note
        self.serve(bundle)

    def _note(self, worker, run):
        if run.key == TICK.key:
            assert not self.ticks(), "it overlaps itself"
            assert run.generation == self.core.routing.live_id
            self.began.append((round(self.now, 1), worker.seat.spec.revision))

    def ticks(self):
        return [(worker, run) for worker, run in self.running() if run.key == TICK.key]

    def end_run(self, reason=None):
        self.finish(*self.ticks()[0], reason)


def test_runs_begin_an_interval_apart_and_those_that_were_missed_are_not_made_up():
    world = Ticking("a1t")
    for seconds in (13, 42, 1, 9):
        world.wait(seconds)
        world.end_run()
    assert [at for at, _ in world.began] == [10, 20, 55, 65]


def test_a_swap_does_not_reset_its_clock():
    world = Ticking("a0t")
    for number in range(1, 5):
        world.wait(3)
        world.serve(f"a{number}t")
    assert world.began == [(10, "a3t")]


def test_it_ends_with_its_function_and_begins_anew_with_it():
    world = Ticking("a1t")
    world.serve("a2")
    world.pass_time(25)
    world.serve("a3t")
    world.wait(10)
    assert world.began == [(35, "a3t")]


def test_a_handler_that_ignores_its_time_out_is_waited_for():
    world = Ticking("a1t")
    world.wait(10 + TICK.timeout + 3)
    assert [each["code"] for each in world.logged("every_failed")] == ["TIMEOUT"]
    world.end_run()
    world.wait(0)
    assert world.began == [(10, "a1t"), (113, "a1t")]


def test_a_nested_handler_that_ignores_the_stop_is_waited_for_across_a_swap():
    world = Ticking("a1t b1")
    world.wait(10)
    world.request(*world.ticks()[0], "call", "b.work")
    world.wait(TICK.timeout + 1)
    world.end_run()
    world.serve("a2t b1")
    world.wait(2)
    world.finish(*world.running()[0])
    world.wait(0)
    assert world.began == [(10, "a1t"), (113, "a2t")]


@pytest.mark.parametrize("name", "ax")
def test_old_code_has_the_drain_budget_even_if_it_ignores_the_stop(name):
    world = Ticking(f"{name}1t")
    world.wait(30)
    answer = world.serve(f"{name}2t")
    world.pass_time(1.9)
    assert not world.is_halted(*world.ticks()[0])
    world.pass_time(0.5)
    assert answer.done and not answer.error
    assert [revision for _, revision in world.began] == [f"{name}1t", f"{name}2t"]


def test_a_swap_of_another_plugin_leaves_the_run_alone_until_it_makes_a_nested_call():
    world = Ticking("a1t b1")
    world.wait(10)
    world.serve("a1t b2")
    world.pass_time(30)
    assert not world.is_halted(*world.ticks()[0])
    world.request(*world.ticks()[0], "call", "b.work")
    world.pass_time(2)
    assert world.is_halted(*world.ticks()[0])


def test_a_rollback_within_the_budget_spares_the_run():
    world = Ticking("a1t +warm")
    world.wait(10)
    world.serve("a2t +warm")
    world.serve("a1t +warm")
    world.pass_time(30)
    assert not world.is_halted(*world.ticks()[0])


def test_a_run_that_waits_through_a_handover_ends_quietly_if_its_function_is_gone():
    world = Ticking("x1t/1")
    busy = world.call("x.work")
    world.wait(11)
    answer = world.serve("x2/1")
    world.finish(*world.run_of(busy))
    world.pass_time(30)
    assert answer.done and not (world.began or world.logged("every_failed"))


@pytest.mark.parametrize("name", "ax")
def test_a_run_that_waits_for_a_thread_goes_to_the_new_code(name):
    world = Ticking(f"{name}1t/1")
    busy = world.call(f"{name}.work")
    world.wait(11)
    world.serve(f"{name}2t/1")
    world.finish(*world.run_of(busy))
    world.pass_time(1)
    assert [revision for _, revision in world.began] == [f"{name}2t/1"]
    assert not world.logged("every_failed")


def test_it_moves_when_its_replica_dies():
    world = Ticking("a1t*2")
    world.wait(10)
    world.exit(world.ticks()[0][0], -9)
    world.pass_time(10.5)
    assert len(world.began) == 2
    assert [each["code"] for each in world.logged("every_failed")] == ["WORKER_CRASHED"]


def test_none_begins_during_a_stop():
    world = Ticking("a1t")
    world.wait(9.9)
    world.call("a.work")
    world.core.stop.begin(Reason.SHUTDOWN)
    world.pass_time(5)
    assert world.core.stop.done.done and not world.began and not world.logged("every_failed")


BUNDLES = st.builds(
    "{} {} {}".format,
    st.sampled_from(["a1t", "a2t/1", "a3t*2", "a4", "x1t", "x2t/1", "x3"]),
    st.sampled_from(["b1", "b2"]),
    st.sampled_from(["", "+warm"]),
)
STEPS = st.one_of(
    st.tuples(st.sampled_from(["deploy", "canary"]), BUNDLES),
    st.tuples(st.just("wait"), st.sampled_from([0.5, 3, 10, 120])),
    st.tuples(st.sampled_from(["promote", "end", "crash", "call", "nest"]), st.none()),
)


class TickingPerPlugin(Ticking):
    def _note(self, worker, run):
        if run.key == TICK.key:
            assert worker.seat.name not in [each.seat.name for each, _ in self.ticks()]
            assert worker.seat is self.core.routing.live.seats[worker.seat.name]
            self.began.append(worker.seat.spec.revision)


@given(st.lists(STEPS, min_size=5, max_size=25))
def test_in_any_order_of_events_only_live_code_runs_never_twice_at_once_and_never_stops(steps):
    world = TickingPerPlugin("a1t b1")
    for step, value in steps:
        if step in ("deploy", "canary"):
            world.deploy(value, canary=1 if step == "canary" else None)
        elif step == "wait":
            world.pass_time(value)
        elif step == "promote":
            world.promote()
        elif step == "call":
            world.call("a.work"), world.call("x.work")
        elif step == "crash" and world.processes:
            world.exit(next(iter(world.processes)), -9)
        elif world.running():
            running = world.running()[0]
            world.finish(*running) if step == "end" else world.request(*running, "call", "b.work")
        world.settle()
    for _ in range(60):
        for running in world.running():
            world.finish(*running)
        world.pass_time(1)
    world.serve("a9t b9")
    world.pass_time(20)
    assert world.began[-1] == "a9t"
