"""Tells which files of an idle folder anybody has opened, changed or removed, without a stat.

Linux's inotify queues each event before the call that caused it returns, so the answer is exact at
the moment that it is asked for. Wherever it cannot be had, the answer is that any file may have.
"""

from __future__ import annotations

import contextlib
import os
import struct
import sys
from collections.abc import Collection
from typing import Any

# IN_MODIFY up to IN_DELETE, but for IN_CLOSE_NOWRITE. An open counts, since a write to a mapping
# has no event of its own.
_EVENTS = 0x3EE
_IN_OPEN, _IN_ONLYDIR, _IN_DONT_FOLLOW, _IN_ISDIR = 0x20, 0x1000000, 0x2000000, 0x40000000
_EVENT = struct.Struct("iIII")
_MOST_SUSPECTS = 2000


class Tripwire:
    def __init__(self, owner: Tripwires) -> None:
        self.owner = owner
        # These are relative paths, and a folder's ends in a slash. None stands for all of them.
        self.suspects: set[str] | None = set()
        self.watches: list[int] = []


class Tripwires:
    """They share one descriptor, which is opened when the first is laid."""

    def __init__(self) -> None:
        self._libc: Any = None
        self._fd = -1
        self._most_watches = 0
        self._watches: dict[int, tuple[Tripwire, str]] = {}

    def lay(self, root: str, folders: Collection[str]) -> Tripwire | None:
        """`folders` are the prefixes of all those in `root`, with an empty one for itself."""
        if not self._open() or len(self._watches) + len(folders) > self._most_watches:
            return None
        self._read()  # What the last wires left in the queue must not fill it.
        wire, mask = Tripwire(self), _EVENTS | _IN_ONLYDIR | _IN_DONT_FOLLOW
        for prefix in folders:
            path = os.fsencode(f"{root}/{prefix}".removesuffix("/"))
            watch = self._libc.inotify_add_watch(self._fd, path, mask)
            if watch < 0 or watch in self._watches:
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
            self._libc.inotify_rm_watch(self._fd, watch)
        return wire.suspects

    def _open(self) -> bool:
        if self._fd < 0 and sys.platform == "linux":
            with contextlib.suppress(ImportError, AttributeError, OSError, ValueError):
                import ctypes  # Only a large bundle pays for it.

                with open("/proc/sys/fs/inotify/max_user_watches") as limit:
                    self._most_watches = int(limit.read()) // 4  # The user's editor needs some too.
                self._libc = ctypes.CDLL(None)
                self._fd = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        return self._fd >= 0

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._fd, 65536):
                at = 0
                while at < len(data):
                    watch, mask, _, size = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + size
                    self._note(watch, mask, os.fsdecode(data[at - size : at].rstrip(b"\0")))

    def _note(self, watch: int, mask: int, name: str) -> None:
        if watch < 0:  # The queue has overflowed.
            for wire, _ in self._watches.values():
                wire.suspects = None
        elif watch in self._watches and mask != _IN_OPEN | _IN_ISDIR:
            wire, prefix = self._watches[watch]
            if wire.suspects is None or len(wire.suspects) > _MOST_SUSPECTS or not prefix + name:
                wire.suspects = None
            else:
                wire.suspects.add(prefix + name + ("/" if name and mask & _IN_ISDIR else ""))
