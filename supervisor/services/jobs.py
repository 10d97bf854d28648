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
from ..model.ports import Journal, Log
from ..tables import job_tables
from ..tables.job_tables import Notes, Row
from ..tables.retry import insist
from ..tasks.promises import Promise
from ..tasks.timers import Timers
from .job import Follower, Job, ending, revive, stored_info, stored_outcome

MOST_DEATHS = 5
_PAGE = 200  # Jobs restored per turn of the loop, so that calls are served in between.
_PRUNE_EVERY = 3600


class Jobs:
    def __init__(
        self, calls: Calls, journal: Journal, timers: Timers, log: Log, new_id: Callable[[], str]
    ) -> None:
        self._calls = calls
        self._journal = journal
        self._timers = timers
        self._log = log
        self._new_id = new_id
        self.restored: Promise[None] = Promise()

    async def start(
        self,
        name: str,
        args: bytes,
        session: str | None,
        key: str | None = None,
        parent: Call | None = None,
        remember: Callable[[str], Notes] = lambda id: {},
    ) -> str:
        """The job's ID. `remember` gives notes for the parent, stored in the same transaction."""
        id = self._new_id()
        row = Row(
            id,
            name,
            key,
            parent.root.id if parent else None,
            session,
            parent is not None and parent.skips_hooks,
            self._timers.wall(),
        )
        insert = partial(job_tables.insert, row=row, args=args, parent_notes=remember(id))
        stored = await self._journal.write(insert)
        if stored is None:
            raise errors.CallCancelledError("The job's parent has been stopped.")
        if stored == id:
            self._calls.submit(revive(row, {"args": args}, Job(id, self._journal, self._timers)))
        return stored

    async def restore(self, served: Promise[Any]) -> None:
        """Must begin before any job starts. The jobs are loaded once something is `served`."""
        last = await insist(self._journal, self._timers, job_tables.count_deaths)
        await served
        after = count = 0
        while after < last:
            page = partial(job_tables.open_page, after=after, last=last, size=_PAGE)
            after, stored = await self._journal.read(page)
            count += len(stored)
            for row, notes in stored:
                self._resume(row, notes)
        if count:
            self._log("info", "jobs_restored", count=count)
        self.restored.keep(None)
        self._prune()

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
            if (call := self._calls.open.get(id)) and call.job is None and not call.ending
        ]
        for call in plain:
            self._calls.freeze(call, outcome.reason)
        try:
            if also or len(plain) < len(ids) or any(call.has_spawned for call in plain):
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
        stored = await self._journal.read(partial(job_tables.listing, limit=limit))
        return [stored_info(row, notes) for row, notes in stored]

    async def follow(self, id: str, follower: Follower) -> Job | None:
        """Replay a job's events. Returns it if `follower` is now on its list, None if it ended."""
        await self.restored
        call = self._calls.open.get(id)
        if call is None or call.job is None:
            row, notes = await self._find(id, ("result", "error", "events"))
            if row.ended is None:
                return await self.follow(id, follower)  # It was being stored just now.
            for event in msgspec.msgpack.decode(notes.get("events", b"\x90")):
                follower.event(event)
            follower.end(stored_outcome(row, notes), row.generation, row.attempts)
            return None
        for event in call.job.events:
            follower.event(event)
        call.job.followers.append(follower)
        return call.job

    async def _stop_stored(
        self, ids: list[str], outcome: Outcome, also: Callable[[Connection], list[str]] | None
    ) -> bool:
        below = verdicts.cancelled(Reason.USER)
        now, calls = self._timers.wall(), self._calls.open
        events = {id: list(job.events) for id in ids if id in calls and (job := calls[id].job)}

        plain = {id for id in ids if id in calls and calls[id].job is None}

        def is_open(db: Connection, id: str) -> bool:
            stored = job_tables.find(db, id, ())
            return id in plain if stored is None else stored[0].ended is None

        def transaction(db: Connection) -> dict[str, Outcome]:
            roots = ids + (also(db) if also else [])
            # A cancel that comes after the end changes nothing, not even below it.
            family = job_tables.open_family(db, [id for id in roots if is_open(db, id)])
            outcomes = {id: outcome if id in ids else below for id in family}
            for id, each in outcomes.items():
                ending(id, each, events.get(id, []), now)(db)
            return outcomes

        outcomes = await self._journal.write(transaction)
        stopped = [(calls[id], each) for id, each in outcomes.items() if id in calls]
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

    def _resume(self, row: Row, notes: dict[str, bytes]) -> None:
        call = revive(row, notes, Job(row.id, self._journal, self._timers))
        if row.deaths < MOST_DEATHS:
            self._calls.submit(call, max(0, row.not_before - self._timers.wall()))
            return
        error = errors.AbortedError(
            f"The supervisor died {row.deaths} times in a row while {row.name} was running.",
            "See whether the job exhausts the machine, and have it save checkpoints.",
            {"attempts": row.attempts},
        )
        self._log("error", "job_poisoned", call_id=row.id, name=row.name, error=error.message)
        self._calls.open[call.id] = call
        self._calls.end(call, failed(error, Reason.POISON))

    def _prune(self) -> None:
        self._journal.write(partial(job_tables.prune, now=self._timers.wall()))
        self._timers.after(_PRUNE_EVERY, self._prune)


def _plain_info(call: Call) -> CallInfo:
    ask = Ask(call.asks[0].id, msgspec.Raw(call.asks[0].question)) if call.asks else None
    reason = call.retry.reason if call.retry and call.state is State.RETRYING else None
    state = State.WAITING if ask else call.state
    return CallInfo(call.id, call.name, state, reason, call.attempts, None, ask, call.session)
