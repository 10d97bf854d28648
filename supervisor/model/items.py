"""The items of one call's generator: passed on to a reader, or else collected into a list.

Like the parts in `call_parts.py`, this is changed only by its own methods.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ...protocol import values
from ...protocol.values import Packed

# A generator may be this far ahead of its reader.
MOST_AHEAD = 1024
MOST_BYTES_AHEAD = 16 * 1024 * 1024
# A stream's first item is what a user waits for. A request for room right behind it would slow it
# down, and so would a flood of further items.
FIRST_ROOM = (2, MOST_BYTES_AHEAD)
_MOST_COLLECTED = values.MAX_BYTES - 5  # A packed list has a header of up to five bytes.


class Mark(NamedTuple):
    """A place in the collected items."""

    items: int
    size: int


class Items:
    def __init__(self, reader: Callable[[Packed], None] | None = None) -> None:
        self.reader = reader
        self.count = 0
        # With a reader, these are the sizes of the items that it has not yet taken.
        self._unread: deque[int] = deque()
        self._unread_bytes = 0
        # Without one, the items lie end to end here, and those up to a checkpoint are `saved`.
        self._collected = bytearray()
        self.saved = Mark(0, 0)

    @property
    def are_seen(self) -> bool:
        """Whether a reader has been given any, which another attempt could not take back."""
        return self.reader is not None and self.count > 0

    def add(self, item: Packed) -> bool:
        """False if the list has no room for it."""
        if self.reader is None and len(self._collected) + len(item) > _MOST_COLLECTED:
            return False
        self.count += 1
        if self.reader is None:
            self._collected += item
        else:
            self._unread.append(len(item))
            self._unread_bytes += len(item)
            self.reader(item)
        return True

    def note_taken(self, count: int) -> None:
        for _ in range(min(count, len(self._unread))):
            self._unread_bytes -= self._unread.popleft()

    def room(self) -> tuple[int, int] | None:
        """The items and bytes that may follow. Less than half is not worth waking a thread for."""
        items, size = MOST_AHEAD - len(self._unread), MOST_BYTES_AHEAD - self._unread_bytes
        return (items, size) if items >= MOST_AHEAD / 2 and size >= MOST_BYTES_AHEAD / 2 else None

    def result(self) -> bytes:
        return values.NIL if self.reader else values.list_of(self.count, self._collected)

    def mark(self) -> Mark:
        return Mark(self.count, len(self._collected))

    def up_to_checkpoint(self) -> bytes:
        return bytes(self._collected[: self.saved.size])

    def unsaved(self) -> bytes:
        return bytes(self._collected[self.saved.size :])

    def save(self, mark: Mark) -> None:
        self.saved = mark

    def restore(self, count: int, collected: bytearray) -> None:
        self.count, self._collected, self.saved = count, collected, Mark(count, len(collected))

    def rewind(self) -> None:
        """An attempt begins, and will yield again whatever came after the last checkpoint."""
        self.count = self.saved.items
        del self._collected[self.saved.size :]
