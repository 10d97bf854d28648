"""`drain_budget_exceeded`: one warning per plugin, with all that was cut and where it stood."""

from __future__ import annotations

from .ports import Launcher, Log
from .promises import Promise, every
from .routing import Worker


class Overruns:
    def __init__(self, launcher: Launcher, log: Log) -> None:
        self._launcher = launcher
        self._log = log
        self._noted: dict[str, list[tuple[Worker, str, Promise[str]]]] = {}

    def note(self, worker: Worker, what: str) -> Promise[str]:
        """Call this before cutting, while the stack still shows the cause."""
        stack = self._launcher.trace(worker)
        self._noted.setdefault(worker.seat.name, []).append((worker, what, stack))
        return stack

    async def report(self, budget: float) -> None:
        noted, self._noted = self._noted, {}
        await every(stack for cuts in noted.values() for _, _, stack in cuts)
        for plugin, cuts in noted.items():
            self._log(
                "warning",
                "drain_budget_exceeded",
                plugin=plugin,
                generation=cuts[0][0].generation,
                budget=budget,
                cut=list(dict.fromkeys(what for _, what, _ in cuts)),
                stack="".join(dict.fromkeys(stack.value for _, _, stack in cuts)),
            )
