"""Folders that are made ahead of a deploy, so that it writes what changed and not all there is.

Each equals some live files. It is known by the name of the plugin whose part of the generation
those are, and the name is empty for the whole generation.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Mapping

from ...protocol.bundle.listing import Files
from ...protocol.errors import StorageFailedError
from .folders import Fetch, Folder
from .tripwires import Tripwires

# If old workers are slow to leave their folder, the next spare has to be written from nothing. So a
# large folder that is left over is kept in reserve, or each swap would write one and delete one.
_KINDS = ("spare", "reserve")


class SpareFolders:
    def __init__(self, root: str) -> None:
        self._root = root
        self._tripwires = Tripwires()
        self._spares: dict[tuple[str, str], Folder] = {}  # By name and kind.

    def has_room(self, name: str, with_reserve: bool) -> bool:
        return len(self._keys(name)) < (len(_KINDS) if with_reserve else 1)

    def take(self, name: str, path: str) -> Folder:
        """A folder at `path`, in which a `sync` leaves no file unchecked. It may be empty."""
        for spare in map(self._spares.pop, self._keys(name)):
            try:
                spare.move(path)
            except FileNotFoundError:
                spare.remove()
            else:
                spare.forget_changed()
                return spare
        return Folder(path)

    def recycle(self, name: str, folder: Folder) -> list[str]:
        """Make a spare from a folder that workers have left. Returns what they wrote in it."""
        key = next((name, kind) for kind in _KINDS if (name, kind) not in self._spares)
        try:
            folder.move(self._path(*key))
            written = folder.clean(self._tripwires)
        except OSError:
            written = list(folder.written_by_plugins())
            folder.remove()
        else:
            self._spares[key] = folder
        return written

    def keep_only(self, names: Container[str]) -> None:
        for key in [key for key in self._spares if key[0] not in names]:
            self._spares.pop(key).remove()

    def refill(self, wanted: Mapping[str, Files], fetch: Fetch) -> None:
        for name, files in wanted.items():
            for key in self._keys(name) or [(name, _KINDS[0])]:
                # A deploy can do without a spare, and pruning may yet make room.
                with contextlib.suppress(OSError, StorageFailedError):
                    self._fill(key, files, fetch)

    def _fill(self, key: tuple[str, str], files: Files, fetch: Fetch) -> None:
        old = self._spares.pop(key, None)
        folder = old or Folder(self._path(*key))
        try:
            folder.sync(files, fetch)
            if old is None:
                folder.clean(self._tripwires)
        except BaseException:
            folder.remove()
            raise
        self._spares[key] = folder

    def _keys(self, name: str) -> list[tuple[str, str]]:
        return [(name, kind) for kind in _KINDS if (name, kind) in self._spares]

    def _path(self, name: str, kind: str) -> str:
        return f"{self._root}/.{kind}" + (f".{name}" if name else "")
