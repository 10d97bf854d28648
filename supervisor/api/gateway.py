"""The clients' side of the wire: reads requests, applies limits, and starts calls."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

import zmq

from ...protocol import errors, values, wire
from ...protocol.errors import GenswapError
from ...protocol.outcomes import OWN_HOOKS, Reason, failed
from ...protocol.values import Packed
from ..calls import hooks, verdicts
from ..core.core import Core
from ..model.call import Call, Plan
from ..system.bursts import Bursts
from ..system.router_socket import Peer, Router
from ..tasks.promises import Promise, begin
from .exchange import MOST_UNREAD_BYTES, Client, Exchange
from .operations import Control

MOST_OPEN = 10_000  # Requests of one client.
MOST_OPEN_BYTES = 256 * 1024 * 1024
_LARGEST_FRAME = 2 * values.MAX_BYTES  # Above this ZeroMQ drops the connection, with no reply.
_PLANS: dict[str, Plan | None] = {
    "call": None,
    "start": None,
    "transform": hooks.transform,
    "emit": hooks.emit,
}
Authorize = Callable[[Peer, str], None]


class Gateway:
    def __init__(
        self,
        socket: zmq.Socket[bytes],
        endpoint: str,
        bursts: Bursts,
        core: Core,
        control: Control,
        authorize: Authorize | None = None,
    ) -> None:
        """Clients are remote if there is a way to `authorize` them."""
        self._core = core
        self._routing = core.routing
        self._control = control
        self._authorize = authorize
        self._call_ids = map(f"{core.new_id()[:8]}-{{}}".format, itertools.count(1))
        socket.maxmsgsize = _LARGEST_FRAME
        socket.sndhwm = 128  # Beyond this, replies wait where we can count their bytes.
        socket.backlog = 1024
        self.router = Router(socket, endpoint, bursts, self._receive, self._gone)

    def _receive(self, peer: Peer, frames: list[Packed]) -> None:
        client = peer.data
        if client is None:
            client = peer.data = Client(self.router, peer)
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
            if len(payload) > values.MAX_BYTES:
                values.check_size(payload)
            if request.op in _PLANS:
                self._call(exchange, request, payload)
            else:
                self._track(
                    exchange, self._control.perform(exchange, request.op, payload, self._is_remote)
                )
        except GenswapError as error:
            self._refuse(exchange, error)

    @property
    def _is_remote(self) -> bool:
        return self._authorize is not None

    def _call(self, exchange: Exchange, request: wire.Request, payload: Packed) -> None:
        core, client, name = self._core, exchange.client, request.name
        plan = _PLANS[request.op]
        if request.generation is not None and (self._routing.live or core.started.done):
            self._routing.check(request.generation)
        if name is None:
            raise errors.BadRequestError(f"The op {request.op!r} needs a `name` in its header.")
        if self._routing.stopping or self._routing.live is None:
            self._check_serving()
        if (
            len(client.calls) + client.pending >= MOST_OPEN
            or client.call_bytes > MOST_OPEN_BYTES
            or client.peer.unread_bytes > MOST_UNREAD_BYTES
        ):
            raise errors.OverloadedError("This client has too many requests or unread replies.")
        if request.session is not None:
            core.sessions.check(request.session)
        if plan is not None and name in OWN_HOOKS:
            raise errors.BadRequestError(
                f"Only the supervisor runs the {name!r} hooks.", "Give your hook another name."
            )
        if request.durable or request.key is not None:
            self._track(exchange, begin(self._start_job(request, name, payload)))
            return
        id = request.call_id or next(self._call_ids)
        if id in core.calls.open:
            raise errors.BadRequestError(f"The call ID {id!r} is in use.", "Make each one unique.")
        call = Call(id, name, payload, partial(self._ended, exchange))
        call.plan, call.session, call.pinned = plan, request.session, request.generation
        if request.timeout is not None:
            call.deadline = core.timers.now() + request.timeout
        if request.events:
            call.on_event = exchange.call_event
        client.calls[call] = None
        client.call_bytes += len(payload)
        core.calls.submit(call)

    async def _start_job(self, request: wire.Request, name: str, payload: Packed) -> bytes:
        if request.op != "start" or not request.durable or request.timeout is not None:
            raise errors.BadRequestError(
                "A job is made by `start` with `durable`. Only a job has a `key`, and it has no "
                "`timeout` but its tool's."
            )
        core = self._core
        await core.started
        self._check_serving()
        self._routing.check(request.generation)
        assert self._routing.live is not None
        self._routing.live.find(name)
        id = await core.jobs.start(name, bytes(payload), request.session, request.key)
        return wire.encode({"id": id})

    def _check_serving(self) -> None:
        self._routing.check_running()
        if self._routing.live is None and self._core.started.done:
            raise errors.PluginUnavailableError(
                "Nothing has been deployed yet.", "Run `genswap deploy BUNDLE`."
            )

    def _ended(self, exchange: Exchange, call: Call) -> None:
        client, outcome, generation = exchange.client, call.outcome, call.generation
        assert outcome is not None
        del client.calls[call]
        client.call_bytes -= len(call.payload)
        served = generation or self._routing.live
        exchange.end(outcome, served.id if served else None, call.attempts)
        if client.peer.unread_bytes > 2 * MOST_UNREAD_BYTES and outcome.error is None:
            self._shed(client)

    def _shed(self, client: Client) -> None:
        """Refuse what has not run, since its replies would only pile up."""
        refusal = failed(errors.OverloadedError("This client has too many unread replies."))
        for call in [each for each in client.calls if not (each.attempts or each.children)]:
            self._core.calls.end(call, refusal)

    def _track(self, exchange: Exchange, result: Promise[bytes | None] | Promise[bytes]) -> None:
        """Reply when `result` settles. None means that the op replies by itself."""

        def settled(_: object) -> None:
            exchange.client.pending -= 1
            if result.error is not None:
                self._refuse(exchange, result.error)
            elif result.value is not None:
                exchange.reply(result.value, self._live_id())

        exchange.client.pending += 1
        result.then(settled)

    def _refuse(self, exchange: Exchange, error: GenswapError) -> None:
        exchange.refuse(error, self._live_id())

    def _live_id(self) -> str | None:
        return self._routing.live.id if self._routing.live else None

    def _gone(self, peer: Peer) -> None:
        client: Client | None = peer.data
        if client is not None:
            client.is_gone = True
            for call in list(client.calls):
                self._core.calls.end(call, verdicts.cancelled(Reason.DISCONNECT))
            for end in list(client.streams.values()):
                end()
            client.streams.clear()


def _no_payload(frames: list[Packed]) -> Packed:
    if len(frames) > 2:
        raise errors.BadRequestError(
            "The message has more than two frames.", "Send a header and at most one payload."
        )
    return values.NIL
