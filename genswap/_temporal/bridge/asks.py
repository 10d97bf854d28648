"""Puts a handler's question to the call's workflow, as an update."""

from __future__ import annotations

import asyncio

from temporalio import activity
from temporalio.client import WorkflowUpdateFailedError, WorkflowUpdateRPCTimeoutOrCancelledError
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from ...protocol import errors
from .. import contract
from .heartbeats import EVERY

_FINAL = (RPCStatusCode.FAILED_PRECONDITION, RPCStatusCode.PERMISSION_DENIED)


async def is_allowed(call_id: str, ask_id: str, question: RawValue) -> bool:
    """Temporal answers an update that it has seen before by itself, so nobody is asked twice."""
    info = activity.info()
    handle = activity.client().get_workflow_handle(
        info.workflow_id or "", run_id=info.workflow_run_id
    )
    while True:
        try:
            update = contract.update_for_asks(call_id)
            return await handle.execute_update(update, question, id=f"{call_id}/{ask_id}") is True
        except WorkflowUpdateFailedError:
            return False  # The workflow has stopped waiting for this call.
        except WorkflowUpdateRPCTimeoutOrCancelledError:
            # The SDK gives this in place of our own task's cancel too.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None
        except RPCError as error:
            if error.status in _FINAL:
                raise errors.BadRequestError(
                    f"Temporal refused to pass an ask on: {error.message.rstrip('.')}.",
                    "A workflow takes 2,000 updates, so continue it as new before that.",
                ) from None
        await asyncio.sleep(EVERY)
