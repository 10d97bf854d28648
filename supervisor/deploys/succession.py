"""One live generation follows another. A deploy, a rollback and a promotion all end here.

`activation.py` has the switch itself. This is what goes with it: the entry in the history, the
probation, the log, and what becomes of the candidate and of the generation that was live.
"""

from __future__ import annotations

from collections.abc import Callable

from ...protocol.results import Receipt
from ..calls.machine import Calls
from ..model.events import GenerationLive, RolledBack
from ..model.generation import Generation
from ..model.history import History
from ..model.orders import Order
from ..model.ports import Ports
from ..model.routing import Routing
from .activation import Activation
from .answers import Answers
from .canary import Canary
from .commit import Commit
from .preparation import Prepared
from .probation import Probation
from .retirement import Retirement


class Succession:
    def __init__(
        self,
        ports: Ports,
        routing: Routing,
        history: History,
        calls: Calls,
        activate: Callable[[Commit], Activation],
        answers: Answers,
        canary: Canary,
        retirement: Retirement,
    ) -> None:
        self._ports = ports
        self._routing = routing
        self._history = history
        self._calls = calls
        self._activate = activate
        self._answers = answers
        self._canary = canary
        self._retirement = retirement
        self._probation: Probation | None = None  # That of the live generation.

    def activation(self, order: Order, generation: Generation, is_step_back: bool) -> Activation:
        entry = None
        if order.kind in ("deploy", "rollback") and not order.dry_run and order.canary is None:
            now = self._ports.timers.wall()
            entry = self._history.draft(generation.id, order.kind, order.source, now, is_step_back)
        return self._activate(Commit(self._ports, entry, generation.copy))

    def go_live(
        self, activation: Activation, prepared: Prepared, order: Order, receipt: Receipt
    ) -> Probation | None:
        generation, previous, events = prepared.generation, self._routing.live, self._ports.events
        earlier, probation = self._probation, None
        if order.probation:  # It is made first, so that it sees the calls that the switch lets go.
            worked = dict(self._calls.worked)
            probation = Probation(self._ports, prepared, previous, worked, order.probation)
        self._probation = probation
        self._canary.give_way_to(prepared)
        activation.switch(generation)
        if order.kind != "resume" or self._answers.last_deploy is None:
            self._answers.note_success(generation.id)
        events.publish(
            GenerationLive(
                generation.id,
                receipt.previous,
                generation.copy.changed,
                receipt.started,
                receipt.removed,
                receipt.swap_ms,
            )
        )
        if order.kind == "rollback":
            events.publish(RolledBack(generation.id, receipt.previous))
        if previous is not None:
            self._retire(previous, generation, order)
        if earlier is not None:
            earlier.verdict.keep(None)
        return probation

    def pass_probation(self) -> None:
        if self._probation is not None:
            self._probation.verdict.keep(None)

    def _retire(self, previous: Generation, live: Generation, order: Order) -> None:
        # `force` is the remedy for a change that we cannot see, so no older worker may come back.
        for older in self._routing.settled if order.force else ():
            for seat in older.seats.values():
                seat.is_superseded = not live.keeps(seat)
        wanted = set() if order.force or not live.config.keep_warm else set(self._history.kept())
        wanted.discard(live.id)
        if previous.id in wanted:
            self._retirement.keep_warm(previous, live)
        self._retirement.keep_only(wanted)
        self._retirement.drain(previous)
