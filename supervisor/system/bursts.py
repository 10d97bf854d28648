"""Puts off sending until the messages that came together have all been handled.

Each send wakes another thread, which costs more than a call does. A burst wakes it once.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable


class Bursts:
    """Handle a burst in a `with` block. Outside one, it is all of this turn of the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._due: dict[Callable[[], None], None] = {}
        self._depth = 0

    def after(self, action: Callable[[], None]) -> None:
        """Run `action` once, however often it is asked for."""
        if not (self._due or self._depth):
            self.loop.call_soon(self._run)
        self._due[action] = None

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        try:
            # What an action asks for belongs to this burst too, and costs no turn of the loop.
            while self._depth == 1 and self._due:
                due, self._due = self._due, {}
                for action in due:
                    action()
        finally:
            self._depth -= 1
            if self._due and not self._depth:  # An action has failed.
                self.loop.call_soon(self._run)

    def _run(self) -> None:
        with self:
            pass
