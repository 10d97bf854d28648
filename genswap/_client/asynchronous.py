"""`AsyncClient`: the socket is read by the event loop that uses it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any, Self

from ..protocol import wire
from ..protocol.results import CallEvent
from ..protocol.values import Packed
from .address import Address
from .calling import Calling
from .connection import TICK, Connection, Exchange
from .handles import BaseCall
from .holds import BaseTurn
from .methods import BaseClient, BaseSession
from .replies import LogEvent
from .steps import Awaited, Offload, Steps, Wait
from .streams import BaseStream
from .subscription import Subscription


class _Driver:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._reset(None)

    def _reset(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._connection = Connection(self._address)
        self._connection.on_fds = self._watch
        self._loop = loop
        self._will_pump = self._will_tick = False

    def submit(self, request: wire.Request, payload: Packed) -> Exchange:
        loop = asyncio.get_running_loop()
        if loop is not self._loop or self._connection.pid != os.getpid():
            self.close()  # As when `asyncio.run` is called a second time, or in a fork.
            self._reset(loop)
        connection = self._connection
        if not self._will_tick:
            self._will_tick = True
            loop.call_later(TICK, self._tick, connection)
        if not self._will_pump:
            connection.check_link()  # The loop may have been blocked while the supervisor changed.
        exchange = connection.submit(request, payload)
        if not self._will_pump:
            self._will_pump = True  # The send may have swallowed an edge of the descriptor.
            loop.call_soon(self._pump)
        return exchange

    def forget(self, exchange: Exchange) -> None:
        self._connection.forget(exchange)

    def has_link_of(self, exchange: Exchange) -> bool:
        return self._connection.has_link_of(exchange)

    def when_safe(self, action: Callable[[], object]) -> None:
        if self._loop is not None and self._connection.pid == os.getpid():
            with contextlib.suppress(RuntimeError):  # With its loop, the connection is over too.
                self._loop.call_soon_threadsafe(action)

    def close(self) -> None:
        if self._connection.pid == os.getpid():  # What a fork inherits belongs to its parent.
            self._connection.close()

    async def run(self, steps: Steps[Any]) -> Any:
        try:
            step = next(steps)
            while True:
                try:
                    if isinstance(step, Wait):
                        value = None
                        while not step.is_met() and await self._woken(step):
                            pass
                    elif isinstance(step, Offload):
                        value = await asyncio.to_thread(step.work)
                    else:
                        value = await step
                except BaseException as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(value)
        except StopIteration as stop:
            return stop.value

    def _woken(self, wait: Wait) -> asyncio.Future[bool]:
        """True when the exchange has changed, False at the deadline."""
        wait.exchange.check_process()
        loop = asyncio.get_running_loop()
        future: asyncio.Future[bool] = loop.create_future()
        timer = None

        def wake(changed: bool = True) -> None:
            if timer is not None:
                timer.cancel()
            if not future.done():
                future.set_result(changed)

        if wait.deadline is not None:
            timer = loop.call_later(wait.deadline - time.monotonic(), wake, False)
        wait.exchange.wakers.append(wake)
        return future

    def _pump(self) -> None:
        self._will_pump = False
        self._connection.pump()

    def _tick(self, connection: Connection) -> None:
        if connection is self._connection:
            connection.check_silence()
            connection.pump()
            self._will_tick = bool(connection.open)
            if self._will_tick:
                asyncio.get_running_loop().call_later(TICK, self._tick, connection)

    def _check_link(self) -> None:
        self._connection.check_link()
        self._connection.pump()

    def _watch(self, old: tuple[int, ...], new: tuple[int, ...]) -> None:
        loop = self._loop
        if loop is None or loop.is_closed():
            return
        for fd in old:
            loop.remove_reader(fd)
        if new:
            loop.add_reader(new[0], self._connection.pump)
            loop.add_reader(new[1], self._check_link)
            loop.call_soon(self._check_link)


class AsyncCall(BaseCall, Awaited):
    """A call or a job that has been started. Its methods are awaited."""

    async def events(self) -> AsyncIterator[CallEvent]:
        """What has happened to it from the start, and then as it happens. The last is `done`."""
        exchange, index = self._follow(), 0
        while True:
            event: CallEvent = await self._driver.run(self._event(exchange, index))
            yield event
            if event.kind == "done":
                return
            index += 1


class AsyncStream(BaseStream):
    """`Stream` for `async for` and `async with`. Cancelling a task that waits cancels the call."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._ready or await self._driver.run(self._fetch()):
            return self._take()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Cancel the call, unless it has ended."""
        self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._close()


class AsyncTurn(BaseTurn[AsyncCall, AsyncStream], Awaited):
    """`Turn` for asyncio. It takes its hold at `async with`, or when it is awaited."""

    _call_type = AsyncCall
    _stream_type = AsyncStream

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._driver.run(self._take())
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.release()


class _Holder(Calling[AsyncCall, AsyncStream], Awaited):
    _call_type = AsyncCall
    _stream_type = AsyncStream

    def hold(self) -> AsyncTurn:
        """For `async with`: a turn whose calls stay in one generation."""
        return AsyncTurn(self)


class AsyncSession(BaseSession[AsyncCall, AsyncStream], _Holder):
    """`Session` for asyncio."""


class AsyncEvents(Subscription):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> LogEvent:
        event: LogEvent | None = await self._driver.run(self._next())
        if event is None:
            raise StopAsyncIteration
        return event


class AsyncClient(BaseClient[AsyncCall, AsyncStream, AsyncSession], _Holder):
    """`Client` for asyncio. Cancelling a task that awaits `call` cancels the call."""

    _session_type = AsyncSession
    _driver_type = _Driver
    _driver: _Driver

    def events(self) -> AsyncEvents:
        """For `async for`: the supervisor's log from now on. `close()` it when you are done."""
        return AsyncEvents(self._driver)

    async def close(self) -> None:
        """Disconnect. This cancels the client's plain calls; its jobs and sessions go on."""
        self._driver.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
