"""Times imports, so that a slow start can be explained."""

from __future__ import annotations

import contextlib
import importlib._bootstrap
import time
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

from .taps import as_part_of_importlib, replaced

SLOW = 0.1


class _Period(NamedTuple):
    began: float
    ended: float
    # The seconds in which the machine was too busy to run it. No import is to blame for those.
    queued: float
    seconds: dict[str, float]  # By module.


class Costs:
    def __init__(self) -> None:
        self._periods: list[_Period] = []
        self._queued = 0.0

    def prepare(self) -> None:
        """Note how long this thread has waited for a processor so far. Call this before `watch`.

        It is too slow to do in a swap, so a spare calls it before it begins to idle.
        """
        self._queued = _time_queued()

    @contextlib.contextmanager
    def watch(self, plugin: str = "", helpers: Container[str] = ()) -> Iterator[None]:
        """A library is charged for all that it imports. The bundle's own modules are not."""
        load = importlib._bootstrap._find_and_load_unlocked  # type: ignore[attr-defined]
        seconds: dict[str, float] = defaultdict(float)
        payer, is_library = plugin, False
        began = last = time.monotonic()

        def charge(next_payer: str) -> None:
            nonlocal payer, last
            now = time.monotonic()
            seconds[payer] += now - last
            payer, last = next_payer, now

        @as_part_of_importlib
        def load_and_charge(name: str, *rest: object) -> object:
            nonlocal is_library
            if is_library:
                return load(name, *rest)
            importer, top = payer, name.partition(".")[0]
            is_library = top != plugin and top not in helpers
            charge(name if is_library else top)
            try:
                return load(name, *rest)
            finally:
                is_library = False
                charge(importer)

        with replaced(importlib._bootstrap, "_find_and_load_unlocked", load_and_charge):
            yield
        charge("")
        queued = min(_time_queued() - self._queued, last - began) if last - began > SLOW / 10 else 0
        self._periods.append(_Period(began, last, queued, seconds))

    def slowest(self, since: float) -> tuple[float, str, float] | None:
        """If importing was slow after `since`: its time, the costliest module, and that one's."""
        costs: dict[str, float] = defaultdict(float)
        for began, ended, queued, seconds in self._periods:
            if ended > max(since, began):
                share = (ended - max(since, began)) / (ended - began)
                share *= 1 - queued / (ended - began)
                for module, cost in seconds.items():
                    costs[module] += cost * share
        if (total := sum(costs.values())) <= SLOW:
            return None
        module = max(costs, key=lambda each: costs[each] if each else 0)
        return total, module, costs[module]


def _time_queued() -> float:
    """How long this thread has waited for a processor. Only Linux tells."""
    with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb", 0) as file:
        return int(file.read(100).split()[1]) / 1e9
    return 0
