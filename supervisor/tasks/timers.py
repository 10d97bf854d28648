"""Deadlines on a clock that is handed in. Whoever owns the clock calls `fire`."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any

from .promises import Promise

# A timer is [when, tie-breaker, action, arguments], and its action is None once it is cancelled.
# Every call sets and cancels one, and a list is the cheapest thing that a heap can order.
Timer = list[Any]


class Timers:
    def __init__(self, now: Callable[[], float], wall: Callable[[], float]) -> None:
        self.now = now  # This is monotonic, and every deadline is set by it.
        self.wall = wall  # This is only for times that are shown or stored.
        self.due = math.inf  # No timer is due before this.
        self.on_sooner: Callable[[], None] = lambda: None
        self._heap: list[Timer] = []
        self._order = itertools.count()
        self._cancelled = 0

    def at(self, when: float, action: Callable[..., object], *arguments: object) -> Timer:
        timer = [when, next(self._order), action, arguments]
        heapq.heappush(self._heap, timer)
        if when < self.due:
            self.due = when
            self.on_sooner()
        return timer

    def after(self, seconds: float, action: Callable[..., object], *arguments: object) -> Timer:
        return self.at(self.now() + seconds, action, *arguments)

    def cancel(self, timer: Timer | None) -> None:
        if timer is None or timer[2] is None:
            return
        timer[2] = timer[3] = None
        self._cancelled += 1
        if self._cancelled > 256 + len(self._heap) // 2:
            self._heap[:] = [each for each in self._heap if each[2] is not None]
            heapq.heapify(self._heap)
            self._cancelled = 0

    def fire(self) -> None:
        heap, now = self._heap, self.now()
        try:
            while heap and (heap[0][0] <= now or heap[0][2] is None):
                timer = heapq.heappop(heap)
                action, timer[2] = timer[2], None
                if action is None:
                    self._cancelled -= 1
                else:
                    action(*timer[3])
        finally:
            self.due = heap[0][0] if heap else math.inf

    def sleep(self, seconds: float) -> Promise[None]:
        woken: Promise[None] = Promise()
        self.after(seconds, woken.keep, None)
        return woken

    def within(self, seconds: float, promise: Promise[Any]) -> Promise[bool]:
        """Whether `promise` settles in time."""
        result: Promise[bool] = Promise()
        timer = self.after(seconds, result.keep, False)

        def settled(_: object) -> None:
            self.cancel(timer)
            result.keep(True)

        promise.then(settled)
        return result
