"""Tells when the machine has run out of something, so that no plugin or bundle gets the blame.

The evidence is text, since it often comes from a process that has died: a worker, ZeroMQ or uv.
"""

from __future__ import annotations

from typing import NamedTuple


class Shortage(NamedTuple):
    cause: str
    remedy: str


PROCESSES = Shortage(
    "no process or thread could be started",
    "Raise the limit on processes, which counts threads too (`ulimit -u`, systemd's `TasksMax`, "
    "a container's limit on pids), or run fewer plugins.",
)
DESCRIPTORS = Shortage(
    "the limit on open files has been reached",
    "Raise the limit on file descriptors (`ulimit -n`, systemd's `LimitNOFILE`), or use fewer "
    "plugins and clients.",
)
MEMORY = Shortage(
    "there is not enough memory",
    "Free some memory, or raise its limit (`ulimit -v`, systemd's `MemoryMax`, a container's).",
)
SPACE = Shortage("the disk is full", "Free some space on the disk, or raise its quota.")

_SIGNS = {
    "can't start new thread": PROCESSES,
    "Resource temporarily unavailable": PROCESSES,
    "Too many open files": DESCRIPTORS,
    "Cannot allocate memory": MEMORY,
    "MemoryError": MEMORY,
    "No space left on device": SPACE,
    "Disk quota exceeded": SPACE,
}


def shortage_in(text: str) -> Shortage | None:
    return next((shortage for sign, shortage in _SIGNS.items() if sign in text), None)
