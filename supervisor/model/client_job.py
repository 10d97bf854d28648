"""A job that its client stores and retries, as a bridge to Temporal does.

The supervisor makes one attempt at it, as a plain call. All that a later attempt needs goes to the
client as a **checkpoint**: bytes that the client keeps unread, and may give to any supervisor.
"""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Callable

import msgspec
from msgspec import Struct

from ...protocol import errors, wire
from .call_parts import Grants, Retries
from .items import Items


class _Checkpoint(Struct, omit_defaults=True):
    """Machines of a fleet may run different releases, so fields can be added but never changed."""

    number: int = 0
    value: bytes | None = None
    items: tuple[int, bytes] | None = None  # The number that a generator has yielded, and those.
    given: dict[str, tuple[bytes, str]] = {}
    has_spawned: bool = False
    retries: int = 0
    crashes: int = 0


class ClientJob:
    def __init__(self) -> None:
        self._number = 0  # How often the handler has saved a checkpoint, in all its attempts.
        self._unconfirmed: deque[Callable[[], object]] = deque()

    def restore(self, checkpoint: bytes) -> tuple[Retries, Grants, Items | None]:
        try:
            kept = msgspec.msgpack.decode(checkpoint, type=_Checkpoint)
        except wire.UNREADABLE as error:
            raise errors.BadRequestError(
                f"The checkpoint cannot be read: {error}.",
                "Send the value of the last `checkpoint` event, unchanged.",
            ) from None
        self._number, items = kept.number, None
        if kept.items is not None:
            items = Items()
            items.restore(kept.items[0], bytearray(kept.items[1]))
        grants = Grants(given=kept.given, checkpoint=kept.value, has_spawned=kept.has_spawned)
        return Retries(kept.retries, kept.crashes), grants, items

    def checkpoint(self, retries: Retries, grants: Grants, items: Items | None) -> bytes:
        kept = _Checkpoint(
            self._number,
            grants.checkpoint,
            None if items is None else (items.saved.items, items.up_to_checkpoint()),
            grants.given,
            grants.has_spawned,
            retries.used,
            retries.crashes,
        )
        return wire.encode(kept)

    def note_save(self) -> None:
        self._number += 1

    def when_confirmed(self, go_on: Callable[[], object]) -> None:
        """The client confirms the checkpoints one by one, in the order in which it got them."""
        self._unconfirmed.append(go_on)

    def confirm(self) -> None:
        if self._unconfirmed:
            self._unconfirmed.popleft()()

    def ask_id(self, position: str, question: bytes) -> str:
        """It is the same in each attempt that may reuse the answer, and differs otherwise.

        The handler's positions count from its last checkpoint, and those of a gate do not.
        """
        place = f"{self._number if position.startswith('run:') else 0} {position} "
        return hashlib.sha256(place.encode() + question).hexdigest()[:32]
