"""Hypothesis drives the swap and call machines through any order of events and failures."""

from collections import Counter
from unittest.mock import Mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from simulation import World

from genswap.protocol import messages
from genswap.protocol.outcomes import ENDED, Reason
from genswap.supervisor.model.states import SeatState

# These tests only compute, so their limit grows with the number of examples that is asked for.
pytestmark = pytest.mark.timeout(3 * settings().max_examples)

any_one = st.integers(0, 1000)
bundles = st.builds(
    lambda *words: " ".join(word for word in words if word),
    st.sampled_from(["a1", "a2", "a3"]),
    st.sampled_from(["b1", "b2", ""]),
    st.sampled_from(["", "x1", "x2"]),
    st.sampled_from(["", "", "h1", "h2"]),
)
tools = st.sampled_from(["a.work", "a.watched", "b.work", "x.work"])
OWNED_SCOPES = ("deploy", "seat", "restart", "plan")


def restarts(seat):
    return [replica.pending_restart for replica in seat.replicas]


def pick(choices, index):
    choices = list(choices)
    return choices[index % len(choices)] if choices else None


class Swapping(RuleBasedStateMachine):
    """Deploys, crashes, stops and kills, under plain calls."""

    def __init__(self):
        super().__init__()
        self.world = world = World()
        world.on_run, world.on_send = self.check_run, self.check_send
        world.fails = self.port_fails
        self.calls, self.ends, self.deploys = [], Counter(), []
        self.doomed = []  # For each of the next calls of a port, whether it fails.
        self.seen_tasks = set()

    def port_fails(self, port):
        return bool(self.doomed) and self.doomed.pop(0)

    @initialize(bundle=bundles)
    def first_deploy(self, bundle):
        self.deploy(bundle, False, 0)
        self.world.settle()

    @rule(
        bundle=bundles,
        force=st.booleans(),
        probation=st.sampled_from([0, 0, 3]),
        provisional=st.booleans(),
    )
    def deploy(self, bundle, force, probation, provisional=False):
        options = {"force": force, "probation": probation, "provisional": provisional}
        self.track(self.world.deploy(bundle, **options), probation)

    @rule(doomed=st.lists(st.booleans(), max_size=5))
    def ports_will_fail(self, doomed):
        self.doomed = list(doomed)

    @rule(is_slow=st.booleans())
    def ports_change_speed(self, is_slow):
        self.world.is_slow = is_slow

    @precondition(lambda self: self.world.port_calls)
    @rule(index=any_one)
    def port_answers(self, index):
        self.world.port_calls.pop(index % len(self.world.port_calls))()

    @rule()
    def roll_back(self):
        self.track(self.world.deploy("", kind="rollback"), 0)

    def track(self, answer, probation):
        def answered(_):
            if not self.world.is_alive:
                return
            history = self.world.core.history
            if answer.error is None and not probation:
                assert self.world.core.routing.live.id == answer.value.generation
                stored = self.world.db.execute("SELECT serial FROM deploys").fetchall()
                assert (history.current.serial,) in stored
            if not self.world.core.deployer.under_way:
                # What failed is off the disk by the time it is answered.
                stored = self.world.db.execute("SELECT count(*) FROM deploys").fetchone()[0]
                assert probation or stored == len(history.entries)

        self.deploys.append(answer)
        answer.then(answered)

    @rule(tool=tools)
    def call(self, tool):
        if self.world.core.routing.live is not None:
            self.calls.append(self.world.call(tool, lambda call: self.ends.update([call.id])))

    @rule(index=any_one)
    def worker_steps(self, index):
        if worker := pick(self.world.processes, index):
            self.world.step(worker)

    @rule(index=any_one)
    def worker_fails_to_start(self, index):
        starting = [w for w, process in self.world.processes.items() if not process.ready]
        if worker := pick(starting, index):
            self.world.core.receive(worker, messages.StartFailed("import", "broken", ""))

    @rule(index=any_one)
    def worker_crashes(self, index):
        if worker := pick(self.world.processes, index):
            self.world.exit(worker, -11)

    @rule(index=any_one)
    def worker_leaks(self, index):
        if worker := pick(self.world.processes, index):
            worker.unfit.keep("it leaks")

    @rule(index=any_one, reason=st.sampled_from([None, None, Reason.ABORT, Reason.ERROR]))
    def handler_ends(self, index, reason):
        if running := pick(self.world.running(), index):
            self.world.finish(*running, reason)

    @rule(index=any_one, tool=tools)
    def handler_calls(self, index, tool):
        self.request(index, "call", tool)

    def request(self, index, kind, name=""):
        running = [each for each in self.world.running() if "settings" not in each[1].key]
        if chosen := pick(running, index):
            self.world.request(*chosen, kind, name)

    @precondition(lambda self: self.world.transactions)
    @rule(disk_full=st.sampled_from([False, False, False, True]))
    def commit(self, disk_full):
        self.world.commit(disk_full)

    @rule()
    def everything_settles(self):
        self.world.settle()

    @rule(seconds=st.sampled_from([0, 0.05, 1, 6, 70]))
    def time_passes(self, seconds):
        self.world.wait(seconds)

    @rule(clean=st.booleans(), luck=st.integers(0, 3), settles=st.booleans())
    def restart(self, clean, luck, settles):
        if luck:
            return  # Keeps restarts rare enough for long stories to unfold.
        if clean:
            self.stop()
        self.calls, self.deploys = [], []
        self.world.boot()
        if settles:
            self.world.settle()

    @invariant()
    def a_supervisor_that_cannot_start_is_started_again(self):
        while self.world.core.started.error and not self.world.core.routing.stopping:
            self.calls, self.deploys = [], []
            self.world.boot()

    @rule(luck=st.integers(0, 7))
    def stop_begins(self, luck):
        if not luck:
            self.world.core.stop.begin(Reason.SHUTDOWN)

    def stop(self):
        """Bounded, though no worker does anything but die when it is killed."""
        world = self.world
        world.core.stop.begin(Reason.RESTART)
        for _ in range(25):
            for worker in [w for w, process in world.processes.items() if process.killed]:
                world.exit(worker, -9)
            while world.transactions or world.port_calls:
                world.commit() if world.transactions else world.port_calls.pop(0)()
            world.wait(0.1)
        assert world.core.stop.done.done
        assert not world.processes
        assert all(self.ends[call.id] == 1 for call in self.calls)
        assert all(answer.done for answer in world.requests)
        tasks = world.tasks()
        world.die()
        assert all(task.cr_frame is None for _, task in tasks)

    def check_run(self, worker, run):
        """A run goes only to a worker that is set up, and that has the generation's revision."""
        process = self.world.processes[worker]
        assert process.ready and not process.was_told(messages.Stop)
        admit = process.admitted[run.stamp]
        assert (admit.generation, admit.revision) == (run.generation, worker.seat.spec.revision)
        if worker.seat.name != "x":
            assert worker.seat.spec.revision in run.generation.split()
        call = self.world.core.calls.dispatcher.find(worker, run.attempt).call
        assert all(above.generation.id == run.generation for above in call.lineage())

    def check_send(self, worker, message):
        world, routing = self.world, self.world.core.routing
        if isinstance(message, messages.SetUp) and worker.seat.name == "x":
            others = [
                p for w, p in world.processes.items() if w.seat.name == "x" and w is not worker
            ]
            assert not any(other.was_told(messages.SetUp) for other in others)
        if isinstance(message, messages.Stop):
            process = world.processes[worker]
            assert process.runs.keys() <= process.halted
            is_live = routing.live and worker.seat in routing.live.seats.values()
            assert (
                not is_live
                or routing.stopping
                or message.reason == "replaced"
                or worker.seat.name == "x"
            )

    @invariant()
    def no_call_ends_twice(self):
        assert set(self.ends.values()) <= {1}

    @invariant()
    def the_live_generation_is_whole(self):
        routing = self.world.core.routing
        if routing.live and not routing.stopping:
            seats = routing.live.seats.values()
            assert [seat.spec.revision for seat in seats] == routing.live.id.split()
            assert not {seat.state for seat in seats} & {SeatState.STARTING, SeatState.CLOSED}

    @invariant()
    def no_task_outlives_its_scope_and_no_scope_its_owner(self):
        core = self.world.core
        self.seen_tasks = {each for each in self.seen_tasks if each[1].cr_frame is not None}
        self.seen_tasks.update(self.world.tasks())
        assert not [task for scope, task in self.seen_tasks if scope.is_cancelled]
        seats = {seat for each in core.routing.generations for seat in each.seats.values()}
        seats |= {worker.seat for worker in self.world.processes}
        owned = {core.deployer.under_way}
        owned |= {scope for seat in seats for scope in (seat.scope, *restarts(seat))}
        owned |= {call.plan_scope for root in core.calls.open.values() for call in root.family()}
        for scope in self.world.scope.walk():
            assert scope in owned or scope.name.split()[0] not in OWNED_SCOPES

    def teardown(self):
        try:
            self.leave_alone()
        finally:
            self.world.die()

    def leave_alone(self):
        """Left alone, all ends, and exactly the live generation's workers remain."""
        world = self.world
        self.doomed = []
        if world.core.routing.stopping:
            self.stop()
            return
        world.settle()
        self.a_supervisor_that_cannot_start_is_started_again()
        for _ in range(200):
            world.settle()
            self.unblock()
            if running := world.running():
                world.finish(*running[-1])
            elif not (
                world.core.calls.open or world.core.deployer.queue or world.core.routing.draining
            ):
                break
            else:
                world.wait(1)
        for _ in range(3):
            world.wait(11)
            world.settle()
        assert not world.core.calls.open
        assert all(answer.done for answer in self.deploys)
        assert all(self.ends[call.id] == 1 for call in self.calls)
        assert all(answer.done for answer in world.requests)
        assert not world.tasks()
        if live := world.core.routing.live:
            assert world.core.routing.generations == [live] and not live.leases
            serving = [worker for seat in live.seats.values() for worker in seat.serving]
            assert set(world.processes) == set(serving) and len(serving) == len(live.seats)
            assert all(worker.busy == [0, 0] and not worker.active for worker in world.processes)

    def unblock(self):
        pass


