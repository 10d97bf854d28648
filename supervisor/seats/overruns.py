"""`drain_budget_exceeded`: one warning per plugin, with all that was cut and where it stood."""

from __future__ import annotations

from typing import NamedTuple

from ..model.events import DrainBudgetExceeded, Events
from ..model.ports import Launcher
from ..model.seat import Worker
from ..tasks.promises import Promise, every, first, kept


class _Cut(NamedTuple):
    generation: str
    what: str
    stack: Promise[str]


class Overruns:
    def __init__(self, launcher: Launcher, events: Events) -> None:
        self._launcher = launcher
        self._events = events
        self._cuts: dict[str, list[_Cut]] = {}  # By plugin.

    def note(self, worker: Worker, what: str) -> Promise[None]:
        """Call this before cutting, while the stack shows the cause. Kept once that is known."""
        stack = self._launcher.trace(worker)
        self._cuts.setdefault(worker.seat.name, []).append(_Cut(worker.generation, what, stack))
        return first(stack)

    def note_absence(self, plugin: str, generation: str, what: str) -> None:
        self._cuts.setdefault(plugin, []).append(_Cut(generation, what, kept("")))

    async def report(self, budget: float) -> None:
        noted, self._cuts = self._cuts, {}
        await every(first(cut.stack) for cuts in noted.values() for cut in cuts)
        for plugin, cuts in noted.items():
            whats = list(dict.fromkeys(cut.what for cut in cuts))
            stacks = "".join(dict.fromkeys(cut.stack.value or "" for cut in cuts))
            self._events.publish(
                DrainBudgetExceeded(plugin, cuts[0].generation, budget, whats, stacks)
            )
