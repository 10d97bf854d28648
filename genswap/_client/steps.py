"""Lets a method be written once, for both the blocking and the asyncio client.

Such a method is a generator that yields whenever it must wait. A driver does the waiting.
"""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Protocol, TypeVar, overload

from ..protocol import wire
from ..protocol.values import Packed
from .connection import Exchange

P = ParamSpec("P")
T = TypeVar("T")


class Wait(NamedTuple):
    """Until the exchange is over, has more than `events` events, or `deadline` has passed."""

    exchange: Exchange
    deadline: float | None = None
    events: int | None = None
    until_sent: bool = False

    def is_met(self) -> bool:
        exchange = self.exchange
        return (
            exchange.done
            or (self.events is not None and len(exchange.events) > self.events)
            or (self.until_sent and exchange.sent)
        )


class Offload(NamedTuple):
    """Work that blocks, which must be kept off an event loop."""

    work: Callable[[], object]


Steps = Generator[Wait | Offload | Awaitable[Any], Any, T]


class Driver(Protocol):
    def submit(self, request: wire.Request, payload: bytes) -> Exchange: ...

    def forget(self, exchange: Exchange) -> None: ...

    def run(self, steps: Steps[Any]) -> Any: ...


class Blocking:
    """On a subclass, each `operation` is a plain method."""


class Awaited:
    """On a subclass, each `operation` is a coroutine method."""


class operation(Generic[P, T]):
    def __init__(self, steps: Callable[Concatenate[Any, P], Steps[T]]) -> None:
        @functools.wraps(steps)
        def blocking(owner: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return owner._driver.run(steps(owner, *args, **kwargs))

        @functools.wraps(steps)
        async def awaited(owner: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return await owner._driver.run(steps(owner, *args, **kwargs))

        self._blocking = blocking
        self._awaited = awaited

    @overload
    def __get__(self, instance: Blocking, owner: type) -> Callable[P, T]: ...

    @overload
    def __get__(self, instance: Awaited, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...

    @overload
    def __get__(self, instance: None, owner: type) -> Callable[..., Any]: ...

    def __get__(self, instance: object, owner: type) -> Any:
        function = self._awaited if issubclass(owner, Awaited) else self._blocking
        return function.__get__(instance, owner)


def control(driver: Driver, op: str, arguments: dict[str, Any] | None = None) -> Steps[Packed]:
    """Send a control op and wait for its payload."""
    exchange = send(driver, op, arguments)
    try:
        yield Wait(exchange)
    except BaseException:
        driver.forget(exchange)
        raise
    return exchange.result()


def send(
    driver: Driver, op: str, arguments: dict[str, Any] | None = None, events: bool = False
) -> Exchange:
    request = wire.Request(wire.VERSION, 0, op, events=events)
    return driver.submit(request, wire.encode_request(arguments or {}))
