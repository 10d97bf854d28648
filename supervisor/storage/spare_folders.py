"""Folders that are made ahead of a deploy, so that it writes what changed and not all there is.

Each equals some live files. It is known by the name of the plugin whose part of the generation
those are, and the name is empty for the whole generation.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping

from ...protocol.bundle.listing import Files
from ...protocol.errors import StorageFailedError
from .folders import Fetch, Folder
from .tripwires import Tripwires


class SpareFolders:
    def __init__(self, root: str) -> None:
        self._root = root
        self._tripwires = Tripwires()
        self._spares: dict[str, Folder] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._spares

    def take(self, name: str, path: str) -> Folder:
        """A folder at `path`, in which a `sync` leaves no file unchecked. It may be empty."""
        if (spare := self._spares.pop(name, None)) is not None:
            try:
                spare.move(path)
            except FileNotFoundError:
                spare.remove()
            else:
                spare.forget_changed()
                return spare
        return Folder(path)

    def recycle(self, name: str, folder: Folder) -> list[str]:
        """Make the spare from a folder that workers have left. Returns what they wrote in it."""
        try:
            folder.move(self._path(name))
            written = folder.clean(self._tripwires)
        except OSError:
            written = list(folder.written_by_plugins())
            folder.remove()
        else:
            self._spares[name] = folder
        return written

    def keep_only(self, names: Iterable[str]) -> None:
        for name in self._spares.keys() - names:
            self._spares.pop(name).remove()

    def refill(self, wanted: Mapping[str, Files], fetch: Fetch) -> None:
        for name, files in wanted.items():
            # A deploy can do without a spare, and pruning may yet make room.
            with contextlib.suppress(OSError, StorageFailedError):
                self._fill(name, files, fetch)

    def _fill(self, name: str, files: Files, fetch: Fetch) -> None:
        old = self._spares.pop(name, None)
        folder = old or Folder(self._path(name))
        try:
            folder.sync(files, fetch)
            if old is None:
                folder.clean(self._tripwires)
        except BaseException:
            folder.remove()
            raise
        self._spares[name] = folder

    def _path(self, name: str) -> str:
        return f"{self._root}/.spare" + (f".{name}" if name else "")
