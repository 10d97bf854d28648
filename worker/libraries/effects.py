"""Watches what an import does to the world outside its process, and what it learns from it.

What it learns from files goes to `Inputs`, to be checked before a spare is used. If it does
something whose moment matters and which cannot be checked, it is too early for that import: each
worker must do it.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ...protocol.system.files import mark_of
from .harmless import is_excused
from .inputs import Inputs, absolute, inode_of, stored
from .library_files import STANDARD_FOLDER
from .taps import audited, tapped

_UNCHECKABLE = {
    # In an idle spare, a thread would take work that is meant for the worker.
    "_thread.start_joinable_thread": "starts a thread",
    "_thread.start_new_thread": "starts a thread",
    "os.fork": "runs a program",
    "os.posix_spawn": "runs a program",
    "os.system": "runs a program",
    "subprocess.Popen": "runs a program",
    "socket.connect": "uses the network",
    "socket.getaddrinfo": "uses the network",
    "socket.gethostbyname": "uses the network",
    "socket.sendto": "uses the network",
}
# Audit events that change a file, and the position of its path among their arguments.
_CHANGES = {
    "os.link": 1,
    "os.remove": 0,
    "os.rename": 1,
    "os.rmdir": 0,
    "os.symlink": 1,
    "os.truncate": 0,
}
_TEMPORARY = ("tempfile.mkdtemp", "tempfile.mkstemp")
_OTHERS = ("exec", "open", "os.listdir", "os.mkdir", "os.scandir", "sqlite3.connect")
_EVENTS = frozenset({*_UNCHECKABLE, *_CHANGES, *_TEMPORARY, *_OTHERS})


class Effects:
    def __init__(self, inputs: Inputs, on_random_draw: Callable[[], None]) -> None:
        self._inputs = inputs
        self._on_random_draw = on_random_draw
        self.objection: str | None = None  # What the latest import did that each worker must do.
        self.before_uncheckable: Callable[[], object] = lambda: None
        self._changed: dict[bytes, bool] = {}  # Whether each of these existed before its change.
        self._logs: list[bytes] = []

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        self.objection, self._changed, self._logs = None, {}, []
        inputs = self._inputs
        sys.meta_path.append(inputs)
        with (
            audited(self._hear),
            tapped(os, "stat", inputs.note_stat),
            tapped(os, "lstat", inputs.note_stat),
            tapped(os, "access", inputs.note_look),
            tapped(os, "readlink", inputs.note_look),
            _threads_audited(),
        ):
            yield
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(inputs)
        for path in self._logs:  # A log that is rotated must be opened anew.
            inputs.looked_at[path] = inode_of(path)
        for path, existed in self._changed.items():
            if existed or mark_of(path):
                self.objection = self.objection or f"writes {os.fsdecode(path)}"
            inputs.forget_below(path)  # What it has made and removed again concerns no later start.

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        caller = sys._getframe(1).f_code.co_filename
        if event in _TEMPORARY:
            self._note_change(arguments[0])
        elif event == "exec":
            file = stored(getattr(arguments[0], "co_filename", None))
            self._inputs.note_read(file, if_there=True)
        elif is_excused() or (event != "open" and caller.startswith("<frozen importlib")):
            pass
        elif event in _UNCHECKABLE:
            self._object_at_once(_UNCHECKABLE[event])
        elif event in _CHANGES:
            self._note_change(arguments[_CHANGES[event]])
        elif event == "sqlite3.connect":
            if arguments[0] not in ("", ":memory:"):
                self._object_at_once("opens a database")
        elif event == "os.mkdir":
            self._note_mkdir(stored(arguments[0]))
        elif event == "open":
            self._note_open(arguments[0], flags=arguments[2])
        # Only the listing of a folder is left.
        elif absolute(arguments[0]) == os.fsencode(STANDARD_FOLDER):
            self.objection = "lists what is on sys.path, which the bundle has yet to join"
        else:
            self._inputs.note_read(arguments[0] or ".", is_folder=True)

    def _object_at_once(self, objection: str) -> None:
        self.objection = objection
        self.before_uncheckable()

    def _note_mkdir(self, path: bytes | None) -> None:
        if path and mark_of(path):
            self._inputs.note_look(path)  # It is there already, so nothing changes.
        else:
            self._note_change(path)

    def _note_open(self, name: object, flags: int) -> None:
        if name in ("/dev/random", "/dev/urandom"):
            self._on_random_draw()
        elif flags & os.O_ACCMODE == os.O_RDONLY and not flags & os.O_CREAT:
            self._inputs.note_read(name)
        elif flags & os.O_ACCMODE == os.O_RDWR or not flags & os.O_APPEND:
            self._note_change(name)
        elif path := stored(name):  # A line that is added to a log harms nobody.
            self._logs.append(path)

    def _note_change(self, name: object) -> None:
        if path := stored(name):
            self._changed.setdefault(path, bool(mark_of(path)))


def _threads_audited() -> contextlib.AbstractContextManager[None]:
    """Python 3.11 starts a thread without the audit event that its manual promises."""
    if sys.version_info >= (3, 12):
        return contextlib.nullcontext()
    return tapped(threading, "_start_new_thread", lambda _: sys.audit("_thread.start_new_thread"))
