"""The methods that a client, a session and a turn share: those that make a call."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from msgspec.msgpack import decode

from ..protocol import errors, traces, values, wire
from ..protocol.results import Tool
from ..protocol.values import Packed
from .callbacks import Callback, Callbacks
from .handles import BaseCall
from .replies import HookOutcome
from .steps import Driver, Steps, abandon, control, limit_of, operation, wait
from .streams import BaseStream

CallT = TypeVar("CallT", bound=BaseCall)
StreamT = TypeVar("StreamT", bound=BaseStream)

_counter = itertools.count(1)
_prefix = ""


def _new_prefix() -> None:
    global _prefix
    _prefix = os.urandom(6).hex()


_new_prefix()
os.register_at_fork(after_in_child=_new_prefix)


class Calling(Generic[CallT, StreamT]):
    _call_type: type[CallT]
    _stream_type: type[StreamT]
    _driver: Driver
    _generation: str | None
    _session: str | None = None
    _hold: str | None = None

    @operation
    def call(
        self,
        name: str,
        args: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        meta: Mapping[str, str] | None = None,
        on_progress: Callback | None = None,
        on_ask: Callback | None = None,
    ) -> Steps[Any]:
        """Call the tool `PLUGIN.FUNCTION` and return its result.

        `timeout` covers every attempt and all waiting, and ends the call. `meta` is a few strings,
        such as who is calling, which its handler and all below it find in `ctx.meta`. `on_ask` gets
        each question and returns True to allow it, or False; without it an ask is declined.
        """
        request = self._request("call", name, timeout, meta)
        result = yield from self._perform(request, values.pack_arguments(args), on_progress, on_ask)
        return values.unpack(result)

    def stream(
        self,
        name: str,
        args: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        meta: Mapping[str, str] | None = None,
        on_progress: Callback | None = None,
        on_ask: Callback | None = None,
    ) -> StreamT:
        """As `call`, but iterate over the items of a generator as they come. It is not awaited.

        Any error is raised after the items that came before it. Leaving the stream's `with` block,
        or dropping the stream, cancels the call.
        """
        request = self._request("call", name, timeout, meta)
        request.stream = request.paced = True
        request.events = on_progress is not None or on_ask is not None
        exchange = self._driver.submit(request, values.pack_arguments(args))
        return self._stream_type(self._driver, exchange, Callbacks(request, on_progress, on_ask))

    @operation
    def start(
        self,
        name: str,
        args: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        meta: Mapping[str, str] | None = None,
        durable: bool = False,
        key: str | None = None,
    ) -> Steps[CallT]:
        """Start a call without waiting for its end.

        With `durable` it is a job, which outlives this client and the supervisor, and this
        returns once it is stored. The same tool and `key` give the same job.
        """
        request = self._request("start", name, timeout, meta)
        request.durable, request.key, request.events = durable, key, not durable
        exchange = self._driver.submit(request, values.pack_arguments(args))
        limit = limit_of(timeout)
        try:
            if durable or key is not None:
                yield from wait(exchange, limit)
                return self._call_type(self._driver, decode(exchange.result())["id"], name)
            if request.generation is not None:
                # A stale pin must raise here. Its refusal would arrive before the reply to a ping.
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
        meta: Mapping[str, str] | None = None,
        on_ask: Callback | None = None,
    ) -> Steps[Any]:
        """Pass `value` through each `name` hook in order. If one fails, the whole fails."""
        request = self._request("transform", name, timeout, meta)
        return values.unpack((yield from self._perform(request, values.pack(value), None, on_ask)))

    @operation
    def emit(
        self,
        name: str,
        value: object = None,
        *,
        timeout: float | None = None,
        meta: Mapping[str, str] | None = None,
        on_ask: Callback | None = None,
    ) -> Steps[dict[str, HookOutcome]]:
        """Give `value` to all `name` hooks at once, and return each plugin's outcome."""
        request = self._request("emit", name, timeout, meta)
        report = decode((yield from self._perform(request, values.pack(value), None, on_ask)))
        return {
            plugin: HookOutcome(
                each["ok"], each["value"], each["error"] and errors.from_wire(each["error"])
            )
            for plugin, each in report.items()
        }

    def _request(
        self, op: str, name: str, timeout: float | None, meta: Mapping[str, str] | None
    ) -> wire.Request:
        if timeout is not None and timeout < 0:
            timeout = 0  # What is left of a deadline that has passed.
        call_id = f"{_prefix}-{next(_counter)}"
        request = wire.Request(
            wire.VERSION, 0, op, name, self._generation, call_id, self._session, timeout
        )
        request.hold, request.trace = self._hold, traces.current()
        request.pausable = timeout is not None
        if meta is not None:
            request.meta = wire.checked_meta(meta)
        return request

    def _header(self, op: str) -> wire.Request:
        """For a control op that heeds a pin, a session or a hold."""
        request = self._request(op, "", None, None)
        request.name = request.call_id = request.trace = None
        return request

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
        limit, callbacks = limit_of(request.timeout), Callbacks(request, on_progress, on_ask)
        try:
            while True:
                yield from wait(exchange, limit, 0)
                if not exchange.events:
                    break
                yield from callbacks.handle(
                    exchange.events.pop(0), driver, None if exchange.was_paused else limit
                )
        except BaseException:
            # Ctrl-C, a cancelled task or a callback's error: nobody waits for the call any more.
            abandon(driver, exchange, request.call_id)
            raise
        return callbacks.result(exchange) if request.events else exchange.result()


class Listing(Calling[CallT, StreamT]):
    """A client or a turn, which can also be asked what there is to call."""

    @operation
    def tools(self) -> Steps[list[Tool]]:
        """The tools of the live generation or, for a turn, of the held one."""
        return decode((yield from control(self._driver, self._header("tools"))), type=list[Tool])

    @operation
    def settings(self) -> Steps[dict[str, Any]]:
        """The settings of that generation, as its `settings` hooks left them."""
        return dict(values.unpack((yield from control(self._driver, self._header("settings")))))
