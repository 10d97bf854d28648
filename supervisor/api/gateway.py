"""The clients' side of the wire. It only translates: frames into operations, results into replies.

All that is decided here is what one connection may do, and how much of it at once.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

import zmq

from ...protocol import errors, ops, values, wire
from ...protocol.errors import GenswapError
from ...protocol.outcomes import Reason, failed
from ...protocol.values import Packed
from ..calls import verdicts
from ..core.core import Core
from ..model.call import Call
from ..model.items import Items
from ..system.bursts import Bursts
from ..system.descriptors import Descriptors
from ..system.router_socket import Peer, RouterSocket
from ..tasks.promises import Promise
from ..tasks.scopes import Scope
from .exchange import MOST_UNREAD_BYTES, Client, Exchange
from .operations import CALLING, Operations
from .stream_exchange import StreamExchange
from .subscriptions import Subscriptions

MOST_OPEN = 10_000  # These two limit the calls of one client.
MOST_OPEN_BYTES = 256 * 1024 * 1024
MOST_PENDING = 20_000  # This limits its other requests.
MOST_BYTES_OF_ALL = 1024 * 1024 * 1024  # This limits the open requests of all clients together.
_LARGEST_FRAME = 2 * values.MAX_BYTES  # Above this ZeroMQ drops the connection, with no reply.
# These heed a pin, a session or a hold, as a call does.
_READ_THEIR_HEADER = ("hold", "tools", "settings", "open_session")

Authorize = Callable[[Peer, str], None]


class Gateway:
    def __init__(
        self,
        socket: zmq.Socket[bytes],
        endpoint: str,
        authorize: Authorize | None,
        descriptors: Descriptors | None,
        bursts: Bursts,
        scope: Scope,
        core: Core,
        operations: Operations,
    ) -> None:
        """Clients are remote if there is a way to `authorize` them.

        Requests run in `scope` and not in one of their client's, since a deploy or a cancel must go
        on if its client leaves.
        """
        self._authorize = authorize
        self._scope = scope
        self._bursts = bursts
        self._open_bytes = 0
        self._calls = core.calls
        self._routing = core.routing
        self._operations = operations
        self._subscriptions = Subscriptions(core)
        socket.maxmsgsize = _LARGEST_FRAME
        socket.sndhwm = 128  # Beyond this, replies wait where we can count their bytes.
        socket.backlog = 1024
        self.socket = RouterSocket(socket, endpoint, bursts, self._receive, self._gone, descriptors)

    def _receive(self, peer: Peer, frames: list[Packed]) -> None:
        client = peer.data
        if client is None:
            client = peer.data = Client(self.socket, peer)
        # A REQ socket puts frames in front that end with an empty one, and expects them back.
        envelope: list[Packed] = []
        if not frames[0] or (len(frames) > 2 and not frames[1]):
            start = frames.index(b"") + 1 if len(frames) > 1 else 0
            envelope, frames = frames[:start], frames[start:]
        try:
            request = wire.decode_request(frames[0])
        except GenswapError as error:
            self._refuse(Exchange(client, envelope, wire.salvage_id(frames[0])), error)
            return
        exchange = Exchange(client, envelope, request.id, request.events)
        try:
            payload = frames[1] if len(frames) == 2 else _no_payload(frames)
            if self._authorize is not None:
                self._authorize(peer, request.op)
            if len(payload) >= values.LARGE:
                self._check_room(client, payload)
            if request.op in CALLING:
                self._call(exchange, request, payload)
            else:
                self._control(exchange, request, payload)
        except GenswapError as error:
            self._refuse(exchange, error)

    def _check_room(self, client: Client, payload: Packed) -> None:
        """Small requests are spared this, so a few clients with large ones cannot shut out all."""
        values.check_size(payload)
        if client.open_bytes > MOST_OPEN_BYTES:
            raise errors.OverloadedError("This client's open requests take more than 256 MiB.")
        if self._open_bytes > MOST_BYTES_OF_ALL:
            raise errors.OverloadedError("The open requests of all clients take more than 1 GiB.")

    def _call(self, exchange: Exchange, request: wire.Request, payload: Packed) -> None:
        client = exchange.client
        if (
            len(client.calls) + client.pending >= MOST_OPEN
            or client.open_bytes > MOST_OPEN_BYTES
            or client.peer.unread_bytes > MOST_UNREAD_BYTES
        ):
            self._operations.check(request)  # A stale generation is the more useful thing to hear.
            raise errors.OverloadedError("This client has too many requests or unread replies.")
        if request.durable or request.key is not None:
            started = self._operations.start_job(request, payload)
            self._serve(exchange, self._reply(exchange, started), len(payload))
            return
        stream, items = None, None
        if request.stream:
            exchange = stream = StreamExchange(exchange, request.paced, self._bursts, self._calls)
            items = Items(stream.give)
        on_end = partial(self._ended, exchange)
        on_event = exchange.call_event if request.events else None
        call = self._operations.call(request, payload, on_end, on_event, items)
        if call.outcome is None:
            if stream is not None:
                stream.call = call
            if request.pausable:
                call.on_pause = exchange.tell_of_pause
            client.calls[call] = len(payload)
            client.open_bytes += len(payload)
            self._open_bytes += len(payload)

    def _ended(self, exchange: Exchange, call: Call) -> None:
        client, outcome, generation = exchange.client, call.outcome, call.generation
        assert outcome is not None
        size = client.calls.pop(call, 0)
        client.open_bytes -= size
        self._open_bytes -= size
        exchange.end(outcome, generation.id if generation else self._routing.live_id, call.attempts)
        if client.peer.unread_bytes > 2 * MOST_UNREAD_BYTES and outcome.error is None:
            self._shed(client)

    def _shed(self, client: Client) -> None:
        """Refuse what has not run, since its replies would only pile up."""
        refusal = failed(errors.OverloadedError("This client has too many unread replies."))
        for call in [each for each in client.calls if not (each.attempts or each.children)]:
            self._calls.end(call, refusal)

    def _control(self, exchange: Exchange, request: wire.Request, payload: Packed) -> None:
        if (op := request.op) not in ops.ARGUMENTS:
            known = [*CALLING, *ops.ARGUMENTS]
            raise errors.BadRequestError(
                f"There is no op {op!r}.{errors.did_you_mean(op, known)}",
                f"The ops are {', '.join(known)}.",
            )
        given, client = ops.decode(op, payload, ops.ARGUMENTS[op]), exchange.client
        if self._authorize and isinstance(given, ops.Deploy) and given.path is not None:
            raise errors.UnauthorizedError(
                "A remote peer cannot name a path on the supervisor's machine.",
                "Upload the bundle, as `genswap deploy --endpoint` does.",
            )
        # A refused `taken` would leave its stream waiting for ever.
        if client.pending + len(client.subscriptions) >= MOST_PENDING and op != "taken":
            raise errors.OverloadedError("This client has too many requests without a reply.")
        extras: dict[str, object] = {"header": request} if op in _READ_THEIR_HEADER else {}
        if subscription := getattr(self._subscriptions, op, None):
            self._serve(exchange, subscription(exchange, given, **extras))
            return
        if isinstance(given, ops.Deploy | ops.Rollback | ops.Promote):
            extras["report"] = exchange.progress
        if isinstance(given, ops.Deploy | ops.Upload):
            extras["uploader"] = client
        operation = getattr(self._operations, op)(given, **extras)
        self._serve(exchange, self._reply(exchange, operation), len(payload))

    async def _reply(self, exchange: Exchange, operation: Awaitable[object]) -> None:
        result = await operation
        exchange.reply(wire.encode(result), self._routing.live_id)

    def _serve(self, exchange: Exchange, work: Coroutine[Any, Any, None], size: int = 0) -> None:
        """Run work that replies by itself. If it fails, the client gets its error."""
        client = exchange.client

        def ended(result: Promise[None]) -> None:
            client.pending -= 1
            client.open_bytes -= size
            self._open_bytes -= size
            if result.error is not None:
                self._refuse(exchange, result.error)

        client.pending += 1
        client.open_bytes += size
        self._open_bytes += size
        self._scope.run(work).then(ended)

    def _refuse(self, exchange: Exchange, error: GenswapError) -> None:
        exchange.refuse(error, self._routing.live_id)

    def _gone(self, peer: Peer) -> None:
        client: Client | None = peer.data
        if client is not None:
            client.is_gone = True
            for call in list(client.calls):
                self._calls.end(call, verdicts.cancelled(Reason.DISCONNECT))
            for end in list(client.subscriptions.values()):
                end()
            client.subscriptions.clear()
            for hold in client.holds:
                self._routing.release(hold)


def _no_payload(frames: list[Packed]) -> Packed:
    if len(frames) > 2:
        raise errors.BadRequestError(
            "The message has more than two frames.", "Send a header and at most one payload."
        )
    return values.NIL
