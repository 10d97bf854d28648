"""Notes each library file as it was when this process loaded it, so that a change is noticed.

A spare looks for changes itself before it is used. For a worker the supervisor does, at a deploy,
so it is told of each file. In an environment that genswap built, a file that has been changed is
not loaded at all.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from ..protocol import messages
from ..protocol.built_environment import SEAL, has_digest, recorded_files
from ..protocol.files import Mark, Marks, changed_files, forget_bytecode, mark_of

_STANDARD = f"{os.path.dirname(os.__file__)}/"
_SECOND_NS = 10**9
_CLOCK_TICK_NS = 4 * 10**6  # The time of a file may lag behind the clock by this much.
_WORKERS_OWN = ("genswap", "msgpack", "msgspec", "setproctitle", "zmq")


class LibraryFiles:
    """An import finder that leaves the finding to those behind it."""

    def __init__(self) -> None:
        self._marks: Marks = {}
        # An installer touches the folder that it installs into, whatever else it does.
        folders = [os.fsencode(place) for place in sys.path if place.endswith("-packages")]
        self._folders = {folder: mark_of(folder) for folder in folders}
        self._places = tuple(f"{os.path.abspath(place)}/" for place in sys.path)
        self._began_ns = time.time_ns()
        seal = mark_of(os.fsencode(f"{sys.prefix}/{SEAL}"))
        self._built_ns = seal.modified_ns if seal else None
        self._digests: dict[str, str] = {}
        self._finding: set[tuple[int, str]] = set()
        self._send: Callable[[messages.LibrariesLoaded], None] | None = None
        self._sender_pid = 0
        sys.meta_path.insert(0, self)

    def have_changed(self) -> bool:
        self._began_ns = time.time_ns()
        changed = changed_files(self._folders | self._marks)
        for path in changed:
            forget_bytecode(os.fsdecode(path))
        return bool(changed)

    def report_to(self, send: Callable[[messages.LibrariesLoaded], None]) -> None:
        self._send, self._sender_pid = send, os.getpid()
        if self._marks:
            send(messages.LibrariesLoaded(dict(self._marks)))

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        search = (threading.get_ident(), name)
        # A finder behind us may ask all the others in turn, as we do.
        if search in self._finding or name.partition(".")[0] in _WORKERS_OWN:
            return None
        self._finding.add(search)
        try:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    self._note(spec)
                    return spec
        finally:
            self._finding.remove(search)
        return None

    def _note(self, spec: ModuleSpec) -> None:
        origin = getattr(spec.loader, "archive", spec.origin) if spec.has_location else None
        if not isinstance(origin, str) or (
            origin.startswith(_STANDARD) and "-packages/" not in origin
        ):
            return
        path = os.path.abspath(origin)
        file = os.fsencode(path)
        if (
            self._marks.get(file)
            or (mark := mark_of(file)) is None
            or self._is_generated(path, mark)
        ):
            return
        is_whole = self._is_as_built(path, mark)
        self._marks[file] = mark if is_whole else None
        if self._send is not None and os.getpid() == self._sender_pid:  # A fork has no link.
            self._send(messages.LibrariesLoaded({file: self._marks[file]}))
        if not is_whole:
            # This is no ImportError, which the library might catch and do without the file.
            raise RuntimeError(f"{path} is damaged. Deploy again to have its environment rebuilt")
        if spec.cached and (cached := mark_of(os.fsencode(spec.cached))):
            # An edit that nobody has seen may have come within a second of the last import.
            is_stale = 0 < mark.modified_ns - cached.modified_ns < _SECOND_NS
            if is_stale or self._is_newer_than_build(spec.cached, cached):
                forget_bytecode(path)

    def _is_generated(self, path: str, mark: Mark) -> bool:
        """Some libraries write a module only to import it, and each process writes it again."""
        recently = max(self._began_ns - _CLOCK_TICK_NS, time.time_ns() - 5 * _SECOND_NS)
        return mark.modified_ns >= recently and not path.startswith(self._places)

    def _is_newer_than_build(self, path: str, mark: Mark) -> bool:
        built_ns = self._built_ns
        return built_ns is not None and mark.modified_ns > built_ns and path.startswith(sys.prefix)

    def _is_as_built(self, path: str, mark: Mark) -> bool:
        if not self._is_newer_than_build(path, mark):
            return True
        self._digests = self._digests or dict(recorded_files(Path(sys.prefix)))
        return path not in self._digests or has_digest(path, self._digests[path])
