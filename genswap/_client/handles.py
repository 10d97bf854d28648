"""The handle of a call or a job that is under way, as `start` and `job` return it."""

from __future__ import annotations

import time
from typing import Any

from msgspec.msgpack import decode

from ..protocol import errors, values
from ..protocol.outcomes import ENDED
from ..protocol.results import CallEvent, CallInfo
from .connection import Exchange
from .steps import Driver, Limit, Steps, Wait, abandon, control, limit_of, operation, send


class BaseCall:
    id: str
    """The ID of the call or job. Its handler sees the same as `ctx.call_id`."""

    def __init__(
        self,
        driver: Driver,
        id: str,
        name: str = "",
        plain: Exchange | None = None,
        limit: Limit | None = None,
    ) -> None:
        """`plain` is the request of a plain call. A job has none until somebody follows it."""
        self.id = id
        self._driver = driver
        self._name = name
        self._is_job = plain is None
        self._exchange = plain
        self._limit = limit

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    @operation
    def result(self, timeout: float | None = None) -> Steps[Any]:
        """Wait for the result, or raise the call's error.

        `timeout` only stops the waiting, with Python's `TimeoutError`. The call goes on.
        """
        exchange = self._follow()
        # Even a job that has ended takes a round trip, which a short time-out must not cut.
        if self._is_job and timeout is not None and not exchange.done:
            try:
                has_ended = (yield from self._info(limit_of(timeout))).state in ENDED
            except errors.CallTimeoutError as silence:
                raise TimeoutError(silence.message) from None
            timeout = None if has_ended else timeout
        yield from self._wait(exchange, None if timeout is None else time.monotonic() + timeout)
        if not exchange.done:
            raise TimeoutError(f"{self.id} has not ended after {timeout:g} s")
        return values.unpack(exchange.result())

    @operation
    def cancel(self) -> Steps[bool]:
        """Stop it for good, with all below it. False if it had already ended."""
        try:
            return bool(decode((yield from control(self._driver, "cancel", {"id": self.id}))))
        except errors.NotFoundError:
            if self._is_job:
                raise
            return False

    @operation
    def answer(self, allow: bool, ask_id: str | None = None) -> Steps[None]:
        """Answer the open ask. With `ask_id`, an answer to another question is refused."""
        arguments = {"id": self.id, "allow": allow, "ask_id": ask_id}
        try:
            yield from control(self._driver, "answer", arguments)
        except errors.NotFoundError:
            if self._is_job:
                raise
            raise errors.BadRequestError(
                f"{self._name} ({self.id}) has no open ask: it has ended.",
                "`result()` tells how it ended.",
            ) from None

    @operation
    def info(self) -> Steps[CallInfo]:
        """Where it stands now."""
        return (yield from self._info(None))

    def _info(self, limit: Limit | None) -> Steps[CallInfo]:
        exchange = self._exchange
        if self._is_job or exchange is None or not exchange.done:
            try:
                info = yield from control(self._driver, "job", {"id": self.id}, limit)
                return decode(info, type=CallInfo)
            except errors.NotFoundError:
                if self._is_job or exchange is None:
                    raise
                yield from self._wait(exchange)  # A plain call is forgotten with its reply.
        done = _done(exchange)
        error = exchange.header.error if exchange.header else None
        return CallInfo(
            self.id, self._name, done.state or "", done.reason, done.attempt or 0, error=error
        )

    def _generation(self) -> str | None:
        """The one that served it, once it has ended."""
        header = self._exchange.header if self._exchange else None
        return header.generation if header else None

    def _follow(self) -> Exchange:
        """The request that brings its events and its end. A job's is sent again if it was cut."""
        exchange = self._exchange
        if exchange is None or (self._is_job and exchange.done and _was_cut(exchange)):
            exchange = self._exchange = send(self._driver, "result", {"id": self.id}, events=True)
        return exchange

    def _wait(
        self, exchange: Exchange, deadline: float | None = None, events: int | None = None
    ) -> Steps[None]:
        """As `Wait`. If the supervisor lets the call's own time-out pass, the call ends here."""
        limit = self._limit
        if limit is None or (deadline is not None and deadline < limit.deadline):
            yield Wait(exchange, deadline, events)
            return
        yield (step := Wait(exchange, limit.deadline, events))
        if exchange.was_paused:
            yield Wait(exchange, deadline, events)
        elif not step.is_met():
            abandon(self._driver, exchange, self.id)
            exchange.failure, exchange.done = limit.error(), True

    def _event(self, exchange: Exchange, index: int) -> Steps[CallEvent]:
        yield from self._wait(exchange, events=index)
        if index < len(exchange.events):
            return decode(exchange.events[index], type=CallEvent)
        if self._is_job and _was_cut(exchange):
            exchange.result()
        return _done(exchange)


def _was_cut(exchange: Exchange) -> bool:
    """Whether the request has ended without word of how the call did, as at a disconnect."""
    return exchange.header is None or exchange.header.state is None


def _done(exchange: Exchange) -> CallEvent:
    header = exchange.header
    if header is None or header.state is None:  # It was refused, or the supervisor went away.
        is_late = isinstance(exchange.failure, errors.CallTimeoutError)
        return CallEvent("done", None, 0, state="failed", reason="timeout" if is_late else "error")
    value = values.unpack(exchange.payload) if header.ok else None
    state, reason, missed = header.state, header.reason, header.missed
    return CallEvent("done", value, header.attempt, state=state, reason=reason, missed=missed)
