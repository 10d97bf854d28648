"""The second step of a deploy, in which a prepared generation goes live.

`make_way` has all that can still fail: the commit, and the handover of exclusive plugins. `switch`
is the only place where routing changes. It cannot fail, and all that old code does comes after it.
"""

from __future__ import annotations

from collections.abc import Callable

from ..calls.machine import Calls
from ..model.generation import Generation
from ..model.history import History
from ..model.orders import Order
from ..model.routing import Routing
from ..model.seat import Seat, Served
from ..model.states import Phase
from .commit import Commit
from .handover import Handover
from .preparation import Prepared, Preparer


class Activation:
    """One try to make a generation live. It ends with `switch`, or else with `undo`."""

    def __init__(
        self,
        commit: Commit,
        routing: Routing,
        history: History,
        preparer: Preparer,
        calls: Calls,
        begin_handover: Callable[[Generation, list[Seat]], Handover],
    ) -> None:
        self.commit = commit
        self._routing = routing
        self._history = history
        self._preparer = preparer
        self._calls = calls
        self._begin_handover = begin_handover
        self._handover: Handover | None = None

    async def make_way(self, prepared: Prepared, order: Order) -> Prepared:
        await self.commit.write()  # No old worker is touched before the deploy is on disk.
        if prepared.exclusive:
            order.report("handing over " + ", ".join(seat.name for seat in prepared.exclusive))
            self._handover = self._begin_handover(prepared.generation, prepared.exclusive)
            await self._handover.clear(order.force)
            prepared = await self._preparer.complete(prepared, order)
        prepared.check_alive()
        return prepared

    def switch(self, generation: Generation) -> None:
        """From here on, each new lease is on this generation."""
        previous, self._routing.live = self._routing.live, generation
        generation.enter(Phase.LIVE)
        if previous is not None:
            previous.enter(Phase.DRAINING)
        if self.commit.entry is not None:
            self._history.add(self.commit.entry)
        for seat in generation.seats.values():
            seat.served, seat.was_live = Served(generation.id, generation.settings), True
        if self._handover is not None:
            self._handover.complete()
        self._calls.rerouting.route_early_calls()

    async def undo(self) -> None:
        """Give the old revisions their seats back. The generation must be rejected first."""
        if self._handover is not None:
            await self._handover.revert()
