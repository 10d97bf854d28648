"""Watches a generation that has just gone live for signs that it is worse than the last."""

from __future__ import annotations

from ..protocol import errors
from ..protocol.outcomes import Outcome
from .call import Call
from .calls import Calls
from .dispatch import describe_exit
from .promises import Promise
from .routing import Generation, Worker
from .timers import Timers

MOST_FAILURES = 5


class Probation:
    """`verdict` is kept if the generation passes. Make this at the switch."""

    def __init__(
        self,
        generation: Generation,
        previous: Generation | None,
        started: list[Worker],
        seconds: float,
        calls: Calls,
        timers: Timers,
    ) -> None:
        self.verdict: Promise[None] = Promise()
        self._generation = generation
        self._healthy = {
            f"{seat.name}.{tool}"
            for seat in (previous.seats.values() if previous else ())
            for tool, failures in seat.failures.items()
            if not failures
        }
        timer = timers.after(seconds, self.verdict.keep, None)
        calls.observers = [*calls.observers, self._observe]
        for worker in started:
            worker.exited.then(lambda _, worker=worker: self._exited(worker))  # type: ignore[misc]

        def end(_: object) -> None:
            timers.cancel(timer)
            calls.observers = [each for each in calls.observers if each != self._observe]

        self.verdict.then(end)

    def _observe(self, call: Call, outcome: Outcome) -> None:
        if call.generation is not self._generation or call.name not in self._healthy:
            return
        seat, handler, error = call.seat, call.handler, outcome.error
        if seat and handler and error and seat.failures.get(handler.key, 0) >= MOST_FAILURES:
            cause = f"{call.name} failed {MOST_FAILURES} times in a row. {error.message}"
            self._fail(seat.name, cause, error.details.get("traceback", ""))

    def _exited(self, worker: Worker) -> None:
        if not worker.dismissed:
            self._fail(worker.seat.name, f"its worker {describe_exit(worker.exited.value)}.", "")

    def _fail(self, plugin: str, cause: str, traceback: str) -> None:
        details = {"plugin": plugin, "phase": "probation", "traceback": traceback}
        message = f"{plugin} failed in probation: {cause}"
        self.verdict.fail(errors.DeployFailedError(message, details=details))
