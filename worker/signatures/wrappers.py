"""Where a decorated function must be called: on the event loop, or on a thread.

A plain wrapper over a coroutine may hand that coroutine back, or may block until it has run it
somewhere else. Unless its code plainly needs a running loop, the first call is made on a thread,
where either is safe, and shows which it does.
"""

from __future__ import annotations

import contextlib
import inspect
import traceback
from collections.abc import Awaitable, Callable
from types import FunctionType
from typing import Any, TypeGuard

Function = Callable[..., Any]
_NO_LOOP = ("no running event loop", "no current event loop", "asynchronous event loop")
_USES_LOOP = frozenset(
    {"create_task", "current_task", "ensure_future", "gather", "get_running_loop", "shield"}
)
_WAITS = frozenset({"run_coroutine_threadsafe", "run_until_complete", "submit", "Thread"})
_MOST_HELPERS = 20


def layers(function: Function) -> list[Function]:
    """The function and each one that it wraps, from the outside in."""
    found: list[Function] = []
    # `stop` is shown each wrapper in turn, and `append` never says to stop.
    innermost = inspect.unwrap(function, stop=found.append)
    return [*found, innermost]


def is_coroutine(function: Function) -> bool:
    """Whether calling it is likely to involve a coroutine, whatever it is wrapped in."""
    return any(map(_is_async, layers(function)))


def is_generator(function: Function) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def has_generator(function: Function) -> bool:
    """Whether it is one, or wraps one."""
    return any(map(is_generator, layers(function)))


def is_awaitable(result: object) -> TypeGuard[Awaitable[object]]:
    return hasattr(type(result), "__await__")


class Wrapper:
    def __init__(self, function: Function) -> None:
        self._layers = layers(function)
        kinds = [_is_async(each) for each in self._layers]
        self.has_coroutine = any(kinds)
        self.is_mixed = self.has_coroutine and not all(kinds)
        names = _names_in(self._layers[: kinds.index(True)]) if self.is_mixed else set()
        uses_loop, waits = bool(names & _USES_LOOP), bool(names & _WAITS)
        # A plain wrapper that runs an async generator to its end is a plain tool, with its context.
        collects = inspect.isasyncgenfunction(self._layers[-1]) and (waits or "run" in names)
        self.looks_async = kinds[0] or (kinds[-1] and not collects)
        self._only_waits = waits and not uses_loop
        # This also becomes true once a plain wrapper has been seen to hand back an awaitable.
        self.runs_on_loop = kinds[0] or (uses_loop and not waits)

    def wants_loop(self, error: BaseException) -> bool:
        """Whether the wrapper failed for want of a loop, before it had reached the function."""
        if not self.is_mixed or self._only_waits or not isinstance(error, RuntimeError):
            return False
        reached = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        innermost = getattr(self._layers[-1], "__code__", None)
        return any(words in str(error) for words in _NO_LOOP) and innermost not in reached


def _is_async(function: Function) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _names_in(wrappers: list[Function]) -> set[str]:
    """The names that these plain functions use, and that the plain functions they refer to use."""
    names: set[str] = set()
    functions = [each for each in wrappers if isinstance(each, FunctionType)]
    for function in functions:
        names.update(function.__code__.co_names)
        referred = [function.__globals__.get(name) for name in function.__code__.co_names]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It has no value yet.
                referred.append(cell.cell_contents)
        for each in referred:
            is_plain = type(each) is FunctionType and not inspect.iscoroutinefunction(each)
            if is_plain and each not in functions and len(functions) < _MOST_HELPERS:
                functions.append(each)  # type: ignore[arg-type]
    return names
