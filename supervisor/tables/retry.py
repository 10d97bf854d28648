"""What to do when the journal fails under work that no client can be told to try again."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from sqlite3 import Connection
from typing import Any, TypeVar

from ...protocol.errors import StorageFailedError
from ..model.ports import Journal
from ..tasks.promises import Promise
from ..tasks.scopes import Scope
from ..tasks.timers import Timers

T = TypeVar("T")
RETRY_DELAY = 1.0


async def until_stored(timers: Timers, one_try: Callable[[], Promise[T]]) -> T:
    """Try again and again, however long the disk takes to have room."""
    while True:
        try:
            return await one_try()
        except StorageFailedError:
            await timers.sleep(RETRY_DELAY)


def write_if_possible(journal: Journal, transaction: Callable[[Connection], object]) -> None:
    """For a write whose loss does no harm. The journal itself logs that it is failing."""
    _ = journal.write(transaction)


class Recovery:
    """Work that is done once, at the start, and that some requests must wait for.

    A request waits for one try and gets that try's error, so it is answered even if the journal
    never recovers. The work must be able to go on from wherever a try failed.
    """

    def __init__(
        self, scope: Scope, timers: Timers, work: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        self._scope = scope
        self._timers = timers
        self._work = work
        self._latest: Promise[None] | None = None

    def begin(self) -> None:
        """Keep trying in the background, whether or not a request comes."""
        self._scope.start(until_stored(self._timers, self.done))

    def done(self) -> Promise[None]:
        """The try that is under way or has succeeded, or else a new one."""
        if self._latest is None or self._latest.error is not None:
            self._latest = self._scope.run(self._work())
        return self._latest
