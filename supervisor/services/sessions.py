"""Sessions: stored before they are acknowledged, so that each one gets its `session_end`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from sqlite3 import Connection
from typing import Any

from ...protocol import errors, values
from ...protocol.outcomes import SESSION_END_REASONS, Outcome, Reason
from ..calls import hooks, verdicts
from ..calls.machine import Calls
from ..model.call import Call
from ..model.ports import Journal, Log
from ..model.routing import Routing
from ..tables import job_tables, session_tables
from ..tasks.promises import Promise, every, kept
from ..tasks.timers import Timers
from .jobs import Jobs

MOST_OPEN = 100_000
_AT_ONCE = 500  # Leftover sessions closed at a time, which keeps within a seat's backlog.


class Sessions:
    def __init__(
        self,
        routing: Routing,
        calls: Calls,
        jobs: Jobs,
        journal: Journal,
        timers: Timers,
        log: Log,
        new_id: Callable[[], str],
    ) -> None:
        self._routing = routing
        self._calls = calls
        self._jobs = jobs
        self._journal = journal
        self._timers = timers
        self._log = log
        self._new_id = new_id
        self._recovered: Promise[None] = Promise()
        self.open: dict[str, None] = {}
        calls.observers.append(self._report_failure)

    def check(self, id: str) -> None:
        if id not in self.open:
            raise errors.NotFoundError(
                f"The session {id!r} is not open.", "Open it with `open_session(id)`."
            )

    async def start(self, id: str | None) -> tuple[str, bool]:
        """The session's ID, and whether it was open before."""
        await self._recovered
        self._routing.check_running()
        if len(self.open) >= MOST_OPEN:
            raise errors.OverloadedError(f"{MOST_OPEN:,} sessions are open.", "End some of them.")
        id = id or self._new_id()
        resumed = await self._journal.write(partial(session_tables.add, id=id))
        self.open[id] = None
        await self.emit("session_start", id, {"resumed": resumed})
        return id, resumed

    async def end(self, id: str, reason: str) -> None:
        if reason not in SESSION_END_REASONS:
            raise errors.BadRequestError(
                f"{reason!r} is no reason to end a session."
                + errors.did_you_mean(reason, SESSION_END_REASONS),
                f"Give one of {', '.join(SESSION_END_REASONS)}.",
            )
        self._routing.check_running()
        self.check(id)
        del self.open[id]  # At once, so that no call slips in behind the cancellation.
        close = partial(session_tables.end, ids=[id], now=self._timers.wall())

        def close_with_jobs(db: Connection) -> list[str]:
            close(db)
            return job_tables.open_in_session(db, id)

        try:
            if reason in ("reset", "deleted"):
                calls = [call.id for call in self._calls.open.values() if call.session == id]
                await self._jobs.stop(calls, verdicts.cancelled(Reason.USER), close_with_jobs)
            else:
                await self._journal.write(close)
        except errors.StorageFailedError:
            self.open[id] = None
            raise
        await self.emit("session_end", id, {"reason": reason})

    async def recover(self, served: Promise[Any]) -> None:
        """End the sessions that a killed supervisor left open."""
        await served
        left = await self._journal.read(session_tables.still_open)
        while left and not self._routing.stopping:
            ids, left = left[:_AT_ONCE], left[_AT_ONCE:]
            await every([self.emit("session_end", id, {"reason": "unknown"}) for id in ids])
            self.forget(ids)
        self._journal.write(partial(session_tables.prune, now=self._timers.wall()))
        self._recovered.keep(None)

    def forget(self, ids: list[str]) -> None:
        self._journal.write(partial(session_tables.end, ids=ids, now=self._timers.wall()))

    def emit(
        self, hook: str, id: str, value: dict[str, object]
    ) -> Promise[Outcome] | Promise[None]:
        live = self._routing.live
        if live is None or hook not in live.hooks:
            return kept(None)
        call, ended = self._calls.own(hook, values.pack({"session": id, **value}), hooks.emit)
        call.session = id
        self._calls.submit(call)
        return ended

    def _report_failure(self, call: Call, outcome: Outcome) -> None:
        """No caller sees how these hooks end."""
        if outcome.error is None or call.target is None or outcome.reason is Reason.CALLER:
            return
        plugin, handler = call.target
        ours = handler.name in ("session_start", "session_end")
        if ours and outcome.reason not in verdicts.INTERRUPTIONS:
            self._log(
                "error",
                "hook_failed",
                plugin=plugin,
                hook=handler.name,
                session=call.session,
                error=outcome.error.message,
                traceback=outcome.error.details.get("traceback"),
            )
