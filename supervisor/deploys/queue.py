"""The queue in which deploys wait for each other. Nothing else ever waits in it."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ..tasks.promises import Promise, begin, kept
from ..tasks.timers import Timers

T = TypeVar("T")


class Turns:
    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._queue: deque[Promise[None]] = deque()
        self.on_over: Callable[[], None] = lambda: None

    def __len__(self) -> int:
        """The one that is under way, and those that wait."""
        return len(self._queue)

    def take(self, work: Callable[[], Awaitable[T]]) -> Promise[T]:
        """Run `work` after all that came before it."""
        turn: Promise[None] = Promise() if self._queue else kept(None)
        self._queue.append(turn)

        async def wait_and_work() -> T:
            await turn
            return await work()

        done = begin(wait_and_work())
        done.then(self._pass_on)
        return done

    def emptied(self) -> Promise[None]:
        return self.take(lambda: kept(None))

    def _pass_on(self, _: object) -> None:
        self._queue.popleft()
        self.on_over()
        if self._queue:  # By a timer, so that the answer to the last one goes out first.
            self._timers.after(0, self._queue[0].keep, None)
