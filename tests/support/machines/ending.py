"""Adds jobs, sessions, asks and a user who cancels and declines."""

from unittest.mock import Mock

from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule

from genswap.protocol.outcomes import ENDED

from .swapping import Swapping, any_one, pick, tools


class Ending(Swapping):
    def __init__(self):
        super().__init__()
        self.jobs, self.stopped, self.ended = set(), set(), {}
        self.homes = {}  # By seat and session, the worker that got its latest run.
        self.begun_when_live = set()  # The attempts that there were at the last switch.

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
                self.submit(tool, session=session)

    @rule(tool=tools)
    def session_opens_and_calls_twice(self, tool):
        opened = self.world.begin(self.world.core.sessions.start(None))
        self.world.settle()
        for _ in range(2 if opened.value else 0):
            self.submit(tool, session=opened.value[0])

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
            call = self.call_of(worker, run)
            is_live = call.generation is self.world.core.routing.live
            assert is_live or call.attempt in self.begun_when_live, "a job ran on other code"
        if run.session in self.world.core.sessions.open and worker in worker.seat.serving:
            last = self.homes.get((worker.seat, run.session), worker)
            has_stayed = last.replica is worker.replica
            assert has_stayed or last not in worker.seat.serving, "a session left its replica"
            self.homes[worker.seat, run.session] = worker

    def note_record(self, record):
        super().note_record(record)
        if record["event"] == "generation_live":
            calls = self.world.core.calls.open.values()
            self.begun_when_live = {call.attempt for call in calls}

    @invariant()
    def no_job_is_lost_and_none_changes_its_end(self):
        stored = self.world.stored_jobs()
        assert self.jobs <= stored.keys()
        for id, state in stored.items():
            if id in self.ended or state in ENDED:
                assert self.ended.setdefault(id, state) == state

    def has_work(self):
        return super().has_work() or set(self.world.stored_jobs().values()) - set(ENDED)

    def unblock(self):
        super().unblock()
        for id, call in list(self.world.core.calls.open.items()):
            if call.asks.open:
                self.world.begin(self.world.core.asks.answer(id, True, None))

    def leave_alone(self):
        super().leave_alone()
        if not self.world.core.routing.stopping:
            assert set(self.world.stored_jobs().values()) <= set(ENDED)
