"""Gives the progress and the asks of a running workflow to the callbacks of `call`."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Coroutine
from datetime import timedelta
from typing import Any

import msgspec
from temporalio.client import WorkflowHandle
from temporalio.common import RawValue
from temporalio.service import RPCError

from ..protocol.outcomes import allows
from . import contract
from .contract import Progress, Result

Callback = Callable[[Any], Any]
Handle = WorkflowHandle[Any, RawValue]

_LOOK_EVERY = 0.25
_LONGEST_LOOK = timedelta(seconds=2)


class Follower:
    """Looks for progress in the activity's heartbeats, and for an ask in the workflow's memo."""

    def __init__(
        self, handle: Handle, on_progress: Callback | None, on_ask: Callback | None
    ) -> None:
        self._handle = handle
        self._on_progress = on_progress
        self._on_ask = on_ask
        self._reported: str | None = None
        self._answers: dict[str, bool] = {}
        self._delivered: set[str] = set()

    async def follow(self, result: Coroutine[Any, Any, Result]) -> Result:
        if self._on_progress is None and self._on_ask is None:
            return await result
        ending = asyncio.create_task(result)
        try:
            while not (await asyncio.wait([ending], timeout=_LOOK_EVERY))[0]:
                await self._look()
            return ending.result()
        finally:
            ending.cancel()
            ending.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def report(self, progress: Progress | None) -> None:
        if self._on_progress and progress and progress.serial != self._reported:
            self._reported = progress.serial
            await _settled(self._on_progress(progress.value))

    async def _look(self) -> None:
        try:
            seen = await self._handle.describe(rpc_timeout=_LONGEST_LOOK)
        except RPCError:
            return  # If the server stays away, the wait for the result says so.
        for activity in seen.raw_description.pending_activities:
            for payload in activity.heartbeat_details.payloads[2:]:
                await self.report(msgspec.json.decode(payload.data, type=Progress))
        ask = await seen.memo_value(contract.ASK, None)
        if ask and self._on_ask and not seen.close_time:
            await self._answer(self._on_ask, *ask)

    async def _answer(self, on_ask: Callback, id: str, question: object) -> None:
        if id not in self._answers:
            self._answers[id] = allows(await _settled(on_ask(question)))
        elif id in self._delivered:
            return
        with contextlib.suppress(RPCError):  # The next look tries again, unless the call has ended.
            await self._handle.signal(contract.ANSWER, args=[id, self._answers[id]])
            self._delivered.add(id)


async def _settled(returned: object) -> object:
    return await returned if inspect.isawaitable(returned) else returned
