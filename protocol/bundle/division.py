"""Divides a bundle's files into each plugin's own and the shared ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable

from . import config
from .listing import Files, Listing, changes

_SHARED = ""


class Division:
    """It follows one list after another, and looks only at what differs."""

    def __init__(self) -> None:
        self._files: Files = {}
        self._lists = {_SHARED: Listing()}  # A plugin's is known by its top-level file or folder.

    @property
    def shared(self) -> Listing:
        return self._lists[_SHARED]

    def own(self, entry: str) -> Listing:
        """A `command` has no entry, and no files."""
        return self._lists[_top(entry)] if entry else Listing()

    def follow(self, files: Files, entries: Iterable[str]) -> None:
        """`entries` are the entry files of the plugins."""
        before, tops = self._lists, {_SHARED, *map(_top, entries)}
        written, removed = changes(self._files, files)
        # The files of a module that has become a plugin, or ceased to be one, change their list.
        if moved := tops.symmetric_difference(before):
            paths = [path for path in self._files if _top(path) in moved]
            removed += paths
            written |= {path: files[path] for path in paths if path in files}
        written.pop(config.FILE, None)
        written_in: defaultdict[str, Files] = defaultdict(dict)
        removed_from: defaultdict[str, set[str]] = defaultdict(set)
        for path, file in written.items():
            written_in[_owner(path, tops)][path] = file
        for path in removed:
            removed_from[_owner(path, before)].add(path)
        lists = {top: before[top] if top in before else Listing() for top in tops}
        for top in tops.intersection({*written_in, *removed_from}):
            lists[top] = lists[top].updated(written_in[top], removed_from[top])
        self._files, self._lists = files, lists


def _owner(path: str, tops: Container[str]) -> str:
    top = _top(path)
    return top if top in tops else _SHARED


def _top(path: str) -> str:
    return path.partition("/")[0]
