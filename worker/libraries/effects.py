"""Watches what an import does to the world outside its process, and what it learns from it.

What it reads from files is noted, and checked before a spare is used. If it does something whose
moment matters and which cannot be checked, it is too early for that import: each worker must do it.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ...protocol.files import Marks, mark_of
from .harmless import is_excused
from .library_files import is_standard
from .taps import audited, tapped

_UNCHECKABLE = {
    "os.fork": "runs a program",
    "os.posix_spawn": "runs a program",
    "os.system": "runs a program",
    "subprocess.Popen": "runs a program",
    "socket.connect": "uses the network",
    "socket.sendto": "uses the network",
}
# Audit events that change a file, and the position of its path among their arguments.
_CHANGES = {"os.link": 1, "os.remove": 0, "os.rename": 1, "os.rmdir": 0, "os.symlink": 1}
_TEMPORARY = ("tempfile.mkdtemp", "tempfile.mkstemp")
_OTHERS = ("exec", "open", "os.listdir", "os.mkdir", "os.scandir", "sqlite3.connect")
_EVENTS = frozenset({*_UNCHECKABLE, *_CHANGES, *_TEMPORARY, *_OTHERS})
_NOT_STORED = (b"/dev/", b"/proc/", b"/sys/")


class Effects:
    def __init__(self, on_random_draw: Callable[[], None]) -> None:
        self._on_random_draw = on_random_draw
        self.read: Marks = {}  # Files whose contents it has used, and folders that it has listed.
        self.looked_for: dict[bytes, bool] = {}  # Whether each of these paths existed.
        self.missed: set[str] = set()  # Modules that it would have imported, had they been there.
        self.too_early: str | None = None  # What the latest import did that each worker must do.
        self._changed: dict[bytes, bool] = {}  # Whether each of these existed before its change.

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        self.too_early, self._changed = None, {}
        sys.meta_path.append(self)
        with (
            audited(self._hear),
            tapped(os, "stat", self._note_look),
            tapped(os, "access", self._note_look),
        ):
            yield
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)
        for path, existed in self._changed.items():
            if existed or mark_of(path):
                self.too_early = self.too_early or f"writes {os.fsdecode(path)}"
            # What it has made and removed again is no business of the next start.
            for noted in (self.read, self.looked_for):
                for each in [it for it in noted if (it + b"/").startswith(path + b"/")]:
                    del noted[each]

    def first_that_came_or_went(self) -> bytes | None:
        found = (path for path, was in self.looked_for.items() if os.access(path, os.F_OK) != was)
        return next(found, None)

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        """As the last of the finders, this is asked only for what all the others lack."""
        self.missed.add(name)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        caller = sys._getframe(1).f_code.co_filename
        if event in _TEMPORARY:
            self._note_change(arguments[0])
        elif event == "exec":
            self._note_read(getattr(arguments[0], "co_filename", None), if_there=True)
        elif is_excused() or (event != "open" and caller.startswith("<frozen importlib")):
            pass
        elif event in _UNCHECKABLE:
            self.too_early = _UNCHECKABLE[event]
        elif event in _CHANGES:
            self._note_change(arguments[_CHANGES[event]])
        elif event == "sqlite3.connect":
            if arguments[0] not in ("", ":memory:"):
                self.too_early = "opens a database"
        elif event == "os.mkdir":
            is_there = (path := _stored(arguments[0])) and mark_of(path)
            (self._note_look if is_there else self._note_change)(path)
        elif event != "open":
            self._note_read(arguments[0] or ".", is_folder=True)
        elif arguments[0] in ("/dev/random", "/dev/urandom"):
            self._on_random_draw()
        elif arguments[2] & os.O_ACCMODE == os.O_RDONLY and not arguments[2] & os.O_CREAT:
            self._note_read(arguments[0])
        elif arguments[2] & os.O_ACCMODE == os.O_RDWR or not arguments[2] & os.O_APPEND:
            self._note_change(arguments[0])  # A line that is added to a log harms nobody.

    def _note_read(self, name: object, if_there: bool = False, is_folder: bool = False) -> None:
        path = _stored(name)
        if path and path not in self.read and not (is_folder and _is_installed(path)):
            mark = mark_of(path)
            if mark or not if_there:
                self.read[path] = mark

    def _note_look(self, name: object = None) -> None:
        path = _stored(name)
        if path and not _is_installed(path) and not is_excused():
            self.looked_for.setdefault(path, bool(mark_of(path)))

    def _note_change(self, name: object) -> None:
        if path := _stored(name):
            self._changed.setdefault(path, bool(mark_of(path)))


def _stored(name: object) -> bytes | None:
    """The absolute path, if it is that of an ordinary file and not of Python's own."""
    if not isinstance(name, str | bytes | os.PathLike):
        return None
    try:
        path = os.path.abspath(os.fsencode(name))
    except (OSError, TypeError, ValueError):
        return None  # The library is about to get the same error.
    is_pythons = b"/__pycache__" in path or is_standard(os.fsdecode(path))
    is_stored = path.startswith(b"/dev/shm/") or not path.startswith(_NOT_STORED)
    return path if is_stored and not is_pythons and b"\0" not in path else None


def _is_installed(path: bytes) -> bool:
    """An installer that adds or removes a file there is noticed by `LibraryFiles`."""
    return b"-packages/" in path
