"""One client's request, and the way back to that client."""

from __future__ import annotations

from collections.abc import Callable

from ...protocol import errors, wire
from ...protocol.errors import GenswapError
from ...protocol.outcomes import Outcome
from ...protocol.results import CallEvent
from ...protocol.text import sendable
from ...protocol.values import Packed
from ..model.call import Call
from ..system.router_socket import Peer, RouterSocket

MOST_UNREAD_BYTES = 32 * 1024 * 1024
# Once a client is behind, each of its requests may still add this much progress. So a quiet call
# loses nothing to a noisy one.
_SHARE_EVENTS, _SHARE_BYTES = 100, 1024 * 1024


class Client:
    """What one connection has open."""

    def __init__(self, socket: RouterSocket, peer: Peer) -> None:
        self.socket = socket
        self.peer = peer
        self.calls: dict[Call, int] = {}  # The size of each one's payload.
        self.open_bytes = 0  # The size of all the payloads that have no reply yet.
        self.is_gone = False
        self.pending = 0  # The number of other requests that have no reply yet.
        self.subscriptions: dict[Exchange, Callable[[], None]] = {}  # How to end each one.
        self.holds: set[str] = set()

    def is_behind(self, times: float = 1) -> bool:
        """Whether its unread replies fill half of its room, or so many `times` that.

        New calls are refused when the room is full, so progress is held back well before that.
        """
        count, size = len(self.peer.unread), self.peer.unread_bytes
        return count > 50_000 * times or size > MOST_UNREAD_BYTES / 2 * times


class Exchange:
    __slots__ = ("_missed", "_share_used", "client", "envelope", "id", "wants_events")

    def __init__(
        self, client: Client, envelope: list[Packed], id: wire.RequestId, wants_events: bool = False
    ) -> None:
        self.client = client
        self.envelope = envelope  # What a REQ socket put in front, and expects back.
        self.id = id
        self.wants_events = wants_events
        self._missed = 0  # The number of events that were dropped since the last that was sent.
        self._share_used = 0.0

    def reply(self, payload: bytes, generation: str | None) -> None:
        self._send(wire.Reply(wire.VERSION, self.id, True, generation), payload)

    def refuse(self, error: GenswapError, generation: str | None) -> None:
        self.wants_events = False  # A build may go on after its deploy has failed, and still talk.
        self._send(wire.Reply(wire.VERSION, self.id, False, generation, _sendable(error)))

    def end(self, outcome: Outcome, generation: str | None, attempts: int) -> None:
        """The reply for a call, or for a follower of a job."""
        self.client.subscriptions.pop(self, None)
        header = wire.Reply(wire.VERSION, self.id, outcome.error is None, generation)
        if self.wants_events or outcome.error is not None:
            header.state, header.reason, header.attempt = outcome.state, outcome.reason, attempts
            header.missed = self._missed or None
        if outcome.error is None:
            self._send(header, outcome.value)
        else:
            header.error = _sendable(outcome.error)
            self._send(header)

    def event(self, data: bytes, droppable: bool = False) -> None:
        """Progress and log lines are dropped for a client that does not read; nothing else is.

        The next event, or else the reply, says how many were.
        """
        if not self.wants_events:
            return
        if droppable and not self._has_room(len(data)):
            self._missed += 1
            return
        data, self._missed = wire.after_gap(data, self._missed), 0
        self._send(wire.Reply(wire.VERSION, self.id, True, None, event=True), data)

    def tell_of_pause(self) -> None:
        self._send(wire.Reply(wire.VERSION, self.id, True, None, event=True, state="paused"))

    def progress(self, text: str) -> None:
        """A line about a deploy that is under way."""
        self.event(wire.encode(text), droppable=True)

    def call_event(self, event: CallEvent) -> None:
        self.event(wire.encode(event), event.kind == "progress")

    def _has_room(self, size: int) -> bool:
        if not self.client.is_behind():
            self._share_used = 0
            return True
        if self._share_used >= 1 or self.client.is_behind(times=3):
            return False
        self._share_used += max(1 / _SHARE_EVENTS, size / _SHARE_BYTES)
        return True

    def _send(self, header: wire.Reply, *payload: Packed) -> None:
        client = self.client
        client.socket.send(client.peer, [*self.envelope, wire.encode(header), *payload])


def _sendable(error: GenswapError) -> dict[str, object]:
    fields = errors.to_wire(error)
    details = {
        # A ToolError's data is a value, so it must not be cut as a long text is.
        key: sendable(value) if type(value) is str and key != "data" else value
        for key, value in error.details.items()
    }
    return {**fields, "message": sendable(error.message), "details": details}
