"""A ROUTER socket on the loop that never blocks, queues for slow peers, and knows who has left.

ZeroMQ does not say which peer disconnected, only which descriptor. So each peer's descriptor is
noted with its first message, after the monitor has been read up to that moment. Any later
disconnect of that descriptor then proves that the peer is gone, even if the number was reused.
"""

from __future__ import annotations

import contextlib
import os
import socket as sockets
from collections import deque
from collections.abc import Callable
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from ...protocol.system import send_buffers
from ...protocol.values import LARGE, Packed
from .bursts import Bursts
from .descriptors import Descriptors

# pyzmq's wrappers and flag enums cost more than the system calls behind them.
_send: Any = zmq.backend.Socket.send
_recv: Any = zmq.backend.Socket.recv
_NOW, _MORE_NOW, _POLLIN = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE), int(zmq.POLLIN)
_BURST = 200  # So many messages are read per turn of the loop, so that a flood starves nobody.
_MOST_FRAMES = 8
_MOST_UNREAD = 200_000  # Further messages for a peer that reads nothing are dropped.


class Peer:
    def __init__(self, route: bytes, fd: int) -> None:
        self.route = route
        self.fd = fd
        self.user: str | None = None  # Its CURVE key.
        self.unread: deque[list[Packed]] = deque()  # What ZeroMQ has no room for yet.
        self.unread_bytes = 0
        self.on_sent: list[Callable[[], None]] = []  # See `RouterSocket.when_sent`.
        self.last_large: zmq.MessageTracker | None = None
        self.data: Any = None  # Whoever owns the socket keeps its own record of the peer here.
        self._has_room = False

    def make_room(self) -> None:
        """Only for large frames. What waits in the kernel is not counted as `unread`."""
        if not self._has_room:
            self._has_room = True
            send_buffers.widen(self.fd)


