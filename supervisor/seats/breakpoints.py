"""Stops the time-outs that would end a call, or a start, while it waits at a breakpoint."""

from __future__ import annotations

from ...protocol import messages
from ...protocol.results import Breakpoint
from ..calls.dispatch import Dispatcher
from ..model.call import Call
from ..model.events import BreakpointReached, Events
from ..model.seat import Worker
from .workers import Workers


class Breakpoints:
    def __init__(self, events: Events, workers: Workers, dispatcher: Dispatcher) -> None:
        self._events = events
        self._workers = workers
        self._dispatcher = dispatcher
        self._roots: dict[str, Call] = {}  # By breakpoint, the top-level call that waits at it.

    def paused(self, worker: Worker, message: messages.Paused) -> None:
        id, plugin, place = message.id, worker.seat.name, message.place
        attempt = self._dispatcher.find(worker, message.attempt or 0)
        call_id = attempt.call.id if attempt else None
        worker.breakpoints[id] = Breakpoint(id, plugin, call_id, place)
        worker.exited.then(lambda _: self.resumed(worker, id))
        self._workers.heed_breakpoints(worker)
        if attempt is not None:
            root = self._roots[id] = attempt.call.root
            self._dispatcher.clocks.stop_at_breakpoint(root)
        remedy = f"Run `genswap debug {id}` to attach."
        self._events.publish(BreakpointReached(plugin, worker.generation, call_id, place, remedy))

    def resumed(self, worker: Worker, id: str) -> None:
        if worker.breakpoints.pop(id, None) is not None:
            self._workers.heed_breakpoints(worker)
            root = self._roots.pop(id, None)
            if root is not None and root not in self._roots.values():
                self._dispatcher.clocks.restart_after_breakpoint(root)
