"""Where a decorated function must be called: on the event loop, or on a thread.

A plain wrapper over a coroutine may hand that coroutine back, or may block until it has run it
somewhere else. Only a call can tell, so the first one is made on a thread, where either is safe.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Awaitable, Callable
from typing import Any, TypeGuard

Function = Callable[..., Any]
_NO_LOOP = ("no running event loop", "There is no current event loop")


def layers(function: Function) -> list[Function]:
    """The function and each one that it wraps, from the outside in."""
    found: list[Function] = []
    innermost = inspect.unwrap(function, stop=found.append)
    return [*found, innermost]


def is_coroutine(function: Function) -> bool:
    """Whether calling it is likely to involve a coroutine, whatever it is wrapped in."""
    return any(map(inspect.iscoroutinefunction, layers(function)))


def is_awaitable(result: object) -> TypeGuard[Awaitable[object]]:
    return hasattr(type(result), "__await__")


class Wrapper:
    def __init__(self, function: Function) -> None:
        self._layers = layers(function)
        kinds = [inspect.iscoroutinefunction(each) for each in self._layers]
        self.is_mixed = len(set(kinds)) > 1  # It has both plain and async layers.
        self.looks_async = kinds[0] or kinds[-1]
        # This becomes true for a plain wrapper once it has been seen to hand back an awaitable.
        self.runs_on_loop = kinds[0]

    def wants_loop(self, error: BaseException) -> bool:
        """Whether the wrapper failed for want of a loop, before it had reached the function."""
        if not self.is_mixed or not isinstance(error, RuntimeError):
            return False
        reached = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        innermost = getattr(self._layers[-1], "__code__", None)
        return str(error).startswith(_NO_LOOP) and innermost not in reached
