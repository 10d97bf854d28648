"""Runs the live generation's `every` functions, each run as a call.

The clocks are kept here and not in a worker, so a swap or a crash neither resets one nor lets two
runs overlap. A function is known from one generation to the next by its plugin and its name.
"""

from __future__ import annotations

from functools import partial

from msgspec import Struct

from ...protocol import values
from ...protocol.messages import Handler
from ...protocol.outcomes import Reason
from ..calls import verdicts
from ..calls.machine import Calls
from ..model.call import Call
from ..model.events import EveryFailed, GenerationLive
from ..model.generation import Generation
from ..model.ports import Ports
from ..model.routing import Routing
from ..tasks.timers import Timer


class _Routine(Struct):
    plugin: str
    name: str
    since: float  # When its last run began, or else when it first went live.
    call: Call | None = None  # Its last run, until the handler has returned.
    timer: Timer | None = None  # This begins the next run, or cuts short the one of old code.


class Schedule:
    def __init__(self, ports: Ports, routing: Routing, calls: Calls) -> None:
        self._timers = ports.timers
        self._events = ports.events
        self._new_id = ports.new_id
        self._routing = routing
        self._calls = calls
        self._routines: dict[tuple[str, str], _Routine] = {}
        ports.events.subscribe(GenerationLive, self._follow_swap)

    def _follow_swap(self, _: GenerationLive) -> None:
        live = self._routing.live
        assert live is not None
        for plugin, seat in live.seats.items():
            for name in seat.periodic:
                self._routines.setdefault(
                    (plugin, name), _Routine(plugin, name, self._timers.now())
                )
        for routine in list(self._routines.values()):
            if routine.call is None:
                self._plan(routine)
            elif routine.call.is_ending or routine.call.generation is live:
                pass  # It has been told to stop already, or a handover has brought it along.
            elif not routine.call.attempts:
                self._calls.abandon(routine.call)
                self._run(routine)
            elif routine.timer is None:
                self._limit(routine, routine.call, live)

    def _limit(self, routine: _Routine, call: Call, live: Generation) -> None:
        routine.timer = self._timers.after(live.config.drain_budget, self._make_way, routine, call)

    def _make_way(self, routine: _Routine, call: Call) -> None:
        """Cut short a run of an older generation, unless it makes no difference which it is of."""
        live, old = self._routing.live, call.generation
        assert live is not None and old is not None and call.seat is not None
        may_call_old_code = call.grants.count and old.seats != live.seats
        if live.keeps(call.seat) and not may_call_old_code:
            self._limit(routine, call, live)
        else:
            cause = "it outlasted the drain budget after a swap"
            self._calls.lost(call, Reason.SWAP, verdicts.interruption(call, Reason.SWAP, cause))

    def _plan(self, routine: _Routine) -> None:
        """Set the timer for the next run. The handler of the last must have returned."""
        self._cancel_timer(routine)
        routine.call = None
        if (handler := self._handler_of(routine)) and handler.every:
            routine.timer = self._timers.at(routine.since + handler.every, self._run, routine)
        else:
            del self._routines[routine.plugin, routine.name]

    def _run(self, routine: _Routine) -> None:
        self._cancel_timer(routine)
        if (handler := self._handler_of(routine)) is None:
            self._plan(routine)
            return
        routine.since = self._timers.now()
        routine.call = Call(
            self._new_id(),
            f"{routine.plugin}.{routine.name}",
            values.NIL,
            partial(self._ended, routine),
            target=(routine.plugin, handler),
        )
        self._calls.submit(routine.call)

    def _ended(self, routine: _Routine, call: Call) -> None:
        assert call.outcome is not None
        is_called_off = self._routing.stopping or not (call.attempts or self._handler_of(routine))
        if (error := call.outcome.error) is not None and not is_called_off:
            generation = call.generation.id if call.generation else None
            said = error.code, error.message, error.details.get("traceback")
            self._events.publish(EveryFailed(routine.plugin, routine.name, generation, *said))
        self._cancel_timer(routine)
        self._calls.dispatcher.when_unwound(call, lambda _: self._plan(routine))

    def _handler_of(self, routine: _Routine) -> Handler | None:
        """None once the function is no longer to run."""
        live = None if self._routing.stopping else self._routing.live
        seat = live.seats.get(routine.plugin) if live else None
        return seat.periodic.get(routine.name) if seat else None

    def _cancel_timer(self, routine: _Routine) -> None:
        self._timers.cancel(routine.timer)
        routine.timer = None
