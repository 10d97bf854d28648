"""A folder that workers run from. It is only a cache of the journal, and is never synced.

A folder is brought from one list of files to another by writing just the difference.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator

from ...protocol.bundle.listing import File, Files, changes
from ...protocol.bundle.tree import Signature, signature
from .tripwires import Tripwire, Tripwires

# This gives each path with the bytes of a small file, or with where to copy a large one from.
Fetch = Callable[[Files], Iterable[tuple[str, bytes | str]]]

_MOST_WRITTEN = 1000  # The look for what plugins have written ends when it has found so many.
MANY_FILES = 200  # To stat or to write fewer files is too quick to be worth any saving.
_MOST_SUSPECT_FOLDERS = 32


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path
        self._files: Files = {}
        self._written: dict[str, Signature] = {}
        self._due: set[str] = set()  # Those of the files that are not written.
        self._wire: Tripwire | None = None
        self._wired_inode = 0

    def move(self, path: str) -> None:
        os.rename(self.path, path)
        self.path = path

    def remove(self) -> None:
        self._lift_wire()
        shutil.rmtree(self.path, ignore_errors=True)

    def sync(self, files: Files, fetch: Fetch) -> None:
        written, removed = changes(self._files, files)
        if not self._written:
            os.makedirs(self.path, exist_ok=True)
        for path in (*written, *removed):
            self._forget(path)  # Some process may have the old one mapped, so none is overwritten.
        for path in removed:
            self._due.remove(path)
            self._prune_parents(path)
        self._files = files
        for path, content in fetch({path: files[path] for path in sorted(self._due)}):
            self._write(path, files[path], content)
        self._due = set()  # An emptied set would keep its size.

    def changed(self, among: Collection[str] | None = None) -> list[str]:
        """The files that somebody has changed or deleted."""
        written = self._written if among is None else {it: self._written[it] for it in among}
        try:
            fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)  # Spares each stat the walk.
        except OSError:
            return list(self._written)
        found = []
        try:
            for path, was in written.items():
                try:
                    if signature(os.lstat(path, dir_fd=fd)) != was:
                        found.append(path)
                except OSError:
                    found.append(path)
        finally:
            os.close(fd)
        return found

    def forget_changed(self) -> None:
        """Have the next `sync` write them again."""
        for path in self.changed(self._lift_wire()):
            self._forget(path)

    def written_by_plugins(self) -> Iterator[str]:
        made = (path for path in self._walk([]) if "__pycache__/" not in path)
        changed = (path for path in self.changed() if self._differs(path))
        return itertools.islice(itertools.chain(made, changed), _MOST_WRITTEN)

    def clean(self, tripwires: Tripwires) -> list[str]:
        """Undo what plugins wrote here, before others get this folder. Returns those files.

        The next `forget_changed` looks only at what has been touched since.
        """
        self._lift_wire()
        folders: list[str] = []
        foreign = list(self._walk(folders))
        for path in foreign:
            os.unlink(f"{self.path}/{path}")
        for prefix in reversed(folders[1:]):
            with contextlib.suppress(OSError):
                os.rmdir(f"{self.path}/{prefix}")  # This succeeds only if it is empty.
                folders.remove(prefix)
        # The wire comes before the look, so that no change falls between the two.
        if len(self._written) >= MANY_FILES:
            self._wired_inode = os.lstat(self.path).st_ino
            self._wire = tripwires.lay(self.path, folders)
        changed = self.changed()
        lost = [path for path in foreign if "__pycache__/" not in path]
        lost += filter(self._differs, changed)
        for path in changed:
            self._forget(path)
        return lost[:_MOST_WRITTEN]

    def _lift_wire(self) -> list[str] | None:
        """End the tripwire. Returns the files that may have changed under it, or None for all."""
        wire, self._wire = self._wire, None
        if wire is None or (suspects := wire.owner.lift(wire)) is None:
            return None
        folders = tuple(path for path in suspects if path.endswith("/"))
        if len(folders) > _MOST_SUSPECT_FOLDERS:
            return None
        below = [path for path in self._written if path.startswith(folders)] if folders else []
        with contextlib.suppress(OSError):
            if os.lstat(self.path).st_ino == self._wired_inode:
                return [*filter(self._written.__contains__, suspects), *below]
        return None

    def _walk(self, folders: list[str]) -> Iterator[str]:
        """The files and links that are no part of the list. It fills in `folders`, top down."""
        folders.append("")
        for prefix in folders:
            with contextlib.suppress(OSError), os.scandir(f"{self.path}/{prefix}") as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(f"{prefix}{entry.name}/")
                    elif prefix + entry.name not in self._written:
                        yield prefix + entry.name

    def _differs(self, path: str) -> bool:
        """A file that is gone, or only has another mode or link, has nothing in it to be lost."""
        with contextlib.suppress(OSError):
            return signature(os.lstat(f"{self.path}/{path}"))[1:] != self._written[path][1:]
        return False

    def _write(self, path: str, file: File, content: bytes | str) -> None:
        target = f"{self.path}/{path}"
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o755 if file.executable else 0o644
        try:
            fd = os.open(target, flags, mode)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            fd = os.open(target, flags, mode)
        try:
            if isinstance(content, str):
                shutil.copyfile(content, target)
            else:
                rest = memoryview(content)
                while rest:
                    rest = rest[os.write(fd, rest) :]
            self._written[path] = signature(os.fstat(fd))
        finally:
            os.close(fd)
        self._due.remove(path)

    def _forget(self, path: str) -> None:
        self._due.add(path)
        if self._written.pop(path, None) is not None:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                os.unlink(f"{self.path}/{path}")

    def _prune_parents(self, path: str) -> None:
        with contextlib.suppress(OSError):
            while path := os.path.dirname(path):
                os.rmdir(f"{self.path}/{path}")
