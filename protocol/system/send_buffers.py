"""Lets the kernel take a large payload in one piece."""

import _socket  # gevent and eventlet leave this one alone.
import contextlib

_SIZE = 2**20  # Linux doubles this, and spends it only on bytes that have not been read.


def widen(fd: int) -> None:
    """For a connection of ZeroMQ's, whose own option for this has no effect on a unix socket.

    The usual buffer passes on 200 KiB at a time, and each piece wakes a thread at both ends.
    """
    with contextlib.suppress(OSError, ValueError):  # The connection may be gone already.
        connection = _socket.socket(fileno=fd)
        try:
            if connection.family == _socket.AF_UNIX:  # TCP finds a better size by itself.
                connection.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, _SIZE)
        finally:
            connection.detach()
