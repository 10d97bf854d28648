"""A generator's items, on their way from its worker through any gate to the caller.

The generator asks for room, and waits for the answer. That one wait is all the flow control: it
lasts while a reader is behind, and while a gate looks at an item. So no queue grows here, and under
a gate each item has passed before the next is made.

A generator that waits gives up its slot, even a worker's only one, and its clocks stand still. It
needs a slot again to go on.

    it waits for   shown by             its slot                     until
    its reader     `attempt.on_room`    is anybody's                 `taken` makes room
    its gate       `worker.at_gates`    is kept, but for the gate    the item has passed
    a slot         `worker.resuming`    is the next that comes free  `Dispatcher.make_use_of`
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Protocol

from ...protocol import errors, messages, values
from ...protocol.outcomes import Outcome, State, completed, failed
from ...protocol.values import Packed
from ..model.call import Attempt, Call
from ..model.events import StreamBroken, StreamStalled
from ..model.items import Items
from ..model.ports import Ports
from ..model.seat import Worker
from . import gates
from .dispatch import Dispatcher

STALLED_AFTER = 30.0  # The log tells of a reader that has held its generator back this long.
# After this long a generator goes on without a free slot, since the handlers that have the slots
# may be waiting for a lock that it holds.
SLOT_PATIENCE = 5.0


class Machine(Protocol):
    def run_after_call(
        self, call: Call, result: Packed, then: Callable[[Call, Outcome], None]
    ) -> None: ...

    def end(self, call: Call, outcome: Outcome) -> None: ...


class Streams:
    def __init__(self, ports: Ports, dispatcher: Dispatcher, machine: Machine) -> None:
        self._events = ports.events
        self._timers = ports.timers
        self._dispatcher = dispatcher
        self._clocks = dispatcher.clocks
        self._machine = machine
        self.open = 0  # The number of top-level calls that have a reader.

    def yielded(self, worker: Worker, message: messages.Yielded) -> None:
        attempt = self._dispatcher.find(worker, message.attempt)
        if attempt is None or attempt.halted:
            return
        call = attempt.call
        self._clocks.heard(call)
        if attempt.is_gated is None:
            attempt.is_gated = gates.sees_results(call)
        if attempt.is_gated:
            # The gate may need this very slot, so nested calls can have it, but no others.
            worker.at_gates[attempt.id] = attempt.handler.coroutine
            attempt.free_slot()
            self._machine.run_after_call(call, message.payload, self._passed_gate)
        else:
            self._add(call, message.payload)

    def ask_for_room(self, attempt: Attempt, answer: Callable[[bytes], None]) -> None:
        attempt.on_room = answer
        self._give_room(attempt.call)
        if attempt.on_room is not None:
            attempt.is_held_back = True
            self._clocks.stop(attempt)
            attempt.timer = self._timers.after(STALLED_AFTER, self._report_stall, attempt.call)
            attempt.free_slot()
            self._dispatcher.make_use_of(attempt.worker)

    def taken(self, call: Call, count: int) -> None:
        """The reader has taken so many more items."""
        if call.items is not None:
            call.items.note_taken(count)
            self._give_room(call)

    def exhausted(self, call: Call) -> None:
        self._machine.end(call, completed(_items_of(call).result()))

    def end_with(self, call: Call, outcome: Outcome) -> None:
        """The tool was no generator, so a reader gets its result as the one item."""
        if outcome.error is None and call.items is not None and call.items.reader is not None:
            call.items.add(outcome.value)
            outcome = completed(values.NIL)
        self._machine.end(call, outcome)

    def began(self, items: Items) -> None:
        self.open += items.reader is not None

    def ended(self, call: Call, items: Items, outcome: Outcome) -> None:
        self.open -= items.reader is not None and call.parent is None
        if items.are_seen and outcome.state is State.FAILED and (error := outcome.error):
            generation = call.generation.id if call.generation else None
            self._events.publish(
                StreamBroken(call.name, call.id, generation, items.count, error.code, error.message)
            )

    def _passed_gate(self, call: Call, outcome: Outcome) -> None:
        if outcome.error is not None:
            self._machine.end(call, outcome)
            return
        call.gates.forget_run()
        self._add(call, outcome.value)
        self._give_room(call)
        if (attempt := call.attempt) is not None:
            attempt.worker.at_gates.pop(attempt.id, None)
            if not (attempt.is_held_back or attempt.halted):
                attempt.reclaim_slot()
            self._dispatcher.make_use_of(attempt.worker)

    def _add(self, call: Call, item: Packed) -> None:
        if not _items_of(call).add(item):
            error = errors.PluginError(
                f"The items of {call.name} take more than 64 MiB, which is the limit for a result.",
                "Read them with `stream`, which has no limit on their sum.",
                {"plugin": call.name.partition(".")[0], "type": "TooLargeError", "traceback": ""},
            )
            self._machine.end(call, failed(error))

    def _give_room(self, call: Call) -> None:
        attempt = call.attempt
        if attempt is None or attempt.on_room is None or attempt.halted or call.plan_scope:
            return
        if (room := _items_of(call).room()) is None:
            return
        if attempt.is_held_back and _lacks_slot(attempt):
            self._wait_for_slot(attempt)
            return
        answer, attempt.on_room = attempt.on_room, None
        attempt.worker.resuming.pop(attempt.id, None)
        if attempt.is_held_back:
            attempt.is_held_back = False
            self._timers.cancel(attempt.timer)
            if not call.root.asks.open:
                self._clocks.restart(attempt)
        answer(values.pack((1 if attempt.is_gated else room[0], room[1])))

    def _wait_for_slot(self, attempt: Attempt) -> None:
        worker = attempt.worker
        if worker.seat.slots[0] > 1 and attempt.id not in worker.resuming:
            self._timers.cancel(attempt.timer)
            attempt.timer = self._timers.after(SLOT_PATIENCE, attempt.resume)
        worker.resuming[attempt.id] = partial(self._give_room, attempt.call)

    def _report_stall(self, call: Call) -> None:
        if call.parent is None and _items_of(call).room() is None:
            self._events.publish(StreamStalled(call.name, call.id, _items_of(call).count))


def _lacks_slot(attempt: Attempt) -> bool:
    """A generator that comes from a gate takes back the slot that it lent, even if that is in use.

    The exception is a worker with one thread, which can run only one handler.
    """
    worker = attempt.worker
    has_lent_one = worker.seat.slots[0] > 1 and attempt.id in worker.at_gates
    return not (attempt.has_slot or has_lent_one or worker.has_room(attempt.handler.coroutine))


def _items_of(call: Call) -> Items:
    if call.items is None:
        call.items = Items()
    return call.items
