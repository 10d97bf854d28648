"""The activities of one call. Temporal retries each, so this only finds a machine for a stamp.

A call goes to the fleet's queue, where any bridge may take it. If it has a stamp and is refused or
left lying there, it turns to the queue of its generation, whose bridges take every task at once,
however busy they are. If it is left lying there too, a check decides whether the stamp is stale.

This is replayed in users' histories. Change its steps only under `workflow.patched`.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    RetryState,
    TimeoutError,
    TimeoutType,
)

from ..protocol import errors
from . import contract
from .contract import Request

_SILENCE = timedelta(seconds=10)  # A machine that sends no heartbeat for this long is lost.
_FIRST_PATIENCE = timedelta(seconds=2)  # How long a stamped call may lie in the fleet's queue.
_PATIENCE, _MOST_PATIENCE = timedelta(seconds=3), timedelta(seconds=24)  # And in its generation's.
# The bridge decides whether there is another try, so their number has no limit here.
_RETRIES = RetryPolicy(timedelta(seconds=1), 1.5, timedelta(seconds=5))
# Each activity copies its input into the history, and Temporal ends a workflow at 50 MB.
_MOST_COPIED = 16 * 1024 * 1024
_EVENTS_OF_A_ROUND = 16 * 1024


class _NotRun(Exception):
    """No machine has gone on with the call. `carried` is what its earlier attempts have left."""

    def __init__(self, carried: Sequence[Any], was_refused: bool) -> None:
        self.carried = carried
        self.was_refused = was_refused


class Schedule:
    def __init__(self, request: Request, queue: str, began: datetime) -> None:
        self._request = request
        self._queue = queue
        self._deadline = None if request.limit is None else began + request.limit

    async def run(self) -> RawValue:
        """The call's result. Raises a `GenswapError`."""
        given, stamp = contract.as_payload(self._request), self._request.generation
        if stamp is None:
            return await self._activity(contract.CALL, [given], self._queue)
        queue, patience, copied = self._queue, _FIRST_PATIENCE, 0
        carried: Sequence[Any] = ()
        while copied < _MOST_COPIED:
            try:
                return await self._activity(contract.CALL, [given, *carried], queue, patience)
            except _NotRun as unrun:
                carried, was_refused = unrun.carried or carried, unrun.was_refused
            # A checkpoint is in the history twice, as it comes back and as it goes out again.
            copied += len(given.payload.data) + _EVENTS_OF_A_ROUND
            copied += sum(2 * len(each) for each in carried if isinstance(each, bytes))
            if queue == self._queue:
                queue, patience = contract.queue_of(self._queue, stamp), _PATIENCE
            elif was_refused:
                await workflow.sleep(0.5)  # That bridge is about to stop polling this queue.
            else:
                checks = contract.queue_of_checks(self._queue)
                await self._activity(contract.CHECK, [contract.as_payload(stamp)], checks)
                patience = min(2 * patience, _MOST_PATIENCE)
        raise errors.OverloadedError(
            f"{self._request.name} was handed on too often among the machines of {stamp}.",
            "Let the deploys settle, or send smaller arguments, and call again.",
        )

    async def _activity(
        self, name: str, args: list[Any], queue: str, patience: timedelta | None = None
    ) -> RawValue:
        left = None if self._deadline is None else self._deadline - workflow.now()
        if left is not None and left <= timedelta(0):
            raise contract.timed_out(self._request, self._queue)
        if left is not None and patience is not None and left <= patience:
            patience = None
        activity = workflow.start_activity(
            name,
            args=args,
            task_queue=queue,
            result_type=RawValue,
            schedule_to_close_timeout=left,
            schedule_to_start_timeout=patience,
            start_to_close_timeout=left or contract.FOR_EVER,
            heartbeat_timeout=_SILENCE,
            retry_policy=_RETRIES,
            # A bridge can tell a cancel from a time-out only while the workflow is still open.
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            summary=self._request.name,
        )
        try:
            # Without the shield, a result that crossed a cancel would swallow that cancel.
            result: RawValue = await asyncio.shield(activity)
            return result
        except asyncio.CancelledError:
            activity.cancel()
            with contextlib.suppress(ActivityError):
                await activity
            raise
        except ActivityError as failure:
            raise self._meaning(failure, patience is not None) from None

    def _meaning(self, failure: ActivityError, may_move: bool) -> Exception:
        cause = failure.cause
        if isinstance(cause, TimeoutError):
            carried = cause.last_heartbeat_details[:2]
            if may_move and cause.type is TimeoutType.SCHEDULE_TO_START:
                return _NotRun(carried, was_refused=False)
            return self._timed_out(carried[0]["attempts"] if carried else 0, cause.cause)
        if failure.retry_state is RetryState.TIMEOUT:  # There was no time left for another try.
            return self._timed_out(0, cause)
        error = contract.error_of(cause)
        if isinstance(cause, ApplicationError) and len(cause.details) > 1:
            return _NotRun(cause.details[1:], was_refused=True)
        return error

    def _timed_out(self, attempts: int, last: BaseException | None) -> Exception:
        is_ours = isinstance(last, ApplicationError)
        said = f" Its last try ended so: {contract.error_of(last).message}" if is_ours else ""
        return contract.timed_out(self._request, self._queue, attempts, said)
