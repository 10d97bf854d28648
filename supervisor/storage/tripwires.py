"""Tells which files of an idle folder anybody has opened, changed or removed, without a stat.

The answer is exact at the moment that it is asked for. Wherever inotify cannot be had, the answer
is that any file may have.
"""

from __future__ import annotations

from collections.abc import Collection

from ..system import inotify

# An open counts, since a write to a mapping has no event of its own.
_EVENTS = inotify.CHANGES | inotify.OPEN | inotify.DONT_FOLLOW
_MOST_SUSPECTS = 2000


class Tripwire:
    def __init__(self, owner: Tripwires) -> None:
        self.owner = owner
        # These are relative paths, and a folder's ends in a slash. None stands for all of them.
        self.suspects: set[str] | None = set()
        self.watches: list[int] = []


class Tripwires:
    def __init__(self) -> None:
        self._inotify = inotify.Inotify()
        self._watches: dict[int, tuple[Tripwire, str]] = {}

    def lay(self, root: str, folders: Collection[str]) -> Tripwire | None:
        """`folders` are the prefixes of all those in `root`, with an empty one for itself."""
        if len(self._watches) + len(folders) > self._inotify.room():
            return None
        self._read()  # What the last wires left in the queue must not fill it.
        wire = Tripwire(self)
        for prefix in folders:
            watch = self._inotify.add(f"{root}/{prefix}".removesuffix("/"), _EVENTS)
            if watch is None or watch in self._watches:
                self.lift(wire)
                return None
            wire.watches.append(watch)
            self._watches[watch] = (wire, prefix)
        return wire

    def lift(self, wire: Tripwire) -> set[str] | None:
        """End a wire, and give its suspects."""
        self._read()
        for watch in wire.watches:
            del self._watches[watch]
            self._inotify.remove(watch)
        return wire.suspects

    def _read(self) -> None:
        for watch, mask, name in self._inotify.read():
            if watch == inotify.OVERFLOW:
                for wire, _ in self._watches.values():
                    wire.suspects = None
            elif watch in self._watches and mask != inotify.OPEN | inotify.IS_FOLDER:
                wire, prefix = self._watches[watch]
                path = prefix + name
                if wire.suspects is None or len(wire.suspects) > _MOST_SUSPECTS or not path:
                    wire.suspects = None
                else:
                    wire.suspects.add(path)