class Ending(Swapping):
    """The same, with jobs, sessions, asks and a user who cancels and declines."""

    def __init__(self):
        super().__init__()
        self.jobs, self.stopped, self.ended = set(), set(), {}

    @rule(tool=tools)
    def start_job(self, tool):
        if self.world.core.routing.live is not None:
            self.world.job(tool).then(lambda id: id.error or self.jobs.add(id.value))

    @rule()
    def session_opens(self):
        self.world.begin(self.world.core.sessions.start(None))

    @rule(index=any_one, tool=tools, durable=st.booleans())
    def session_calls(self, index, tool, durable):
        world = self.world
        if world.core.routing.live and (session := pick(world.core.sessions.open, index)):
            if durable:
                world.job(tool, session).then(lambda id: id.error or self.jobs.add(id.value))
            else:
                self.calls.append(world.call(tool, lambda it: self.ends.update([it.id]), session))

    @rule(index=any_one, reason=st.sampled_from(["idle", "deleted"]))
    def session_ends(self, index, reason):
        if session := pick(self.world.core.sessions.open, index):
            self.world.begin(self.world.core.sessions.end(session, reason))

    @rule(index=any_one)
    def user_looks_at_a_job(self, index):
        if id := pick(sorted(self.jobs), index):
            self.world.begin(self.world.core.jobs.info(id))
            self.world.begin(self.world.core.jobs.follow(id, Mock()))

    @rule(index=any_one, kind=st.sampled_from(["ask", "ask", "checkpoint", "spawn"]))
    def handler_requests(self, index, kind):
        self.request(index, kind, "a.work" if kind == "spawn" else "")

    @rule(index=any_one)
    def user_cancels(self, index):
        if id := pick(self.world.core.calls.open, index):
            cancelled = self.world.begin(self.world.core.jobs.cancel(id))
            if id.startswith("id"):
                cancelled.then(lambda _: cancelled.value and self.stopped.add(id))

    @rule(index=any_one, allow=st.booleans())
    def user_answers(self, index, allow):
        if id := pick(
            (id for id, call in self.world.core.calls.open.items() if call.asks.open), index
        ):
            answered = self.world.begin(self.world.core.asks.answer(id, allow, None))
            answered.then(lambda _: allow or answered.error or self.stopped.add(id))

    def check_run(self, worker, run):
        super().check_run(worker, run)
        parents = dict(self.world.db.execute("SELECT id, parent FROM jobs"))
        id = run.call_id.partition("/")[0]
        while id is not None:
            assert id not in self.stopped, "what a user stopped ran again"
            id = parents.get(id)
        assert all(other.call_id != run.call_id for _, other in self.world.running())
        if run.call_id in parents:
            query = "SELECT attempts FROM jobs WHERE id = ?"
            assert self.world.db.execute(query, (run.call_id,)).fetchone() == (run.number,)

    @invariant()
    def no_job_is_lost_and_none_changes_its_end(self):
        stored = self.world.stored_jobs()
        assert self.jobs <= stored.keys()
        for id, state in stored.items():
            if id in self.ended or state in ENDED:
                assert self.ended.setdefault(id, state) == state

    def unblock(self):
        for id, call in list(self.world.core.calls.open.items()):
            if call.asks.open:
                self.world.begin(self.world.core.asks.answer(id, True, None))

    def leave_alone(self):
        super().leave_alone()
        if not self.world.core.routing.stopping:
            assert set(self.world.stored_jobs().values()) <= set(ENDED)


TestSwapping, TestEnding = Swapping.TestCase, Ending.TestCase
TestSwapping.settings = TestEnding.settings = settings(stateful_step_count=80)
