"""A confined worker's connection to the supervisor: a socket that it was started with.

It does what `Link` does for other workers. A full socket holds back a plugin that talks too fast.
"""

from __future__ import annotations

import _socket  # gevent and eventlet leave this one alone.
import os
from collections import deque
from select import POLLIN, poll
from threading import Lock  # This and `poll` stay real if a library patches their modules.

import msgspec

from ...protocol import messages
from ...protocol.sandbox import records
from ...protocol.values import Packed

_MOST_WAITING = 1000
_decode = msgspec.msgpack.Decoder[messages.ToWorker](messages.ToWorker).decode


class PairLink:
    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._fd = fd
        self._socket = _socket.socket(fileno=fd)
        self._socket.setblocking(True)  # A library may have set a default time-out.
        self._poll = poll()
        self._poll.register(fd, POLLIN)
        self._reader = records.Reader()
        self._outbox: deque[tuple[Packed, ...]] = deque()
        self._unwritten: deque[Packed] = deque()
        self._sending = Lock()
        self.is_open = True
        os.register_at_fork(after_in_child=self._let_go)

    def greet(self) -> None:
        self.send(messages.Hello(os.getpid()))

    def receive(self) -> list[messages.ToWorker]:
        """The next messages; none once the supervisor has hung up."""
        batch: list[messages.ToWorker] = []
        while self.is_open and not batch:
            try:
                count = self._socket.recv_into(self._reader.space)
            except ConnectionError:
                count = 0
            self.is_open = count > 0
            for head, payload in self._reader.took(count):
                batch.append(_decode(head))
                if payload:
                    records.rejoin(batch[-1], payload)
        return batch

    def fileno(self) -> int:
        return self._fd

    def is_readable(self) -> bool:
        """Only the thread that may receive may ask."""
        return bool(self._poll.poll(0))

    def send(self, message: messages.FromWorker) -> None:
        self.post(message)
        self.flush()

    def hear_echo(self) -> None:
        """It asks for none."""

    def post(self, message: messages.FromWorker) -> None:
        """Leave a message for the next `flush`."""
        self._outbox.append(records.pieces_of(message))

    def flush(self) -> None:
        """Safe on any thread. Whoever holds the socket sends for the others, who do not wait."""
        outbox = self._outbox
        while outbox and self._sending.acquire(len(outbox) > _MOST_WAITING):
            try:
                self._send_all()
            finally:
                self._sending.release()

    def close(self) -> None:
        """What has been written is delivered even if the process exits at once."""
        with self._sending:
            self._send_all()

    def _send_all(self) -> None:
        for _ in range(len(self._outbox)):
            self._unwritten += self._outbox.popleft()
        try:
            while self._unwritten:
                records.write_some(self._fd, self._unwritten)
        except OSError:  # Nobody listens any more, or this is a fork.
            self._unwritten.clear()

    def _let_go(self) -> None:
        """What a plugin's own fork sent would cut into the worker's records."""
        self._fd, self._sending = -1, Lock()
        self._socket.close()
