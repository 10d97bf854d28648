"""Follows a server's imports in its fork, as a plugin's are, and tells the worker what came of it.

The fork has no link to the supervisor, so it writes in memory that it shares with its worker.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
from typing import NoReturn

import msgspec
from msgspec import Struct

from ...protocol.bundle.imports import is_standard, module_of, top_of
from ...protocol.messages import Load, Step, TooEarly
from ...protocol.text import sendable
from ..libraries.follower import Follower
from ..libraries.lazy_imports import LazyImports
from ..libraries.modules import places_of
from ..libraries.preloading import Libraries
from ..libraries.watcher import Taken
from .imports import ServerCode

_UP, _REFUSED = 1, 2


class Lesson(Struct):
    steps: tuple[Step, ...] = ()
    extras: list[str] = []
    too_early: TooEarly | None = None
    refusal: str = ""  # Why the libraries are not as a cold start would have them, if it ended now.
    is_blocked: bool = False  # Whether some library could not be made a step.


_decode = msgspec.msgpack.Decoder(Lesson).decode


class ForkFollower(Follower):
    """Make it before the fork. The fork calls `follow`, and the worker the other public methods."""

    def __init__(self, load: Load, libraries: Libraries, code: ServerCode) -> None:
        super().__init__(load, libraries, libraries.ahead, self._refuse)
        self._code = code
        # One byte of state, four of length, and a `Lesson`. Unwritten pages cost nothing.
        self._lesson = mmap.mmap(-1, 64 * 2**20)
        self._lazy_names = mmap.mmap(-1, 64 * 1024)
        self._publish()

    def refusal(self) -> str:
        """Call this when the fork has stopped. It is empty if somebody else has stopped it."""
        return self._read().refusal if self._lesson[0] == _REFUSED else ""

    def finish(self) -> Lesson:
        """Call this once the server is up."""
        self._lesson[0], lesson = _UP, self._read()
        noted = self._lazy_names[:].rpartition(b"\n")[0].rpartition(b"\t")[2].decode().split()
        lesson.extras += [it for it in noted if self._code.is_library(top_of(it))]
        if lesson.is_blocked:
            lesson.extras = list(filter(is_standard, lesson.extras))
        return lesson

    def _read(self) -> Lesson:
        return _decode(self._lesson[5 : 5 + int.from_bytes(self._lesson[1:5])])

    def _publish(self, refusal: str = "") -> None:
        if self._pending and not refusal:
            refusal = f"the server no longer imports {module_of(self._pending[0].step.name)} there"
        early, is_blocked = self._watcher.too_early, bool(self.obstacle)
        lesson = Lesson(tuple(self.steps), self._extras, early, sendable(refusal), is_blocked)
        data = msgspec.msgpack.encode(lesson)
        self._lesson[1 : 5 + len(data)] = len(data).to_bytes(4) + data

    def _refuse(self, cause: str) -> NoReturn:
        """An exit would look like the server's own failure, so it stops until it is killed."""
        self._publish(cause)
        self._lesson[0] = _REFUSED
        while True:
            os.kill(os.getpid(), signal.SIGSTOP)

    def _reach(self, each: str) -> BaseException | None:
        if self._lesson[0] == _UP:
            return None
        error = super()._reach(each)
        self._publish()
        return error

    def _take_new_step(self, each: str) -> Taken:
        taken = super()._take_new_step(each)
        loaded = taken.modules - {"__mp_main__"}  # multiprocessing's name for the program.
        own = [it for it in loaded if any(map(self._code.owns, places_of(it)))]
        if own and self._watcher.too_early is None:
            cause = sendable(f"loads the server's own module {min(own)}")
            self._watcher.too_early = TooEarly(each, cause)
        return taken

    def _watch_lazy_imports(self) -> LazyImports:
        return _SharedLazyImports(self._code, self._lazy_names)


class _SharedLazyImports(LazyImports):
    """It writes a line for each name, and a tab where those before are to be forgotten."""

    def __init__(self, code: ServerCode, shared: mmap.mmap) -> None:
        self._code = code
        self._shared = shared
        super().__init__(code.home)

    def _is_own(self, file: str) -> bool:
        return self._code.owns(file)

    def _note(self, name: str) -> None:
        with contextlib.suppress(ValueError):  # It is full.
            self._shared.write(f"{name}\n".encode())

    def _forget(self) -> None:
        self._note("\t")
