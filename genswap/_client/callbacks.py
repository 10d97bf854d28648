"""Gives a running call's progress and asks to its caller's callbacks."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct
from msgspec.msgpack import decode

from ..protocol import errors, wire
from ..protocol.outcomes import allows
from ..protocol.results import CallEvent
from ..protocol.values import Packed
from .connection import Exchange
from .steps import Driver, Limit, Steps, control

Callback = Callable[[Any], Any]


class Callbacks(Struct, gc=False):
    request: wire.Request
    on_progress: Callback | None
    on_ask: Callback | None

    def handle(self, data: Packed, driver: Driver, limit: Limit | None) -> Steps[None]:
        event = decode(data, type=CallEvent)
        self._warn_of_gap(event.missed)
        if event.kind == "progress" and self.on_progress is not None:
            yield from settle(self.on_progress(event.value))
        elif event.kind == "ask":
            yield from self._answer(event, driver, limit)

    def result(self, exchange: Exchange) -> Packed:
        self._warn_of_gap(exchange.header.missed if exchange.header else None)
        return exchange.result()

    def _answer(self, ask: CallEvent, driver: Driver, limit: Limit | None) -> Steps[None]:
        allow = self.on_ask is not None and allows((yield from settle(self.on_ask(ask.question))))
        arguments = {"id": self.request.call_id, "allow": allow, "ask_id": ask.ask_id}
        # The call may have ended while the user was thinking; its reply will say how.
        with contextlib.suppress(
            errors.NotFoundError, errors.BadRequestError, errors.CallTimeoutError
        ):
            yield from control(driver, "answer", arguments, limit)

    def _warn_of_gap(self, missed: int | None) -> None:
        if missed and self.on_progress is not None:
            name = self.request.name
            message = f"{missed:,} progress events of {name} were dropped, as they came too fast."
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def settle(result: object) -> Steps[object]:
    """What a callback returned, awaited if it has to be."""
    return (yield result) if isinstance(result, Awaitable) else result
