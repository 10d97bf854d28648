"""The threads that plugin code runs on."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from queue import SimpleQueue
from typing import Any

Work = Callable[[], object]


class Lane:
    """One thread that takes turns between plain functions and an event loop.

    A plain function runs while the loop is paused, so it may call `asyncio.run` itself. The loop
    is made when the first coroutine arrives, since most plugins never need one.
    """

    def __init__(self) -> None:
        self._inbox: SimpleQueue[Work | None] = SimpleQueue()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._lock = threading.Lock()

    def submit(self, work: Work | None) -> None:
        """Run `work` on this lane. None ends `serve`."""
        self._inbox.put(work)
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._inbox.put(lambda: None)  # Wakes `serve`, which then finds the loop.
        self._loop.call_soon_threadsafe(self._start, coroutine)

    def serve(self) -> None:
        while True:
            if self._loop is not None and self._inbox.empty():
                # asyncio lets these two escape from a plugin's own task, and stops the loop.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    self._loop.run_forever()
            elif (work := self._inbox.get()) is None:
                return
            else:
                work()

    def tasks(self) -> list[asyncio.Task[Any]]:
        return list(self._tasks)

    def _start(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.ensure_future(coroutine)
        self._tasks.add(task)  # The loop holds its tasks only weakly.
        task.add_done_callback(self._tasks.discard)


class Pool:
    """Runs each piece of work at once, on a new thread if none is idle.

    The supervisor keeps to `threads`, and knows which handlers are blocked and do not count.
    """

    _MOST_IDLE = 32

    def __init__(self) -> None:
        self._inbox: SimpleQueue[Work] = SimpleQueue()
        self._idle: deque[None] = deque()  # One entry per idle thread; its operations are atomic.
        # A process that cannot have even one thread must fail now, and not at its first call.
        start_thread(self._serve, "handler")
        self._idle.append(None)

    def submit(self, work: Work) -> None:
        """Raises `RuntimeError` if it needs a thread and can have none."""
        try:
            self._idle.pop()
        except IndexError:
            start_thread(self._serve, "handler")
        self._inbox.put(work)

    def submit_or_run(self, work: Work) -> None:
        """For the worker's own work, which must be done even at the limit on processes."""
        try:
            self.submit(work)
        except RuntimeError:
            work()

    def has_backlog(self) -> bool:
        return not self._inbox.empty()

    def _serve(self) -> None:
        while True:
            self._inbox.get()()
            if len(self._idle) >= self._MOST_IDLE:
                return
            self._idle.append(None)


def start_thread(target: Work, name: str) -> None:
    threading.Thread(target=target, name=f"genswap-{name}", daemon=True).start()
