"""Lets a method be written once, for both the blocking and the asyncio client.

Such a method is a generator that yields whenever it must wait. A driver does the waiting.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Protocol, TypeVar, overload

from msgspec import Struct

from ..protocol import errors, wire
from ..protocol.errors import GenswapError
from ..protocol.values import Packed
from .connection import Exchange

P = ParamSpec("P")
T = TypeVar("T")
Op = str | wire.Request  # Its name, or its whole header.

# The supervisor ends a call at its time-out. This much later we stop waiting for it to say so.
_PATIENCE = 1.0


class Wait(Struct, gc=False):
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


class Limit(NamedTuple):
    """The moment by which the supervisor must have answered, and the error if it has not."""

    deadline: float
    error: Callable[[], GenswapError]


def limit_of(timeout: float | None) -> Limit | None:
    """The limit for all the requests that belong to a call with this time-out."""
    if timeout is None:
        return None
    return Limit(
        time.monotonic() + max(timeout, 0) + _PATIENCE,
        lambda: errors.CallTimeoutError(
            f"The supervisor did not answer within {timeout:g} s.",
            "See whether it is frozen or overloaded: `genswap doctor`.",
            {"attempts": 0},
        ),
    )


class Offload(NamedTuple):
    """Work that blocks, which must be kept off an event loop."""

    work: Callable[[], object]


Steps = Generator[Wait | Offload | Awaitable[Any], Any, T]


class Driver(Protocol):
    def submit(self, request: wire.Request, payload: Packed) -> Exchange: ...

    def forget(self, exchange: Exchange) -> None: ...

    def run(self, steps: Steps[Any]) -> Any: ...

    def has_link_of(self, exchange: Exchange) -> bool:
        """Whether the connection that a request was made on is still there."""

    def when_safe(self, action: Callable[[], object]) -> None:
        """For a finalizer, which may run on any thread, and in the midst of the driver's work."""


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


def wait(
    exchange: Exchange, limit: Limit | None, events: int | None = None, until_sent: bool = False
) -> Steps[None]:
    """As `Wait`, but this raises at the limit."""
    step = Wait(exchange, limit.deadline if limit else None, events, until_sent)
    yield step
    if limit is not None and not step.is_met():
        if not exchange.was_paused:
            raise limit.error()
        yield Wait(exchange, None, events, until_sent)


def control(
    driver: Driver, op: Op, arguments: dict[str, Any] | None = None, limit: Limit | None = None
) -> Steps[Packed]:
    """Send a control op and wait for its payload."""
    exchange = send(driver, op, arguments)
    try:
        yield from wait(exchange, limit)
    except BaseException:
        driver.forget(exchange)
        raise
    return exchange.result()


def abandon(driver: Driver, exchange: Exchange, call_id: str | None) -> None:
    """Cancel a plain call for which nobody waits any more."""
    if driver.has_link_of(exchange):
        driver.forget(exchange)
    if exchange.sent and not exchange.done:
        follow_up(driver, exchange, "cancel", {"id": call_id})


def follow_up(driver: Driver, exchange: Exchange, op: str, arguments: dict[str, Any]) -> None:
    """Send an op about an earlier request, and want no reply. A lost connection needs none."""
    if driver.has_link_of(exchange):
        with contextlib.suppress(GenswapError, RuntimeError):
            driver.forget(send(driver, op, arguments))


def send(
    driver: Driver, op: Op, arguments: dict[str, Any] | None = None, events: bool = False
) -> Exchange:
    request = wire.Request(wire.VERSION, 0, op, events=events) if isinstance(op, str) else op
    return driver.submit(request, wire.encode_request(arguments or {}))
