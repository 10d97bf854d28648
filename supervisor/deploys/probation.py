"""Watches a candidate, or a generation that has just gone live, for signs that it is worse."""

from __future__ import annotations

from collections import Counter
from functools import partial

from ...protocol import errors
from ..calls.verdicts import describe_exit, speaks_for_tool
from ..model.call import Call
from ..model.events import CallEnded
from ..model.generation import Generation
from ..model.ports import Ports
from ..model.seat import Worker
from ..model.states import WorkerState
from ..tasks.promises import Promise
from .preparation import Prepared

MOST_FAILURES = 5


class Probation:
    """`verdict` is kept if the generation passes. Make this before it takes a call.

    `worked` says for each tool whether the `previous` generation's last call of it succeeded.
    """

    def __init__(
        self,
        ports: Ports,
        prepared: Prepared,
        previous: Generation | None,
        worked: dict[str, bool],
        seconds: float,
    ) -> None:
        self.verdict: Promise[None] = Promise()
        self._generation = prepared.generation
        self._previous = previous
        self._worked = worked
        self._failures: Counter[str] = Counter()  # By tool, those in a row.
        self._broken = {change.partition(":")[0] for change in prepared.breaking}
        timer = ports.timers.after(seconds, self.verdict.keep, None)
        unsubscribe = ports.events.subscribe(CallEnded, self._call_ended)
        self.verdict.then(lambda _: ports.timers.cancel(timer))
        self.verdict.then(lambda _: unsubscribe())
        # A seat that comes back from an older generation is as new to callers as a fresh one.
        known = set(previous.seats.values()) if previous else set()
        for seat in prepared.generation.seats.values():
            for worker in seat.serving if seat not in known else ():
                worker.exited.then(partial(self._exited, worker))

    def _call_ended(self, ended: CallEnded) -> None:
        call, error = ended.call, ended.outcome.error
        if not self._worked.get(call.name):
            return
        if call.generation is not self._generation:
            if error is None and self._would_have_failed(call):
                self._count_failure(call.name, "The candidate lacks it.", "")
            return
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
        if was_tried and (speaks_for_tool(ended.outcome) or is_new_refusal):
            if error is None:
                self._failures[call.name] = 0
            else:
                self._count_failure(call.name, error.message, error.details.get("traceback", ""))

    def _would_have_failed(self, call: Call) -> bool:
        """Until a promotion, the live side takes the calls of a tool that the candidate lacks."""
        is_beside = self._generation.is_on_trial and call.generation is self._previous
        is_of_tool = call.parent is None and call.plan is None
        return is_beside and is_of_tool and not self._generation.has_tool(call.name)

    def _count_failure(self, tool: str, cause: str, traceback: str) -> None:
        self._failures[tool] += 1
        if self._failures[tool] >= MOST_FAILURES:
            cause = f"{tool} failed {MOST_FAILURES} times in a row. {cause}"
            self._fail(tool.partition(".")[0], cause, traceback)

    def _exited(self, worker: Worker, exited: Promise[int]) -> None:
        if worker.state is WorkerState.CRASHED:
            self._fail(worker.seat.name, f"its worker {describe_exit(exited.value)}.", "")

    def _fail(self, plugin: str, cause: str, traceback: str) -> None:
        details = {"plugin": plugin, "phase": "probation", "traceback": traceback}
        message = f"{plugin} failed in probation: {cause}"
        self.verdict.fail(errors.DeployFailedError(message, details=details))
