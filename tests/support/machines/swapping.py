"""Deploys, crashes, stops and kills, under plain calls: the machine that all others extend."""

from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from simulation import World, revisions

from genswap.protocol import messages
from genswap.protocol.outcomes import Reason
from genswap.supervisor.model.states import Phase, SeatState

from . import accounts

any_one = st.integers(0, 1000)
bundles = st.builds(
    lambda *words: " ".join(word for word in words if word),
    st.sampled_from(["a1", "a2*2", "a3*3/1", "a4/1"]),
    st.sampled_from(["b1", "b2*2", ""]),
    st.sampled_from(["", "x1", "x1", "x2"]),
    st.sampled_from(["", "", "", "h1", "h2*2", "h3/1"]),
    st.sampled_from(["", "+warm"]),
)
tools = st.sampled_from(["a.work", "a.work", "a.watched", "b.work", "x.work", "h.work"])
OWNED_SCOPES = ("deploy", "seat", "restart", "plan")


def restarts(seat):
    return [replica.pending_restart for replica in seat.replicas]


def pick(choices, index):
    choices = list(choices)
    return choices[index % len(choices)] if choices else None


class Swapping(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = world = World()
        world.on_run, world.on_send = self.check_run, self.check_send
        world.on_record, world.on_call_end = self.note_record, self.check_end
        world.fails = self.port_fails
        self.ends = Counter()
        self.forget_clients()
        self.doomed = []  # For each of the next calls of a port, whether it fails.
        self.seen_tasks = set()

    def forget_clients(self):
        """A kill answers nobody."""
        self.calls, self.deploys = [], []

    def boot(self):
        self.world.die()
        self.forget_clients()
        self.world.boot()

    def port_fails(self, port):
        return bool(self.doomed) and self.doomed.pop(0)

    @initialize(bundle=bundles)
    def first_deploy(self, bundle):
        self.deploy(bundle, False, 0)

    @rule(
        bundle=bundles,
        force=st.booleans(),
        probation=st.sampled_from([0, 0, 3]),
        provisional=st.booleans(),
        settles=st.booleans(),
    )
    def deploy(self, bundle, force, probation, provisional=False, settles=True):
        options = {"force": force, "probation": probation, "provisional": provisional}
        self.track(self.world.deploy(bundle, **options), probation)
        if settles:
            self.world.settle()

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
                assert self.world.core.routing.candidate is None
            if not self.world.core.deployer.queue.under_way:
                # What failed is off the disk by the time it is answered.
                stored = self.world.db.execute("SELECT count(*) FROM deploys").fetchone()[0]
                assert probation or stored == len(history.entries)

        self.deploys.append(answer)
        answer.then(answered)

    @rule(tool=tools)
    def call(self, tool):
        self.submit(tool)

    def submit(self, tool, **fields):
        if self.world.core.routing.live is None:
            return None
        call = self.world.call(tool, lambda call: self.ends.update([call.id]), **fields)
        self.calls.append(call)
        return call

    @rule(index=any_one)
    def worker_steps(self, index):
        if worker := pick(self.world.processes, index):
            self.world.step(worker)

    @rule(index=any_one)
    def worker_fails_to_start(self, index):
        starting = [w for w, process in self.world.processes.items() if not process.ready]
        if worker := pick(starting, index):
            self.world.core.receive(worker, messages.StartFailed("import", "broken", ""))

    @rule(index=any_one, is_reaped=st.booleans())
    def worker_crashes(self, index, is_reaped):
        if worker := pick(self.world.processes, index):
            if is_reaped:
                self.world.exit(worker, -11)
            else:  # Its last replies may still arrive before its exit does.
                self.world.kill(worker)
                self.world.core.reconciler.worker_dying(worker)

    @rule(index=any_one)
    def worker_leaks(self, index):
        if worker := pick(self.world.processes, index):
            worker.unfit.keep("it leaks")

    @rule(index=any_one, reason=st.sampled_from([None, None, Reason.ABORT, Reason.ERROR]))
    def handler_ends(self, index, reason):
        if running := pick(self.acting(), index):
            self.world.finish(*running, reason)

    def acting(self):
        return [each for each in self.world.running() if self.world.can_act(*each)]

    @rule(index=any_one, tool=tools)
    def handler_calls(self, index, tool):
        self.request(index, "call", tool)

    def request(self, index, kind, name=""):
        if chosen := self.requester(index):
            self.world.request(*chosen, kind, name)

    def requester(self, index):
        return pick((each for each in self.acting() if "settings" not in each[1].key), index)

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
        self.boot()
        if settles:
            self.world.settle()

    @invariant()
    def a_supervisor_that_cannot_start_is_started_again(self):
        while self.world.core.started.error and not self.world.core.routing.stopping:
            self.boot()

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
        call = self.call_of(worker, run)
        assert all(above.generation is call.generation for above in call.lineage())
        assert call.generation.id == run.generation
        assert call.generation.phase not in (Phase.WARM, Phase.RETIRED, Phase.REJECTED)
        # A job took its slot some time ago, and the other two need none of the threads.
        if call.job is None and run.key not in ("settings#0", "watched"):
            assert accounts.threads_at_work(process) < worker.seat.spec.config.threads

    def call_of(self, worker, run):
        return self.world.core.calls.dispatcher.find(worker, run.attempt).call

    def check_end(self, call):
        pass

    def note_record(self, record):
        pass

    def check_send(self, worker, message):
        world, routing = self.world, self.world.core.routing
        if isinstance(message, messages.SetUp) and worker.seat.name == "x":
            others = [
                p for w, p in world.processes.items() if w.seat.name == "x" and w is not worker
            ]
            assert not any(other.was_told(messages.SetUp) for other in others)
        if isinstance(message, messages.SetUp):
            phases = {each.phase for each in routing.generations_with(worker.seat)}
            assert phases - {Phase.WARM}, "old code was set up for a rollback that may never come"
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
    def the_live_generation_and_the_candidate_are_whole(self):
        routing = self.world.core.routing
        for generation in (routing.live, routing.candidate and routing.candidate.generation):
            if generation and not routing.stopping:
                seats = generation.seats.values()
                assert [seat.spec.revision for seat in seats] == revisions(generation.id)
                assert not {seat.state for seat in seats} & {SeatState.STARTING, SeatState.CLOSED}

    @invariant()
    def the_accounts_balance(self):
        accounts.check(self.world)

    @invariant()
    def no_task_outlives_its_scope_and_no_scope_its_owner(self):
        core = self.world.core
        self.seen_tasks = {each for each in self.seen_tasks if each[1].cr_frame is not None}
        self.seen_tasks.update(self.world.tasks())
        assert not [task for scope, task in self.seen_tasks if scope.is_cancelled]
        seats = {seat for each in core.routing.generations for seat in each.seats.values()}
        seats |= {worker.seat for worker in self.world.processes}
        owned = {core.deployer.queue.under_way}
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
            if running := self.acting():
                world.finish(*running[-1])
            elif not self.has_work():
                break
            else:
                world.wait(1)
        for _ in range(4):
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
            assert set(world.processes) == set(serving)
            assert all(len(seat.serving) == len(seat.replicas) for seat in live.seats.values())
            assert not world.core.deployer.retirement.warm()
            assert all(worker.busy == [0, 0] and not worker.active for worker in world.processes)

    def has_work(self):
        core = self.world.core
        return core.calls.open or core.deployer.queue or core.routing.draining

    def unblock(self):
        pass
