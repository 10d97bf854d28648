"""`drain_budget_exceeded`: one warning per plugin, with all that was cut and where it stood."""

from __future__ import annotations

from ..model.ports import Launcher, Log
from ..model.routing import Generation, Seat, Worker
from ..tasks.promises import Promise, every, kept


class Overruns:
    def __init__(self, launcher: Launcher, log: Log) -> None:
        self._launcher = launcher
        self._log = log
        self._noted: dict[str, list[tuple[str, str, Promise[str]]]] = {}  # Generation, what, stack.

    def note(self, worker: Worker, what: str) -> Promise[str]:
        """Call this before cutting, while the stack still shows the cause."""
        stack = self._launcher.trace(worker)
        self._noted.setdefault(worker.seat.name, []).append((worker.generation, what, stack))
        return stack

    def note_absence(self, seat: Seat, generation: Generation, what: str) -> None:
        self._noted.setdefault(seat.name, []).append((generation.id, what, kept("")))

    async def report(self, budget: float) -> None:
        noted, self._noted = self._noted, {}
        await every(stack for cuts in noted.values() for _, _, stack in cuts)
        for plugin, cuts in noted.items():
            self._log(
                "warning",
                "drain_budget_exceeded",
                plugin=plugin,
                generation=cuts[0][0],
                budget=budget,
                cut=list(dict.fromkeys(what for _, what, _ in cuts)),
                stack="".join(dict.fromkeys(stack.value for _, _, stack in cuts)),
            )
