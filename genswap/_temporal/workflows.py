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
    meta: Mapping[str, str] | None = None,
    on_ask: OnAsk | None = None,
) -> Any:
    """In a workflow: call a tool on any machine whose bridge polls `queue`, and return its value.

    With `generation`, only a machine that serves that one runs it. `timeout` covers every attempt
    and all waiting. `on_ask` gets each question and returns True to allow it, or False; without it
    an ask is declined. A failure is an `ApplicationError`, whose `type` is the error's code.
    """
    if not workflow.in_workflow():
        raise errors.BadRequestError(
            "`call_tool` was called outside a workflow.",
            "In an activity or a plain program, use `genswap.temporal.call`.",
        )
    try:
        contract.check_queue(queue)
        request = contract.new_request(name, args, generation, timeout, meta)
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
        self._questions: dict[str, object] = {}
        self._answers: dict[str, bool] = {}

    @workflow.run
    async def run(self, given: RawValue) -> RawValue:
        info = workflow.info()
        try:
            contract.check_queue(info.task_queue)
            request = contract.read_request(given)
            on_ask = self._show if request.private.asks else None
            return await _call(request, info.task_queue, info.workflow_start_time, on_ask)
        except GenswapError as error:
            raise contract.as_failure(error) from None

    @workflow.signal(name=contract.ANSWER)
    def answer(self, id: str, allow: bool) -> None:
        self._answers.setdefault(id, allow)  # Callers with the same key may both answer.

    async def _show(self, question: object) -> bool:
        id = _this_update()
        self._questions[id] = question
        self._show_newest()
        _this_task().add_done_callback(lambda _: self._show_newest(without=id))
        await workflow.wait_condition(lambda: id in self._answers)
        return self._answers[id]

    def _show_newest(self, without: str = "") -> None:
        self._questions.pop(without, None)
        newest = next(reversed(self._questions.items()), None)
        workflow.upsert_memo({contract.ASK: newest and contract.as_payload(newest)})


async def _call(request: Request, queue: str, began: datetime, on_ask: OnAsk | None) -> RawValue:
    request.private.id, request.private.asks = workflow.uuid4().hex, on_ask is not None
    schedule = Schedule(request, queue, began)
    if on_ask is None:
        return await schedule.run()
    return await _Asks(on_ask).attend(contract.name_for_asks(request.private.id), schedule)


class _Asks:
    """Answers the updates by which a bridge asks.

    A decline cancels the activity in the very step that stores the answer. So the call does not
    run again, even if its machine is lost before it hears of that.
    """

    def __init__(self, on_ask: OnAsk) -> None:
        self._on_ask = on_ask
        self._asking: dict[str, asyncio.Task[bool]] = {}  # By the ID of the update.
        self._withdrawn: set[str] = set()
        self._stop: Exception | None = None

    async def attend(self, name: str, schedule: Schedule) -> RawValue:
        self._call = asyncio.create_task(schedule.run())
        workflow.set_update_handler(name, self._ask)
        workflow.set_signal_handler(name, self._withdraw)
        # A `finally` would also run when a worker that has stopped is collected, in no workflow.
        self._call.add_done_callback(lambda _: self._close(name))
        try:
            return await self._call
        except asyncio.CancelledError:
            if self._stop is None or _this_task().cancelling():
                raise
            raise self._stop from None

    def _close(self, name: str) -> None:
        workflow.set_update_handler(name, None)
        workflow.set_signal_handler(name, None)
        for id in self._asking:
            self._withdraw(id)

    def _withdraw(self, id: str) -> None:
        self._withdrawn.add(id)  # The signal may have overtaken its update.
        if id in self._asking:
            self._asking[id].cancel()

    async def _ask(self, question: Any) -> bool | None:
        """None means that the question was withdrawn."""
        if self._stop is not None:
            return False
        if (id := _this_update()) in self._withdrawn:
            return None
        asking = self._asking[id] = asyncio.create_task(self._is_allowed(question))
        try:
            if await asking:
                return True
            stop: Exception = declined()
        except asyncio.CancelledError:
            if id in self._withdrawn:
                return None
            stop = errors.CallCancelledError("The workflow's `on_ask` was cancelled.")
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


def _this_update() -> str:
    update = workflow.current_update_info()
    assert update is not None
    return update.id
