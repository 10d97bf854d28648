"""Turns the paths that a plugin may use into grants, none of which reaches the supervisor's own."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence

from ....protocol.bundle.config import Sandbox
from ...model.launch import Confinement, Grant
from . import installations
from .installations import Needs, is_within

_MOST_ENTRIES = 2000
_MOST_STEPS = 4096  # Links may lead in a circle.


class UnfitError(Exception):
    """A sandbox cannot be made as its table says. The remedy is followed by the table's place."""

    def __init__(self, cause: str, remedy: str) -> None:
        self.cause, self.remedy = cause, remedy


class Granter:
    def __init__(self, state: str, private: Sequence[str], writable: Collection[str]) -> None:
        """No table opens the `state` folder or the `private` paths, but for a plugin's data.

        `writable` has the `write` of every sandbox, as it was written.
        """
        self._state = state
        self._private = [state, *map(os.path.realpath, private)]
        self._writable = writable
        self.followed: list[str] = []  # The paths of a table that it has resolved.

    def grants(self, needs: Iterable[tuple[str, str]]) -> Iterator[Grant]:
        for path, access in needs:
            with contextlib.suppress(OSError):
                yield from self._around_private(path, access)

    def public(self, needs: Needs) -> Needs:
        return (need for need in needs if not self._is_private(need[0]))

    def named_in(self, table: Sandbox) -> Needs:
        """The table's paths. Raises `UnfitError`."""
        for key in ("read", "write", "run"):
            for given in getattr(table, key):
                is_name = key == "run" and "/" not in given
                path = (is_name and shutil.which(given)) or _absolute(given)
                real = self._judge(f"`{key}` has {given!r}", path, key == "write")
                yield real, key
                if key == "run":
                    yield from self.public(installations.of_allowed(real))
                    yield from self.public(installations.of_program(path))

    def _is_private(self, path: str) -> bool:
        return any(is_within(path, each) for each in self._private)

    def _judge(self, has: str, path: str, is_written: bool) -> str:
        """The path with no links in it, if a table may name it. An error begins with `has`."""
        try:
            os.stat(path)
        except OSError as error:
            cause = f"{has}, and {path} cannot be found: {error.strerror}"
            raise UnfitError(cause, "Name something that exists, with no `*` or `$`, in") from None
        self.followed.append(path)
        real = self._resolve(has, path)
        if self._is_private(real) and not real.startswith(f"{self._state}/data/"):
            raise UnfitError(f"{has}, which is the supervisor's own", "Take it out of")
        if is_written and (held := [each for each in self._private if is_within(each, real)]):
            cause = f"{has}, which holds the supervisor's own {held[0]}"
            raise UnfitError(cause, "Keep that elsewhere, or name a smaller folder in")
        return real

    def _resolve(self, has: str, path: str) -> str:
        """As `realpath`, but it follows no link that a confined plugin could have made."""
        real, names = "/", path.split("/")[::-1]
        for _ in range(_MOST_STEPS):
            if not names:
                return real
            step = os.path.normpath(os.path.join(real, names.pop()))
            try:
                target = os.readlink(step)
            except OSError:
                real = step
                continue
            writable = (os.path.realpath(_absolute(each)) for each in self._writable)
            if any(is_within(real, each) for each in (self._state, *writable)):
                break
            real = "/" if os.path.isabs(target) else real
            names += target.split("/")[::-1]
        cause = f"{has}, which leads through {step}, a link that a plugin may have made"
        raise UnfitError(cause, "Remove that link, or name its target in")

    def _around_private(self, path: str, access: str) -> Iterator[Grant]:
        """Landlock makes no exceptions. So a folder that needs one is granted entry by entry."""
        if path in self._private:
            return
        if not any(is_within(each, path) for each in self._private):
            yield Grant(path, access)
            return
        yield Grant(path, "list")
        if len(names := sorted(os.listdir(path))) > _MOST_ENTRIES:
            cause = f"it may read {path}, which holds the supervisor's files and 2,000 others"
            raise UnfitError(cause, "Name a smaller folder in")
        for entry in (os.path.join(path, name) for name in names):
            with contextlib.suppress(OSError):
                if not os.path.islink(entry):
                    yield from self._around_private(entry, access)


def inode_of(path: str) -> int:
    try:
        return os.stat(path).st_ino
    except OSError:
        return 0


def first_replaced(confinement: Confinement) -> str | None:
    """A path that no longer leads to what its grant is for."""
    return next((path for path, inode in confinement.inodes if inode_of(path) != inode), None)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
