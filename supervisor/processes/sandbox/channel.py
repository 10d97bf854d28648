"""The supervisor's end of a confined worker's socket pair. It never blocks, and believes nothing.

Each turn of the loop takes one read from it, so a worker that floods it only waits for itself.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable, Sequence

from ....protocol import messages
from ....protocol.sandbox import records
from ....protocol.sandbox.inspection import LONGEST_HEAD, Inspector
from ....protocol.sandbox.records import Breach
from ....protocol.system import send_buffers
from ....protocol.values import Packed
from ...system.bursts import Bursts

_CREDENTIALS = struct.Struct("3i")  # A pid, a user and a group.
_MOST_UNREAD_ANSWERS = 512 * 1024 * 1024
_PER_ANSWER = 1024  # What each counts for at least, which bounds their number too.


class Channel:
    """Give `theirs` to the process, then call `handed_over`."""

    def __init__(
        self,
        bursts: Bursts,
        after_burst: Callable[[], None],
        on_message: Callable[[messages.FromWorker], None],
        on_breach: Callable[[Breach], None],
    ) -> None:
        self._bursts = bursts
        self._after_burst = after_burst
        self._on_message = on_message
        self._on_breach = on_breach
        self._socket, self.theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._fd = self._socket.fileno()
        for each in (self._socket, self.theirs):
            send_buffers.widen(each.fileno())
        self._reader, self._inspector = records.Reader(LONGEST_HEAD), Inspector()
        self._sender: int | None = None
        # Each is the pieces of a batch, and the size of the answers among them.
        self._unwritten: deque[tuple[list[Packed], int]] = deque()
        self._begun = 0  # So many bytes of the first of them have been written.
        self._unread_answers = 0
        self._is_full = False
        if sys.platform == "linux":
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
        bursts.loop.add_reader(self._fd, self._read)

    def handed_over(self) -> None:
        self.theirs.close()

    def send(self, batch: Sequence[messages.ToWorker]) -> None:
        if self._fd < 0:
            return
        answers = 0
        for message in batch:
            self._inspector.note_sent(message)
            # Its slots bound its calls, but it could ask for ever and read nothing.
            if type(message) is messages.Answer:
                answers += len(message.payload) + _PER_ANSWER + len(str(message.error or ""))
        pieces = [it for frames in messages.to_frames(batch) for it in records.pieces(*frames)]
        self._unwritten.append((pieces, answers))
        self._unread_answers += answers
        if not self._is_full:
            self._write()
        if self._unread_answers > _MOST_UNREAD_ANSWERS:
            self._end(Breach("it left more than 512 MiB of answers unread"))

    def drain(self) -> None:
        """The process has died. What it sent counts, but its children may add nothing."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)
        while self._fd >= 0 and self._read():
            pass

    def close(self) -> None:
        if self._fd >= 0:
            self._bursts.loop.remove_reader(self._fd)
            self._bursts.loop.remove_writer(self._fd)
            self._fd = -1
            self._unwritten.clear()
            self._socket.close()
            self.theirs.close()

    def _read(self) -> bool:
        """False if nothing more is waiting."""
        try:
            count = self._receive()
        except BlockingIOError:
            return False
        except ConnectionError:
            count = 0
        if not count:
            self.close()
            return False
        with self._bursts:
            self._bursts.after(self._after_burst)
            try:
                for record in self._reader.took(count):
                    message = self._inspector.check(record)
                    if type(message) is messages.Hello and self._sender:
                        message.pid = self._sender
                    if self._fd >= 0:
                        self._on_message(message)
            except Breach as breach:
                self._end(breach)
            except Exception:  # The checks have missed something, and it must not happen twice.
                self._end(Breach("it sent a message that could not be handled"))
                raise
        return True

    def _receive(self) -> int:
        if self._sender is not None or sys.platform != "linux":
            return self._socket.recv_into(self._reader.space)
        # The supervisor will signal this process, so it takes the kernel's word for which it is.
        room = socket.CMSG_LEN(_CREDENTIALS.size)
        count, notes, _, _ = self._socket.recvmsg_into([self._reader.space], room)
        for _, _, credentials in notes:
            self._sender = _CREDENTIALS.unpack(credentials)[0]
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, False)
        return count

    def _write(self) -> None:
        unwritten, loop = self._unwritten, self._bursts.loop
        while unwritten:
            pieces, answers = unwritten[0]
            size = sum(map(len, pieces))
            try:
                self._begun += os.writev(self._fd, records.after(self._begun, pieces))
            except BlockingIOError:
                break
            except OSError:  # It has died, and its exit will see to its calls.
                self._begun = size
            if self._begun == size:
                unwritten.popleft()
                self._begun, self._unread_answers = 0, self._unread_answers - answers
        if unwritten and not self._is_full:
            loop.add_writer(self._fd, self._write)
        elif self._is_full and not unwritten:
            loop.remove_writer(self._fd)
        self._is_full = bool(unwritten)

    def _end(self, breach: Breach) -> None:
        self.close()
        self._on_breach(breach)
