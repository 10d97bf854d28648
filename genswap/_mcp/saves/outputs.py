"""Tells the files that a build writes from saves that are made while it runs.

Nothing says who wrote a file. So a change during a build is taken for a save, and is built again.
Most output is then the same, which settles it. Output that differs each time must be known, and is
learned only from the first builds, when no agent is at work yet.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from .files import Files

# So many builds in a row must write to a folder that has nothing else, or to a single file.
_FOLDER_PROOF = 3
MOST_BUILDS = 5


class Outputs:
    def __init__(self, watched: Iterable[str]) -> None:
        self._watched = {f"{os.path.relpath(path)}/" for path in watched}
        self._streaks: dict[str, int] = {}  # By file, or by folder with a slash.
        self._last_written: set[str] | None = None
        self._has_succeeded = False

    def saves_between(self, before: Files, after: Files, has_succeeded: bool) -> set[str]:
        """Learn from one build. Returns the files that somebody else may have changed under it."""
        written = {path for path, _ in before.items() ^ after.items()}
        places = written | set(map(_folder_of, written))
        if self._last_written is None or (has_succeeded and not self._has_succeeded):
            mixed = self._watched.union(map(_folder_of, after.keys() - written))
            self._streaks = dict.fromkeys(places - mixed, 0) | self._streaks
        self._streaks = {
            place: streak + (place in places)
            for place, streak in self._streaks.items()
            # A build that failed may have stopped before it came to its files.
            if place in places or (self._owns(place) and not has_succeeded)
        }
        # Any other file that ends as it began may have had an edit and its undo in between.
        usual = written if self._last_written is None else written & self._last_written
        in_both = usual & before.keys() & after.keys()
        same = {it for it in in_both if before[it].digest == after[it].digest}
        self._last_written = written
        self._has_succeeded |= has_succeeded
        return {it for it in written - same if not (self._owns(it) or self._owns(_folder_of(it)))}

    def _owns(self, place: str) -> bool:
        proof = _FOLDER_PROOF if place.endswith("/") else MOST_BUILDS
        return self._streaks.get(place, 0) >= proof


def _folder_of(path: str) -> str:
    return f"{os.path.dirname(path) or '.'}/"
