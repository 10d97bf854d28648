"""Exclusive plugins: the old worker lets go before the new one is set up.

Calls are held in the old seat's backlog meanwhile. They go to the new seat at the switch, or to
the old revision, started again, if the deploy fails.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from ...protocol import errors
from ...protocol.outcomes import CleanupReason, Reason
from ..calls.machine import Calls
from ..model.call import Call
from ..model.generation import Generation
from ..model.routing import Routing
from ..model.seat import Seat
from ..model.states import SeatState
from ..seats.pause import Pause
from ..seats.reconciler import Dismissal, Reconciler
from ..seats.workers import Workers
from ..tasks.promises import every
from ..tasks.timers import Timers


class Handover:
    """It holds the old seats' calls from when it is made, until `complete` or `revert`."""

    def __init__(
        self,
        generation: Generation,
        successors: list[Seat],
        routing: Routing,
        reconciler: Reconciler,
        workers: Workers,
        calls: Calls,
        timers: Timers,
    ) -> None:
        self._successors = {seat.name: seat for seat in successors}
        self._routing = routing
        self._reconciler = reconciler
        self._workers = workers
        self._calls = calls
        self._timers = timers
        self._dismissal = Dismissal(
            CleanupReason.SWAP, (routing.live or generation).config.drain_budget
        )
        self._is_vacated = False
        # These are the old seats of every generation, each with the time that its calls may take.
        self._old = {
            older.seats[new.name]: generation.handover_timeout(new)
            for older in routing.settled
            for new in successors
            if new.name in older.seats and older.seats[new.name].state is not SeatState.CLOSED
        }
        self._pause = Pause(self._old, calls.dispatcher, timers)

    async def clear(self, force: bool) -> None:
        """Return once no other worker of these plugins is alive."""
        timer = self._timers.after(self._dismissal.budget, self._end_periodic_runs)
        try:
            await self._pause.until_idle(partial(self._end_overdue, force))
        finally:
            self._timers.cancel(timer)
        self._is_vacated = True
        for seat in self._old:
            self._reconciler.vacate(seat, self._dismissal)
        # A worker of a rejected or a retired generation may still be cleaning up, too.
        successors = self._successors
        namesakes = [worker for worker in self._workers.alive if worker.seat.name in successors]
        await every(it.exited for it in namesakes if it.seat is not successors[it.seat.name])

    def complete(self) -> None:
        """At the switch. The old code is gone, so even draining generations get the new seats."""
        for old in self._old:
            for generation in self._routing.generations_with(old):
                generation.handed_over.setdefault(old.name, old)
                generation.seats[old.name] = self._successors[old.name]
                generation.index_hooks()
        for old in self._old:
            self._reconciler.close(old, self._dismissal, to_live=True)
        self._pause.lift()

    async def revert(self) -> None:
        """Once the new generation is rejected. Returns when the old seats have tried to start."""
        must_restart = self._is_vacated and not self._routing.stopping
        if must_restart:
            await every([seat.emptied() for seat in (*self._old, *self._successors.values())])
        self._pause.lift()
        if must_restart:
            still_open = [seat for seat in self._old if seat.state is not SeatState.CLOSED]
            await every([self._reconciler.reopen(seat) for seat in still_open])

    def _end_periodic_runs(self) -> None:
        """An `every` function may be running at any moment, and must not fail the deploy."""
        self._interrupt(root for root in self._pause.running_roots() if root.is_periodic)

    def _end_overdue(self, force: bool, seat: Seat, running: list[Call]) -> None:
        """Without `force`, a user's call that outlasts `handover_timeout` fails the deploy."""
        if expendable := [call.root for call in running if force or call.root.is_periodic]:
            self._interrupt(expendable)
            return
        raise errors.DeployFailedError(
            f"{seat.name} failed in handover: {running[0].name} was still running after "
            f"handover_timeout ({self._old[seat]:g} s).",
            "Deploy again when it is idle, raise `handover_timeout`, or use force.",
            {"plugin": seat.name, "phase": "handover"},
        )

    def _interrupt(self, roots: Iterable[Call]) -> None:
        for root in roots:
            self._calls.interrupt(root, Reason.SWAP)
