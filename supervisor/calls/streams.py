"""A generator's items, on their way from its worker through any gate to the caller.

The generator asks for room, and waits for the answer. That one wait is all the flow control: it
lasts while a reader is behind, and while a gate looks at an item. So no queue grows here, and under
a gate each item has passed before the next is made.
"""

from __future__ import annotations

from collections.abc import Callable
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


class Machine(Protocol):
    def run_after_call(
        self, call: Call, result: Packed, then: Callable[[Call, Outcome], None]
    ) -> None: ...

    def end(self, call: Call, outcome: Outcome) -> None: ...


class Streams:
    def __init__(self, ports: Ports, dispatcher: Dispatcher, machine: Machine) -> None:
        self._events = ports.events
        self._dispatcher = dispatcher
        self._machine = machine
        self.open = 0  # The number of top-level calls that have a reader.

    def yielded(self, worker: Worker, message: messages.Yielded) -> None:
        attempt = self._dispatcher.find(worker, message.attempt)
        if attempt is None or attempt.halted:
            return
        call = attempt.call
        self._dispatcher.heard(call)
        if attempt.is_gated is None:
            attempt.is_gated = bool(gates.applying("after_call", call))
        if attempt.is_gated:
            self._dispatcher.enter_gate(attempt)
            self._machine.run_after_call(call, message.payload, self._passed_gate)
        else:
            self._add(call, message.payload)

    def ask_for_room(self, attempt: Attempt, answer: Callable[[bytes], None]) -> None:
        attempt.on_room = answer
        self._give_room(attempt.call)
        if attempt.on_room is not None:
            self._dispatcher.hold_back(attempt, STALLED_AFTER, self._report_stall)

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

    def began(self, call: Call, items: Items) -> None:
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
        if call.attempt is not None:
            self._dispatcher.leave_gate(call.attempt)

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
        room = _items_of(call).room()
        if room is not None and not self._dispatcher.lacks_slot(attempt, self._give_room):
            answer, attempt.on_room = attempt.on_room, None
            self._dispatcher.let_go_on(attempt)
            answer(values.pack((1 if attempt.is_gated else room[0], room[1])))

    def _report_stall(self, call: Call) -> None:
        if call.parent is None and _items_of(call).room() is None:
            self._events.publish(StreamStalled(call.name, call.id, _items_of(call).count))


def _items_of(call: Call) -> Items:
    if call.items is None:
        call.items = Items()
    return call.items
