"""`call`: starts the workflow of one call from a plain program, and follows it to its end."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import inspect
import os
from collections.abc import Callable, Coroutine, Mapping
from datetime import timedelta
from typing import Any

import msgspec
from temporalio import exceptions
from temporalio.client import Client, WorkflowFailureError, WorkflowHandle
from temporalio.common import RawValue, WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.service import RPCError

from ..protocol import errors, values
from ..protocol.outcomes import allows
from . import contract, server_errors
from .contract import Progress, Request, Result

Callback = Callable[[Any], Any]
Handle = WorkflowHandle[Any, RawValue]

_LOOK_EVERY = 0.25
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
    key: str | None = None,
    on_progress: Callback | None = None,
    on_ask: Callback | None = None,
) -> Any:
    """Call a tool on any machine whose bridge polls `queue`, and return its value.

    `client` is Temporal's. With `generation`, only a machine that serves that one runs it. The same
    tool and `key` give the same call. The callbacks and the errors are those of `AsyncClient.call`,
    and cancelling the task cancels the call.
    """
    contract.check_queue(queue)
    request = contract.new_request(name, args, generation, timeout)
    request.asks, request.progress = on_ask is not None, on_progress is not None
    id = _workflow_id(queue, request.name, key)
    handle: Handle = client.get_workflow_handle(id, result_type=RawValue)
    follower = _Follower(handle, on_progress, on_ask)
    # A cancel must not overtake the start, so that goes on whatever happens to this task.
    starting = asyncio.create_task(_start(client, id, request, queue))
    try:
        await asyncio.shield(starting)
        result = await follower.follow(_result(client, handle, request, queue))
    except _Failed as failed:
        raise failed.error from None
    except BaseException:
        # Ctrl-C, a cancelled task or a callback's error: nobody waits for the call any more.
        await asyncio.shield(_cancel(handle, starting))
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


async def _start(client: Client, id: str, request: Request, queue: str) -> None:
    limit = None if request.limit is None else request.limit + _PATIENCE
    try:
        await client.start_workflow(
            contract.CALL,
            contract.as_payload(request),
            id=id,
            task_queue=queue,
            execution_timeout=limit,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            rpc_timeout=min(_ONE_REQUEST, limit + _PATIENCE) if limit else _ONE_REQUEST,
        )
    except exceptions.WorkflowAlreadyStartedError:
        pass  # The call with this key has ended, and its result is ours.
    except RPCError as error:
        raise _Failed(server_errors.explain(error, client, sent=True)) from None


async def _result(client: Client, handle: Handle, request: Request, queue: str) -> Result:
    limit = None if request.limit is None else (request.limit + 2 * _PATIENCE).total_seconds()
    try:
        async with asyncio.timeout(limit):
            return msgspec.json.decode((await handle.result()).payload.data, type=Result)
    except RPCError as error:
        raise _Failed(server_errors.explain(error, client, sent=True)) from None
    except TimeoutError:
        raise _Failed(contract.timed_out(request, queue)) from None
    except WorkflowFailureError as failure:
        match failure.cause:
            case exceptions.TimeoutError() if limit is not None:
                raise _Failed(contract.timed_out(request, queue)) from None
            case exceptions.CancelledError() | exceptions.TerminatedError():
                message = f"The workflow {handle.id} was cancelled or terminated."
                raise _Failed(errors.CallCancelledError(message)) from None
        raise _Failed(contract.error_of(failure.cause)) from None


async def _cancel(handle: Handle, starting: asyncio.Task[None]) -> None:
    with contextlib.suppress(_Failed, RPCError):  # It never began, or has ended by now.
        await starting
        await handle.cancel(rpc_timeout=_ONE_REQUEST)


class _Follower:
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
            seen = await self._handle.describe(rpc_timeout=_PATIENCE * 2)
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
