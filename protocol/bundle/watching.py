"""Which files of a bundle set off a deploy under `--watch`."""

from __future__ import annotations

import functools
import os

from . import gitignore, patterns
from .listing import Files
from .tree import MAX_FILES, Tree


def watched(tree: Tree, ignore: tuple[str, ...]) -> Files:
    """The files whose change sets off a deploy."""
    if (is_unwatched := unwatched(tree.root, ignore)) is None:
        return tree.files
    return {path: file for path, file in tree.files.items() if not is_unwatched(path)}


@functools.lru_cache(maxsize=4)
def unwatched(root: str, ignore: tuple[str, ...]) -> patterns.Matches | None:
    """The files of a bundle that `--ignore` names, and those that look like a worker's output."""
    holds_output = f"{os.getcwd()}/".startswith(f"{root}/")  # Workers write where we run.
    if not (ignore or holds_output):
        return None
    by_flag = gitignore.ignored_by(ignore, root)
    is_output = patterns.matcher(patterns.OUTPUT if holds_output else ())

    @functools.lru_cache(maxsize=MAX_FILES)
    def is_unwatched(path: str) -> bool:
        return is_output(path) if (said := by_flag(path)) is None else said

    return is_unwatched
