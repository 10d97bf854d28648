"""Puts a handler's question to the call's workflow, as an update."""

from __future__ import annotations

import asyncio
import contextlib

from temporalio import activity
from temporalio.api.errordetails.v1 import WorkflowNotReadyFailure
from temporalio.client import WorkflowUpdateFailedError, WorkflowUpdateRPCTimeoutOrCancelledError
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from ...protocol import errors
from .. import contract
from .heartbeats import EVERY


class Question:
    """Temporal answers an update that it has seen before by itself, so nobody is asked twice."""

    def __init__(self, call_id: str, ask_id: str) -> None:
        info = activity.info()
        self._workflow = activity.client().get_workflow_handle(
            info.workflow_id or "", run_id=info.workflow_run_id
        )
        self._name = contract.name_for_asks(call_id)
        self._id = f"{call_id}/{ask_id}"
        self._withdrawals = 0  # One that was withdrawn has to be put again under another ID.

    async def is_allowed(self, question: RawValue) -> bool:
        while True:
            try:
                answer = await self._workflow.execute_update(self._name, question, id=self._update)
            except WorkflowUpdateFailedError as failure:
                # This is never a decline, since nobody has said no.
                if not _was_dropped(failure):
                    raise errors.BadRequestError(
                        f"The workflow did not take an ask: {str(failure.cause).rstrip('.')}.",
                        f"Let its worker's interceptors pass the update {self._name}.",
                    ) from None
                await asyncio.sleep(EVERY)
            except WorkflowUpdateRPCTimeoutOrCancelledError:
                # The SDK gives this in place of our own task's cancel too.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError from None
            except RPCError as error:
                if _is_final(error):
                    raise errors.BadRequestError(
                        f"Temporal refused to pass an ask on: {error.message.rstrip('.')}.",
                        "A workflow takes 2,000 updates, so continue it as new before that.",
                    ) from None
                await asyncio.sleep(EVERY)
            else:
                if answer is not None:
                    return answer is True
                self._withdrawals += 1

    async def withdraw(self) -> None:
        # An attempt that is being cut short withdraws its question too, but the next one will want
        # the answer. Then this task is cancelled before it has said anything.
        await asyncio.sleep(EVERY)
        with contextlib.suppress(RPCError):  # It then stays open until the call ends.
            await self._workflow.signal(self._name, self._update)

    @property
    def _update(self) -> str:
        return f"{self._id}/{self._withdrawals}"


def _was_dropped(failure: WorkflowUpdateFailedError) -> bool:
    """A busy worker may end a task without reading its update, which the server then rejects."""
    return isinstance(failure.cause, ApplicationError) and failure.cause.type == "UnprocessedUpdate"


def _is_final(error: RPCError) -> bool:
    """A workflow whose tasks keep failing is "not ready", but only until its worker is mended."""
    if any(each.Is(WorkflowNotReadyFailure.DESCRIPTOR) for each in error.grpc_status.details):
        return False
    return error.status in (RPCStatusCode.FAILED_PRECONDITION, RPCStatusCode.PERMISSION_DENIED)
