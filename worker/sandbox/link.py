"""A confined worker's connection to the supervisor: a socket that it was started with.

It does what `Link` does for other workers. A full socket holds back a plugin that talks too fast.
"""

from __future__ import annotations

import _socket  # gevent and eventlet leave this one alone.
import contextlib
import os
from os import writev
from select import POLLIN, poll
from threading import Lock  # This and `poll` stay real if a library patches their modules.

from ...protocol import messages
from ...protocol.sandbox import records
from ...protocol.values import Packed
from ..link import Outbox

_NOTHING: tuple[list[Packed], list[int]] = ([], [])


class PairLink(Outbox):
    is_open = True  # The process ends when its link does.

    def __init__(self, fd: int) -> None:
        super().__init__()
        os.set_inheritable(fd, False)
        self._fd = fd
        self._socket = _socket.socket(fileno=fd)
        self._socket.setblocking(True)  # A library may have set a default time-out.
        self._poll = poll()
        self._poll.register(fd, POLLIN)
        self._reader = records.Reader()
        self._writing = _NOTHING  # Pieces of records, and the size of each write of them so far.
        os.register_at_fork(after_in_child=self._let_go)

    def greet(self) -> None:
        self.send(messages.Hello(os.getpid()))

    def receive(self) -> list[messages.ToWorker]:
        batch: list[messages.ToWorker] = []
        while not batch:
            try:
                count = self._socket.recv_into(self._reader.space)
            except ConnectionError:
                count = 0
            if not count:
                # The supervisor has given up on this process. If that was before its hello, the
                # supervisor never learned its pid, and so cannot kill it.
                os._exit(1)
            for head, payload in self._reader.took(count):
                batch += messages.to_worker([head, payload] if payload else [head])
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
        """None ever comes, since this link sends no `Echo`."""

    def post(self, message: messages.FromWorker) -> None:
        """Leave a message for the next `flush`."""
        self._outbox.append(records.pieces_of(message))

    def close(self) -> None:
        """What has been written is delivered even if the process exits at once."""
        with self._sending:
            self._send_all()

    def _send_all(self) -> None:
        if self._writing is not _NOTHING:
            self._finish_writing()
        waiting = (self._outbox.popleft() for _ in range(len(self._outbox)))
        self._writing = [piece for pieces in waiting for piece in pieces], []
        self._finish_writing()

    def _finish_writing(self) -> None:
        """A plugin's signal handler may raise between any two lines here, and no record may tear.

        So each write and the note of its size are one step, and the next send goes on from there.
        """
        pieces, sizes = self._writing
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # Nobody listens any more.
            while self._fd >= 0 and (rest := records.after(sum(sizes), pieces)):
                sizes.extend(map(writev, [self._fd], [rest]))
        self._writing = _NOTHING

    def _let_go(self) -> None:
        """Silence a plugin's own fork, whose writes would cut into the worker's records."""
        self._fd, self._sending = -1, Lock()
        self._socket.close()
