"""How a generation ends: it drains and retires, or it is rejected before it ever took a call.

Under `keep_warm` it stays for a while in between. That only keeps its seats open, where the next
deploy of the same revisions finds them.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import NamedTuple

from ...protocol.outcomes import CleanupReason, Reason
from ...protocol.results import Warm
from ..calls.machine import Calls
from ..model.events import GenerationHeld, GenerationRetired, GenerationWarm, HoldsExpired
from ..model.generation import Generation
from ..model.ports import Ports
from ..model.routing import Routing
from ..model.seat import Seat
from ..model.states import Phase, SeatState
from ..seats.reconciler import Dismissal, Reconciler
from ..tasks.promises import Promise
from ..tasks.scopes import Scope

# A generation that is not kept warm retires this long after the switch at the earliest, so that the
# exit of its workers does not compete with the new generation's first calls.
SETTLE = 0.01


class _Warmth(NamedTuple):
    until: float
    cut_short: Promise[None]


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
        self._warm: dict[Generation, _Warmth] = {}  # These may still be draining.

    def drain(self, generation: Generation) -> None:
        """Retire it once its leases are gone. Those that outlast `retire_after` are cut short."""
        if holds := self._routing.holds and self._routing.holds_on(generation):
            self._events.publish(GenerationHeld(generation.id, len(holds)))
        self._scope.start(self._drain(generation))

    def reject(self, generation: Generation) -> None:
        generation.enter(Phase.REJECTED)
        for call in self._calls.holding(generation):
            self._calls.abandon(call)
        self._release(generation)

    def keep_warm(self, replaced: Generation, live: Generation) -> None:
        """Put off the retirement of the generation that `live` has just replaced."""
        seconds = live.config.keep_warm
        if self._has_own_workers(replaced):
            self._warm[replaced] = _Warmth(self._timers.now() + seconds, Promise())
            self._events.publish(GenerationWarm(replaced.id, seconds))

    def keep_only(self, wanted: Container[str]) -> None:
        """Let every warm generation retire whose ID is not among these."""
        for generation in [each for each in self._warm if each.id not in wanted]:
            self._warm.pop(generation).cut_short.keep(None)

    def warm(self) -> list[Warm]:
        now = self._timers.now()
        return [
            Warm(generation.id, round(warmth.until - now, 3))
            for generation, warmth in reversed(self._warm.items())
            if warmth.until > now and self._has_own_workers(generation)
        ]

    def _has_own_workers(self, generation: Generation) -> bool:
        """Whether it has any that may stay warm, and that the live generation does not share."""
        live = self._routing.live
        return any(
            seat.may_stay_warm and seat.state is not SeatState.CLOSED
            for seat in generation.seats.values()
            if not (live and live.keeps(seat))
        )

    async def _drain(self, generation: Generation) -> None:
        await self._calls.rerouting.move_jobs(generation)
        limit, drained = generation.config.retire_after, generation.drained
        if not (drained.done or await self._timers.within(limit, drained)):
            self._cut_short(generation)
        # A generation that is to stay warm does not wait. While it counts as draining, a worker of
        # its that dies would be restarted, which runs old setups for nobody.
        await self._timers.sleep(0 if generation in self._warm else SETTLE)
        if (warmth := self._warm.get(generation)) is not None:
            generation.enter(Phase.WARM)
            seats = generation.seats.values()
            self._close_seats(generation, [seat for seat in seats if not seat.may_stay_warm])
            await self._timers.within(warmth.until - self._timers.now(), warmth.cut_short)
            self._warm.pop(generation, None)
        generation.enter(Phase.RETIRED)
        self._release(generation)
        self._events.publish(GenerationRetired())

    def _cut_short(self, generation: Generation) -> None:
        if holds := self._routing.holds_on(generation):
            self._events.publish(HoldsExpired(generation.id, len(holds)))
        for hold in holds:
            self._routing.release(hold)
        for call in self._calls.holding(generation):
            self._calls.interrupt(call, Reason.SWAP)

    def _release(self, generation: Generation) -> None:
        self._close_seats(generation, generation.seats.values())
        self._routing.generations.remove(generation)

    def _close_seats(self, generation: Generation, seats: Iterable[Seat]) -> None:
        """Close those of these seats that no other generation keeps."""
        for seat in seats:
            if all(each is generation for each in self._routing.generations_with(seat)):
                dismissal = Dismissal(self._why_closed(seat), generation.config.drain_budget)
                self._reconciler.close(seat, dismissal)

    def _why_closed(self, seat: Seat) -> CleanupReason:
        if not seat.was_live:
            return CleanupReason.REJECTED
        live = self._routing.live
        return CleanupReason.SWAP if live and seat.name in live.seats else CleanupReason.REMOVED
