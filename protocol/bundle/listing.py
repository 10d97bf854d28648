"""Lists of files, which are compared, hashed and filtered at the cost of what differs.

A list that was made from another remembers a base that the two share, and the paths at which it may
differ from that. Any other pair of lists is compared in full, with the same result.
"""

from __future__ import annotations

import bisect
import hashlib
import unicodedata
from collections.abc import Callable, Collection, Mapping

from msgspec import Struct


class File(Struct, frozen=True, array_like=True, gc=False):
    digest: str  # SHA-256, in hex.
    size: int
    executable: bool


Files = dict[str, File]  # By relative path.


class Listing(dict[str, File]):
    """`Files` that nobody changes once they are made."""

    __slots__ = ("_base", "_hash", "_lines", "_touched")

    def __init__(self, files: Mapping[str, File] = {}) -> None:
        super().__init__(files)
        self._base: Listing | None = None
        self._touched: frozenset[str] = frozenset()
        self._lines: list[str] | None = None
        self._hash = ""

    @property
    def base(self) -> Listing:
        return self if self._base is None else self._base

    def updated(self, written: Mapping[str, File], removed: Collection[str] = ()) -> Listing:
        """This list with the files that were `written`, and without the paths `removed`."""
        paths = [path for path, file in written.items() if self.get(path) != file]
        paths += [path for path in removed if path in self]
        if not paths:
            return self
        new = Listing(self)
        for path in paths:
            if path in written:
                new[path] = written[path]
            else:
                del new[path]
        # Each comparison looks at all that was touched, so a list that has strayed starts afresh.
        if len(touched := self._touched.union(paths)) <= 8 + len(new) // 32:
            new._base, new._touched = self.base, touched
        if len(paths) <= len(new) // 8:
            lines = new._lines = self._sorted_lines().copy()
            for path in paths:
                if path in self:
                    del lines[bisect.bisect_left(lines, _line(path, self[path]))]
                if path in new:
                    bisect.insort(lines, _line(path, new[path]))
        return new

    def following(self, files: Files) -> Listing:
        """A list that equals `files`, and is made from this one."""
        return self.updated(*changes(self, files))

    def hash(self) -> str:
        if not self._hash:
            self._hash = hashlib.sha256("".join(self._sorted_lines()).encode()).hexdigest()[:16]
        return self._hash

    def _sorted_lines(self) -> list[str]:
        if self._lines is None:
            self._lines = sorted(map(_line, self, self.values()))
        return self._lines


class Selection:
    """The files that `wants`, in one list after another. It is asked only about what differs."""

    def __init__(self, wants: Callable[[str], bool]) -> None:
        self._wants = wants
        self._source: Files = {}
        self._selected = Listing()

    def of(self, files: Files) -> Listing:
        written, removed = changes(self._source, files)
        wanted = {path: file for path, file in written.items() if self._wants(path)}
        self._source, self._selected = files, self._selected.updated(wanted, removed)
        return self._selected


def as_listing(files: Files) -> Listing:
    return files if isinstance(files, Listing) else Listing(files)


def hash_files(files: Files) -> str:
    """16 hex digits over paths, run bits and contents."""
    return as_listing(files).hash()


def changes(old: Files, new: Files) -> tuple[Files, list[str]]:
    """The files that were changed or added, and the paths that were removed."""
    if old is new:
        return {}, []
    if isinstance(old, Listing) and isinstance(new, Listing) and old.base is new.base:
        paths = [path for path in old._touched | new._touched if old.get(path) != new.get(path)]
        return {it: new[it] for it in paths if it in new}, [it for it in paths if it not in new]
    written = {
        path: file
        for path, file in new.items()
        if (was := old.get(path)) is not file and was != file
    }
    return written, [path for path in old if path not in new]


def _line(path: str, file: File) -> str:
    # macOS may hand back an accented name decomposed, and the ID must not depend on that.
    name = path if path.isascii() else unicodedata.normalize("NFC", path)
    return f"{name}\0{'-x'[file.executable]}{file.digest}\n"
