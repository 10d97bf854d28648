"""A plugin's setups and cleanups. A setup that is a generator is one of each."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Generator
from typing import Any

from ..activity import Activity
from ..context import AsyncContext, Context
from .binding import Signature
from .wrappers import Function, has_generator


def setups_and_cleanups(
    defined: list[tuple[Function, bool]],
) -> tuple[list[Signature], list[Signature]]:
    """In `defined`, True marks a setup. All three lists are in the order of definition."""
    setups, cleanups = list[Signature](), list[Signature]()
    for function, is_setup in defined:
        if is_setup and has_generator(function):
            generator = _GeneratorSetup(function)
            setups.append(generator.before)
            cleanups.append(generator.after)
        elif is_setup:
            setups.append(Signature(function))
        else:
            cleanups.append(Signature(function))
    return setups, cleanups


class AfterYield(Signature):
    """The cleanup of a generator. It is owed as soon as that has yielded."""

    is_owed = False


class _Whole(Signature):
    """The generator function itself."""

    may_yield = True


class _GeneratorSetup:
    def __init__(self, function: Function) -> None:
        self._whole = whole = _Whole(function)
        self._manager: Any = None
        self._activity: Activity | None = None  # The one that the generator's context refers to.
        self.before = Signature(self._enter_async if whole.coroutine else self._enter, whole.name)
        self.after = AfterYield(self._exit_async if whole.coroutine else self._exit, whole.name)

    def _enter(self, ctx: Context) -> None:
        if self._call(ctx._activity):
            self._manager.__enter__()
            self.after.is_owed = True

    async def _enter_async(self, ctx: AsyncContext) -> None:
        if self._call(ctx._activity):
            await self._manager.__aenter__()
            self.after.is_owed = True

    def _exit(self, ctx: Context) -> None:
        if self._resume(ctx._activity):
            self._manager.__exit__(None, None, None)

    async def _exit_async(self, ctx: AsyncContext) -> None:
        if self._resume(ctx._activity):
            await self._manager.__aexit__(None, None, None)

    def _call(self, activity: Activity) -> bool:
        """Whether there is anything to enter. A decorator may have run the generator to its end."""
        made = self._whole.function(**self._whole.bind(activity, None))
        self._activity, self._manager = activity, made  # It may be under `@contextmanager` already.
        if isinstance(made, Generator):
            self._manager = contextlib.contextmanager(lambda: made)()
        elif isinstance(made, AsyncGenerator):
            self._manager = contextlib.asynccontextmanager(lambda: made)()
        return hasattr(self._manager, "__aenter__" if self._whole.coroutine else "__enter__")

    def _resume(self, cleanup: Activity) -> bool:
        """Make the context that the generator holds a cleanup's. Returns whether one is owed."""
        if (setup := self._activity) is not None:
            setup.generation, setup.settings = cleanup.generation, cleanup.settings
            setup.reason, setup.deadline = cleanup.reason, cleanup.deadline
        return self.after.is_owed
