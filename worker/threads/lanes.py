"""The threads that plugin code runs on."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from threading import Lock, get_native_id

from .real import idle_until_next, start_thread, threads_are_green

Work = Callable[[], object]


class Lane:
    """One thread that takes turns between plain functions and, once it has one, an event loop.

    A plain function runs while the loop is paused, so it may call `asyncio.run` itself.
    """

    def __init__(self) -> None:
        self._inbox: SimpleQueue[Work | None] = SimpleQueue()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_turning = False
        self._thread_id = 0

    def submit(self, work: Work | None) -> None:
        """Run `work` on this lane. None ends `serve`."""
        self._inbox.put(work)
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._pause)

    def adopt(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._inbox.put(lambda: None)  # This wakes `serve`, which then finds the loop.

    def is_current(self) -> bool:
        return self._thread_id == get_native_id()

    def serve(self) -> None:
        self._thread_id = get_native_id()
        while True:
            if self._loop is not None and self._inbox.empty():
                self._is_turning = True
                # asyncio lets these two escape from a plugin's own task, and stops the loop.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    self._loop.run_forever()
                self._is_turning = False
            elif (work := idle_until_next(self._inbox)) is None:
                return
            else:
                work()

    def _pause(self) -> None:
        # A plain function may be running the loop itself, and must not be cut short.
        if self._is_turning and self._loop is not None:
            self._loop.stop()


class Pool:
    """Runs each piece of work at once, on a new thread if none is idle.

    The supervisor keeps to `threads`, and knows which handlers are blocked and do not count.

    Waking a thread costs more than a call does. So only one is woken at a time, and it wakes the
    next only if work is left. A shared `SimpleQueue` would wake the next in any case.
    """

    _MOST_IDLE = 32

    def __init__(self) -> None:
        self._lock = Lock()
        self._backlog: deque[Work] = deque()
        self._bells: list[SimpleQueue[None]] = []  # One for each thread that is asleep.
        self._is_waking = False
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
        with self._lock:
            self._backlog.append(work)
            self._wake_one()

    def submit_or_run(self, work: Work) -> None:
        """For the worker's own work, which must be done even at the limit on processes."""
        try:
            self.submit(work)
        except RuntimeError:
            work()

    def has_backlog(self) -> bool:
        return bool(self._backlog)

    def _serve(self) -> None:
        bell: SimpleQueue[None] = SimpleQueue()
        while True:
            self._take(bell)()
            if len(self._idle) >= self._MOST_IDLE:
                return
            self._become_idle()

    def _become_idle(self) -> None:
        self._idle.append(None)

    def _take(self, bell: SimpleQueue[None]) -> Work:
        while True:
            with self._lock:
                if self._backlog:
                    work = self._backlog.popleft()
                    self._wake_one()
                    return work
                self._bells.append(bell)
            idle_until_next(bell)
            self._is_waking = False

    def _wake_one(self) -> None:
        if not self._is_waking and self._backlog and self._bells:
            # A greenlet may keep its thread from waking, so the others cannot count on that one.
            self._is_waking = not threads_are_green()
            self._bells.pop().put(None)
