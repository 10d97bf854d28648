"""Patterns in gitignore syntax, for a walk that does not enter the folders that they match."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

Matches = Callable[[str], bool]  # Takes a relative path, which for a folder ends in a slash.

Verdict = Callable[[str], bool | None]  # The same, with None if no pattern fits, not even a `!`.
# What a program is likely to write beside itself. It must not set off the watch that restarts it.
OUTPUT = ("*.log", "*.log.*", "*.db", "*.db-*", "*.sqlite*", "*.jsonl", "*.tmp", "*.pid", "*.out")

# pathspec lets a pattern that fits a folder fit all below it too, and git does not. With this
# mark at the end of both, a pattern fits only the path itself.
_END = "\x01"


def matcher(patterns: Iterable[str]) -> Matches:
    says = verdict(patterns)
    return lambda path: bool(says(path))


def verdict(patterns: Iterable[str]) -> Verdict:
    """Raises `ValueError` for a pattern that git would not understand."""
    import pathspec  # Most bundles exclude nothing.

    lines = [re.sub(r"(?<!\\) +$", "", pattern) for pattern in patterns]
    lines = [line for line in lines if line.strip("!/")]
    pathspec.GitIgnoreSpec.from_lines(lines)  # So that an error shows the pattern as it was given.
    for_folders = pathspec.GitIgnoreSpec.from_lines(map(_marked, lines))
    for_files = pathspec.GitIgnoreSpec.from_lines(_marked(it) for it in lines if it[-1] != "/")

    def says(path: str) -> bool | None:
        spec = for_folders if path.endswith("/") else for_files
        return spec.check_file(path.removesuffix("/") + _END).include

    return says


def _marked(pattern: str) -> str:
    pattern = pattern.removesuffix("/")
    return pattern + ("/*" if pattern.endswith("/**") else "") + _END
