"""A client's socket and its open requests. It never waits: its owner calls `pump`.

A request goes out only over a finished handshake, and a socket is discarded at its first
disconnect. So nothing is ever replayed, and `sent` is known for each request that fails.

ZeroMQ cannot tell a frozen supervisor from a busy one, so the owner also calls `check_silence`.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import struct
import time
from collections.abc import Callable
from typing import Any

import zmq

from ..protocol import errors, wire
from ..protocol.errors import GenswapError
from ..protocol.system import send_buffers
from ..protocol.text import printable
from ..protocol.values import LARGE, NIL, Packed
from .address import Address

_send: Any = zmq.backend.Socket.send
_recv: Any = zmq.backend.Socket.recv
_NOW, _MORE, _POLLIN = int(zmq.DONTWAIT), int(zmq.SNDMORE), int(zmq.POLLIN)
_REFUSED = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
)
_LOST = zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED | _REFUSED

TICK = 1.0
# These count the ticks in which nothing has come. A count and not a time, so that a client which
# was itself suspended does not blame the supervisor.
_PING_EVERY = 5
_HANDSHAKE_TICKS = 10
_LOCAL_TICKS = 30
_REMOTE_TICKS = 300  # The ping may be waiting behind 64 MiB on a slow link.
_DEAD_LINK = 60  # After so many seconds with no acknowledgement, TCP gives the link up.

_NO_ROOM = (
    "If its log has `connections_refused`, it is at its limit of descriptors: close clients that "
    "are not needed, or raise `ulimit -n` for it."
)

_contexts: dict[int, zmq.Context[zmq.Socket[bytes]]] = {}  # By process, since a fork needs its own.
_monitor_names = map("inproc://genswap-monitor-{}".format, itertools.count())


class Exchange:
    """One request. `header` or `failure` is set when it is over."""

    __slots__ = (
        *("done", "events", "failure", "header", "id"),
        *("link", "payload", "pid", "sent", "wakers", "was_paused"),
    )

    def __init__(self, id: int, pid: int, link: object) -> None:
        self.id = id
        self.link = link  # The socket that it was given to.
        self.pid = pid
        self.sent = False
        self.done = False
        self.was_paused = False  # After a breakpoint only the supervisor knows the call's deadline.
        self.header: wire.Reply | None = None
        self.payload: Packed = b""
        self.failure: GenswapError | None = None
        self.events: list[Packed] = []
        self.wakers: list[Callable[[], object]] = []

    def wake(self) -> None:
        """Each waker is called once, and then has to be added again."""
        wakers, self.wakers = self.wakers, []
        for wake in wakers:
            wake()

    def unwatch(self, waker: Callable[[], object]) -> None:
        if waker in self.wakers:
            self.wakers.remove(waker)

    def check_process(self) -> None:
        """Call this before waiting. In a fork the reply would never come."""
        if self.pid != os.getpid():
            raise errors.BadRequestError(
                "This request was made before a fork, and its reply goes to the parent process.",
                "Wait for it in the parent, or make it again here. `client.job(id)` finds a job.",
            )

    def result(self) -> Packed:
        if self.header is None:
            assert self.failure is not None
            raise self.failure
        if self.header.error is not None:
            error = errors.from_wire(self.header.error)
            if traceback := error.details.get("traceback"):  # pytest and `logging` show a note.
                error.add_note(printable(f"In the plugin:\n{traceback}".rstrip()))
            raise error
        return self.payload


class Connection:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._socket: zmq.Socket[bytes] | None = None
        self._monitor: zmq.Socket[bytes] | None = None
        self._ids = itertools.count(1)
        self._unsent: list[tuple[Exchange, bytes, Packed]] | None = []  # None once connected.
        self._silent_ticks = 0
        self._next_tick = 0.0
        self.pid = os.getpid()
        self.open: dict[int, Exchange] = {}
        self.fds: tuple[int, ...] = ()  # The socket's and the monitor's. They signal edges.
        self.on_fds: Callable[[tuple[int, ...], tuple[int, ...]], None] = lambda old, new: None

    def submit(self, request: wire.Request, payload: Packed) -> Exchange:
        request.id = id = next(self._ids)
        header = wire.encode_request(request)
        if self._socket is None:
            self._connect()
        exchange = self.open[id] = Exchange(id, self.pid, self._socket)
        if self._unsent is None:
            self._transmit(exchange, header, payload)
        else:
            self._unsent.append((exchange, header, payload))
        return exchange

    def forget(self, exchange: Exchange) -> None:
        self.open.pop(exchange.id, None)

    def has_link_of(self, exchange: Exchange) -> bool:
        return exchange.link is self._socket and self.pid == os.getpid()

    def pump(self) -> None:
        """Take in every reply that has arrived."""
        socket = self._socket
        if socket is None or not socket.get(zmq.EVENTS) & _POLLIN:  # type: ignore[operator]
            return
        self._silent_ticks = 0
        try:
            while True:
                frame = _recv(socket, _NOW, False)
                payload = _contents(_recv(socket, _NOW, False)) if frame.more else b""
                header = wire.decode_reply(frame)
                exchange = self.open.get(header.id)  # type: ignore[arg-type]
                if exchange is None:
                    continue
                if header.event and header.state == "paused":
                    exchange.was_paused = True
                elif header.event:
                    exchange.events.append(payload)
                else:
                    del self.open[exchange.id]
                    exchange.header, exchange.payload, exchange.done = header, payload, True
                exchange.wake()
                if not self.open:
                    return  # Finding the socket empty would cost a lone caller an exception.
        except zmq.Again:
            pass
        except BaseException:
            self.close()  # Ctrl-C may have come between two frames, or taken a reply with it.
            raise

    def check_link(self) -> None:
        """Notice a finished handshake or a lost supervisor."""
        while self._monitor is not None and self._monitor.get(zmq.EVENTS) & _POLLIN:  # type: ignore[operator]
            # `zmq.utils.monitor` reads this too, but it imports asyncio, which every run of
            # `genswap deploy` would then have to wait for.
            event, value = struct.unpack("=HI", self._monitor.recv_multipart()[0])
            if event == zmq.EVENT_CONNECTED:
                send_buffers.widen(value)
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                unsent, self._unsent = self._unsent or [], None
                for exchange, header, payload in unsent:
                    if exchange.id in self.open:
                        self._transmit(exchange, header, payload)
                        exchange.wake()
            else:
                self.pump()  # Replies come before the disconnect, and still count.
                self.close(self._loss(event))

    def check_silence(self) -> None:
        """Call this once a `TICK` or more often while a request is open, and then `pump`."""
        now = time.monotonic()
        if now < self._next_tick or not self.open:
            return
        self._next_tick = now + TICK * 0.99  # A timer may fire a little early.
        self._silent_ticks += 1
        is_connected = self._unsent is None
        most = _REMOTE_TICKS if self._address.is_remote else _LOCAL_TICKS
        if self._silent_ticks > (most if is_connected else _HANDSHAKE_TICKS):
            self.close(self._address.unanswering)
        elif is_connected and not self._silent_ticks % _PING_EVERY:
            self.forget(self.submit(wire.Request(wire.VERSION, 0, "ping"), NIL))

    def close(self, cause: Callable[[bool], GenswapError] | None = None) -> None:
        """Fail the open requests. `cause` makes the error of each, given whether it was sent."""
        socket, monitor, self._socket, self._monitor = self._socket, self._monitor, None, None
        if socket is not None and monitor is not None:
            self._set_fds(())
            socket.disable_monitor()
            monitor.close(0)
            socket.close(0 if cause else 100)  # A last cancel should still get out.
        exchanges, self.open, self._unsent = self.open.values(), {}, []
        self._silent_ticks = 0
        for exchange in exchanges:
            if cause is None:
                exchange.failure = self._address.unavailable(
                    "The client was closed.", exchange.sent
                )
            else:
                exchange.failure = cause(exchange.sent)
            exchange.done = True
            exchange.wake()

    def _loss(self, event: int) -> Callable[[bool], GenswapError]:
        name = self._address.name
        is_refused = self._unsent is not None and event & (_REFUSED | zmq.EVENT_DISCONNECTED)
        if is_refused and self._address.is_remote and event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            message = f"The supervisor at {name} does not allow this client key."
            return lambda sent: errors.UnauthorizedError(message)
        if is_refused and self._address.is_remote and event & _REFUSED:
            return lambda sent: errors.UnauthorizedError(
                f"The supervisor at {name} does not have that server key, or has no room.",
                f"Check the server key. {_NO_ROOM}",
            )
        if is_refused:
            message = f"The supervisor at {name} closed the connection at once."
            return lambda sent: errors.SupervisorUnavailableError(message, _NO_ROOM, {"sent": sent})
        if self._unsent is not None and self._address.has_local_listener():
            message = f"The supervisor at {name} has too many connections waiting."
            remedy = f"Try again, and see whether it is frozen. {_NO_ROOM}"
            return lambda sent: errors.SupervisorUnavailableError(message, remedy, {"sent": sent})
        return lambda sent: self._address.unavailable(
            f"The supervisor at {name} went away, or closed the connection."
            if sent
            else f"No supervisor is running at {name}.",
            sent,
        )

    def _transmit(self, exchange: Exchange, header: bytes, payload: Packed) -> None:
        assert self._socket is not None
        exchange.sent = True
        try:
            _send(self._socket, header, _MORE)
            _send(self._socket, payload, 0, len(payload) < LARGE)
        except BaseException:
            self.close()  # Or the next request would be taken for this one's payload.
            raise

    def _connect(self) -> None:
        endpoint = self._address.endpoint()
        keys = self._address.keys() if self._address.is_remote else None
        socket, monitor = self._socket, self._monitor = _open_sockets(self.pid)
        try:
            if keys is not None:
                socket.curve_publickey, socket.curve_secretkey, socket.curve_serverkey = keys
                socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, _DEAD_LINK // 2
                socket.tcp_keepalive_cnt, socket.tcp_keepalive_intvl = 3, _DEAD_LINK // 6
                socket.tcp_maxrt = _DEAD_LINK * 1000
                socket.ipv6 = "[" in endpoint
            socket.connect(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise errors.BadRequestError(
                f"{endpoint} cannot be connected to: {error.strerror}.",
                "Give a state folder, ipc://PATH, or tcp://HOST:PORT with valid keys.",
            ) from None
        self._set_fds((socket.fileno(), monitor.fileno()))

    def _set_fds(self, fds: tuple[int, ...]) -> None:
        old, self.fds = self.fds, fds
        self.on_fds(old, fds)


def _open_sockets(pid: int) -> tuple[zmq.Socket[bytes], zmq.Socket[bytes]]:
    """A socket that is not yet connected, and its monitor."""
    with contextlib.ExitStack() as on_failure:
        try:
            if pid not in _contexts:
                _contexts[pid] = zmq.Context()
                _contexts[pid].max_sockets = 16_384
            socket = on_failure.enter_context(_contexts[pid].socket(zmq.DEALER))
            socket.linger = socket.sndhwm = socket.rcvhwm = 0  # The supervisor sets the limits.
            socket.reconnect_ivl = 2**30  # Turning it off would drop replies that we have not read.
            events = _LOST | zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
            monitor = socket.get_monitor_socket(events, next(_monitor_names))
        except zmq.ZMQError as error:
            raise errors.OverloadedError(
                f"This process cannot open another client: {error.strerror}.",
                "Share one client, close those that are not needed, or raise `ulimit -n`.",
            ) from None
        on_failure.pop_all()
    monitor.linger = 0
    return socket, monitor


def _contents(frame: zmq.Frame) -> Packed:
    return frame.bytes if len(frame) < LARGE else frame.buffer
