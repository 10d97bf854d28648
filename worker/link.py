"""A worker's connection to the supervisor, over ZeroMQ. `sandbox/link.py` has a confined one's.

There is one socket for each direction. One thread can then block in `receive`, while handlers
send their own replies without a hand-over to that thread.
"""

from __future__ import annotations

import contextlib
import os
from collections import deque
from threading import Event, Lock  # These stay real if a library patches `threading`.
from typing import Any

import msgspec
import zmq

from ..protocol import messages
from ..protocol.system import send_buffers
from ..protocol.values import LARGE

# These skip pyzmq's Python wrappers, which triple the cost.
_send: Any = zmq.backend.Socket.send
_recv: Any = zmq.backend.Socket.recv
_MORE, _POLLIN = int(zmq.SNDMORE), int(zmq.POLLIN)
_MOST_WAITING = 1000
# ZeroMQ bounds its queues in messages and not in bytes. So a plugin that talks faster than the
# supervisor reads is held back here, as `print` is by a full pipe.
_CHATTER = (messages.Log, messages.Progress, messages.McpNotification)
_MOST_UNREAD_CHATTER = 4 * 1024 * 1024
_ECHO_PATIENCE = 1  # The sender may be a finalizer on the very thread that would get the echo.


class Outbox:
    """What any thread has left to be sent. A subclass says how that is done."""

    def __init__(self) -> None:
        self._outbox: deque[Any] = deque()
        self._sending = Lock()

    def flush(self) -> None:
        """Safe on any thread. Whoever holds the socket sends for the others, who do not wait."""
        outbox = self._outbox
        while outbox and (not self._sending.locked() or len(outbox) > _MOST_WAITING):
            with self._sending:  # Unlike `acquire`, this lets go if a signal handler raises.
                self._send_all()

    def _send_all(self) -> None:
        raise NotImplementedError


class Link(Outbox):
    def __init__(self, endpoint: str, token: str) -> None:
        super().__init__()
        self._context = zmq.Context()
        self._inbound = self._connect(endpoint, token.encode())
        self._outbound = self._connect(endpoint, token.encode() + messages.OUTBOUND)
        self.is_open = True  # Until `receive` has heard of `close`.
        self._has_room = False
        self._unread_chatter = 0
        self._echoed = Event()

    def greet(self) -> None:
        """Speak on both sockets, since a ROUTER knows only the peers that it has heard.

        No thread may be in `receive` yet.
        """
        hello = messages.Hello(os.getpid())
        self.send(hello)
        self._inbound.send(messages.encode([hello]))

    def receive(self) -> list[messages.ToWorker]:
        """The next messages; none after `close`."""
        try:
            frame = _recv(self._inbound, 0, False)
            rest = [_recv(self._inbound, 0, False).buffer] if frame.more else []
            return messages.to_worker([frame.buffer, *rest])
        except zmq.ContextTerminated:
            self.is_open = False
            self._inbound.close(0)
            return []

    def fileno(self) -> int:
        """This signals edges: the first arrival after `is_readable` has said no."""
        return self._inbound.fileno()

    def is_readable(self) -> bool:
        """Whether `receive` would return at once. Only the thread that may receive may ask."""
        try:
            return bool(self._inbound.get(zmq.EVENTS) & _POLLIN)  # type: ignore[operator]
        except zmq.ContextTerminated:
            return True

    def send(self, message: messages.FromWorker) -> None:
        # It is encoded here, so that an error in that is raised to its own sender and no other.
        data = messages.encode(message)
        self._outbox.append(msgspec.Raw(data))
        self.flush()
        if type(message) in _CHATTER:
            self._unread_chatter += len(data)
            if self._unread_chatter > _MOST_UNREAD_CHATTER:
                self._echoed.clear()
                self.send(messages.Echo())
                self._echoed.wait(_ECHO_PATIENCE)

    def hear_echo(self) -> None:
        self._unread_chatter = 0
        self._echoed.set()

    def post(self, message: messages.Returned | messages.Yielded | messages.Loaded) -> None:
        """Leave a message for the next `flush`."""
        self._outbox.append(message)

    def close(self) -> None:
        """Deliver what was sent. Some thread must be in `receive`, or get there."""
        with self._sending:
            self._send_all()
            self._outbound.close(1000)
        self._context.term()

    def _send_all(self) -> None:
        batch = [self._outbox.popleft() for _ in range(len(self._outbox))]
        if self._outbound.closed:
            return
        for *leading, last in messages.to_frames(batch):
            if len(last) >= LARGE and not self._has_room:
                self._make_room()
            for frame in leading:
                _send(self._outbound, frame, _MORE)
            _send(self._outbound, last, 0, len(last) < LARGE)

    def _make_room(self) -> None:
        """Widen the kernel's buffer for the outbound connection.

        ZeroMQ shows a descriptor only on a received message, so the supervisor sends one for this.
        """
        with contextlib.suppress(zmq.ZMQError):
            send_buffers.widen(_recv(self._outbound, zmq.DONTWAIT, False).get(zmq.SRCFD))
            self._has_room = True

    def _connect(self, endpoint: str, identity: bytes) -> zmq.Socket[bytes]:
        socket = self._context.socket(zmq.DEALER)
        socket.identity = identity
        socket.rcvhwm = 0  # The supervisor bounds what it sends.
        socket.reconnect_ivl = 2**30  # Never attach to a later supervisor.
        socket.connect(endpoint)
        return socket
