"""Notes each library file as it was when this process loaded it, so that a change is noticed.

A spare looks for changes itself before it is used. For a worker the supervisor does, at a deploy,
so it is told of each file.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from ..protocol import messages
from ..protocol.files import Marks, changed_files, mark_of

_STANDARD = f"{os.path.dirname(os.__file__)}/"
_WORKERS_OWN = ("genswap", "msgpack", "msgspec", "setproctitle", "zmq")


class LibraryFiles:
    """An import finder that leaves the finding to those behind it."""

    def __init__(self) -> None:
        self._marks: Marks = {}
        # An installer touches the folder that it installs into, whatever else it does.
        folders = [os.fsencode(place) for place in sys.path if place.endswith("-packages")]
        self._folders = {folder: mark_of(folder) for folder in folders}
        self._finding: set[tuple[int, str]] = set()
        self._send: Callable[[messages.LibrariesLoaded], None] | None = None
        self._sender_pid = 0
        sys.meta_path.insert(0, self)

    def have_changed(self) -> bool:
        return bool(changed_files(self._folders | self._marks))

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
        file = os.fsencode(os.path.abspath(origin))
        if file in self._marks or (mark := mark_of(file)) is None:
            return
        self._marks[file] = mark
        if spec.cached:
            _forget_stale_bytecode(spec.cached, mark.modified_ns)
        if self._send is not None and os.getpid() == self._sender_pid:  # A fork has no link.
            self._send(messages.LibrariesLoaded({file: mark}))


def _forget_stale_bytecode(cached: str, edited_ns: int) -> None:
    """Python would trust it after an edit of the same size within the same second."""
    with contextlib.suppress(OSError):
        if 0 < edited_ns - os.stat(cached).st_mtime_ns < 10**9:
            os.unlink(cached)
