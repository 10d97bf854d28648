"""What `uses` in a plugin's table says: the part of a bundle that its workers get."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from . import patterns
from .listing import Files, Listing, Selection, changes, hash_files


class Part(Struct, frozen=True):
    files: Listing  # The plugin's own files are among them.
    hash: str
    unmatched: list[str]  # The patterns that bring in no file.

    def warnings(self, plugin: str) -> list[str]:
        return [
            f"{pattern!r} in the `uses` of {plugin} brings in no file. A pattern fits only the "
            "generation's shared files, and so no plugin's own. Correct or remove it."
            for pattern in self.unmatched
        ]


class Uses:
    """One list of patterns. It follows one bundle after another, and looks only at what differs."""

    def __init__(self, uses: Sequence[str], named: tuple[str, ...]) -> None:
        """`named` are paths that count without a pattern. A folder's ends in a slash.

        Raises `ValueError` for a pattern that could never fit a file of a bundle.
        """
        for pattern in uses:
            _check(pattern)
        self.said = (tuple(uses), named)
        self._matched = Selection(_matcher(uses))
        folders = tuple(path for path in named if not posixpath.basename(path))
        self._named = Selection(lambda path: path in named or path.startswith(folders))
        self._has_named = bool(named)
        self._patterns = {it: _matcher([it]) for it in uses if not it.startswith("!")}
        self._examples: dict[str, str | None] = {}  # For each pattern, a file that it brings in.
        self._last = Listing()
        self._packages: set[str] = set()

    def part(self, files: Files, shared: Listing, own: Listing) -> Part:
        matched = self._matched.of(shared)
        written, removed = changes(self._last, matched)
        if removed or not written.keys() <= self._last.keys():
            self._packages = _packages_of(matched)
        self._last = matched
        for pattern, matches in self._patterns.items():
            if (example := self._examples.get(pattern)) not in matched:
                # A pattern that had no example can find one only among the files that are new.
                candidates = matched if example else written
                self._examples[pattern] = next(filter(matches, candidates), None)
        added = {path: shared[path] for path in self._packages if path in shared} | own
        if self._has_named:
            added |= self._named.of(files)
        unmatched = [pattern for pattern, example in self._examples.items() if example is None]
        # The two are hashed apart, so that an edit of the plugin does not hash all that it uses.
        return Part(matched.updated(added), matched.hash() + hash_files(added), unmatched)


def named_paths(entry: str, command: Sequence[str], uv: dict[str, Any]) -> tuple[str, ...]:
    """What a plugin cannot start without: its command's files, and its local requirements."""
    words = (word.partition("{bundle}/") for word in command)
    named = [posixpath.normpath(path) for _, found, path in words if found]
    for path in _local_sources(uv):
        path = posixpath.normpath(posixpath.join(posixpath.dirname(entry), path))
        named += [""] if path == "." else [path, f"{path}/"]
    return tuple(named)


def _local_sources(uv: dict[str, Any]) -> Iterator[str]:
    """What has the wrong shape is left for uv to refuse."""
    sources = [it for table in _each(uv.get("sources"), dict) for it in table.values()]
    for source in sources:
        for table in _each(source, dict):
            yield from _each(table.get("path"), str)
    for index in _each(uv.get("index"), dict):
        yield from _each(index.get("url"), str)
    yield from _each(uv.get("find-links"), str)


def _each(value: object, kind: type) -> list[Any]:
    """uv takes one value or a list of them. These are the ones of the right kind."""
    return [it for it in (value if isinstance(value, list) else [value]) if isinstance(it, kind)]


def _check(pattern: str) -> None:
    names = pattern.removeprefix("!").strip("/ ").split("/")
    if not pattern.isprintable() or pattern.startswith("#") or not all(names):
        raise ValueError(f"{pattern!r} names no file")
    if "." in names or ".." in names:
        raise ValueError(f"{pattern!r} has `.` or `..` in its path")


def _matcher(uses: Sequence[str]) -> patterns.Matches:
    """As in git's sparse checkout, the nearest word on a file or on its folders decides."""
    if not uses:
        return lambda path: False
    says = patterns.verdict(uses)

    def matches(path: str) -> bool:
        if (verdict := says(path)) is not None:
            return verdict
        folder = posixpath.dirname(path.removesuffix("/"))
        return bool(folder) and matches_folder(f"{folder}/")

    matches_folder = functools.lru_cache(1024)(matches)
    return matches


def _packages_of(files: Files) -> set[str]:
    """Each `__init__.py` that may lie above one of these modules.

    If one were hidden, Python would import its package as a namespace, with no error.
    """
    found: set[str] = set()
    for folder in {path.rpartition("/")[0] for path in files if path.endswith(".py")}:
        while folder:
            found.add(f"{folder}/__init__.py")
            folder = folder.rpartition("/")[0]
    return found
