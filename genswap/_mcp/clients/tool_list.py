"""Whether a client has the present list of tools.

OpenCode plans its next step as soon as it has a result, with the list that it has by then, and
clients check a result against the schema that they last listed. So an answer waits a moment for a
client that has been told of a change to list the tools again.
"""

from __future__ import annotations

import asyncio
import math
import time

_PATIENCE = 1.0
_TO_TAKE_IT_IN = 0.25  # A client does not use a new list the moment that it has been sent.


class ToolList:
    def __init__(self) -> None:
        self._is_current = asyncio.Event()
        self._is_current.set()
        self._has_one = False
        self._is_heedless = False  # It once let the patience run out, so it is not waited for.
        self._taken_in_at = -math.inf

    def changed(self) -> None:
        if self._has_one:
            self._is_current.clear()

    def listed(self) -> None:
        if not self._is_current.is_set():
            self._taken_in_at = time.monotonic() + _TO_TAKE_IT_IN
        self._has_one = True
        self._is_current.set()

    async def catch_up(self) -> None:
        if self._is_heedless:
            return
        if not self._is_current.is_set():
            try:
                await asyncio.wait_for(self._is_current.wait(), _PATIENCE)
            except TimeoutError:
                self._is_heedless = True
        if (left := self._taken_in_at - time.monotonic()) > 0:
            await asyncio.sleep(left)
