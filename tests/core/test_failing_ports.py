"""Whichever call of a port fails, each request is answered once and no task is left behind."""

import itertools
from collections import Counter

import pytest
from simulation import World

from genswap.protocol.outcomes import ENDED, Reason


def fail_first(world, port, count=1):
    left = iter(range(count))
    world.fails = lambda name: name == port and next(left, None) is not None


@pytest.fixture
def world(world):
    world.serve("a1")
    return world


def test_a_job_runs_once_if_the_first_write_after_a_start_fails(world):
    runs = []
    world.on_run = lambda worker, run: runs.append(run.call_id)
    fail_first(world, "write")
    world.boot()
    world.settle()
    job = world.job("a.work")
    for _ in range(3):
        world.settle()
        world.wait(1)
    assert runs == [job.value]


def test_a_job_is_refused_for_as_long_as_the_first_write_keeps_failing(world):
    world.fails = lambda port: port == "write"
    world.boot()
    world.settle()
    job = world.job("a.work")
    world.settle()
    assert (job.error.code, world.stored_jobs()) == ("STORAGE_FAILED", {})


def test_open_session_is_answered_after_a_failed_read(world):
    fail_first(world, "read", 2)
    world.boot()
    world.settle()
    refused = world.begin(world.core.sessions.start("chat"))
    world.settle()
    opened = world.begin(world.core.sessions.start("chat"))
    world.settle()
    assert (refused.error.code, opened.value) == ("STORAGE_FAILED", ("chat", False))


def test_stored_jobs_are_restored_after_a_failed_read_with_no_request_to_prompt_it(world):
    job = world.job("a.work")
    world.settle()
    fail_first(world, "read", 3)
    world.boot()
    for _ in range(4):
        world.settle()
        world.wait(1)
    assert [run.call_id for _, run in world.running()] == [job.value]


def test_a_leftover_session_is_told_of_its_end_once_though_storing_that_fails(world):
    world.deploy("a1 h1")
    world.begin(world.core.sessions.start("chat"))
    world.settle()
    hooks = []
    world.on_run = lambda worker, run: hooks.append(run.key)
    world.fails = lambda port: port == "write"
    world.boot()
    for _ in range(3):
        world.settle()
        world.wait(1)
    assert hooks.count("session_end#0") == 1


class Story:
    """One of everything that a client can ask for, with a kill and a stop."""

    def __init__(self, world):
        self.world = world
        self.answers, self.calls = Counter(), []

    def tell(self):
        world = self.world
        self.boot("a1 h1 x1")
        self.traffic()
        self.request(world.deploy("a2 b1 h2 x2", force=True))
        self.request(world.deploy("a3 h2 x3", probation=3))
        self.crash()
        self.request(world.deploy("", kind="rollback"))
        self.come_to_rest()
        self.traffic()
        self.boot("a1 h1 x1")
        self.traffic()
        self.come_to_rest()
        world.core.stop.begin(Reason.SHUTDOWN)
        self.pass_time(3)
        assert world.core.stop.done.done and not world.processes
        assert not world.tasks()

    def boot(self, bundle):
        self.answers, self.calls = Counter(), []  # A kill answers nobody.
        while True:
            self.world.boot(bundle)
            self.pass_time(0)
            if self.world.core.started.error is None:
                return

    def traffic(self):
        world, core = self.world, self.world.core
        self.request(world.begin(core.sessions.start("chat")))
        jobs = [self.request(world.job(name, "chat")) for name in ("a.work", "x.work", "a.work")]
        self.calls.append(call := world.call("a.watched", lambda it: self.answers.update([it])))
        world.settle()
        for kind, running in zip(("ask", "spawn", "checkpoint"), world.running(), strict=False):
            world.request(*running, kind, "x.work")
        world.settle()
        self.request(world.begin(core.jobs.cancel(jobs[2].value or call.id)))
        self.request(world.begin(core.jobs.listing(10)))
        self.request(world.begin(core.sessions.end("chat", "idle")))
        self.request(world.begin(core.sessions.start("left open")))

    def crash(self):
        self.pass_time(6)
        for worker in list(self.world.processes)[-1:]:
            self.world.exit(worker, -11)

    def request(self, answer):
        answer.then(lambda _: self.answers.update([answer]))
        self.world.settle()
        return answer

    def pass_time(self, seconds):
        for _ in range(seconds * 2 + 1):
            self.world.settle()
            self.world.wait(0.5)
        self.world.settle()

    def come_to_rest(self):
        world = self.world
        for _ in range(30):
            for call in [each for each in world.core.calls.open.values() if each.asks.open]:
                self.request(world.begin(world.core.asks.answer(call.id, True, None)))
            while running := world.running():
                world.finish(*running[0])
            self.pass_time(1)
        assert [self.answers[each] for each in (*world.requests, *self.calls)] == [1] * (
            len(world.requests) + len(self.calls)
        )
        assert set(world.stored_jobs().values()) <= set(ENDED)
        assert not world.tasks()


@pytest.mark.parametrize("in_a_row", [1, 3])
def test_any_call_of_a_port_may_fail(in_a_row):
    failed = Counter()
    for doomed in itertools.count():
        world, serials, count = World(), itertools.count(), failed.total()

        def fails(port, doomed=doomed, serials=serials):
            is_doomed = doomed <= next(serials) < doomed + in_a_row
            failed[port] += is_doomed
            return is_doomed

        world.fails = fails
        try:
            Story(world).tell()
        finally:
            world.die()
        if failed.total() == count:
            break  # The story has fewer calls than that.
    ports = {"launch", "interpreter", "copy", "identify", "repair", "submit", "read", "write"}
    assert set(+failed) >= ports
