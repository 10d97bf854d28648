"""Sessions are stored before they are acknowledged, so that each one gets its `session_end`."""

from __future__ import annotations

from functools import partial
from sqlite3 import Connection
from typing import Any

from ...protocol import errors, values
from ...protocol.outcomes import SESSION_END_REASONS, Outcome, Reason
from ...protocol.values import Packed
from ..calls import hooks, verdicts
from ..calls.machine import Calls
from ..model.call import Call, RunHook
from ..model.events import HookFailed
from ..model.generation import Generation, Target
from ..model.ports import Ports
from ..model.routing import Routing
from ..tables import job_tables, session_tables
from ..tables.retry import Recovery, write_if_possible
from ..tasks.promises import Promise, every, kept
from ..tasks.scopes import Scope
from .jobs import Jobs

MOST_OPEN = 100_000
_AT_ONCE = 500  # So many leftover sessions are ended at a time, which fits in a seat's backlog.


class Sessions:
    def __init__(
        self,
        ports: Ports,
        scope: Scope,
        routing: Routing,
        calls: Calls,
        jobs: Jobs,
        started: Promise[Any],
    ) -> None:
        self._ports = ports
        self._journal = ports.journal
        self._timers = ports.timers
        self._routing = routing
        self._calls = calls
        self._jobs = jobs
        self._started = started
        self._told: set[str] = set()  # Leftover sessions whose hooks have run.
        self._ending: dict[str, str] = {}  # Those whose end is being stored, with its reason.
        self.open: dict[str, None] = {}
        self.recovering = Recovery(scope, ports.timers, self._end_leftovers)

    def check(self, id: str) -> None:
        if id not in self.open:
            raise errors.NotFoundError(
                f"The session {id!r} is not open.", "Open it with `open_session(id)`."
            )

    async def start(self, id: str | None, pinned: str | None = None) -> tuple[str, bool]:
        """The session's ID, and whether it was open before.

        While there is a candidate, `pinned` puts the session's hooks on the side of its calls.
        """
        await self.recovering.done()
        self._routing.check_running()
        if len(self.open) >= MOST_OPEN:
            raise errors.OverloadedError(f"{MOST_OPEN:,} sessions are open.", "End some of them.")
        id = id or self._ports.new_id()
        resumed = await self._journal.write(partial(session_tables.add, id=id))
        self.open[id], self._routing.sessions[id] = None, pinned
        await self._emit("session_start", id, {"resumed": resumed})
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
        del self.open[id]  # This comes first, so that no call slips in behind the cancellation.
        close = partial(session_tables.end, ids=[id], now=self._timers.wall())

        def close_with_jobs(db: Connection) -> list[str]:
            close(db)
            return job_tables.open_in_session(db, id)

        self._ending[id] = reason
        try:
            if reason in ("reset", "deleted"):
                calls = [call.id for call in self._routing.session_calls.get(id, ())]
                await self._jobs.stop(calls, verdicts.cancelled(Reason.USER), close_with_jobs)
            else:
                await self._journal.write(close)
        except errors.StorageFailedError:
            self.open[id] = None
            raise
        finally:
            self._ending.pop(id, None)
        await self._emit("session_end", id, {"reason": reason})
        if id not in self.open:
            self._routing.end_session(id)

    def owed_an_end(self, stop: Reason) -> dict[str, str]:
        """Those whose `session_end` a stop that begins now must run, each with its reason."""
        return dict.fromkeys(self.open, stop.value) | self._ending

    def forget(self, ids: list[str]) -> None:
        """Store these as ended. If that is lost, the next start ends them once more."""
        ending = partial(session_tables.end, ids=ids, now=self._timers.wall())
        write_if_possible(self._journal, ending)

    def report(self, target: Target, session: str | None, outcome: Outcome) -> None:
        """Log a session's hook if it failed, since no caller sees how it ends."""
        error = outcome.error
        if error is not None and outcome.reason not in (Reason.CALLER, *verdicts.INTERRUPTIONS):
            plugin, hook = target
            traceback = error.details.get("traceback")
            self._ports.events.publish(
                HookFailed(plugin, hook.name, session, error.message, traceback)
            )

    async def _end_leftovers(self) -> None:
        """End the sessions that a killed supervisor left open."""
        await self._started
        left = await self._journal.read(session_tables.still_open)
        for start in range(0, len(left), _AT_ONCE):
            if self._routing.stopping:
                break
            ids = left[start : start + _AT_ONCE]
            untold = [id for id in ids if id not in self._told]
            await every([self._emit("session_end", id, {"reason": "unknown"}) for id in untold])
            self._told.update(untold)
            await self._journal.write(partial(session_tables.end, ids=ids, now=self._timers.wall()))
        self._told.clear()
        write_if_possible(self._journal, partial(session_tables.prune, now=self._timers.wall()))

    def _emit(self, hook: str, id: str, value: dict[str, object]) -> Promise[Any]:
        if self._routing.live_id is None:
            return kept(None)  # There are no hooks yet, and a call would wait for the first deploy.
        payload = values.pack({"session": id, **value})
        call, ended = self._calls.own(hook, payload, self._emit_and_report, session=id)
        self._calls.submit(call)
        return ended

    async def _emit_and_report(self, generation: Generation, call: Call, run: RunHook) -> Outcome:
        def run_and_report(target: Target, value: Packed) -> Promise[Outcome]:
            ended = run(target, value)
            ended.then(lambda _: self.report(target, call.session, ended.value))
            return ended

        return await hooks.emit(generation, call, run_and_report)
