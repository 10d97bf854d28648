"""The marks by which a worker's descendants are found, even once they are orphans.

A token is a number. A process carries it in a variable and, on Linux, as its limit on file locks.
The kernel ignores that limit, and every descendant inherits it, whatever it does to its session,
its title or its environment.

A confined process could set that limit to something else. So it also carries its supervisor's first
token as its limit on resident memory, which the kernel ignores too, and which it may not change.
"""

from __future__ import annotations

import contextlib
import os
import resource
import sys

VARIABLE = "GENSWAP_WORKER"
RLIMIT_LOCKS = 10  # Python has no name for it.
RLIMIT_CONFINED = resource.RLIMIT_RSS
_SERIAL_BITS = 28


def new_tokens() -> range:
    """Those of one supervisor. The first is shared by its templates."""
    start = (1 << 33 | int.from_bytes(os.urandom(4))) << _SERIAL_BITS
    return range(start, start + (1 << _SERIAL_BITS))


def token_of(pid: int) -> str | None:
    """That of another process, which only Linux can tell without reading its memory."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return str(resource.prlimit(pid, RLIMIT_LOCKS)[0])
    return None


def mark(token: str) -> None:
    os.environ[VARIABLE] = token
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):  # The hard limit may be lower.
            resource.setrlimit(RLIMIT_LOCKS, (int(token), resource.getrlimit(RLIMIT_LOCKS)[1]))
