"""The queue in which deploys wait for each other. Nothing else ever waits in it."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from ...protocol.errors import OverloadedError
from ..model.events import DeployBegan, DeployEnded
from ..model.ports import Ports
from ..tasks.promises import Promise, kept
from ..tasks.scopes import Scope

T = TypeVar("T")
MOST_WAITING = 1000


class DeployQueue:
    def __init__(self, ports: Ports, scope: Scope) -> None:
        self._timers = ports.timers
        self._events = ports.events
        self._scope = scope
        self._places: deque[Promise[None]] = deque()  # Each is kept when it reaches the front.
        self.under_way: Scope | None = None  # The scope of the deploy at the front.

    def __len__(self) -> int:
        """The deploy that is under way, and those that wait."""
        return len(self._places)

    def admit(self, work: Callable[[], Awaitable[T]], report: Callable[[str], None]) -> Promise[T]:
        """As `run`, for a user, who is told of a wait, and refused if too many wait."""
        if len(self) >= MOST_WAITING:
            raise OverloadedError(f"{MOST_WAITING} deploys are waiting already.")
        if self._places:
            report("waiting for an earlier deploy")
        return self.run(work)

    def run(self, work: Callable[[], Awaitable[T]]) -> Promise[T]:
        """Run `work` after all that came before it. It goes on if its caller stops waiting."""
        place: Promise[None] = Promise() if self._places else kept(None)
        self._places.append(place)

        async def wait_and_work() -> T:
            await place
            self._events.publish(DeployBegan())
            return await work()

        done = self._scope.run(wait_and_work())
        done.then(self._move_up)
        return done

    @contextlib.contextmanager
    def scope(self) -> Iterator[Scope]:
        """For the deploy at the front. A stop cancels it."""
        with self._scope.child("deploy", fails_together=True) as self.under_way:
            try:
                yield self.under_way
            finally:
                self.under_way = None

    def emptied(self) -> Promise[None]:
        return self.run(lambda: kept(None))

    def _move_up(self, _: object) -> None:
        del self._places[0]
        self._events.publish(DeployEnded())
        if self._places:  # A timer does this, so that the answer to the last one goes out first.
            self._timers.after(0, self._places[0].keep, None)
