"""How a generation ends: it drains and retires, or it is rejected before it was ever live."""

from __future__ import annotations

from ...protocol.outcomes import CleanupReason, Reason
from ..calls.machine import Calls
from ..model.events import GenerationRetired
from ..model.generation import Generation
from ..model.ports import Ports
from ..model.routing import Routing
from ..model.seat import Seat
from ..model.states import Phase
from ..seats.reconciler import Dismissal, Reconciler
from ..tasks.scopes import Scope

# Old workers clean up this long after the switch at the earliest, so that their exit does not
# compete with the new generation's first calls.
SETTLE = 0.01


class Retirement:
    def __init__(
        self, ports: Ports, scope: Scope, routing: Routing, reconciler: Reconciler, calls: Calls
    ) -> None:
        self._timers = ports.timers
        self._events = ports.events
        self._scope = scope
        self._routing = routing
        self._reconciler = reconciler
        self._calls = calls

    def drain(self, generation: Generation) -> None:
        """Retire it once its leases are gone. Those that outlast `retire_after` are cut short."""
        self._scope.start(self._drain(generation))

    def reject(self, generation: Generation) -> None:
        generation.enter(Phase.REJECTED)
        for call in self._calls.holding(generation):
            self._calls.abandon(call)
        self._release(generation)

    async def _drain(self, generation: Generation) -> None:
        await self._calls.move_jobs(generation)
        limit, drained = generation.config.retire_after, generation.drained
        if not (drained.done or await self._timers.within(limit, drained)):
            for hold in self._routing.holds_on(generation):
                self._routing.release(hold)
            for call in self._calls.holding(generation):
                self._calls.interrupt(call, Reason.SWAP)
        await self._timers.sleep(SETTLE)
        generation.enter(Phase.RETIRED)
        self._release(generation)
        self._events.publish(GenerationRetired())

    def _release(self, generation: Generation) -> None:
        """Close the seats that no other generation has."""
        for seat in generation.seats.values():
            if self._routing.generations_with(seat) == [generation]:
                reason = self._why_closed(seat, generation)
                self._reconciler.close(seat, Dismissal(reason, generation.config.drain_budget))
        self._routing.generations.remove(generation)

    def _why_closed(self, seat: Seat, generation: Generation) -> CleanupReason:
        if generation.phase is Phase.REJECTED and seat.copy.bundle is generation.copy.bundle:
            return CleanupReason.REJECTED
        live = self._routing.live
        return CleanupReason.SWAP if live and seat.name in live.seats else CleanupReason.REMOVED
