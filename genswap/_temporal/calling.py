"""`call`: starts the workflow of one call from a plain program, and waits for its end."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import msgspec
from temporalio import exceptions
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import RawValue, WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.service import RPCError

from ..protocol import errors, traces, values
from . import contract, server_errors
from .contract import Private, Request, Result
from .following import Callback, Follower, Handle

# The workflow applies the time-out, but only a bridge runs it. So the server ends it this much
# later, and after as long again we stop waiting for the server to say so.
_PATIENCE = timedelta(seconds=1)
_ONE_REQUEST = timedelta(seconds=10)


async def call(
    client: Client,
    name: str,
    args: Mapping[str, Any] | None = None,
    *,
    queue: str,
    generation: str | None = None,
    timeout: float | None = None,
    meta: Mapping[str, str] | None = None,
    key: str | None = None,
    on_progress: Callback | None = None,
    on_ask: Callback | None = None,
) -> Any:
    """Call a tool on any machine whose bridge polls `queue`, and return its value.

    `client` is Temporal's. With `generation`, only a machine that serves that one runs it. The same
    tool and `key` give the same call. `meta`, the callbacks and the errors are those of
    `AsyncClient.call`, and cancelling the task cancels the call.
    """
    contract.check_queue(queue)
    request = contract.new_request(name, args, generation, timeout, meta)
    request.private = Private(
        asks=on_ask is not None, progress=on_progress is not None, trace=traces.current()
    )
    id = _workflow_id(queue, request.name, key)
    # A cancel must not overtake the start, so that goes on whatever happens to this task.
    starting = asyncio.create_task(_start(client, id, request, queue))
    try:
        await asyncio.wait([starting])
        handle = starting.result()
        follower = Follower(handle, on_progress, on_ask)
        result = await follower.follow(_result(client, handle, request, queue))
    except _Failed as failed:
        raise failed.error from None
    except BaseException:
        # Ctrl-C, a cancelled task or a callback's error: nobody waits for the call any more.
        await asyncio.shield(_cancel(starting))
        raise
    await follower.report(result.progress)
    return result.value


class _Failed(Exception):
    """The call's own error, which a callback's must not be taken for."""

    def __init__(self, error: errors.GenswapError) -> None:
        self.error = error


def _workflow_id(queue: str, name: str, key: object) -> str:
    if key is None:
        return f"genswap/{name}/{os.urandom(16).hex()}"
    if not isinstance(key, str):
        raise errors.BadRequestError(f"The key is of type {type(key).__name__}.", "Give a string.")
    return f"genswap/{name}/{hashlib.sha256(values.pack([queue, name, key])).hexdigest()[:32]}"


async def _start(client: Client, first_id: str, request: Request, queue: str) -> Handle:
    """A refusal does not spend a key, as it makes no job. The key then stands for the next ID."""
    limit = None if request.limit is None else request.limit + _PATIENCE
    id, refusals = first_id, 0
    while True:
        try:
            return await client.start_workflow(
                contract.CALL,
                contract.as_payload(request),
                id=id,
                task_queue=queue,
                result_type=RawValue,
                execution_timeout=limit,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                rpc_timeout=min(_ONE_REQUEST, limit + _PATIENCE) if limit else _ONE_REQUEST,
            )
        except exceptions.WorkflowAlreadyStartedError:
            ended: Handle = client.get_workflow_handle(id, result_type=RawValue)
        except RPCError as error:
            raise _Failed(server_errors.explain(error, client, sent=True)) from None
        except RuntimeError as error:  # A lazy client connects only now.
            address = client.service_client.config.target_host
            raise _Failed(server_errors.unreachable(address, str(error))) from None
        if not await _was_refused(client, ended):
            return ended
        refusals += 1
        id = f"{first_id}/{refusals}"


async def _was_refused(client: Client, ended: Handle) -> bool:
    try:
        await ended.result()
    except WorkflowFailureError as failure:
        error = contract.error_of(failure.cause)
        return isinstance(error, contract.REFUSALS) and not error.details.get("ran")
    except RPCError as error:
        raise _Failed(server_errors.explain(error, client, sent=True)) from None
    return False


async def _result(client: Client, handle: Handle, request: Request, queue: str) -> Result:
    limit = None if request.limit is None else (request.limit + 2 * _PATIENCE).total_seconds()
    try:
        async with asyncio.timeout(limit):
            return msgspec.json.decode((await handle.result()).payload.data, type=Result)
    except RPCError as error:
        raise _Failed(server_errors.explain(error, client, sent=True)) from None
    except TimeoutError:
        raise _Failed(contract.timed_out(request, queue, None)) from None
    except WorkflowFailureError as failure:
        match failure.cause:
            case exceptions.TimeoutError() if limit is not None:
                raise _Failed(contract.timed_out(request, queue, None)) from None
            case exceptions.CancelledError() | exceptions.TerminatedError():
                message = f"The workflow {handle.id} was cancelled or terminated."
                raise _Failed(errors.CallCancelledError(message)) from None
        raise _Failed(contract.error_of(failure.cause)) from None


async def _cancel(starting: asyncio.Task[Handle]) -> None:
    with contextlib.suppress(_Failed, RPCError):  # It never began, or has ended by now.
        await (await starting).cancel(rpc_timeout=_ONE_REQUEST)
