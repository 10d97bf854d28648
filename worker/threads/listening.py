"""Lets a call run on the thread that received it, which saves waking a second one.

A handler's thread that has nothing to do waits for the next message itself. Whenever none is
waiting, the receiving thread covers for them, so a stop gets through whatever the handlers do.
It watches the socket through epoll, where the watch is turned on and off without waking it.
"""

from __future__ import annotations

import contextlib
import select
from collections.abc import Callable
from threading import Lock
from typing import TYPE_CHECKING

from ...protocol import messages
from ..link import Link
from .lanes import Pool
from .real import threads_are_green

if TYPE_CHECKING:
    from ..sandbox.link import PairLink

# A swap waits for the first calls, so the receiving thread hands those over in the plain way, and
# sets up its epoll only afterwards.
_FIRST_CALLS = 2


class ListeningPool(Pool):
    # These come with `listen`.
    _hear: Callable[[list[messages.ToWorker]], None]
    _cover: select.epoll
    _fd: int

    def __init__(self, link: Link | PairLink) -> None:
        self._link = link
        self._socket = Lock()  # Its holder may receive. At first that is the receiving thread.
        self._socket.acquire()
        self._finished = 0
        super().__init__()

    def listen(self, hear: Callable[[list[messages.ToWorker]], None]) -> None:
        """Run on the receiving thread. `hear` gets each batch in order, and never two at once."""
        self._hear, self._finished = hear, 0
        while batch := self._link.receive():
            hear(batch)
            if self._finished >= _FIRST_CALLS and self._begin_cover():
                while self._hear_what_waits():
                    self._socket.release()
                    self._cover.poll()
                    self._socket.acquire()
                return

    def _begin_cover(self) -> bool:
        if hasattr(select, "epoll") and not threads_are_green():
            with contextlib.suppress(OSError):  # The plugin may have used up the descriptors.
                self._cover, self._fd = select.epoll(), self._link.fileno()
                self._cover.register(self._fd, select.EPOLLIN)
                return True
        return False

    def _become_idle(self) -> None:
        self._finished += 1
        # Greenlets that a handler has left on this thread would not run while it receives.
        if self.has_backlog() or threads_are_green() or not self._socket.acquire(False):
            super()._become_idle()
            return
        self._cover.modify(self._fd, 0)
        try:
            batch = self._link.receive()
            super()._become_idle()
            self._is_waking = True  # This thread takes the first call, so none need be woken.
            self._hear(batch)
            self._hear_what_waits()
        finally:
            self._is_waking = False
            if self._link.is_open:
                self._cover.modify(self._fd, select.EPOLLIN)
                self._socket.release()

    def _hear_what_waits(self) -> bool:
        """Empty the socket, since epoll signals only later arrivals. False once it has closed."""
        while self._link.is_open and self._link.is_readable():
            self._hear(self._link.receive())
        return self._link.is_open
