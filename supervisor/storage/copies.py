"""The store's side of a `Copy`: a whole generation, or one plugin's part of it."""

from __future__ import annotations

from collections.abc import Iterable

from ...protocol.bundle.listing import changes
from ...protocol.bundle.reader import Bundle
from ..model.launch import Copy
from ..tables.deploy_tables import Contents
from .folders import Folder


class StoredCopy:
    """A `Copy`, with what the store needs to commit it and to mend it."""

    def __init__(
        self,
        bundle: Bundle,
        contents: Contents,
        folder: str,
        unstored: dict[str, bytes],
        plugin: str = "",
    ) -> None:
        self.bundle = bundle
        self.contents = contents
        self.folder = folder
        self.plugin = plugin  # The one whose part this is. It is empty for a whole generation.
        self.on_disk = Folder(folder)
        self.is_placed = False  # Whether its folder has been made.
        self.has_served = False
        self.changed: list[str] = []
        self.dropped: list[str] = []
        self.unstored = unstored  # Small files that the journal does not have yet.
        self._parts: dict[str, StoredCopy] = {}
        self._warned_of: set[str] = set()  # The plugins' own files that a receipt has named.

    def part_for(self, plugin: str) -> StoredCopy:
        if plugin not in self._parts:
            contents = Contents(self.bundle.parts[plugin].files, [])
            folder = f"{self.folder}-{len(self._parts) + 1}"
            self._parts[plugin] = StoredCopy(self.bundle, contents, folder, self.unstored, plugin)
            self._parts[plugin].changed = self.changed
        return self._parts[plugin]

    def come_after(self, other: Copy) -> None:
        assert isinstance(other, StoredCopy)
        written, removed = changes(other.contents.files, self.contents.files)
        self.changed, self.dropped = [*sorted(written), *sorted(removed)][:10], []

    def note_stored(self) -> None:
        for copy in (self, *self._parts.values()):
            copy.unstored = {}

    def untold(self, written: Iterable[str]) -> set[str]:
        """Those of these files that nobody has been told of. From now on, all count as told."""
        found = set(written) - self._warned_of
        self._warned_of |= found
        return found
