"""What is on disk under a watched path, and whether that may have changed since the last look.

Each call asks, so the answer must be exact and cheap. On Linux it is one read of inotify, and a
stat of each link. A folder that inotify cannot watch is simply listed again each time.
"""

from __future__ import annotations

import errno
import hashlib
import os
import stat
import time
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from msgspec import Struct

from ...protocol.bundle.patterns import Matches
from ...protocol.bundle.tree import Signature, is_marked, is_settled, signature
from ...supervisor.system import inotify

MOST_ENTRIES = 200_000
_LARGEST_READ = 8 * 1024 * 1024  # A larger file counts as changed whenever it has been written.
_UNKNOWN = object()  # No mark equals this one.


class File(NamedTuple):
    digest: str
    signature: Signature  # This differs after any write, even one that changes nothing.

    @property
    def modified_ns(self) -> int:
        return self.signature[1]


Files = dict[str, File]  # By the path from the working directory.


class Rules(Protocol):
    """Which files below a folder do not count."""

    file_name: str  # Files of this name hold the rules.

    def outer_files(self, folder: str) -> list[str]:
        """Those that lie outside the folder, whether they exist or not."""

    def read(self, folder: str) -> Matches: ...


class _Folder(Struct):
    """One folder as it was listed."""

    identity: object
    watch: int | None = None
    files: Files = {}
    unsettled: set[str] = set()  # These were so new that a second write might not have shown.
    folders: dict[str, object] = {}  # Their identities, by their paths from the root.
    # No watch of this folder tells of a change behind a link, so each is looked at every time.
    links: dict[str, object] = {}
    rules: str | None = None  # The digest of its file of rules.


