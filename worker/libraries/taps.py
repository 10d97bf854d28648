"""Ways to see what an import does, which cost next to nothing once it is over."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Listener = Callable[..., object]
_Function = TypeVar("_Function", bound=Listener)


class Tap:
    """Stands in for a built-in function, and tells a listener of each call.

    A library may keep it, as `from os import stat` does. So it is equal to the function, which
    `os.supports_fd` needs, and like a built-in it does not become a method when put in a class.
    """

    def __init__(self, function: Callable[..., Any], listener: Listener) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self.listener: Listener | None = listener

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.listener is not None:
            self.listener(*args[:1])
        return self._function(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._function

    def __hash__(self) -> int:
        return hash(self._function)

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, ([self._function], 0)


@contextlib.contextmanager
def replaced(owner: object, name: str, stand_in: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        if getattr(owner, name) is stand_in:  # Otherwise a library has patched it too.
            setattr(owner, name, original)


def as_part_of_importlib(function: _Function) -> _Function:
    """Have warnings and tracebacks pass over a stand-in, as they do over importlib's own frames."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


@contextlib.contextmanager
def tapped(owner: object, name: str, listener: Listener) -> Iterator[None]:
    """Tell `listener` the first argument of each call of one of `owner`'s functions."""
    tap = Tap(getattr(owner, name), listener)
    try:
        with replaced(owner, name, tap):
            yield
    finally:
        tap.listener = None


@contextlib.contextmanager
def audited(listener: Callable[[str, tuple[Any, ...]], None]) -> Iterator[None]:
    """An audit hook cannot be removed, and one that is written in Python halves the speed of
    `copy.deepcopy`. So ours is a `partial`, and is pointed at a built-in while it is not needed.
    """
    hook = _audit_hook()
    hook.__setstate__((listener, (), {}, None))
    try:
        yield
    finally:
        hook.__setstate__((operator.is_, (), {}, None))


@functools.cache
def _audit_hook() -> Any:
    hook = functools.partial(operator.is_)
    sys.addaudithook(hook)
    return hook
