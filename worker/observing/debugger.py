"""pdb for one pause, over a socket that `genswap debug` connects to.

The socket is in the supervisor's private folder, and is gone once somebody has connected. It
carries plain text both ways, and a null character whenever pdb waits for a line. A pause ends when
the user continues, quits or leaves, or when its attempt is stopped or returns.
"""

from __future__ import annotations

import contextlib
import os
import pdb
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...protocol import messages, places
from ...protocol.text import printable
from ..activity import Activity

_OURS = os.path.dirname(os.path.dirname(__file__))
_LOOK_FOR_STOP = 0.05  # macOS has no way to wake a thread that waits for a connection.

Send = Callable[[messages.FromWorker], None]


def pause(
    frame: FrameType, place: str, activity: Activity | None, load: messages.Load, send: Send
) -> None:
    debugger = getattr(sys.gettrace(), "__self__", None)  # The user may have stepped to here.
    if not isinstance(debugger, _Debugger) or debugger.terminal.is_closed:
        terminal = _Terminal(activity, load, send)
        if not terminal.wait_for_user(place):
            terminal.heed_stop()
            return
        debugger = _Debugger(terminal, load.folder)
    debugger.set_trace(frame)


class _Terminal:
    """pdb's stdin and stdout. The call's time-outs stand still until this is closed."""

    encoding = "utf-8"

    def __init__(self, activity: Activity | None, load: messages.Load, send: Send) -> None:
        self._activity, self._load, self._send = activity, load, send
        self._id = os.urandom(3).hex()
        self._thread, self._began = threading.get_ident(), time.monotonic()
        self._connection: socket.socket | None = None
        self._unread = b""
        self.is_closed = False

    def wait_for_user(self, place: str) -> bool:
        self.heed_stop()
        path = f"{self._load.debug_folder}/{places.DEBUGGER_PREFIX}{self._id}"
        run = self._activity.run if self._activity else None
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path)
            listener.listen()
            listener.settimeout(_LOOK_FOR_STOP)
            self._send(messages.Paused(self._id, run.attempt if run else None, place))
            if self._activity is not None:
                self._activity.waiters[id(self)] = self._on_stop
            while not (self._connection or self.is_closed):
                with contextlib.suppress(TimeoutError):
                    self._connection = listener.accept()[0]
                    self._connection.settimeout(None)
                if self._activity is not None and self._activity.halted:
                    self._on_stop(None)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        return not self.is_closed

    def heed_stop(self) -> None:
        """A call that was cancelled during its pause must not go on to have its effect."""
        if self._activity is not None:
            self._activity.check()

    def write(self, text: str) -> int:
        """pdb shows the files of the generation's copy under the user's own paths."""
        self._say(printable(text.replace(self._load.folder, self._load.source), "\n"))
        return len(text)

    def flush(self) -> None:
        pass

    def readline(self) -> str:
        self._say("\0")
        with contextlib.suppress(OSError):
            while b"\n" not in self._unread and self._connection:
                if not (received := self._connection.recv(4096)):
                    break
                self._unread += received
        line, end, self._unread = self._unread.partition(b"\n")
        return (line + end).decode(errors="replace")

    def close(self) -> None:
        """Safe on any thread, and more than once."""
        was_closed, self.is_closed = self.is_closed, True
        if was_closed:
            return
        if (activity := self._activity) is not None:
            activity.waiters.pop(id(self), None)
            if activity.deadline is not None:
                activity.deadline += time.monotonic() - self._began
        if self._connection is not None:
            with self._connection, contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
            if threading.get_ident() == self._thread:
                sys.settrace(None)  # Or the next call on this thread would run under pdb.
        self._send(messages.Resumed(self._id))

    def _on_stop(self, _: object) -> None:
        if self._activity is not None and self._activity.halted:
            self._say(f"\nThe call was stopped, for the reason `{self._activity.reason}`.\n")
        self.close()

    def _say(self, text: str) -> None:
        if self._connection is not None:
            with contextlib.suppress(OSError):  # If the user has left, the next read shows it.
                self._connection.sendall(text.encode())


class _Debugger(pdb.Pdb):
    def __init__(self, terminal: _Terminal, folder: str) -> None:
        stream: Any = terminal
        super().__init__(stdin=stream, stdout=stream, nosigint=True)
        self.terminal = terminal
        self._folder = folder
        self._forget_breaks()  # pdb keeps those of an earlier pause for the whole process.

    def interaction(self, frame: FrameType | None, failure: Any) -> None:
        if self.terminal.is_closed or self._is_past_the_plugin(frame):
            self.do_EOF("")
        else:
            super().interaction(frame, failure)
        if sys.gettrace() is None:  # Nothing can stop the thread any more.
            self.terminal.close()
            self.terminal.heed_stop()

    def do_EOF(self, arg: str) -> bool:
        """A user who leaves lets the call go on, where pdb would fail it."""
        self._forget_breaks()
        self.set_continue()
        return True

    def _forget_breaks(self) -> None:
        if self.breaks:
            self.clear_all_breaks()

    def _is_past_the_plugin(self, frame: FrameType | None) -> bool:
        """Whether a step has left the handler, for the worker's own code."""
        files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
        return files[0].startswith(_OURS) and not any(it.startswith(self._folder) for it in files)
