"""A worker's one event loop, on which all of its plugin's coroutines run.

It is the loop that the plugin took while it started, if it took one. Otherwise it is made when the
first coroutine arrives, since most plugins never need one.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Coroutine
from contextvars import Context
from queue import Empty, SimpleQueue
from threading import Lock
from typing import Any

from .lanes import Lane
from .real import start_thread, threads_are_green, wake_gevent


class EventLoop:
    def __init__(self, main: Lane, has_own_thread: bool) -> None:
        self._main = main
        self._has_own_thread = has_own_thread
        self._lock = Lock()
        self._plugins_own: asyncio.AbstractEventLoop | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._ours: set[asyncio.Task[Any]] = set()

    @property
    def is_started(self) -> bool:
        return self._loop is not None

    def notice_plugins_own(self) -> None:
        """See whether the plugin has taken a loop. Call this on the main thread, after its code."""
        # `get_event_loop` would make one, and asyncio has no public way of only asking.
        policy = asyncio.events._event_loop_policy  # type: ignore[attr-defined]
        if self._plugins_own is None or self._plugins_own.is_closed():
            self._plugins_own = getattr(getattr(policy, "_local", None), "_loop", None)
        if threads_are_green() and self._loop is None:
            # gevent ties a loop to the thread that made it, so this one must make it and run it.
            wake_gevent()
            self._has_own_thread = False
            self._plugins_own = self._plugins_own or asyncio.new_event_loop()

    def resume_plugins_own(self) -> None:
        """Start the plugin's own loop now, so that the tasks of its import wait for no call."""
        if self._plugins_own is not None:
            with contextlib.suppress(RuntimeError):  # The first call then says what is lacking.
                self.start()

    def start(self) -> asyncio.AbstractEventLoop:
        """Raises `RuntimeError` if it needs a thread and can have none."""
        with self._lock:
            if self._loop is None:
                lane = Lane() if self._has_own_thread else self._main
                if self._has_own_thread:
                    start_thread(lane.serve, "coroutines")
                loop = self._plugins_own
                if loop is None or loop.is_closed() or loop.is_running():
                    loop = asyncio.new_event_loop()
                else:
                    _share(loop, lane)
                lane.adopt(loop)
                self._loop = loop
            return self._loop

    def spawn(self, coroutine: Coroutine[Any, Any, Any], context: Context) -> None:
        """Safe on any thread, and raises as `start` does."""
        try:
            loop = self._loop or self.start()
        except RuntimeError:
            coroutine.close()
            raise
        loop.call_soon_threadsafe(self._create_task, loop, coroutine, context)

    def is_blocked(self, patience: float) -> bool:
        """Whether a loop that has a thread of its own fails to turn for so many seconds."""
        if self._loop is None or not self._has_own_thread:
            return False
        turned: SimpleQueue[bool] = SimpleQueue()
        self._loop.call_soon_threadsafe(turned.put, True)
        with contextlib.suppress(Empty):
            return not turned.get(timeout=patience)
        return True

    def tasks(self) -> list[asyncio.Task[Any]]:
        return list(asyncio.all_tasks(self._loop)) if self._loop else []

    async def unwind(self, seconds: float) -> set[asyncio.Task[Any]]:
        """End the plugin's tasks as `asyncio.run` does. Returns those that outlast `seconds`."""
        loop = asyncio.get_running_loop()
        left = asyncio.all_tasks() - self._ours
        for task in left:
            if not task.cancelling():  # A second cancel would cut its `finally` short.
                task.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                if left:
                    await asyncio.wait(left)
                await loop.shutdown_asyncgens()
        for task in left:
            if task.done() and not task.cancelled() and (error := task.exception()):
                report = {"message": "A task failed as its worker stopped", "exception": error}
                loop.call_exception_handler(report)
        return {task for task in left if not task.done()}

    def _create_task(
        self, loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, Any], context: Context
    ) -> None:
        if loop.get_task_factory() is None:
            task = loop.create_task(coroutine, context=context)
        else:  # A factory that was written for Python 3.10 takes no context.
            task = context.run(loop.create_task, coroutine)
        self._ours.add(task)  # The loop holds its tasks only weakly.
        task.add_done_callback(self._ours.discard)


def _share(loop: Any, lane: Lane) -> None:
    """Let the plugin's plain functions go on treating the loop as theirs to run and to close."""
    run_here = loop.run_until_complete

    def run_until_complete(awaitable: Awaitable[Any]) -> Any:
        async def wait() -> Any:
            return await awaitable

        if lane.is_current():
            return run_here(awaitable)
        return asyncio.run_coroutine_threadsafe(wait(), loop).result()

    loop.run_until_complete, loop.close = run_until_complete, lambda: None