class WatchedPath:
    """A folder or a file, which need not exist. Only one thread at a time may use this."""

    def __init__(self, path: str, rules: Rules) -> None:
        self.path = os.path.abspath(path)
        self.problem: str | None = None  # Why its changes go unseen.
        self._name = os.path.relpath(path)
        self._real = ""  # Its real path, with a slash.
        self._rules = rules
        self._rules_seen: object = None
        self._ignores: Matches = bool
        self._inotify = inotify.Inotify()
        self._folders: dict[str, _Folder] = {}  # By prefix, which is empty for the root.
        self._watches: dict[int, list[str]] = {}
        self._marks: dict[str, tuple[object, str]] = {self.path: (_UNKNOWN, "")}
        self._suspects: set[str] = set()
        self._files: Files = {}

    def may_have_changed(self, heard: Iterable[str] = ()) -> bool:
        """`heard` are paths from a watcher, which may poll and so see what inotify cannot."""
        for path in heard:
            name = os.path.basename(path)
            if (prefix := path.removeprefix(self._real).removesuffix(name)) in self._folders:
                self._suspect(prefix, name)
        for watch, _, name in self._inotify.read():
            if watch == inotify.OVERFLOW:
                self._suspects.update(self._folders)
            for prefix in self._watches.get(watch, ()):
                self._suspect(prefix, name)
        for path, (mark, prefix) in self._marks.items():
            if _mark(_status(path)) != mark:
                self._suspects.add(prefix)
        return bool(self._suspects)

    def look(self) -> Files:
        """This reads what `may_have_changed` has found suspect, and nothing else."""
        if not self._suspects:
            return self._files
        suspects, self._suspects, self.problem = self._suspects, set(), None
        outer = {path: _status(path) for path in self._rules.outer_files(self.path)}
        status, self._real = _status(self.path), f"{os.path.realpath(self.path)}/"
        if status is not None and stat.S_ISDIR(status.st_mode):
            rules = [_read(path, each).digest for path, each in outer.items() if each]
            self._look_below(_mark(status), suspects, rules)
        else:
            self._folders = {}
            self._files = {self._name: _read(self.path, status)} if status else {}
        roots = {**outer, self.path: status}
        self._marks = {path: (_lasting_mark(each), "") for path, each in roots.items()}
        self._keep_watch()
        return self._files

    def _suspect(self, prefix: str, name: str) -> None:
        if prefix not in self._suspects and (
            name in ("", self._rules.file_name) or not self._ignores(prefix + name)
        ):
            self._suspects.add(prefix)

    def _look_below(self, identity: object, suspects: set[str], outer_rules: list[str]) -> None:
        def rules_found() -> object:
            inner = {prefix: each.rules for prefix, each in self._folders.items() if each.rules}
            return identity, outer_rules, inner

        if self._folders:
            self._walk(identity, suspects, judges_again=False)
        if not self._folders or rules_found() != self._rules_seen:
            self._ignores = self._rules.read(self.path)
            self._walk(identity, set(self._folders), judges_again=True)
            self._rules_seen = rules_found()
        self._files = {}
        for folder in self._folders.values():
            self._files |= folder.files

    def _walk(self, identity: object, suspects: set[str], judges_again: bool) -> None:
        before, self._folders = self._folders, {}
        waiting: list[tuple[str, tuple[object, ...]]] = [("", (identity,))]
        room = MOST_ENTRIES
        while waiting and room > 0:
            prefix, line = waiting.pop()
            folder = before.get(prefix) or _Folder(None)
            if prefix in suspects or folder.identity != line[-1]:
                folder = self._list(prefix, _Folder(line[-1]), folder, judges_again)
            self._folders[prefix] = folder
            room -= 1 + len(folder.files)
            # A link to a folder above would lead round in a circle.
            waiting += [(at, (*line, it)) for at, it in folder.folders.items() if it not in line]
        if waiting:
            self.problem = f"{self._name} holds more than {MOST_ENTRIES:,} files and folders"

    def _list(self, prefix: str, folder: _Folder, old: _Folder, judges_again: bool) -> _Folder:
        place = f"{self.path}/{prefix}"
        if len(self._folders) < self._inotify.room():  # This comes first, so nothing is missed.
            folder.watch = self._inotify.add(place, inotify.CHANGES)
        try:
            entries = list(os.scandir(place))
        except OSError:
            return folder  # It has gone or is closed to us, and its parent tells when that changes.
        if prefix and is_marked([entry.name for entry in entries]):
            return folder
        shown = os.path.normpath(f"{self._name}/{prefix}") + "/"
        shown = shown.removeprefix("./")
        for entry in entries:
            path, status = shown + entry.name, _status(entry.path)
            is_folder = status is not None and stat.S_ISDIR(status.st_mode)
            relative = prefix + entry.name + "/" * is_folder
            holds_rules = entry.name == self._rules.file_name
            counted = relative in old.folders if is_folder else path in old.files
            counts = (counted and not judges_again) or not self._ignores(relative)
            if entry.is_symlink() and (counts or holds_rules):
                folder.links[entry.path] = _lasting_mark(status)
            if holds_rules and status is not None:
                folder.rules = _read(entry.path, status).digest
            if counts and is_folder:
                folder.folders[relative] = _mark(status)
            elif counts and status is not None:
                file = old.files.get(path)
                if file is None or file.signature != signature(status) or path in old.unsettled:
                    if not is_settled(status, time.time_ns()):
                        folder.unsettled.add(path)
                    file = _read(entry.path, status)
                folder.files[path] = file
        return folder

    def _keep_watch(self) -> None:
        before, self._watches = self._watches, {}
        for prefix, folder in self._folders.items():
            self._marks |= {path: (mark, prefix) for path, mark in folder.links.items()}
            if folder.watch is None:
                self._suspects.add(prefix)
            else:
                self._watches.setdefault(folder.watch, []).append(prefix)
        for watch in before.keys() - self._watches.keys():
            self._inotify.remove(watch)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def _mark(status: os.stat_result | None) -> object:
    """What differs once a path leads to another folder, or to a file that has been written."""
    if status is None:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISDIR(status.st_mode) else signature(status)


def _lasting_mark(status: os.stat_result | None) -> object:
    if status and stat.S_ISREG(status.st_mode) and not is_settled(status, time.time_ns()):
        return _UNKNOWN
    return _mark(status)


def _read(path: str, status: os.stat_result) -> File:
    digest = "no plain file"  # Reading a pipe would block, and take what is meant for the server.
    if stat.S_ISREG(status.st_mode):
        digest = str(signature(status))
        if status.st_size <= _LARGEST_READ:
            try:
                with open(path, "rb", buffering=0) as file:
                    digest = hashlib.sha256(file.readall()).hexdigest()
            except OSError as error:
                digest = errno.errorcode.get(error.errno or 0, "")
    return File(digest + "*" * bool(status.st_mode & stat.S_IXUSR), signature(status))
