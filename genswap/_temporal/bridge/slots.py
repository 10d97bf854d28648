"""Caps the calls that a bridge has open, over all the queues that it polls.

Temporal's own cap would do for one queue. But a bridge that stopped polling its generation's queue
because it is busy would look like one that does not serve that generation. So it takes each task,
lets a few wait briefly, and hands the others back.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

from ...protocol import errors

_LONGEST_WAIT = 4.0  # A task that waits sends no heartbeat, and is taken for lost after 10 s.
_MOST_WAITING = 100


class Slots:
    def __init__(self, count: int) -> None:
        self.count = count
        self.most_tasks = count + 2 * _MOST_WAITING  # With room for so many, polling never stops.
        self._free = asyncio.Semaphore(count)
        self._waiting = 0

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[bool]:
        """Gives whether it had to wait."""
        if must_wait := self._free.locked():
            await self._wait()
        else:
            await self._free.acquire()
        try:
            yield must_wait
        finally:
            self._free.release()

    async def _wait(self) -> None:
        self._waiting += 1
        try:
            async with asyncio.timeout(_LONGEST_WAIT if self._waiting <= _MOST_WAITING else 0):
                await self._free.acquire()
        except TimeoutError:
            raise errors.OverloadedError(
                f"All {self.count:,} slots of the bridge are taken.",
                "Raise --slots, or add a machine.",
            ) from None
        finally:
            self._waiting -= 1
