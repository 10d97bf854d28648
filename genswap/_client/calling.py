"""The methods that a client and a session share: call, start, transform and emit."""

from __future__ import annotations

import contextlib
import itertools
import os
import warnings
from collections.abc import Awaitable, Callable, Mapping, Sized
from typing import Any, Generic, TypeVar

from msgspec.msgpack import decode

from ..protocol import errors, values, wire
from ..protocol.results import CallEvent
from ..protocol.values import Packed
from .handles import BaseCall
from .replies import HookOutcome
from .steps import Driver, Limit, Steps, abandon, control, limit_of, operation, wait

CallT = TypeVar("CallT", bound=BaseCall)
Callback = Callable[[Any], Any]

_counter = itertools.count(1)
_prefix = ""


def _new_prefix() -> None:
    global _prefix
    _prefix = os.urandom(6).hex()


_new_prefix()
os.register_at_fork(after_in_child=_new_prefix)


class Calling(Generic[CallT]):
    _call_type: type[CallT]
    _driver: Driver
    _generation: str | None
    _session: str | None = None

    @operation
    def call(
        self,
        name: str,
        args: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        on_progress: Callback | None = None,
        on_ask: Callback | None = None,
    ) -> Steps[Any]:
        """Call the tool `PLUGIN.FUNCTION` and return its result.

        `timeout` covers every attempt and all waiting, and ends the call. `on_ask` gets each
        question and returns True to allow it, or False; without it an ask is declined.
        """
        request = self._request("call", name, timeout)
        result = yield from self._perform(request, _pack_args(args), on_progress, on_ask)
        return values.unpack(result)

    @operation
    def start(
        self,
        name: str,
        args: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        durable: bool = False,
        key: str | None = None,
    ) -> Steps[CallT]:
        """Start a call without waiting for its end.

        With `durable` it is a job, which outlives this client and the supervisor, and this
        returns once it is stored. The same tool and `key` give the same job.
        """
        request = self._request("start", name, timeout)
        request.durable, request.key, request.events = durable, key, not durable
        exchange = self._driver.submit(request, _pack_args(args))
        limit = limit_of(timeout)
        try:
            if durable or key is not None:
                yield from wait(exchange, limit)
                return self._call_type(self._driver, decode(exchange.result())["id"], name)
            if request.generation is not None:
                # A pinned client is owed its refusal here. A refusal would come before this reply.
                yield from control(self._driver, "ping", limit=limit)
            elif not exchange.sent:
                yield from wait(exchange, limit, until_sent=True)
        except BaseException:
            abandon(self._driver, exchange, request.call_id)
            raise
        refused = exchange.done and (exchange.header is None or exchange.header.state is None)
        if refused and (not exchange.sent or request.generation is not None):
            exchange.result()
        return self._call_type(self._driver, request.call_id or "", name, exchange, limit)

    @operation
    def transform(
        self,
        name: str,
        value: object = None,
        *,
        timeout: float | None = None,
        on_ask: Callback | None = None,
    ) -> Steps[Any]:
        """Pass `value` through each `name` hook in order. If one fails, the whole fails."""
        request = self._request("transform", name, timeout)
        return values.unpack((yield from self._perform(request, values.pack(value), None, on_ask)))

    @operation
    def emit(
        self,
        name: str,
        value: object = None,
        *,
        timeout: float | None = None,
        on_ask: Callback | None = None,
    ) -> Steps[dict[str, HookOutcome]]:
        """Give `value` to all `name` hooks at once, and return each plugin's outcome."""
        request = self._request("emit", name, timeout)
        report = decode((yield from self._perform(request, values.pack(value), None, on_ask)))
        return {
            plugin: HookOutcome(
                each["ok"], each["value"], each["error"] and errors.from_wire(each["error"])
            )
            for plugin, each in report.items()
        }

    def _request(self, op: str, name: str, timeout: float | None) -> wire.Request:
        if timeout is not None and timeout < 0:
            timeout = 0  # What is left of a deadline that has passed.
        call_id = f"{_prefix}-{next(_counter)}"
        return wire.Request(
            wire.VERSION, 0, op, name, self._generation, call_id, self._session, timeout
        )

    def _perform(
        self,
        request: wire.Request,
        payload: Packed,
        on_progress: Callback | None,
        on_ask: Callback | None,
    ) -> Steps[Packed]:
        driver = self._driver
        request.events = on_progress is not None or on_ask is not None
        exchange = driver.submit(request, payload)
        limit = limit_of(request.timeout)
        try:
            while True:
                yield from wait(exchange, limit, 0)
                if not exchange.events:
                    break
                event = decode(exchange.events.pop(0), type=CallEvent)
                if event.missed and on_progress is not None:
                    _warn_of_gap(request, event.missed)
                if event.kind == "progress" and on_progress is not None:
                    yield from settle(on_progress(event.value))
                elif event.kind == "ask":
                    yield from self._answer(request, event, on_ask, limit)
        except BaseException:
            # Ctrl-C, a cancelled task or a callback's error: nobody waits for the call any more.
            abandon(driver, exchange, request.call_id)
            raise
        if on_progress is not None and exchange.header is not None and exchange.header.missed:
            _warn_of_gap(request, exchange.header.missed)
        return exchange.result()

    def _answer(
        self, request: wire.Request, ask: CallEvent, on_ask: Callback | None, limit: Limit | None
    ) -> Steps[None]:
        allow = on_ask is not None and (yield from settle(on_ask(ask.question)))
        # "no", {"allow": False} and (False, "why") are all true, so only a clear answer counts.
        if isinstance(allow, Sized) or allow not in (True, False, None):
            raise TypeError(f"on_ask must return True or False, not {allow!r}")
        arguments = {"id": request.call_id, "allow": bool(allow), "ask_id": ask.ask_id}
        # The call may have ended while the user was thinking; its reply will say how.
        with contextlib.suppress(
            errors.NotFoundError, errors.BadRequestError, errors.CallTimeoutError
        ):
            yield from control(self._driver, "answer", arguments, limit)


def _warn_of_gap(request: wire.Request, missed: int) -> None:
    message = f"{missed:,} progress events of {request.name} were dropped, as they came too fast."
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def settle(result: object) -> Steps[object]:
    """What a callback returned, awaited if it has to be."""
    return (yield result) if isinstance(result, Awaitable) else result


def _pack_args(args: Mapping[str, Any] | None) -> Packed:
    if args is None:
        return values.EMPTY_MAP
    if type(args) is not dict and isinstance(args, Mapping):
        args = dict(args)
    return values.pack_payload(args)
