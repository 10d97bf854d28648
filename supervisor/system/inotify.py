"""Linux's inotify, read on demand.

The kernel queues each event before the call that caused it returns. So one read tells exactly what
has happened so far, which no watcher on a thread of its own can.
"""

from __future__ import annotations

import contextlib
import os
import struct
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

MODIFY, ATTRIB, CLOSE_WRITE, OPEN = 0x2, 0x4, 0x8, 0x20
MOVE, CREATE, DELETE = 0xC0, 0x100, 0x200
CHANGES = MODIFY | ATTRIB | CLOSE_WRITE | MOVE | CREATE | DELETE
DONT_FOLLOW, IS_FOLDER = 0x2000000, 0x40000000
OVERFLOW = -1  # An event with this watch says that others were lost.
_ONLY_FOLDER = 0x1000000
_HEADER = struct.Struct("iIII")


class Event(NamedTuple):
    watch: int
    mask: int
    name: str  # It is empty for the folder itself, and ends in a slash for a folder in that.


class Inotify:
    """Its descriptor is opened when it is first needed."""

    def __init__(self) -> None:
        self._libc: Any = None
        self._fd = -1
        self._most_watches = 0

    def room(self) -> int:
        """How many folders we may watch in all. It is 0 where there is no inotify."""
        if self._fd < 0 and sys.platform == "linux":
            with contextlib.suppress(ImportError, AttributeError, OSError, ValueError):
                import ctypes  # Only those who watch pay for it.

                with open("/proc/sys/fs/inotify/max_user_watches") as limit:
                    self._most_watches = int(limit.read()) // 4  # The user's editor needs some too.
                self._libc = ctypes.CDLL(None)
                self._fd = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        return self._most_watches if self._fd >= 0 else 0

    def add(self, folder: str, mask: int) -> int | None:
        """Ask for `room` first. A folder that is watched already gets the same number again."""
        watch: int = self._libc.inotify_add_watch(
            self._fd, os.fsencode(folder), mask | _ONLY_FOLDER
        )
        return watch if watch >= 0 else None

    def remove(self, watch: int) -> None:
        self._libc.inotify_rm_watch(self._fd, watch)

    def read(self) -> Iterator[Event]:
        with contextlib.suppress(BlockingIOError):
            while self._fd >= 0 and (data := os.read(self._fd, 65536)):
                at = 0
                while at < len(data):
                    watch, mask, _, size = _HEADER.unpack_from(data, at)
                    at += _HEADER.size + size
                    name = os.fsdecode(data[at - size : at].rstrip(b"\0"))
                    yield Event(watch, mask, f"{name}/" if name and mask & IS_FOLDER else name)
