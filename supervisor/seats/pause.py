"""Holds new calls back from some seats, so that their workers can become idle.

An exclusive plugin's worker must be gone before its successor is set up, both at a deploy and
when it has to be replaced. The calls that are held meanwhile wait in the seat's backlog.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ..calls.dispatch import Dispatcher
from ..model.call import Call
from ..model.seat import Seat, Worker
from ..tasks.timers import Timers

_FIRST_TRY = 0.25


class Pause:
    """It begins when it is made, and lasts until `lift`. `limits` has the seconds for each seat.

    Nested calls and hooks are not held at first, since a running call may be waiting for one. But
    a steady stream of them would keep a worker busy for ever, so they are held too once the calls
    that were running have ended. That can go wrong: a hook that got in may wait for something that
    only a held call would do. So if the workers are not idle after a short try, all nested calls
    pass again, and the next try is twice as long.
    """

    def __init__(
        self, limits: Mapping[Seat, float], dispatcher: Dispatcher, timers: Timers
    ) -> None:
        self._limits = limits
        self._dispatcher = dispatcher
        self._timers = timers
        self._awaited: set[Call] = set()  # While one of these runs, all nested calls pass.
        for seat in limits:
            dispatcher.pause(seat, self._passing)

    async def until_idle(self, on_overdue: Callable[[Seat, list[Call]], None]) -> None:
        """`on_overdue` gets the calls that outlast a seat's limit. It must end them, or raise."""
        timers, limits = self._timers, self._limits
        began, try_length = timers.now(), _FIRST_TRY
        next_try = began + try_length
        self._let_nested_calls_pass()
        # This is a loop, since a nested call may enter one worker while we wait for another.
        while busy := [worker for seat in limits for worker in seat.workers if worker.active]:
            worker = min(busy, key=lambda each: limits[each.seat])
            deadline = began + limits[worker.seat]
            if await timers.within(min(deadline, next_try) - timers.now(), worker.idle()):
                continue
            if next_try < deadline:
                try_length *= 2
                next_try += try_length
                self._let_nested_calls_pass()
            elif running := self._running_in(worker):
                on_overdue(worker.seat, running)

    def lift(self) -> None:
        for seat in self._limits:
            self._dispatcher.unpause(seat, self._passing)

    def _running_in(self, worker: Worker) -> list[Call]:
        return [each.call for each in self._dispatcher.attempts_in(worker) if not each.halted]

    def running_roots(self) -> set[Call]:
        workers = [worker for seat in self._limits for worker in seat.workers]
        return {call.root for worker in workers for call in self._running_in(worker)}

    def _passing(self) -> set[Call] | None:
        running = self.running_roots()
        return running if running.isdisjoint(self._awaited) else None

    def _let_nested_calls_pass(self) -> None:
        if self._passing() is not None:
            self._awaited = self.running_roots()
            for seat in self._limits:
                self._dispatcher.pump(seat)
