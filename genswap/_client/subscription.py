"""Follows the supervisor's log. `Events` and `AsyncEvents` iterate over this."""

from __future__ import annotations

import contextlib
from collections import deque

from msgspec.msgpack import decode

from ..protocol.errors import GenswapError
from ..protocol.values import Packed
from .replies import LogEvent
from .steps import Driver, Steps, Wait, send


class Subscription:
    """Log events from the moment that the supervisor takes the request."""

    def __init__(self, driver: Driver, only: list[str] | None = None) -> None:
        self._driver = driver
        self._exchange = send(driver, "events", {"only": only} if only else None, events=True)
        self._ready: deque[Packed] = deque()
        self._was_heard = False

    def _confirmed(self) -> Steps[None]:
        yield Wait(self._exchange, events=0)
        if not self._exchange.events:
            self._exchange.result()

    def _next(self) -> Steps[LogEvent | None]:
        """None once it is closed, or the supervisor has gone."""
        exchange = self._exchange
        while True:
            if not self._ready:
                yield Wait(exchange, events=0)
                count = len(exchange.events)
                self._ready.extend(exchange.events[:count])
                del exchange.events[:count]
            if not self._ready:
                if not self._was_heard or exchange.header is not None:
                    exchange.result()
                return None
            self._was_heard = True
            # The first event is nil, and only says that the supervisor has taken the request.
            if (record := decode(self._ready.popleft())) is not None:
                return LogEvent(record)

    def close(self) -> None:
        """Stop receiving events."""
        if not self._exchange.done:
            with contextlib.suppress(GenswapError):
                self._driver.forget(send(self._driver, "withdraw", {"id": self._exchange.id}))
