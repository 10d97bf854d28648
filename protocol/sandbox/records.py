"""The messages of a confined worker, as records on a socket pair.

Other workers connect through ZeroMQ, which is no place for a stranger: a peer may open any number
of connections, take any name, and send a message of endless frames. A pair that the supervisor
has made is one connection, has no name, and is read only as far as the supervisor chooses.

A record is two lengths, a head, and the head's last payload if that is large. From the worker the
head is one message, so that each has a bound. To the worker it is a batch, as in `to_frames`.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from itertools import islice
from typing import Any

from msgspec.structs import replace

from .. import messages
from ..values import LARGE, MAX_BYTES, Packed

Record = tuple[Packed, Packed]  # The head, and a large payload or nothing.
LENGTHS = struct.Struct("<II")
_BUFFER = 16 * 1024  # One read takes no more small messages than this, so a flood starves nobody.
_MOST_PIECES = 1024  # The kernel writes no more in one call.


class Breach(Exception):
    """A confined worker has done what no worker does. The text is a clause that says what."""


def pieces(head: Packed, payload: Packed = b"") -> tuple[Packed, ...]:
    start = LENGTHS.pack(len(head), len(payload)) + head
    return (start, payload) if payload else (start,)


def pieces_of(message: Any) -> tuple[Packed, ...]:
    """For a message from the worker."""
    if len(payload := getattr(message, "payload", b"")) < LARGE:
        return pieces(messages.encode(message))
    return pieces(messages.encode(replace(message, payload=b"")), payload)


def after(written: int, waiting: Iterable[Packed]) -> list[Packed]:
    """What the next `writev` is to be given, once so many bytes of these have gone."""
    rest = iter(waiting)
    for piece in rest:
        if written < len(piece):
            return [memoryview(piece)[written:], *islice(rest, _MOST_PIECES - 1)]
        written -= len(piece)
    return []


class Reader:
    """Read from the socket into `space`, and then call `took`."""

    def __init__(self, longest_head: int = 2**32) -> None:
        self._longest_head = longest_head
        self._small = self._buffer = self.space = memoryview(bytearray(_BUFFER))

    def took(self, count: int) -> list[Record]:
        """The records that are whole now. Raises `Breach` before it makes room for a long one."""
        buffer, records, start = self._buffer, list[Record](), 0
        filled, wanted = len(buffer) - len(self.space) + count, 0
        while filled - start >= LENGTHS.size:
            head_size, payload_size = LENGTHS.unpack_from(buffer, start)
            if head_size > self._longest_head or payload_size > MAX_BYTES:
                raise Breach("it sent a message that is too large")
            middle = start + LENGTHS.size + head_size
            if (end := middle + payload_size) > filled:
                wanted = end - start
                break
            payload: Packed = buffer[middle:end] if payload_size else b""
            if payload_size and buffer is self._small:
                payload = bytes(payload)  # That buffer is used again.
            records.append((buffer[start + LENGTHS.size : middle].tobytes(), payload))
            start = end
        if start or wanted > len(buffer):
            self._buffer = memoryview(bytearray(wanted)) if wanted > _BUFFER else self._small
            self._buffer[: filled - start] = buffer[start:filled]
        self.space = self._buffer[filled - start :]
        return records
