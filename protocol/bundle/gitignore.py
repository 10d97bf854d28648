"""Which files below a folder git would ignore, and which `--ignore` names."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from . import patterns

FILE = ".gitignore"
Rule = tuple[patterns.Verdict, Path]  # A file's patterns, and the folder that they start from.


def ignored_below(folder: str) -> patterns.Matches:
    """By each .gitignore in and below the folder, and above it as far as the working directory.

    The nearest one that has a word on a path decides. What looks like output is always
    ignored. Each file is read once, so call this again for each look at the folder.
    """
    top = Path(folder)
    above = places_above(folder)
    outer = [rule for place in above for rule in _rules_in(place) if not _hides(rule, top)]

    is_output = _compile("\n".join(patterns.OUTPUT))

    @functools.cache
    def rules_for(parent: str) -> list[tuple[patterns.Verdict, str, int]]:
        """Each with what to put before a path, and how much to cut off it."""
        if parent:
            inherited = rules_for(parent[: parent.rfind("/", 0, -1) + 1])
        else:
            inherited = [(says, f"{top.relative_to(place)}/", 0) for says, place in outer]
        return [(says, "", len(parent)) for says, _ in _rules_in(top / parent)] + inherited

    def is_ignored(path: str) -> bool:
        if is_output(path):
            return True
        for says, prefix, cut in rules_for(path[: path.rfind("/", 0, -1) + 1]):
            if (verdict := says(prefix + path[cut:])) is not None:
                return verdict
        return False

    return is_ignored


def places_above(folder: str) -> list[Path]:
    return [place for place in Path(folder).parents if place.is_relative_to(Path.cwd())]


def ignored_by(lines: Sequence[str], folder: str) -> patterns.Verdict:
    """For paths below the folder. A pattern may start from there or from the working directory."""
    if not lines:
        return lambda path: None
    says, way = patterns.verdict(lines), os.path.relpath(folder)

    def verdict(path: str) -> bool | None:
        parent = path[: path.rfind("/", 0, -1) + 1]
        if parent and verdict(parent):
            return True
        said = says(path)
        return says(f"{way}/{path}") if said is None else said

    return verdict


def _rules_in(folder: Path) -> list[Rule]:
    file = folder / FILE
    with contextlib.suppress(OSError):
        if file.is_file():
            return [(_compile(file.read_text("utf-8-sig", "surrogateescape")), folder)]
    return []


def _hides(rule: Rule, top: Path) -> bool:
    """Rules that ignore the whole of `--watch dist` cannot be meant for it."""
    says, place = rule
    folders = list(itertools.accumulate(f"{name}/" for name in top.relative_to(place).parts))
    return any(map(says, [*folders, f"{folders[-1]}anything"]))


@functools.lru_cache(maxsize=1024)
def _compile(text: str) -> patterns.Verdict:
    return patterns.verdict(filter(_is_pattern, text.split("\n")))


def _is_pattern(line: str) -> bool:
    """As in git, a line that makes no sense matches nothing, and the others still count."""
    try:
        patterns.verdict([line])
    except ValueError:
        return False
    return True
