"""Watches a generation that has just gone live for signs that it is worse than the last."""

from __future__ import annotations

from functools import partial

from ...protocol import errors
from ...protocol.outcomes import Outcome
from ..calls.dispatch import describe_exit
from ..calls.machine import Calls
from ..calls.verdicts import speaks_for_tool
from ..model.call import Call
from ..model.routing import Generation, Worker
from ..tasks.promises import Promise
from ..tasks.timers import Timers
from .preparation import Staging

MOST_FAILURES = 5


class Probation:
    """`verdict` is kept if the generation passes. Make this at the switch."""

    def __init__(
        self,
        staging: Staging,
        previous: Generation | None,
        worked: dict[str, bool],
        seconds: float,
        calls: Calls,
        timers: Timers,
    ) -> None:
        self.verdict: Promise[None] = Promise()
        self._generation = staging.generation
        self._failures = {tool: 0 for tool, ok in worked.items() if ok}  # In a row.
        self._broken = {change.partition(":")[0] for change in staging.breaking}
        timer = timers.after(seconds, self.verdict.keep, None)
        calls.observers = [*calls.observers, self._observe]
        known = set(previous.seats.values()) if previous else set()
        for seat in staging.generation.seats.values():
            if seat not in known and seat.worker is not None:  # Also one that was draining.
                seat.worker.exited.then(partial(self._exited, seat.worker))

        def end(_: object) -> None:
            timers.cancel(timer)
            calls.observers = [each for each in calls.observers if each != self._observe]

        self.verdict.then(end)

    def _observe(self, call: Call, outcome: Outcome) -> None:
        if call.generation is not self._generation or call.name not in self._failures:
            return
        error = outcome.error
        # Refused arguments are the caller's fault, unless this deploy changed what the tool takes.
        is_new_refusal = (
            isinstance(error, errors.InvalidArgumentsError) and call.name in self._broken
        )
        # A failing gate, or the tool's removal, fails it before any attempt.
        was_tried = (
            call.attempts
            or isinstance(error, errors.NotFoundError)
            or (error is not None and "hook" in error.details)
        )
        if was_tried and (speaks_for_tool(outcome) or is_new_refusal):
            self._failures[call.name] = self._failures[call.name] + 1 if error else 0
        if error and self._failures[call.name] >= MOST_FAILURES:
            cause = f"{call.name} failed {MOST_FAILURES} times in a row. {error.message}"
            self._fail(call.name.partition(".")[0], cause, error.details.get("traceback", ""))

    def _exited(self, worker: Worker, exited: Promise[int]) -> None:
        if not worker.dismissed:
            self._fail(worker.seat.name, f"its worker {describe_exit(exited.value)}.", "")

    def _fail(self, plugin: str, cause: str, traceback: str) -> None:
        details = {"plugin": plugin, "phase": "probation", "traceback": traceback}
        message = f"{plugin} failed in probation: {cause}"
        self.verdict.fail(errors.DeployFailedError(message, details=details))
