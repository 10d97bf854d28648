"""A request to the swap machine."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct

from ...protocol.bundle.tree import Files


def _unheard(text: str) -> None:
    pass


class Order(Struct):
    """The content is `files` if they were uploaded, a stored `generation`, or else at `source`."""

    source: str = ""
    generation: str | None = None
    files: Files | None = None
    contents: dict[str, bytes] = {}  # By digest, for `files` that were not uploaded.
    kind: str = "deploy"  # Or `rollback`; or `resume` or `builtins`, which are not recorded.
    replaces: str | None = None  # At a start: the stored generation that was live.
    expect: str | None = None
    dry_run: bool = False
    force: bool = False
    probation: float = 0
    allow_breaking: bool = True
    provisional: bool = False  # If it is slow to start, it gives way to any later order.
    report: Callable[[str], None] = _unheard  # Progress, for people.