class RouterSocket:
    def __init__(
        self,
        socket: zmq.Socket[bytes],
        endpoint: str,
        bursts: Bursts,
        on_message: Callable[[Peer, list[Packed]], None],
        on_gone: Callable[[Peer], None],
        descriptors: Descriptors | None = None,
    ) -> None:
        """With `descriptors`, a connection for which they have no room is hung up on."""
        self._descriptors = descriptors
        self._socket = socket
        self._bursts = bursts
        self._loop = loop = bursts.loop
        self._on_message = on_message
        self._on_gone = on_gone
        self._is_keyed = bool(socket.curve_server)
        self.peers: dict[bytes, Peer] = {}
        self._by_fd: dict[int, list[Peer]] = {}
        self._gone: list[Peer] = []
        self._outbox: list[tuple[Peer, list[Packed]]] = []
        self._congested: set[Peer] = set()
        self._will_look = False
        socket.router_mandatory = True
        socket.linger = 0
        monitored = f"inproc://monitor-{id(self)}"
        socket.monitor(monitored, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._monitor: zmq.Socket[bytes] = socket.context.socket(zmq.PAIR)
        self._monitor.rcvhwm = 1  # ZeroMQ adds 1,000. That bounds what it accepts unseen.
        self._monitor.connect(monitored)
        try:
            socket.bind(endpoint)
        except zmq.ZMQError:
            self._close_sockets(0)
            raise
        self.endpoint = socket.get_string(zmq.LAST_ENDPOINT)
        loop.add_reader(socket.fileno(), self.drain)
        loop.add_reader(self._monitor.fileno(), self._look_after_monitor)
        loop.call_soon(self._look_after_monitor)

    def send(self, peer: Peer, frames: list[Packed]) -> None:
        """It goes out after the present burst, or at `flush`."""
        self._outbox.append((peer, frames))
        self._bursts.after(self.flush)

    def when_sent(self, peer: Peer, action: Callable[[], None]) -> None:
        """Call `action` once nothing waits for this peer, but for small messages in ZeroMQ."""
        peer.on_sent.append(action)
        self._congest(peer)

    def drain(self) -> None:
        with self._bursts:
            self._drain()

    def _drain(self) -> None:
        try:
            is_empty = self._take_burst()
        except BaseException:
            self._look_soon()
            raise
        if not is_empty:
            self._look_soon()
        while is_empty and self._gone:  # Only now has everything that they sent been handled.
            self._part_with(self._gone.pop())

    def _take_burst(self) -> bool:
        """False if more may be waiting."""
        socket, peers = self._socket, self.peers
        for count in range(_BURST):
            # Most bursts are one message, and asking costs less than an exception.
            if count == 1 and not self._is_readable():
                return True
            try:
                route = _recv(socket, _NOW)
            except zmq.Again:
                return True
            frame = _recv(socket, _NOW, False)
            peer = peers.get(route) or self._meet(route, frame)
            if self._is_keyed:
                peer.user = _user_of(frame)
            frames: list[Packed] = [frame.bytes]
            while frame.more:
                frame = _recv(socket, _NOW, False)
                if len(frames) < _MOST_FRAMES:
                    frames.append(frame.bytes if len(frame) < LARGE else frame.buffer)
            self._on_message(peer, frames)
        return False

    def _is_readable(self) -> bool:
        return bool(self._socket.get(zmq.EVENTS) & _POLLIN)  # type: ignore[operator]

    def flush(self) -> None:
        outbox, self._outbox = self._outbox, []
        for peer, frames in outbox:
            if peer.unread or not self._try_send(peer, frames):
                if len(peer.unread) < _MOST_UNREAD:
                    peer.unread.append(frames)
                    peer.unread_bytes += sum(map(len, frames))
                self._congest(peer)
        # The descriptor signals edges, and a send may have swallowed one.
        if outbox and (self._gone or self._is_readable()):
            self._look_soon()

    def close(self, linger_ms: int = 0) -> None:
        self.flush()
        self._relieve()
        self._congested.clear()
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_reader(self._monitor.fileno())
        self._close_sockets(linger_ms)

    def _close_sockets(self, linger_ms: int) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close(linger_ms)

    def _congest(self, peer: Peer) -> None:
        if not self._congested:
            self._loop.call_later(0.002, self._relieve)
        self._congested.add(peer)

    def _look_soon(self) -> None:
        if not self._will_look:
            self._will_look = True
            self._loop.call_soon(self._look)

    def _look(self) -> None:
        self._will_look = False
        if not self._socket.closed:
            self.drain()

    def _try_send(self, peer: Peer, frames: list[Packed]) -> bool:
        socket = self._socket
        try:
            _send(socket, peer.route, _MORE_NOW)
        except zmq.Again:
            return False
        except zmq.ZMQError:
            self._gone.append(peer)
            return True
        *leading, last = frames
        for frame in leading:
            _send(socket, frame, _MORE_NOW)
        if len(last) < LARGE:
            _send(socket, last, _NOW)
        elif peer.on_sent:
            # ZeroMQ bounds its queue in messages, so we must know when it lets go of a large one.
            peer.make_room()
            tracked = zmq.Frame(last, track=True, copy=False)
            peer.last_large = tracked.tracker
            _send(socket, tracked, _NOW, False)
        else:
            peer.make_room()
            _send(socket, _frame_behind(last), _NOW, False)
        return True

    def _relieve(self) -> None:
        sent = []
        for peer in list(self._congested):
            while peer.unread and self._try_send(peer, peer.unread[0]):
                peer.unread_bytes -= sum(map(len, peer.unread.popleft()))
            if not peer.unread and (peer.last_large is None or peer.last_large.done):
                self._congested.remove(peer)
                sent += peer.on_sent
                peer.on_sent, peer.last_large = [], None
        if self._congested:
            self._loop.call_later(0.002, self._relieve)
        for action in sent:
            action()
        self._look_soon()

    def _meet(self, route: bytes, frame: zmq.Frame) -> Peer:
        self._read_monitor()
        try:
            fd = int(frame.get(zmq.SRCFD))
        except zmq.ZMQError:
            fd = -1
        peer = self.peers[route] = Peer(route, fd)
        self._by_fd.get(fd, self._gone).append(peer)
        return peer

    def _look_after_monitor(self) -> None:
        if not self._monitor.closed:
            self._read_monitor()
            self.drain()

    def _read_monitor(self) -> None:
        while self._monitor.get(zmq.EVENTS) & _POLLIN:  # type: ignore[operator]
            message = recv_monitor_message(self._monitor)
            event, fd = message["event"], int(message["value"])
            self._gone += self._by_fd.pop(fd, ())
            if event == zmq.EVENT_ACCEPTED:
                self._by_fd[fd] = []
            if self._descriptors is None:
                continue
            if event != zmq.EVENT_ACCEPTED:
                self._descriptors.give_back_connection(self, fd)
            elif not self._descriptors.take_for_connection(self, fd):
                _hang_up(fd, self.endpoint)

    def _part_with(self, peer: Peer) -> None:
        if self.peers.get(peer.route) is peer:
            del self.peers[peer.route]
            peer.unread.clear()
            peer.last_large = None
            self._on_gone(peer)


def _hang_up(fd: int, endpoint: str) -> None:
    """ZeroMQ has no call for this. It closes the descriptor when it finds the connection dead."""
    with contextlib.suppress(OSError), open(os.dup(fd), "rb", buffering=0) as held:
        connection = sockets.socket(fileno=held.fileno())
        try:
            # The client may have left already, and the number may be something else's by now.
            name = connection.getsockname()
            if name and endpoint.endswith(name if isinstance(name, str) else f":{name[1]}"):
                connection.shutdown(sockets.SHUT_RDWR)
        finally:
            connection.detach()


def _frame_behind(payload: Packed) -> zmq.Frame | Packed:
    """ZeroMQ can free a frame of its own. For anything else, pyzmq must wake a thread."""
    owner = payload.obj if isinstance(payload, memoryview) else None
    return owner if isinstance(owner, zmq.Frame) and len(owner) == len(payload) else payload


def _user_of(frame: zmq.Frame) -> str | None:
    try:
        return str(frame.get("User-Id"))
    except zmq.ZMQError:
        return None
