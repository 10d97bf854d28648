"""What Temporal keeps of a call from one try of its activity to the next.

A heartbeat has the counts, the supervisor's checkpoint and, last, the latest progress.

The server keeps whichever heartbeat arrives last, and the SDK sends its own in the background,
where an old one may overtake a new checkpoint. So we send ours directly, one at a time.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from temporalio import activity
from temporalio.client import AsyncActivityCancelledError
from temporalio.service import RPCError, RPCStatusCode

from ...protocol import values
from .. import contract
from ..contract import Counts, Progress

EVERY = 0.5  # The seconds between two heartbeats.
_TELL_SDK_EVERY = 5.0  # It ends an activity of which it has heard nothing for 15 s.
# Progress that nobody follows is only for Temporal's own pages. A workflow's running calls share
# the room for their heartbeats, so it gets little of that.
_MOST_UNFOLLOWED = 4096


class Heartbeats:
    def __init__(self, carried: Sequence[Any], is_followed: bool) -> None:
        """`carried` is what an earlier activity of this call has left, if there was one."""
        info = activity.info()
        kept = info.heartbeat_details or carried or [{}, b""]
        counts = contract.read_counts(kept[0])
        # A try that ends in good order says so. Any other was lost before its first heartbeat.
        silent = max(0, info.attempt - 1 - (counts.tries if info.heartbeat_details else 0))
        self.before = Counts(counts.attempts + silent, counts.losses + silent, info.attempt)
        self.checkpoint: bytes = kept[1]
        self._counts = self.before
        self._losses = self.before.losses  # Those before this try, until it saves a checkpoint.
        self._progress: tuple[int, msgspec.Raw] | None = None
        self._most_progress = contract.MOST_BYTES_SHOWN if is_followed else _MOST_UNFOLLOWED
        self._beating: asyncio.Task[None] | None = None
        self._sending = asyncio.Lock()
        self._began = self._told_sdk = time.monotonic()

    def begin(self) -> None:
        self._count_as_lost()
        self._beating = asyncio.create_task(self._beat())

    def end(self) -> None:
        if self._beating is not None:
            self._beating.cancel()
        if self._told_sdk != self._began:
            self._tell_sdk()  # It may send the last that it has heard along with a failure.

    def settle(self, has_run: bool, is_loss: bool) -> None:
        """This try has ended in good order, so it can be counted as what it was."""
        losses = self._losses + 1 if is_loss else 0 if has_run else self._losses
        self._counts = Counts(self.before.attempts + has_run, losses, self.before.tries)

    def note_checkpoint(self, checkpoint: bytes) -> None:
        if checkpoint != self.checkpoint:
            self.checkpoint, self._losses = checkpoint, 0
            self._count_as_lost()

    def note_progress(self, packed: msgspec.Raw) -> None:
        self._progress = (self._progress[0] + 1 if self._progress else 0, packed)

    def progress(self) -> Progress | None:
        """The latest report, unless it is too large. Only those that are sent get decoded."""
        if self._progress is None or len(self._progress[1]) > self._most_progress:
            return None
        text = values.for_json(values.unpack(bytes(self._progress[1])))
        serial = f"{self._counts.attempts}.{self._progress[0]}"
        return Progress(serial, msgspec.Raw(text)) if len(text) <= self._most_progress else None

    def carried(self) -> list[Any]:
        """What another activity needs to go on with the call."""
        return [msgspec.to_builtins(self._counts), self.checkpoint]

    async def store(self) -> None:
        """Return once the server has all of it, which the SDK's own heartbeat does not tell."""
        handle = activity.client().get_async_activity_handle(task_token=activity.info().task_token)
        async with self._sending:
            while True:
                try:
                    return await handle.heartbeat(*self._details())
                except (RPCError, AsyncActivityCancelledError) as error:
                    if not isinstance(error, RPCError) or error.status is RPCStatusCode.NOT_FOUND:
                        self._tell_sdk()  # It learns that the activity is over, and cancels that.
                    await asyncio.sleep(EVERY)

    def _count_as_lost(self) -> None:
        """A running try does so in advance, since a machine that is lost cannot say that it is."""
        before = self.before
        self._counts = Counts(before.attempts + 1, self._losses + 1, before.tries, is_open=True)

    async def _beat(self) -> None:
        await asyncio.sleep(EVERY)  # A quick call sends no heartbeat at all.
        while True:
            await self.store()
            if time.monotonic() - self._told_sdk < _TELL_SDK_EVERY:
                await asyncio.sleep(EVERY)
                continue
            async with self._sending:  # A new checkpoint waits, so that this one arrives first.
                self._tell_sdk()
                await asyncio.sleep(EVERY)

    def _tell_sdk(self) -> None:
        self._told_sdk = time.monotonic()
        activity.heartbeat(*self._details())

    def _details(self) -> list[Any]:
        progress = self.progress()
        return self.carried() + ([contract.as_payload(progress)] if progress else [])
