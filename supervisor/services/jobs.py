"""Starts, finds, restores and stops jobs. Nothing is acknowledged before it is stored."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from sqlite3 import Connection
from typing import Any

import msgspec

from ...protocol import errors
from ...protocol.outcomes import Outcome, Reason, State, failed
from ...protocol.results import Ask, CallInfo
from ..calls import verdicts
from ..calls.machine import Calls
from ..model.call import Call
from ..model.call_parts import ANONYMOUS, Origin
from ..model.events import JobPoisoned, JobsRestored
from ..model.ports import Ports
from ..model.routing import Routing
from ..model.states import CallState
from ..tables import job_tables
from ..tables.job_tables import Notes, Row
from ..tables.retry import Recovery, write_if_possible
from ..tasks.promises import Promise
from ..tasks.scopes import Scope
from .job import (
    Follower,
    Job,
    damage,
    ending,
    is_whole,
    order_notes,
    revive,
    stored_info,
    stored_outcome,
)
from .shelf import Shelf

MOST_DEATHS = 5
_PAGE = 200  # So many jobs are restored per turn of the loop, and calls are served in between.
_PRUNE_EVERY = 3600


class Jobs:
    def __init__(
        self, ports: Ports, scope: Scope, routing: Routing, calls: Calls, started: Promise[Any]
    ) -> None:
        """The stored jobs are restored once the supervisor has `started` to serve."""
        self._ports = ports
        self._journal = ports.journal
        self._timers = ports.timers
        self._scope = scope
        self._calls = calls
        self._started = started
        self.shelf = Shelf(ports, scope, routing, calls)
        self.open: dict[str, Job] = {}
        # The rows up to `_last_old` are those of earlier supervisors. No job may be stored before
        # that line is drawn, or it would be taken for an old one and run a second time.
        self._last_old = self._restored_up_to = self._restored_count = 0
        self.taking_stock = Recovery(scope, ports.timers, self._take_stock)
        self.restoring = Recovery(scope, ports.timers, self._restore)

    async def start(
        self,
        name: str,
        args: bytes,
        session: str | None,
        key: str | None = None,
        origin: Origin = ANONYMOUS,
        parent: Call | None = None,
        remember: Callable[[str], Notes] = lambda id: {},
    ) -> str:
        """The job's ID. `remember` gives notes for the parent, stored in the same transaction."""
        await self.taking_stock.done()
        if parent is not None and parent.root.is_ending:
            # Its stop was stored while we waited, and so could not find this child.
            raise _parent_stopped()
        id = self._ports.new_id()
        row = Row(
            id,
            name,
            key,
            parent.root.id if parent else None,
            session,
            parent is not None and parent.skips_hooks,
            self._timers.wall(),
        )
        notes = order_notes(args, origin)
        insert = partial(job_tables.insert, row=row, notes=notes, parent_notes=remember(id))
        stored = await self._journal.write(insert)
        if stored is None:
            raise _parent_stopped()
        if stored == id:
            self.shelf.submit(self._revive(row, notes))
        return stored

    async def cancel(self, id: str) -> bool:
        """False if it had ended already."""
        if await self.stop([id], verdicts.cancelled(Reason.USER)):
            return True
        await self.info(id)  # An unknown ID is an error, not a job that has ended.
        return False

    async def stop(
        self,
        ids: list[str],
        outcome: Outcome,
        also: Callable[[Connection], list[str]] | None = None,
    ) -> bool:
        """A user's stop: end these calls with `outcome`, and cancel the jobs below them.

        It is one transaction, which `also` joins to name more jobs. If that fails, no job changes.
        """
        plain = [
            call
            for id in ids
            if (call := self._calls.open.get(id)) and call.job is None and not call.is_ending
        ]
        for call in plain:
            self._calls.freeze(call, outcome.reason)
        try:
            if also or len(plain) < len(ids) or any(call.grants.has_spawned for call in plain):
                return await self._stop_stored(ids, outcome, also) or bool(plain)
            return bool(plain)
        finally:
            for call in plain:
                self._calls.finish(call, outcome)

    async def info(self, id: str) -> CallInfo:
        call = self._calls.open.get(id)
        if call is not None and call.job is None:
            return _plain_info(call)
        return stored_info(*await self._find(id, ("ask", "error")))

    async def listing(self, limit: int) -> list[CallInfo]:
        # The records are built on the journal's thread, since there may be very many.
        return await self._journal.read(
            lambda db: [stored_info(*stored) for stored in job_tables.listing(db, limit)]
        )

    async def follow(self, id: str, follower: Follower) -> Job | None:
        """Replay a job's events. Returns it if `follower` is now on its list, None if it ended."""
        await self.restoring.done()
        while (job := self.open.get(id)) is None:
            row, notes = await self._find(id, ("result", "error", "events"))
            if row.ended is not None:  # Otherwise it was being stored just now, so look again.
                for event in msgspec.msgpack.decode(notes.get("events", b"\x90")):
                    follower.event(event)
                follower.end(stored_outcome(row, notes), row.generation, row.attempts)
                return None
        for event in job.events():
            follower.event(event)
        job.followers.append(follower)
        return job

    async def _stop_stored(
        self, ids: list[str], outcome: Outcome, also: Callable[[Connection], list[str]] | None
    ) -> bool:
        now, calls, named = self._timers.wall(), self._calls.open, set(ids)
        below = verdicts.cancelled(Reason.USER)
        events = {id: self.open[id].events() for id in ids if id in self.open}
        plain = {id for id in ids if id in calls and id not in self.open}

        def is_open(db: Connection, id: str) -> bool:
            stored = job_tables.find(db, id, ())
            return id in plain if stored is None else stored[0].ended is None

        def transaction(db: Connection) -> dict[str, Outcome]:
            roots = ids + (also(db) if also else [])
            # A cancel that comes after the end changes nothing, not even below it.
            family = job_tables.open_family(db, [id for id in roots if is_open(db, id)])
            outcomes = {id: outcome if id in named else below for id in family}
            for id, each in outcomes.items():
                ending(id, each, events.get(id, []), now)(db)
            return outcomes

        outcomes = await self._journal.write(transaction)
        stopped = [(calls[id], each) for id, each in outcomes.items() if id in calls]
        # All are frozen before any is finished, so that none takes a slot that another has freed.
        for call, each in stopped:
            self._calls.freeze(call, each.reason)
        for call, each in stopped:
            self._calls.finish(call, each)
        return bool(outcomes)

    async def _find(self, id: str, notes: tuple[str, ...]) -> job_tables.Stored:
        stored = await self._journal.read(partial(job_tables.find, id=id, notes=notes))
        if stored is None:
            raise errors.NotFoundError(
                f"There is no job or running call {id!r}.",
                "`genswap jobs` lists the jobs. An ended job is kept for seven days.",
            )
        return stored

    def _revive(self, row: Row, notes: dict[str, bytes]) -> Call:
        job = self.open[row.id] = Job(row.id, self._ports, self._scope, self.shelf.leave_line)
        return revive(row, notes, job, self._ended)

    def _ended(self, call: Call) -> None:
        self.open.pop(call.id).on_end(call)
        self.shelf.leave_line(call.id)

    async def _take_stock(self) -> None:
        """Count a death against each job that was running, and note where the old rows end."""
        self._last_old = await self._journal.write(job_tables.count_deaths)

    async def _restore(self) -> None:
        await self.taking_stock.done()
        await self._started
        while (after := self._restored_up_to) < self._last_old:
            page = partial(job_tables.open_page, after=after, last=self._last_old, size=_PAGE)
            self._restored_up_to, stored = await self._journal.read(page)
            self._restored_count += len(stored)
            for row, notes in stored:
                self._resume(row, notes)
        if self._restored_count:
            self._ports.events.publish(JobsRestored(self._restored_count))
        self._prune()

    def _resume(self, row: Row, notes: dict[str, bytes]) -> None:
        call = self._revive(row, notes)
        delay = max(0, row.not_before - self._timers.wall())
        if not is_whole(notes):
            self._calls.register(call)
            self._calls.end(call, failed(damage(row.id)))
        elif row.deaths >= MOST_DEATHS:
            self._give_up(call, row)
        elif delay or call.asks.open:
            self._calls.submit(call, delay)
        else:
            self.shelf.submit(call)

    def _give_up(self, call: Call, row: Row) -> None:
        error = errors.AbortedError(
            f"The supervisor died {row.deaths} times in a row while {row.name} was running.",
            "See whether the job exhausts the machine, and have it save checkpoints.",
            {"attempts": row.attempts},
        )
        self._ports.events.publish(JobPoisoned(row.id, row.name, error.message))
        self._calls.register(call)
        self._calls.end(call, failed(error, Reason.POISON))

    def _prune(self) -> None:
        write_if_possible(self._journal, partial(job_tables.prune, now=self._timers.wall()))
        self._timers.after(_PRUNE_EVERY, self._prune)


def _parent_stopped() -> errors.GenswapError:
    return errors.CallCancelledError("The job's parent has been stopped.")


def _plain_info(call: Call) -> CallInfo:
    shown = next(iter(call.asks.open), None)
    ask = Ask(shown.id, msgspec.Raw(shown.question)) if shown else None
    retry = call.retries.latest
    reason = retry.reason if retry and call.state is CallState.RETRYING else None
    # To a user, a call is running until its end has been stored.
    state = State.RUNNING if call.state is CallState.ENDING else State(call.state)
    return CallInfo(call.id, call.name, state, reason, call.attempts, None, ask, call.session)
