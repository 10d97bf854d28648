"""A folder that workers run from. It is only a cache of the journal, and is never synced.

A folder is brought from one generation to another by writing just the difference. So a spare one,
kept equal to the live generation, makes a deploy cost what changed and not what there is.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator

from ...protocol.bundle.tree import File, Files, Signature, signature

# This gives each path with the bytes of a small file, or with where to copy a large one from.
Fetch = Callable[[Files], Iterable[tuple[str, bytes | str]]]


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path
        self._files: Files = {}
        self._written: dict[str, Signature] = {}
        os.makedirs(path, exist_ok=True)

    def move(self, path: str) -> None:
        os.rename(self.path, path)
        self.path = path

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def sync(self, files: Files, fetch: Fetch) -> None:
        have = self._files
        new = {
            path: file
            for path, file in files.items()
            if (was := have.get(path)) is not file and was != file
        }
        gone = [path for path in have if path not in files]
        for path in gone:
            self._unlink(path)
            self._prune_parents(path)
        for path, content in fetch(new):
            if path in have:
                self._unlink(path)  # Some process may have the old one mapped.
            self._write(path, new[path], content)

    def changed(self) -> list[str]:
        """The files that somebody has changed or deleted."""
        found = []
        for path, written in self._written.items():
            try:
                if signature(os.lstat(f"{self.path}/{path}")) != written:
                    found.append(path)
            except OSError:
                found.append(path)
        return found

    def forget_changed(self) -> None:
        """Have the next `sync` write them again."""
        for path in self.changed():
            self._unlink(path)

    def foreign(self) -> Iterator[str]:
        """The files and links that are no part of the generation."""
        folders = [""]
        for prefix in folders:
            with contextlib.suppress(OSError), os.scandir(f"{self.path}/{prefix}") as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(f"{prefix}{entry.name}/")
                    elif prefix + entry.name not in self._files:
                        yield prefix + entry.name

    def written_by_plugins(self) -> Iterator[str]:
        made = (path for path in self.foreign() if "__pycache__/" not in path)
        changed = (path for path in self.changed() if self._differs(path))
        return itertools.chain(made, changed)

    def remove_foreign(self) -> None:
        """Delete what a plugin left here, before another generation gets this folder."""
        for path in list(self.foreign()):
            os.unlink(f"{self.path}/{path}")
        for folder, _, _ in list(os.walk(self.path, topdown=False))[:-1]:
            with contextlib.suppress(OSError):
                os.rmdir(folder)  # This succeeds only if it is empty.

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
        self._files[path] = file

    def _unlink(self, path: str) -> None:
        del self._files[path], self._written[path]
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(f"{self.path}/{path}")

    def _prune_parents(self, path: str) -> None:
        with contextlib.suppress(OSError):
            while path := os.path.dirname(path):
                os.rmdir(f"{self.path}/{path}")
