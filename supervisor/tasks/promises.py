"""Values that come later, which a coroutine can await with no event loop.

Settling a promise resumes its waiters there and then. So a deploy reads from top to bottom, costs
no loop turn per step, and runs under a test in exactly the order that the test feeds it events.
The price is re-entry: settle a promise last, once your own state is in order.

mypy refuses a promise that is dropped, since its error would reach nobody.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, TypeVar, cast

from ...protocol.errors import GenswapError

T = TypeVar("T")


class Promise(Generic[T]):
    """A value or an error that comes later. Only the first settling counts."""

    __slots__ = ("_waiters", "done", "error", "value")

    def __init__(self) -> None:
        self.done = False
        self.value = cast(T, None)
        self.error: GenswapError | None = None
        self._waiters: list[Callable[[Promise[T]], object]] = []

    def keep(self, value: T) -> None:
        self._settle(value, None)

    def fail(self, error: GenswapError) -> None:
        self._settle(self.value, error)

    def follow(self, other: Promise[T]) -> None:
        """Settle as `other` did."""
        self._settle(other.value, other.error)

    def then(self, waiter: Callable[[Promise[T]], object]) -> None:
        if self.done:
            waiter(self)
        else:
            self._waiters.append(waiter)

    def __await__(self) -> Generator[Promise[T], None, T]:
        if not self.done:
            yield self
        if self.error is not None:
            raise self.error
        return self.value

    def _settle(self, value: T, error: GenswapError | None) -> None:
        if not self.done:
            self.done, self.value, self.error = True, value, error
            waiters, self._waiters = self._waiters, []
            for waiter in waiters:
                waiter(self)


def kept(value: T) -> Promise[T]:
    promise: Promise[T] = Promise()
    promise.keep(value)
    return promise


def first(*promises: Promise[Any]) -> Promise[None]:
    """Kept when any of them has settled, in either way. Awaiting it never raises."""
    result: Promise[None] = Promise()
    for promise in promises:
        promise.then(lambda _: result.keep(None))
    return result


def every(promises: Iterable[Promise[Any]]) -> Promise[None]:
    """Kept when all of them are; fails with the first that fails."""
    awaited = [each for each in promises if not each.done or each.error is not None]
    if not awaited:
        return kept(None)
    result: Promise[None] = Promise()
    left = len(awaited)

    def count(promise: Promise[Any]) -> None:
        nonlocal left
        left -= 1
        if promise.error is not None:
            result.fail(promise.error)
        elif not left:
            result.keep(None)

    for promise in awaited:
        promise.then(count)
    return result
