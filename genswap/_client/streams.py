"""The reader's end of a stream.

The socket is read as fast as items come, since other calls share it. What holds the generator back
is that the supervisor is told only of the items that the reader has really taken.
"""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Any

from msgspec import Raw, Struct
from msgspec.msgpack import Decoder

from ..protocol import errors, values
from .callbacks import Callbacks
from .connection import Exchange
from .steps import Driver, Steps, abandon, follow_up, limit_of, wait

# The supervisor is told each time that so much has been taken. The wire asks for that at least
# every 512 items and 8 MiB, so a reader that keeps up never leaves the generator waiting.
_TELL_AFTER = 256
_TELL_AFTER_BYTES = 2 * 1024 * 1024


class _Event(Struct):
    kind: str
    value: Raw = Raw()


_decode_event = Decoder(_Event).decode
_decode_items = Decoder(list[Raw]).decode


class BaseStream:
    def __init__(self, driver: Driver, exchange: Exchange, callbacks: Callbacks) -> None:
        self._driver = driver
        self._exchange = exchange
        self._callbacks = callbacks
        self._id = callbacks.request.call_id
        self._limit = limit_of(callbacks.request.timeout)
        self._ready: deque[Raw] = deque()
        self._untold = self._untold_bytes = 0
        self._has_ended = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._id}>"

    def __del__(self) -> None:
        if not self._exchange.done:
            self._driver.when_safe(partial(abandon, self._driver, self._exchange, self._id))

    def _until_sent(self) -> Steps[None]:
        return wait(self._exchange, self._limit, until_sent=True)

    def _take(self) -> Any:
        try:
            item = self._ready.popleft()
        except IndexError:  # Another thread has just closed it.
            raise _closed() from None
        self._untold += 1
        self._untold_bytes += len(item)
        if self._untold >= _TELL_AFTER or self._untold_bytes >= _TELL_AFTER_BYTES:
            arguments = {"id": self._id, "count": self._untold}
            self._untold = self._untold_bytes = 0
            if not self._exchange.done:
                follow_up(self._driver, self._exchange, "taken", arguments)
        return values.unpack(memoryview(item))

    def _fetch(self) -> Steps[bool]:
        """Wait until an item is ready. False at the end."""
        exchange = self._exchange
        try:
            while not (self._ready or self._has_ended):
                yield from wait(exchange, self._limit, events=0)
                if not (events := exchange.events):
                    self._has_ended = True
                    result = self._callbacks.result(exchange)
                    if result != values.NIL:  # An older supervisor has made a plain call of it.
                        self._ready.append(Raw(result))
                elif (event := _decode_event(data := events.pop(0))).kind == "items":
                    self._ready.extend(_decode_items(event.value))
                else:
                    limit = None if exchange.was_paused else self._limit
                    yield from self._callbacks.handle(data, self._driver, limit)
        except BaseException:
            # After Ctrl-C, a cancelled task or a callback's error, a later read raises too. It must
            # not look as if the generator had ended.
            self._cancel()
            raise
        return bool(self._ready)

    def _close(self) -> None:
        self._cancel()
        self._has_ended = True

    def _cancel(self) -> None:
        exchange = self._exchange
        abandon(self._driver, exchange, self._id)
        if not self._has_ended:  # This comes first, so that a reader finds no clean end.
            exchange.failure = _closed()
            exchange.header, exchange.done = None, True
        self._ready.clear()
        exchange.events = []
        if not self._has_ended:
            self._driver.when_safe(exchange.wake)  # Another thread or task may be waiting.


def _closed() -> errors.GenswapError:
    return errors.CallCancelledError("The stream was closed before its end.")
