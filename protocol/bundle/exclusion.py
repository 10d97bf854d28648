"""What `exclude` in `genswap.toml` says: the files that it leaves out, and the dot files that it
brings in.

Only a `!` pattern that spells the leading dot brings one in, so `!*.json` adds nothing.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from . import patterns

# Files of settings, without which a plugin is likely to run on its defaults in silence.
_SETTINGS = re.compile(r"\.env(\.(?!.*(example|sample|template|dist)$).+)?")


class Exclusion:
    """Each method takes a relative path, which for a folder ends in a slash."""

    def __init__(self, exclude: Sequence[str]) -> None:
        """Raises `ValueError` for a pattern that git would not understand."""
        self.excludes = patterns.matcher(exclude)
        wanted = [each[1:] for each in exclude if each.startswith("!") and _dots_in(each[1:])]
        self._is_wanted = patterns.matcher(wanted)
        self._is_spelled = patterns.matcher(it for each in wanted for it in _dots_in(each))

    def enters(self, path: str) -> bool:
        """Whether a pattern spells the dot with which the last name of `path` begins."""
        return self._is_spelled(path)

    def brings_in(self, file: str) -> bool:
        """For a path with a dot name in it. `!.a/b` opens the folder `.a`, but only for `b`."""
        steps = [file[: slash.end()] for slash in re.finditer("/", file)] + [file]
        dotted = (step for step in steps if step.rstrip("/").rpartition("/")[2].startswith("."))
        return all(map(self.enters, dotted)) and any(map(self._is_wanted, steps))


def has_dot_name(path: str) -> bool:
    return "/." in f"/{path}"


def is_settings_file(name: str) -> bool:
    return _SETTINGS.fullmatch(name) is not None


def _dots_in(pattern: str) -> list[str]:
    """For each name in a pattern that begins with a dot, the pattern up to the end of that name."""
    is_anchored = "/" in pattern.rstrip("/ ")
    ends = [name.end() for name in re.finditer(r"(?<![^/])\\?\.[^/]*/?", pattern)]
    return [("/" if is_anchored else "") + pattern[:end].lstrip("/") for end in ends]
