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
from datetime import UTC, datetime, timedelta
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
from ..protocol.errors import GenswapError
from . import contract
from .contract import Check, Counts, Request

_SILENCE = timedelta(seconds=10)  # A machine that sends no heartbeat for this long is lost.
_FIRST_PATIENCE = timedelta(seconds=2)  # How long a stamped call may lie in the fleet's queue.
# How long it may lie in its generation's queue before each check. The times grow, since checks that
# keep finding the stamp served mean that its machines are overloaded.
_PATIENCE = [timedelta(seconds=each) for each in (3, 3, 6, 12, 24)]
_LEAST_PATIENCE = timedelta(seconds=0.4)  # A bridge may need this long to follow a swap.
_NEVER = datetime.max.replace(tzinfo=UTC)
# The bridge decides whether there is another try, so their number has no limit here.
_RETRIES = RetryPolicy(timedelta(seconds=1), 1.5, timedelta(seconds=5))
# Each activity copies its input into the history, and Temporal ends a workflow at 50 MB.
_MOST_COPIED = 16 * 1024 * 1024
_EVENTS_OF_A_ROUND = 16 * 1024  # The bytes that a try and its check add beside that input.


class _Refused(Exception):
    """The machine that took the call does not serve its stamp."""


class _Untaken(Exception):
    """No machine took the call in time."""


class Schedule:
    def __init__(self, request: Request, queue: str, began: datetime) -> None:
        self._request = request
        self._given = contract.as_payload(request)
        self._queue = queue
        self._deadline = None if request.limit is None else began + request.limit
        # These are what the activities so far have left.
        self._counts = Counts()
        self._checkpoint = b""
        self._last_error: GenswapError | None = None

    async def run(self) -> RawValue:
        """The call's result. Raises a `GenswapError`."""
        stamp = self._request.generation
        with contextlib.suppress(_Refused, _Untaken):
            return await self._try(self._queue, None if stamp is None else _FIRST_PATIENCE)
        if stamp is None:
            raise self._timed_out()
        checks = copied = 0
        while copied < _MOST_COPIED:
            # A checkpoint is in the history twice, as it comes back and as it goes out again.
            copied += len(self._given.payload.data) + 2 * len(self._checkpoint) + _EVENTS_OF_A_ROUND
            began, patience = workflow.now(), _PATIENCE[min(checks, len(_PATIENCE) - 1)]
            try:
                return await self._try(contract.queue_of(self._queue, stamp), patience)
            except _Refused:
                await workflow.sleep(0.5)  # That bridge is about to stop polling this queue.
            except _Untaken:
                checks += 1
                await self._check(stamp, began, min(began + patience, self._deadline or _NEVER))
        raise errors.OverloadedError(
            f"{self._request.name} was handed on too often among the machines of {stamp}.",
            "Let the deploys settle, or send smaller arguments, and call again.",
        )

    async def _try(self, queue: str, patience: timedelta | None) -> RawValue:
        left = self._left()
        if left is not None and left <= timedelta(0):
            raise self._timed_out()
        args: list[Any] = [self._given]
        if self._counts.attempts or self._checkpoint:
            args += [contract.as_payload(self._counts), self._checkpoint]
        try:
            return await self._activity(contract.CALL, args, queue, left, patience)
        except ActivityError as failure:
            raise self._meaning(failure) from None

    async def _check(self, stamp: str, began: datetime, until: datetime) -> None:
        """It may outlast the time-out a little, since a stale stamp is the better thing to hear."""
        if until - began < _LEAST_PATIENCE:
            return
        left = self._left()
        check = Check(stamp, (until - began).total_seconds(), until.timestamp())
        try:
            await self._activity(
                contract.CHECK,
                [contract.as_payload(check)],
                contract.queue_of_checks(self._queue),
                None if left is None else max(left, _LEAST_PATIENCE),
            )
        except ActivityError as failure:
            if failure.retry_state is RetryState.TIMEOUT or isinstance(failure.cause, TimeoutError):
                raise self._timed_out() from None
            error = contract.error_of(failure.cause)
            raise errors.amended(error, ran=True) if self._counts.attempts else error from None
        self._last_error = None  # Whichever machine has refused it, the stamp may be served.

    async def _activity(
        self,
        name: str,
        args: list[Any],
        queue: str,
        limit: timedelta | None,
        patience: timedelta | None = None,
    ) -> RawValue:
        activity = workflow.start_activity(
            name,
            args=args,
            task_queue=queue,
            result_type=RawValue,
            schedule_to_close_timeout=limit,
            schedule_to_start_timeout=patience,
            start_to_close_timeout=limit or contract.FOR_EVER,
            heartbeat_timeout=_SILENCE,
            retry_policy=_RETRIES,
            # A bridge can tell a cancel from a time-out only while the workflow is still open.
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            summary=self._request.name,
        )
        try:
            # If we awaited the activity itself, a result that crossed a cancel would swallow that.
            await workflow.wait([activity])
        except asyncio.CancelledError:
            await _cancel(activity)
            raise
        result: RawValue = activity.result()
        return result

    def _meaning(self, failure: ActivityError) -> Exception:
        cause = failure.cause
        if isinstance(cause, TimeoutError):
            is_untaken = cause.type is TimeoutType.SCHEDULE_TO_START
            last = cause.cause
            was_lost = isinstance(last, TimeoutError) or not (is_untaken or last)
            self._take_over(cause.last_heartbeat_details, was_lost)
            if isinstance(last, ApplicationError):
                self._last_error = contract.error_of(last)
            elif was_lost:
                self._last_error = None
            return _Untaken() if is_untaken else self._timed_out()
        error = self._last_error = contract.error_of(cause)
        if failure.retry_state is RetryState.TIMEOUT:  # There was no time left for another try.
            return contract.timed_out(self._request, self._queue, None, error)
        if isinstance(cause, ApplicationError) and cause.details[1:] and self._request.generation:
            self._take_over(cause.details[1:], was_lost=False)
            return _Refused()
        return error

    def _take_over(self, carried: Sequence[Any], was_lost: bool) -> None:
        """Keep an activity's counts and checkpoint for the next one."""
        if carried:
            self._counts, self._checkpoint = contract.read_counts(carried[0]), carried[1]
        # A try that was lost before its first heartbeat is not yet among the counts.
        silent = was_lost and not self._counts.is_open
        self._counts = Counts(self._counts.attempts + silent, self._counts.losses + silent)

    def _left(self) -> timedelta | None:
        return None if self._deadline is None else self._deadline - workflow.now()

    def _timed_out(self) -> GenswapError:
        if self._deadline is None:  # The workflow's own time-out has passed to its activity.
            return errors.CallTimeoutError(
                f"{self._request.name} ran past its workflow's time-out."
            )
        return contract.timed_out(
            self._request, self._queue, self._counts.attempts, self._last_error
        )


async def _cancel(activity: workflow.ActivityHandle[RawValue]) -> None:
    try:
        # A condition is tested only after all that is ready has run. So a failure that came
        # with the cancel reaches the handle first, and is not logged as one that nobody has read.
        await workflow.wait_condition(lambda: True)
    finally:
        activity.cancel()
    with contextlib.suppress(ActivityError):
        await activity
