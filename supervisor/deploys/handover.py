"""Exclusive plugins: the old worker lets go before the new one is set up.

Calls are held in the old seat's backlog meanwhile. They go to the new seat at the switch, or to
the old revision, started again, if the deploy fails.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from ...protocol import errors
from ...protocol.outcomes import CleanupReason, Reason
from ..calls.machine import Calls
from ..model.call import Call
from ..model.routing import Generation, Routing, Seat, SeatState, Worker
from ..seats.workers import Workers
from ..tasks.promises import Promise, begin, every
from ..tasks.timers import Timers

_FIRST_TRY = 0.25

Wait = Callable[[Promise[Any]], Awaitable[Any]]


class Handover:
    def __init__(self, routing: Routing, workers: Workers, calls: Calls, timers: Timers) -> None:
        self._routing = routing
        self._workers = workers
        self._calls = calls
        self._timers = timers
        self._held: list[Seat] = []
        self._awaited: set[Call] = set()  # While one of these runs, all nested calls pass.
        self._vacated: list[Promise[None]] = []

    async def clear(self, new: list[Seat], staged: Generation, force: bool, wait: Wait) -> None:
        """Return once no other worker of these plugins is alive."""
        live = self._routing.live
        for generation in [live, *self._routing.draining] if live else ():
            for seat in new:
                old = generation.seats.get(seat.name)
                if old is not None and old not in self._held:
                    self._held.append(old)
                    old.holds += 1
                    old.passing = self._passing
        begin(self._let_nested_calls_pass())
        limits = {
            seat.name: seat.spec.config.handover_timeout or staged.config.handover_timeout
            for seat in new
        }
        await wait(begin(self._quiesce(limits, force)))
        budget = (live or staged).config.drain_budget
        self._vacated = [
            self._workers.vacate(old, CleanupReason.SWAP, budget) for old in self._held
        ]
        # A worker of a rejected or retired generation may still be cleaning up, too.
        others = [
            worker
            for worker in self._workers.alive
            if worker.seat.name in limits and worker.seat not in new
        ]
        await wait(every(worker.exited for worker in others))

    def complete(self, live: Generation) -> None:
        for old in self._held:
            new = live.seats[old.name]
            for generation in old.generations:
                generation.seat(new)
                generation.index_hooks()
            old.generations, old.state = [], SeatState.CLOSED
        for old in self._held:
            self._calls.reroute(old.backlog.take_all(), to_live=True)

    async def revert(self, successors: list[Worker]) -> None:
        held, self._held = self._held, []
        if self._vacated and not self._routing.stopping:
            exclusive = [each.exited for each in successors if each.seat.spec.config.exclusive]
            await every([*self._vacated, *exclusive])
        restarts = []
        for old in held:
            old.holds -= 1
            old.passing = lambda: None
            if self._vacated and old.state is not SeatState.CLOSED:
                old.quick_deaths = 0
                restarts.append(self._workers.refill(old))
            self._calls.dispatcher.pump(old)
        await every(restarts)

    def _running(self) -> set[Call]:
        """The top-level calls that have a handler running in a held seat."""
        workers = [worker for worker in self._workers.alive if worker.seat in self._held]
        attempts = [each for worker in workers for each in worker.attempts.values()]
        return {each.call.root for each in attempts if not each.halted}

    def _passing(self) -> set[Call] | None:
        running = self._running()
        return running if running.isdisjoint(self._awaited) else None

    async def _let_nested_calls_pass(self) -> None:
        """A steady stream of them would keep a seat busy for ever, so they are held once the
        calls that were running have ended. But one that got in may wait for one that did not, so
        each hold is only a try, and the next is longer."""
        patience = _FIRST_TRY
        while self._held and not self._vacated:
            if self._passing() is not None:
                self._awaited = self._running()
                for seat in self._held:
                    self._calls.dispatcher.pump(seat)
            await self._timers.sleep(patience)
            patience *= 2

    async def _quiesce(self, limits: dict[str, float], force: bool) -> None:
        began = self._timers.now()
        # A loop, since a nested call may enter one worker while we wait for another.
        while busy := [w for w in self._workers.alive if w.active and w.seat in self._held]:
            worker = min(busy, key=lambda each: limits[each.seat.name])
            name = worker.seat.name
            if await self._timers.within(began + limits[name] - self._timers.now(), worker.idle()):
                continue
            running = [each.call for each in worker.attempts.values() if not each.halted]
            if running and not force:
                raise errors.DeployFailedError(
                    f"{name} failed in handover: {running[0].name} was still running after "
                    f"handover_timeout ({limits[name]:g} s).",
                    "Deploy again when it is idle, raise `handover_timeout`, or use force.",
                    {"plugin": name, "phase": "handover"},
                )
            for call in running:
                self._calls.interrupt(call.root, Reason.SWAP)
