"""A client's stream: its items as events, and how we learn that the reader has taken them.

A paced reader says so, with `taken`. It can then read its socket as fast as it likes, which it
must if other calls share the connection. Any other reader has taken what has left this process.
"""

from __future__ import annotations

from msgspec import Raw

from ...protocol import errors, wire
from ...protocol.outcomes import Outcome, failed
from ...protocol.values import Packed
from ..calls.machine import Calls
from ..model.call import Call
from ..system.bursts import Bursts
from .exchange import Client, Exchange

# A stream must never have a gap, so it is ended before `RouterSocket` would drop its messages.
MOST_UNREAD = 150_000
MOST_UNREAD_BYTES = 256 * 1024 * 1024


class StreamExchange(Exchange):
    __slots__ = ("_bursts", "_calls", "_is_paced", "_unsent", "call")

    def __init__(self, plain: Exchange, is_paced: bool, bursts: Bursts, calls: Calls) -> None:
        super().__init__(plain.client, plain.envelope, plain.id, plain.wants_events)
        self._is_paced = is_paced
        self._bursts = bursts
        self._calls = calls
        self._unsent: list[Raw] = []
        self.call: Call | None = None

    def give(self, item: Packed) -> None:
        """The items of one burst go out together."""
        if _is_swamped(self.client) and self.call is not None:
            error = errors.OverloadedError(
                "This client has left too many items of its streams unread.",
                "Read each stream or cancel it, and keep fewer of them open.",
            )
            self._calls.end(self.call, failed(error))
            return
        if not self._unsent:
            self._bursts.after(self._flush)
        self._unsent.append(Raw(item))

    def end(self, outcome: Outcome, generation: str | None, attempts: int) -> None:
        self.call = None  # It refers to us in turn, and its arguments may be large.
        super().end(outcome, generation, attempts)

    def _send(self, header: wire.Reply, *payload: Packed) -> None:
        self._flush()  # No other event, and no end, may overtake an item.
        super()._send(header, *payload)

    def _flush(self) -> None:
        items, self._unsent = self._unsent, []
        if not items:
            return
        header = wire.Reply(wire.VERSION, self.id, True, None, event=True)
        if self._is_paced:
            super()._send(header, wire.encode({"kind": "items", "value": items}))
            return
        for item in items:
            super()._send(header, wire.encode({"kind": "item", "value": item}))
        count = len(items)
        self.client.socket.when_sent(self.client.peer, lambda: self._taken(count))

    def _taken(self, count: int) -> None:
        if self.call is not None:
            self._calls.streams.taken(self.call, count)


def _is_swamped(client: Client) -> bool:
    return len(client.peer.unread) > MOST_UNREAD or client.peer.unread_bytes > MOST_UNREAD_BYTES
