"""What becomes of waiting calls when the generation or the seat that they wait for changes."""

from __future__ import annotations

from collections import deque
from typing import Protocol

from ...protocol.outcomes import Outcome, Reason
from ..model.call import Call
from ..model.generation import Generation
from ..model.ports import Ports
from ..model.seat import Seat
from ..model.states import Phase
from . import admission
from .dispatch import Dispatcher

_PAGE = 500  # So many jobs are moved per turn of the loop, and calls are served in between.


class Machine(Protocol):
    def holding(self, generation: Generation) -> list[Call]: ...

    def proceed(self, call: Call, delay: float = 0) -> None: ...

    def end(self, call: Call, outcome: Outcome) -> None: ...

    def let_go(self, call: Call, reason: Reason) -> None: ...

    def give_up_lease(self, call: Call) -> None: ...


class Rerouting:
    def __init__(self, ports: Ports, dispatcher: Dispatcher, machine: Machine) -> None:
        self._timers = ports.timers
        self._dispatcher = dispatcher
        self._machine = machine
        self.unrouted: dict[Call, None] = {}  # These came before any generation was live.
        self.unmoved: deque[Call] = deque()  # See `move_jobs`.

    def route_early_calls(self) -> None:
        """A generation has gone live, so the calls that came before the first can go on."""
        waiting, self.unrouted = self.unrouted, {}
        for call in waiting:
            self._machine.proceed(call)

    async def move_jobs(self, old: Generation) -> None:
        """Send the jobs that are queued in a draining generation to the live one, in order."""
        # An earlier move may still be going on. The jobs that it has moved so far are in `old`, and
        # are older than those that it has yet to move, so they go to the front.
        unmoved = self.unmoved
        unmoved.extendleft(call for call in reversed(self._machine.holding(old)) if call.job)
        while unmoved:
            page = [unmoved.popleft() for _ in range(min(_PAGE, len(unmoved)))]
            jobs = [job for job in page if job.generation is None or self._is_left_behind(job)]
            seats = dict.fromkeys(job.seat for job in jobs if job.seat)
            for job in jobs:
                if job.generation is not None:
                    self._machine.let_go(job, Reason.SWAP)
            for job in jobs:
                self._machine.proceed(job)
            for seat in seats:
                self._dispatcher.pump(seat)  # A job's retry may have been waiting behind these.
            if unmoved:
                await self._timers.sleep(0)

    def _is_left_behind(self, job: Call) -> bool:
        """Whether it or its gate waits in an old generation, with no handler of it running."""
        if job.gates.has_run or (job.generation and job.generation.phase is Phase.LIVE):
            return False
        family, waiting_for = list(job.family()), self._dispatcher.waiting_for
        is_queued = any(each.seat and each in waiting_for(each.seat) for each in family)
        return is_queued and not any(each.attempt for each in family)

    def seat_is_closed(self, seat: Seat, to_live: bool) -> None:
        """Route its waiting calls again. With `to_live`, those not begun change generation.

        Any job that waits there belongs to a draining generation, and is left to `move_jobs`.
        """
        calls = self._dispatcher.waiting_but_jobs(seat)
        for call in calls:
            self._dispatcher.dequeue(call)
        self._dispatcher.forget_if_over(seat)
        for call in calls:
            if to_live and not (call.is_ending or call.attempts):
                self._machine.give_up_lease(call)
            self._machine.proceed(call)

    def seat_is_down(self, seat: Seat) -> None:
        """Its next worker is delayed, so the plain calls that wait for it are refused.

        A call that was in each of the crashes behind the delay stays. It is being retried, and its
        own `retries` decide when to give up.
        """
        for call in self._dispatcher.waiting_but_jobs(seat):
            was_in_each_crash = call.attempts and seat.quick_deaths <= call.retries.crashes
            if not (call.outwaits_a_dead_plugin or was_in_each_crash):
                self._machine.end(call, admission.given_up(call, seat))
