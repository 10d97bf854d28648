"""Notes each library file as it was when this process loaded it, so that a change is noticed.

A spare looks for changes itself before it is used. For a worker the supervisor does, at a deploy,
so it is told of each file. A file that an import looked for in vain is noted too, as absent. In an
environment that genswap built, a file that has been changed or removed fails the import.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType

from ...protocol import messages
from ...protocol.system.files import REFUSED, Mark, Marks, changed_files, forget_bytecode, mark_of
from .installed_files import InstalledFiles

STANDARD_FOLDER = os.path.dirname(os.__file__)
_STANDARD_ZIP = f"{os.path.dirname(STANDARD_FOLDER)}/python3{sys.version_info.minor}.zip"
_STANDARD = (f"{STANDARD_FOLDER}/", f"{_STANDARD_ZIP}/")
_SECOND_NS = 10**9
_CLOCK_TICK_NS = 4 * 10**6  # The time of a file may lag behind the clock by this much.
_WORKERS_OWN = ("genswap", "msgpack", "msgspec", "setproctitle", "zmq")
_ENDINGS = ("/__init__.py", EXTENSION_SUFFIXES[0], ".py")  # Python tries them in this order.
_UNKNOWN = Mark(0, 0, 0, 0, 1)  # No file has this one, so any counts as changed.
_MOST_MARKS = 20_000  # A tool may try to import any name that it is given.


class LibraryFiles:
    """An import finder that leaves the finding to those behind it."""

    def __init__(self, supervisor_began_ns: int, born_ns: int) -> None:
        self._supervisor_began_ns = supervisor_began_ns
        self._marks: Marks = {}
        self._data: Marks = {}
        # An installer touches the folder that it installs into, whatever else it does.
        folders = [os.fsencode(place) for place in sys.path if place.endswith("-packages")]
        self._folders = {folder: mark_of(folder) for folder in folders}
        # These say where editable packages are, so a spare always checks them. No worker is
        # replaced for their sake until it has loaded a library.
        path_files = [file for folder in folders for file in _path_files(folder)]
        self._path_files = {file: _mark_as_read(file, born_ns) for file in path_files}
        self._places = tuple(f"{os.path.abspath(place)}/" for place in sys.path)
        self._began_ns = time.time_ns()
        self._installed = InstalledFiles()
        self._finding: set[tuple[int, str]] = set()
        self._send: Callable[[messages.LibrariesLoaded], None] | None = None
        self._sender_pid = 0
        sys.meta_path.insert(0, self)

    def also_check(self, marks: Marks) -> None:
        """Add data files. Only a spare checks them, since no worker is replaced for their sake."""
        self._data = {path: mark for path, mark in marks.items() if path not in self._marks}

    def first_changed(self) -> bytes | None:
        self._began_ns = time.time_ns()
        changed = changed_files(self._marks | self._data | self._folders | self._path_files)
        for path in changed:
            forget_bytecode(os.fsdecode(path))
        return changed[0] if changed else None

    def first_installed(self) -> bytes | None:
        """As `first_changed`, but it looks no further unless something has been installed."""
        return self.first_changed() if changed_files(self._folders) else None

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
            spec = self._ask_the_others(name, path, target)
            if overlooked := self._note(name, path, spec):
                # Python remembers what each folder held, and a new process would not.
                for place in overlooked:
                    sys.path_importer_cache.pop(place, None)
                spec = self._ask_the_others(name, path, target)
                self._note(name, path, spec)
            return spec
        finally:
            self._finding.remove(search)

    def _ask_the_others(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None
    ) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                return spec
        return None

    def _note(self, name: str, places: Sequence[str] | None, spec: ModuleSpec | None) -> list[str]:
        """Returns the places where the search has passed over a file that is there."""
        is_file = spec is not None and spec.has_location
        origin = getattr(spec.loader, "archive", spec.origin) if spec and is_file else None
        overlooked = []
        # Looking for what might hide each submodule too would double the cost of every check.
        if (places is None or not is_file) and len(self._marks) < _MOST_MARKS:
            for place, path in self._tried_before(origin, name, places):
                if self._is_noted(file := os.fsencode(path)):
                    continue
                if mark_of(file) is not None:
                    overlooked.append(place)
                else:
                    self._refuse_if_damaged(path, None)
                    self._record({file: None})
        if spec is not None and isinstance(origin, str) and not is_standard_file(origin):
            self._note_file(os.path.abspath(origin), spec)
        return overlooked

    def _tried_before(
        self, origin: object, name: str, places: Iterable[str] | None
    ) -> Iterator[tuple[str, str]]:
        """Each place and file that Python would have preferred to `origin`, had it been there."""
        if name.partition(".")[0] in sys.stdlib_module_names:
            return
        for place in sys.path if places is None else places:
            for ending in _ENDINGS:
                path = f"{place}/{name.rpartition('.')[2]}{ending}"
                if path == origin:
                    return
                if path.startswith(self._places) and not is_standard_file(path):
                    yield place, path

    def _note_file(self, path: str, spec: ModuleSpec) -> None:
        file = os.fsencode(path)
        mark = None if self._is_noted(file) else mark_of(file)
        if mark is None or self._is_generated(path, mark):
            return
        self._refuse_if_damaged(path, mark)
        self._record({file: mark} | self._path_files)
        self._path_files = {}
        cached = mark_of(os.fsencode(spec.cached)) if spec.cached else None
        if cached and (
            self._may_be_stale(cached, mark) or self._installed.is_newer_than_build(path, cached)
        ):
            forget_bytecode(path)
            # A sandbox or a read-only disk keeps it from being removed.
            if type(spec.loader) is SourceFileLoader and os.path.exists(spec.cached or ""):
                spec.loader = _SourceOnlyLoader(spec.name, spec.loader.path)

    def _is_noted(self, file: bytes) -> bool:
        """A file that was refused must be refused again, so it does not count."""
        return file in self._marks and self._marks[file] is not REFUSED

    def _record(self, marks: Marks) -> None:
        self._marks |= marks
        if self._send is not None and os.getpid() == self._sender_pid:  # A fork has no link.
            self._send(messages.LibrariesLoaded(marks))

    def _refuse_if_damaged(self, path: str, mark: Mark | None) -> None:
        if self._installed.is_damaged(path, mark):
            self._record({os.fsencode(path): REFUSED})
            # This is no ImportError, which the library might catch and do without the file.
            what = f"{path} is damaged" if mark else f"{path} is missing, or its record is damaged"
            raise RuntimeError(f"{what}. Deploy again to have its environment rebuilt")

    def _may_be_stale(self, bytecode: Mark, source: Mark) -> bool:
        """Python misses an edit that leaves the size and the second of the source as they were."""
        if 0 < source.modified_ns - bytecode.modified_ns < _SECOND_NS:
            return True
        # An older ctime may come from unpacking an image, and a linked file's from an installer.
        since_ns = max(bytecode.changed_ns, self._supervisor_began_ns)
        return source.links == 1 and source.changed_ns > since_ns

    def _is_generated(self, path: str, mark: Mark) -> bool:
        """Some libraries write a module only to import it, and each process writes it again."""
        recently = max(self._began_ns - _CLOCK_TICK_NS, time.time_ns() - 5 * _SECOND_NS)
        return mark.modified_ns >= recently and not path.startswith(self._places)


class _SourceOnlyLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def is_standard_file(path: str) -> bool:
    return path.startswith(_STANDARD) and "-packages/" not in path


def _mark_as_read(path_file: bytes, born_ns: int) -> Mark | None:
    """Python read this file before we could look. If it has changed since, it may have been old."""
    mark = mark_of(path_file)
    return _UNKNOWN if mark and born_ns <= mark.changed_ns <= time.time_ns() else mark


def _path_files(folder: bytes) -> list[bytes]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [folder + b"/" + name for name in names if name.endswith(b".pth")]
