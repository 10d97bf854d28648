"""One try of the activity `genswap.call`: at most one attempt by the supervisor.

The supervisor judges the attempt, `endings.py` says whether another follows, and only Temporal
repeats it.
"""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections.abc import Coroutine, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from ..._client.connection import Exchange
from ..._client.steps import Driver, follow_up, wait
from ...protocol import errors, ops, values, wire
from ...protocol.errors import GenswapError
from .. import contract
from ..contract import Request, Result
from . import endings
from .asks import Question
from .heartbeats import Heartbeats
from .slots import Slots

_MOST_LOSSES = 5


class _Event(Struct):
    kind: str
    value: msgspec.Raw = msgspec.Raw(values.NIL)
    question: msgspec.Raw = msgspec.Raw(values.NIL)
    ask_id: str = ""


_decode_event = msgspec.msgpack.Decoder(_Event).decode


class Attempt:
    def __init__(
        self, driver: Driver, leaving: asyncio.Event, request: Request, carried: Sequence[Any]
    ) -> None:
        """`leaving` is set when the bridge has cut its connection in order to exit."""
        self._driver = driver
        self._leaving = leaving
        self._request = request
        self._id = request.private.id or _id_of_activity()
        self._deadline = _deadline()
        self._heartbeats = Heartbeats(carried, request.private.progress)
        self._exchange: Exchange | None = None
        self._question: tuple[Question, asyncio.Task[None]] | None = None  # The one that is open.
        self._tasks: set[asyncio.Task[None]] = set()
        self._refusal: GenswapError | None = None  # Why we ended the attempt ourselves.

    async def run(self, slots: Slots) -> RawValue:
        try:
            self._check_losses()
            async with slots.take() as has_waited:
                if has_waited or _has_come_late():
                    await self._heartbeats.store()  # The call may have ended meanwhile.
                return self._result(await self._make())
        except GenswapError as error:
            raise await self._failure(error) from None
        except asyncio.CancelledError:
            # If the activity has only timed out, the call may go on elsewhere, and it still needs
            # the jobs that it has spawned.
            why = activity.cancellation_details()
            self._tell("cancel" if why and why.cancel_requested else "abandon")
            raise
        finally:
            self._heartbeats.end()
            for task in self._tasks:
                task.cancel()

    def _check_losses(self) -> None:
        counts = self._heartbeats.before
        if counts.losses >= _MOST_LOSSES:
            raise errors.AbortedError(
                f"{self._request.name} was given up, since it has lost its machine, or its worker "
                f"during an ask, {counts.losses} times in a row.",
                "See whether the tool brings its machine down, as by taking all its memory.",
                {"attempts": counts.attempts},
            )

    async def _make(self) -> Exchange:
        """Send the attempt, and attend to it until it has ended."""
        request, heartbeats = self._request, self._heartbeats
        if self._leaving.is_set():
            raise errors.SupervisorUnavailableError("The bridge is stopping.")
        header = wire.Request(
            wire.VERSION, 0, "attempt", request.name, request.generation, self._id
        )
        header.events, header.meta, header.trace = True, request.meta or None, request.private.trace
        if self._deadline is not None:
            header.timeout = max(0, self._deadline - time.monotonic())
        given = ops.Attempt(
            _packed(request.args), heartbeats.before.attempts + 1, heartbeats.checkpoint or None
        )
        exchange = self._exchange = self._driver.submit(header, wire.encode(given))
        heartbeats.begin()
        while True:
            await self._driver.run(wait(exchange, None, 0))
            if not exchange.events:
                return exchange
            events, exchange.events = exchange.events, []
            for event in map(_decode_event, events):
                if event.kind == "progress":
                    heartbeats.note_progress(event.value)
                elif event.kind == "checkpoint":
                    await self._keep(msgspec.msgpack.decode(event.value))
                elif event.kind == "ask":
                    question = Question(self._id, event.ask_id)
                    self._question = question, self._start(self._ask(question, event))
                elif event.kind == "ask_withdrawn" and self._question and request.private.asks:
                    question, asking = self._question
                    asking.cancel()
                    _ = self._start(question.withdraw())

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _keep(self, checkpoint: bytes) -> None:
        # A call that turns to another queue takes its arguments and its checkpoint along at once.
        room = min(contract.MOST_BYTES, contract.MOST_BYTES_TOGETHER - len(self._request.args))
        try:
            contract.check_size(
                f"A checkpoint of {self._request.name} takes", len(checkpoint), room
            )
        except GenswapError as error:
            self._refuse(error)
        else:
            self._heartbeats.note_checkpoint(checkpoint)
            await self._heartbeats.store()
            self._tell("confirm")

    async def _ask(self, question: Question, ask: _Event) -> None:
        try:
            allow = self._request.private.asks
            if allow:
                asked = contract.as_payload(values.unpack(bytes(ask.question)))
                what = f"A question of {self._request.name} takes"
                contract.check_size(what, len(asked.payload.data), contract.MOST_BYTES_SHOWN)
                allow = await question.is_allowed(asked)
        except GenswapError as error:
            self._refuse(error)
        else:
            self._tell("answer", allow=allow, ask_id=ask.ask_id)

    def _refuse(self, error: GenswapError) -> None:
        self._refusal = self._refusal or errors.amended(error, ran=True)
        self._tell("abandon")

    def _tell(self, op: str, **more: object) -> None:
        if self._exchange is not None and not self._exchange.done:
            follow_up(self._driver, self._exchange, op, {"id": self._id, **more})

    def _result(self, exchange: Exchange) -> RawValue:
        if self._refusal is not None:
            raise self._refusal
        value = values.for_json(values.unpack(exchange.result()))
        try:
            contract.check_size(f"The result of {self._request.name} takes", len(value))
        except GenswapError as error:
            raise errors.amended(error, ran=True) from None
        assert exchange.header is not None
        progress = self._heartbeats.progress() if self._request.private.progress else None
        return contract.as_payload(Result(msgspec.Raw(value), exchange.header.generation, progress))

    async def _failure(self, error: GenswapError) -> ApplicationError:
        heartbeats, reply = self._heartbeats, self._exchange.header if self._exchange else None
        if again := endings.again(error, reply, self._leaving.is_set()):
            heartbeats.settle(again.has_run, again.is_loss)
            await heartbeats.store()
            return contract.as_failure(again.error, again=True, delay=error.details.get("delay"))
        is_stale = isinstance(error, errors.PluginBundleStaleError)
        if is_stale and self._request.private.id and not endings.has_run(reply):
            heartbeats.settle(has_run=False, is_loss=False)
            return contract.as_failure(error, *heartbeats.carried())  # Our workflow goes on.
        has_ever_run = endings.has_run(reply) or heartbeats.before.attempts
        if isinstance(error, contract.REFUSALS) and has_ever_run:
            error = errors.amended(error, ran=True)
        return contract.as_failure(error)


def _id_of_activity() -> str:
    """For a workflow that has scheduled the activity by itself. Each try gets the same."""
    info = activity.info()
    return hashlib.sha256(f"{info.workflow_run_id} {info.activity_id}".encode()).hexdigest()[:32]


def _has_come_late() -> bool:
    """A bridge that was frozen finds old tasks waiting. A wrong clock only costs a heartbeat."""
    return time.time() - activity.info().started_time.timestamp() > 2


def _deadline() -> float | None:
    """Both times are the server's, so this machine's clock may be wrong."""
    info = activity.info()
    if not info.schedule_to_close_timeout:
        return None
    left = info.schedule_to_close_timeout - (info.started_time - info.scheduled_time)
    return time.monotonic() + left.total_seconds()


def _packed(args: msgspec.Raw) -> msgspec.Raw:
    try:
        return msgspec.Raw(values.pack(msgspec.json.decode(args)))
    except wire.UNREADABLE as error:
        raise errors.InvalidArgumentsError(f"The arguments cannot be read: {error}.") from None
