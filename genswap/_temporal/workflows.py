"""A call as a workflow makes it: `call_tool`, and the workflow that makes nothing but one call.

This is replayed in users' histories. Change its steps only under `workflow.patched`.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from typing import Any

import msgspec
from temporalio import workflow
from temporalio.common import RawValue

from ..protocol import errors
from ..protocol.errors import GenswapError
from ..protocol.outcomes import allows, declined
from . import contract
from .contract import Request
from .scheduling import Schedule

OnAsk = Callable[[Any], Awaitable[object]]


async def call_tool(
    name: str,
    args: Mapping[str, Any] | None = None,
    *,
    queue: str,
    generation: str | None = None,
    timeout: float | None = None,
    on_ask: OnAsk | None = None,
) -> Any:
    """In a workflow: call a tool on any machine whose bridge polls `queue`, and return its value.

    With `generation`, only a machine that serves that one runs it. `timeout` covers every attempt
    and all waiting. `on_ask` gets each question and returns True to allow it, or False; without it
    an ask is declined. A failure is an `ApplicationError`, whose `type` is the error's code.
    """
    try:
        contract.check_queue(queue)
        request = contract.new_request(name, args, generation, timeout)
        result = await _call(request, queue, workflow.now(), on_ask)
    except GenswapError as error:
        # Any other kind of error would not fail the workflow, but hang it.
        raise contract.as_failure(error) from None
    return msgspec.json.decode(result.payload.data)["value"]


# A TypeError is what a start with the wrong number of arguments gives, and it must not hang.
@workflow.defn(name=contract.CALL, sandboxed=False, failure_exception_types=[TypeError])
class CallWorkflow:
    """Bridges run this for callers that are no workflow. It shows their asks in its memo."""

    def __init__(self) -> None:
        self._answers: dict[str, bool] = {}

    @workflow.run
    async def run(self, given: RawValue) -> RawValue:
        info = workflow.info()
        try:
            contract.check_queue(info.task_queue)
            request = contract.read_request(given)
            on_ask = self._show if request.asks else None
            return await _call(request, info.task_queue, info.workflow_start_time, on_ask)
        except GenswapError as error:
            raise contract.as_failure(error) from None

    @workflow.signal(name=contract.ANSWER)
    def answer(self, id: str, allow: bool) -> None:
        self._answers.setdefault(id, allow)  # Callers with the same key may both answer.

    async def _show(self, question: object) -> bool:
        update = workflow.current_update_info()
        assert update is not None
        workflow.upsert_memo({contract.ASK: contract.as_payload([update.id, question])})
        await workflow.wait_condition(lambda: update.id in self._answers)
        if workflow.memo_value(contract.ASK, [None])[0] == update.id:
            workflow.upsert_memo({contract.ASK: None})
        return self._answers[update.id]


async def _call(request: Request, queue: str, began: datetime, on_ask: OnAsk | None) -> RawValue:
    request.id, request.asks = workflow.uuid4().hex, on_ask is not None
    schedule = Schedule(request, queue, began)
    if on_ask is None:
        return await schedule.run()
    return await _Asks(on_ask).attend(contract.update_for_asks(request.id), schedule)


class _Asks:
    """Answers the updates by which a bridge asks.

    A decline cancels the activity in the very step that stores the answer. So the call does not
    run again, even if its machine is lost before it hears of that.
    """

    def __init__(self, on_ask: OnAsk) -> None:
        self._on_ask = on_ask
        self._asking: list[asyncio.Task[Any]] = []
        self._stop: Exception | None = None

    async def attend(self, update: str, schedule: Schedule) -> RawValue:
        self._call = asyncio.create_task(schedule.run())
        workflow.set_update_handler(update, self._ask)
        # A `finally` would also run when a worker that has stopped is collected, in no workflow.
        self._call.add_done_callback(lambda _: self._close(update))
        try:
            return await self._call
        except asyncio.CancelledError:
            if self._stop is None or _this_task().cancelling():
                raise
            raise self._stop from None

    def _close(self, update: str) -> None:
        workflow.set_update_handler(update, None)
        for task in self._asking:
            task.cancel()

    async def _ask(self, question: Any) -> bool:
        self._asking.append(_this_task())
        try:
            if self._stop is None and await self._is_allowed(question):
                return True
            stop: Exception = declined()
        except Exception as error:  # It belongs to the caller of `call_tool`, and not the bridge.
            stop = error
        if self._stop is None:
            self._stop = stop
            self._call.cancel()
        return False

    async def _is_allowed(self, question: object) -> bool:
        answer: object = self._on_ask(question)
        if inspect.isawaitable(answer):
            answer = await answer
        try:
            return allows(answer)
        except TypeError as error:
            raise errors.BadRequestError(f"{error}.", "Correct the workflow.") from None


def _this_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task is not None
    return task
