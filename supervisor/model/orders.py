"""A request to make a generation live."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from ...protocol.bundle.listing import Files
from .overlay import NO_OVERLAY, Overlay


def unheard(text: str) -> None:
    """Takes the progress of a deploy that nobody follows."""


class Order(Struct):
    """The content is `files` if they were uploaded, a stored `generation`, or else at `source`."""

    source: str = ""
    generation: str | None = None
    files: Files | None = None
    left_out: list[str] = []  # The source's `.env` files, as found by whoever has read it.
    # Only a start gives the last two kinds, and they leave no entry in the history.
    kind: Literal["deploy", "rollback", "resume", "builtins"] = "deploy"
    at_start: bool = False  # Every start is cold, so this one needs no explaining.
    replaces: str | None = None  # At a start, this is the stored generation that was live.
    expect: str | None = None
    dry_run: bool = False
    force: bool = False
    probation: float = 0
    canary: float | None = None  # With this it becomes the candidate, and gets this share.
    allow_breaking: bool = True
    provisional: bool = False  # If it is slow to start, it gives way to any later order.
    overlay: Overlay = NO_OVERLAY  # This is read when the order comes to the front of the queue.
    report: Callable[[str], None] = unheard  # This is told of progress, in words for people.
