"""The supervisor's end of a `ctx.stream`, which keeps the items until the handler asks for more."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.msgpack import encode

from ...protocol import messages, values
from ...protocol.errors import CallCancelledError, GenswapError
from ...protocol.values import Packed
from ..calls.machine import Calls
from ..model.call import Call
from ..model.items import Items

Answer = Callable[[bytes, GenswapError | None], None]


class NestedStream:
    def __init__(self, calls: Calls, parent: Call, request: messages.Request) -> None:
        self._calls = calls
        self._waiting: list[Packed] = []
        self._given = 0  # The number of items in the last answer.
        self._answer: Answer | None = None
        self.call = calls.child(
            parent,
            request.name,
            request.payload,
            self._reply,
            items=Items(self._keep),
            trace=request.trace,
        )

    def pull(self, answer: Answer) -> None:
        """Asking for more shows that the handler has taken what it was given before."""
        given, self._given, self._answer = self._given, 0, answer
        self._reply()
        self._calls.streams.taken(self.call, given)

    def close(self) -> None:
        """Another thread or task of the handler may be waiting for more."""
        self._calls.abandon(self.call)
        answer, self._answer = self._answer, None
        if answer is not None:
            answer(values.NIL, closed())

    def _keep(self, item: Packed) -> None:
        self._waiting.append(item)
        self._reply()

    def _reply(self, _: object = None) -> None:
        outcome = self.call.outcome
        if self._answer is None or not (self._waiting or outcome):
            return
        answer, items, self._answer, self._waiting = self._answer, self._waiting, None, []
        self._given = len(items)
        if items:
            answer(encode(items), None)
        elif outcome is not None:
            answer(values.NIL, outcome.error)


def closed() -> GenswapError:
    return CallCancelledError("The stream was closed before its end.")
