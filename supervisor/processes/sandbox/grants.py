"""Turns the paths that a plugin may use into grants, none of which reaches the supervisor's own."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence

from ....protocol.bundle.config import Sandbox
from ...model.launch import Grant
from . import installations
from .installations import Needs, is_within

_MOST_ENTRIES = 2000


class UnfitError(Exception):
    """A sandbox cannot be made as its table says. The remedy is followed by the table's place."""

    def __init__(self, cause: str, remedy: str) -> None:
        self.cause, self.remedy = cause, remedy


class Granter:
    def __init__(self, private: Sequence[str], data: str) -> None:
        """No table opens the `private` paths, but for a plugin's folder below `data`."""
        self._private = [os.path.realpath(each) for each in private]
        self._data = data

    def grants(self, needs: Iterable[tuple[str, str]]) -> Iterator[Grant]:
        """What is absent is left out."""
        for path, access in needs:
            with contextlib.suppress(OSError):
                yield from self._around_private(os.path.realpath(path), access)

    def named_in(self, table: Sandbox, own_folders: Sequence[str]) -> Needs:
        """The table's paths. Raises `UnfitError`."""
        writable = [*own_folders, *(os.path.realpath(_absolute(it)) for it in table.write)]
        for key in ("read", "write", "run"):
            for given in getattr(table, key):
                is_name = key == "run" and "/" not in given
                path = (is_name and shutil.which(given)) or _absolute(given)
                self._check(f"`{key}` has {given!r}", path, key == "write", writable)
                yield path, key
                if key == "run":
                    yield from installations.of_program(path, is_allowed=True)

    def _check(self, has: str, path: str, is_written: bool, writable: Sequence[str]) -> None:
        if not os.path.exists(path):
            raise UnfitError(f"{has}, which does not exist", "Create it, or take it out of")
        real = os.path.realpath(path)
        for private in self._private:
            is_shared_data = real != self._data and is_within(real, self._data)
            if is_within(real, private) and not is_shared_data:
                raise UnfitError(f"{has}, which is the supervisor's own", "Take it out of")
            if is_written and is_within(private, real):
                cause = f"{has}, which holds the supervisor's own {private}"
                raise UnfitError(cause, "Keep that elsewhere, or name a smaller folder in")
        # The plugin itself may have put a link there, to have its next sandbox lead elsewhere.
        for folder in writable:
            if _passes_through(path, folder) and not is_within(real, folder):
                cause = f"{has}, which a link in {folder} leads out of what the plugin may write"
                raise UnfitError(cause, "Remove that link, or name its target in")

    def _around_private(self, path: str, access: str) -> Iterator[Grant]:
        """Landlock makes no exceptions. So a folder that needs one is granted entry by entry."""
        inode = os.stat(path).st_ino
        if path in self._private:
            return
        if not any(is_within(each, path) for each in self._private):
            yield Grant(path, access, inode)
            return
        yield Grant(path, "list", inode)
        if len(names := sorted(os.listdir(path))) > _MOST_ENTRIES:
            cause = f"it may read {path}, which holds the supervisor's files and 2,000 others"
            raise UnfitError(cause, "Name a smaller folder in")
        for entry in (os.path.join(path, name) for name in names):
            with contextlib.suppress(OSError):
                yield from () if os.path.islink(entry) else self._around_private(entry, access)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _passes_through(path: str, folder: str) -> bool:
    while path != "/":
        if is_within(os.path.realpath(path := os.path.dirname(path)), folder):
            return True
    return False
