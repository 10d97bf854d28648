"""pdb for one pause, over a socket that `genswap debug` connects to.

The socket is in the supervisor's private folder, and is gone once somebody has connected. It
carries plain text both ways, and a null character whenever pdb waits for a line. A pause ends when
the user continues, quits or leaves, or when its attempt is stopped or returns.
"""

from __future__ import annotations

import _socket
import contextlib
import os
import pdb
import socket
import sys
import time
import traceback
from queue import SimpleQueue
from types import FrameType
from typing import Any

from ...protocol import messages
from ...protocol.places import DEBUGGER_PREFIX
from ...protocol.text import printable
from ..activity import Activity
from ..threads.real import start_bare_thread

_OURS = os.path.dirname(os.path.dirname(__file__))
_LOOK_FOR_STOP = 0.05  # macOS has no way to wake a thread that waits for a connection.


def pause(frame: FrameType, place: str, activity: Activity, load: messages.Load) -> None:
    activity.check()
    debugger = _debugger_of_this_thread()  # The user may have stepped to here.
    if debugger is None or debugger.terminal.is_closed:
        terminal = _Terminal(activity, load)
        terminal.wait_for_user(place)
        activity.check()
        debugger = _Debugger(terminal, activity, load)
    debugger.set_trace(frame)


def _debugger_of_this_thread() -> _Debugger | None:
    tracer = getattr(sys.gettrace(), "__self__", None)
    return tracer if isinstance(tracer, _Debugger) else None


class _Terminal:
    """pdb's stdin and stdout. The call's time-outs stand still until this is closed."""

    encoding = "utf-8"

    def __init__(self, activity: Activity, load: messages.Load) -> None:
        self._activity, self._load = activity, load
        self._id = os.urandom(3).hex()
        self._began = time.monotonic()
        self._connection: _socket.socket | None = None
        self._lines: SimpleQueue[str] = SimpleQueue()
        self.is_closed = False

    def wait_for_user(self, place: str) -> None:
        activity, path = self._activity, f"{self._load.debug_folder}/{DEBUGGER_PREFIX}{self._id}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path)
            listener.listen()
            listener.settimeout(_LOOK_FOR_STOP)
            attempt = activity.run.attempt if activity.run else None
            activity.home.send(messages.Paused(self._id, attempt, place))
            while not (self._connection or activity.halted):
                with contextlib.suppress(TimeoutError):
                    # Two threads share it, which a socket that gevent has patched would not allow.
                    self._connection = _socket.socket(fileno=listener.accept()[0].detach())
                    self._connection.setblocking(True)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        activity.waiters[id(self)] = self._on_end
        if activity.halted:
            self._on_end(None)
        if self._connection is not None:
            start_bare_thread(self._listen, (self._connection,))

    def write(self, text: str) -> int:
        """pdb shows the files of the generation's copy under the user's own paths."""
        self._say(printable(text.replace(self._load.folder, self._load.source), "\n"))
        return len(text)

    def flush(self) -> None:
        pass

    def readline(self) -> str:
        self._say("\0")
        return "" if self.is_closed else self._lines.get()

    def close(self) -> None:
        """Safe on any thread, and more than once."""
        if (debugger := _debugger_of_this_thread()) and debugger.terminal is self:
            sys.settrace(None)  # Or the next call on this thread would run under pdb.
        was_closed, self.is_closed = self.is_closed, True
        if was_closed:
            return
        self._lines.put("")
        if self._activity.deadline is not None:
            self._activity.deadline += time.monotonic() - self._began
        self._activity.home.send(messages.Resumed(self._id))
        if self._connection is not None:
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)

    def _listen(self, connection: _socket.socket) -> None:
        """This has a thread of its own, since the user may leave while the plugin is running."""
        with contextlib.suppress(OSError), open(connection.fileno(), "rb", closefd=False) as typed:
            for line in typed:
                self._lines.put(line.decode(errors="replace"))
        self.close()
        connection.close()

    def _on_end(self, _: object) -> None:
        if self._activity.halted:
            self._say(f"\nThe call was stopped, for the reason `{self._activity.reason}`.\n")
        self.close()

    def _say(self, text: str) -> None:
        if self._connection is not None:
            with contextlib.suppress(OSError):  # If the user has left, `_listen` sees to that.
                self._connection.sendall(text.encode())


class _Debugger(pdb.Pdb):
    def __init__(self, terminal: _Terminal, activity: Activity, load: messages.Load) -> None:
        stream: Any = terminal
        super().__init__(stdin=stream, stdout=stream, nosigint=True)
        self.terminal = terminal
        self._activity = activity
        self._folder, self._source = load.folder, load.source
        self._forget_breaks()  # pdb keeps those of an earlier pause for the whole process.

    def interaction(self, frame: FrameType | None, failure: Any) -> None:
        if self.terminal.is_closed or self._is_past_the_plugin(frame):
            self.do_EOF("")
        else:
            super().interaction(frame, failure)
        if sys.gettrace() is None:  # Nothing can stop the thread any more.
            self.terminal.close()
            self._activity.check()  # A call that was stopped meanwhile must not have its effect.

    def lookupmodule(self, filename: str) -> str | None:
        """`break` is given the user's own paths, but what runs is the generation's copy."""
        path = os.path.realpath(filename)
        if path.startswith(f"{self._source}/") and os.path.isfile(path):
            filename = self._folder + path.removeprefix(self._source)
        return super().lookupmodule(filename)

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
