"""Runs a plugin's setups and cleanups, one at a time, as if they were one function.

Plain ones run on the main thread. Async ones all run in one task, so that a cleanup can leave the
task group or the cancel scope that a setup entered. Each finds the context that the last one left.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import sys
from collections.abc import Awaitable, Callable

from .activity import Activity
from .signatures.binding import Signature
from .signatures.wrappers import is_awaitable
from .threads.contexts import StartingContext
from .threads.event_loop import EventLoop
from .threads.lanes import Lane

Then = Callable[[BaseException | None], None]
_Call = Callable[[], Awaitable[object]]
_Step = tuple[_Call, Then]


class Lifetime:
    def __init__(self, main: Lane, event_loop: EventLoop, on_cancel: Callable[[], None]) -> None:
        """Make this on the main thread, after the import."""
        self._main = main
        self._on_cancel = on_cancel
        self._event_loop = event_loop
        self._steps: asyncio.Queue[_Step | None] | None = None  # For the task, once it runs.
        event_loop.notice_plugins_own()
        self.context = StartingContext()

    def run(self, signature: Signature, activity: Activity, then: Then) -> None:
        """Run a setup or a cleanup, and tell `then` what it raised."""

        def call() -> Awaitable[object]:
            return signature.function(**signature.bind(activity, None))  # type: ignore[no-any-return]

        def plain() -> None:
            self.context.take_up()
            try:
                result = call()
            except BaseException as error:
                if signature.wrapper.wants_loop(error):
                    self._run_in_task(call, then)
                else:
                    self._done(then, error)
                return
            self._event_loop.notice_plugins_own()
            if inspect.iscoroutine(result) or (signature.coroutine and is_awaitable(result)):
                self.context = StartingContext()
                self._run_in_task(lambda: result, then)
            else:
                self._done(then, None)

        if signature.wrapper.runs_on_loop:
            self._run_in_task(call, then)
        else:
            self._main.submit(plain)

    def end_task(self) -> None:
        """Call this if no async step is to come, so that the plugin's tasks are the only ones."""
        if self._steps is not None:
            self._event_loop.start().call_soon_threadsafe(self._steps.put_nowait, None)
            self._steps = None

    def move_to(self, event_loop: EventLoop) -> None:
        """Run later steps in a new task on this loop, since the old loop is blocked."""
        self._event_loop, self._steps = event_loop, None

    def _run_in_task(self, call: _Call, then: Then) -> None:
        try:
            loop = self._event_loop.start()
        except RuntimeError as error:
            then(error)
            return
        if self._steps is None:
            self._steps = asyncio.Queue()
            self._event_loop.spawn(self._take_steps(self._steps), contextvars.Context())
        loop.call_soon_threadsafe(self._steps.put_nowait, (call, then))

    def _done(self, then: Then, error: BaseException | None) -> None:
        self.context = StartingContext()
        then(error)

    async def _take_steps(self, steps: asyncio.Queue[_Step | None]) -> None:
        while step := await self._next(steps):
            call, then = step
            self.context.take_up()
            try:
                await call()
            except BaseException as error:
                self._done(then, error)
            else:
                self._done(then, None)

    async def _next(self, steps: asyncio.Queue[_Step | None]) -> _Step | None:
        """A task group cancels this task when one of its own fails. The cleanups are still owed."""
        try:
            return await steps.get()
        except asyncio.CancelledError as cancel:
            self._on_cancel()
            if "cancel scope" not in str(cancel):
                # Whoever cancelled this task may be waiting for its end, so another takes over.
                self._event_loop.spawn(self._take_steps(steps), contextvars.Context())
                return None
        # anyio's scopes must be left by this very task, which they cancel until it shields itself.
        with sys.modules["anyio"].CancelScope(shield=True):
            while True:
                with contextlib.suppress(asyncio.CancelledError):
                    return await steps.get()
