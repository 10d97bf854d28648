"""What Temporal keeps of a call from one try of its activity to the next.

A heartbeat has the counts, the supervisor's checkpoint and, last, the latest progress.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

import msgspec
from temporalio import activity
from temporalio.client import AsyncActivityCancelledError
from temporalio.service import RPCError

from ...protocol import values
from .. import contract
from ..contract import Counts, Progress

EVERY = 0.5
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
        self._timer: asyncio.TimerHandle | None = None

    def begin(self) -> None:
        self._count_as_lost()
        # A quick call sends no heartbeat at all.
        self._timer = asyncio.get_running_loop().call_later(EVERY, self._tick)

    def end(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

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
        while True:
            details = self._details()
            activity.heartbeat(*details)  # Or the SDK would send an older one after ours.
            try:
                return await handle.heartbeat(*details)
            except (RPCError, AsyncActivityCancelledError):
                # If the activity is over, the SDK learns that too, and cancels this task.
                await asyncio.sleep(EVERY)

    def _count_as_lost(self) -> None:
        """A running try does so in advance, since a machine that is lost cannot say that it is."""
        self._counts = Counts(self.before.attempts + 1, self._losses + 1, self.before.tries, True)

    def _tick(self) -> None:
        activity.heartbeat(*self._details())
        self._timer = asyncio.get_running_loop().call_later(EVERY, self._tick)

    def _details(self) -> list[Any]:
        progress = self.progress()
        return self.carried() + ([contract.as_payload(progress)] if progress else [])
