"""The budget of file descriptors, which the clients' connections and the child processes share.

ZeroMQ aborts the whole process if it has no descriptor with which to accept a local connection.
So the limit must never be reached, and whatever would come near it is refused first.
"""

from __future__ import annotations

import contextlib
import errno
import os
import resource
from collections.abc import Callable

PER_PROCESS = 4  # Its output, its black box and its two connections.
_WANTED = (65_536, 10_240)  # macOS may grant no more than the second.
_PASSING = 32  # For files that are being read, processes that are being started, and probes.
# Neither side may crowd out the other: a flood of clients leaves room for a swap or a restart, and
# a bundle that is too large leaves room for the client that deploys a smaller one.
_FOR_A_SWAP = 8 * PER_PROCESS
_FEWEST_CONNECTIONS = 6  # For each listener.
# ZeroMQ accepts first and tells us afterwards, but it stalls once we are this many events behind.
# A limit that cannot spare as much for each listener needs `relay.py`, which asks first.
_UNSEEN = 1024
_LEAST_WITHOUT_RELAY = 4096


class Descriptors:
    """A relay's thread uses this too. If two threads overdraw it, that is by one connection."""

    def __init__(self, listeners: int, on_refusal: Callable[[int], None]) -> None:
        """`on_refusal` gets the limit, for the first connection of each spell of refusals."""
        self.limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.needs_relay = self.limit < _LEAST_WITHOUT_RELAY
        self._per_connection = 3 if self.needs_relay else 1
        self._set_aside = _PASSING + (0 if self.needs_relay else listeners * _UNSEEN)
        self._on_refusal = on_refusal
        self._is_refusing = False
        self._processes: set[object] = set()
        self._listeners = listeners
        self._connections: dict[object, set[object]] = {}  # By listener.
        self.take_stock()

    def take_stock(self) -> None:
        """Count what the supervisor itself has open. No child but the warden may be running."""
        self._room = self.limit - len(os.listdir("/dev/fd")) - self._set_aside

    def take_for_process(self, process: object) -> None:
        if self._free() < PER_PROCESS:
            cause = f"Too many open files; the supervisor's limit is {self.limit:,}"
            raise OSError(errno.EMFILE, cause)
        self._processes.add(process)

    def take_for_connection(self, listener: object, connection: object) -> bool:
        admitted = self._connections.setdefault(listener, set())
        has_room = len(admitted) < _FEWEST_CONNECTIONS or not self.is_tight()
        if has_room:
            admitted.add(connection)
        elif not self._is_refusing:
            self._on_refusal(self.limit)
        self._is_refusing = not has_room
        return has_room

    def give_back_process(self, process: object) -> None:
        self._processes.discard(process)

    def give_back_connection(self, listener: object, connection: object) -> None:
        self._connections.get(listener, set()).discard(connection)

    def is_tight(self) -> bool:
        """Whether only the reserves are left."""
        return self._free() < _FOR_A_SWAP + self._per_connection

    def _free(self) -> int:
        extra = [max(0, len(it) - _FEWEST_CONNECTIONS) for it in list(self._connections.values())]
        connections = self._listeners * _FEWEST_CONNECTIONS + sum(extra)
        return self._room - connections * self._per_connection - len(self._processes) * PER_PROCESS


def raise_limit() -> int:
    """Returns the new soft limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED:
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return max(soft, wanted)
    return soft
