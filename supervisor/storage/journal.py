"""The journal: one SQLite connection on one thread.

Whatever has queued up during a commit shares the next one, so concurrent jobs share each sync.
"""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from ...protocol.errors import GenswapError
from ..model.events import Events
from ..system.side_thread import post
from ..system.state_folder import StateFolder
from ..tasks.promises import Promise
from . import database

T = TypeVar("T")
Transaction = Callable[[sqlite3.Connection], Any]
Result = tuple[Any, GenswapError | None]
# The work, whether it writes, and who gets its result: the loop, or a thread that waits.
Item = tuple[Transaction, bool, "Promise[Any] | SimpleQueue[Result]"]
_LARGEST_BATCH = 512


class Journal:
    def __init__(self, state: StateFolder, loop: asyncio.AbstractEventLoop, events: Events) -> None:
        self.path = f"{state.path}/journal.sqlite"
        self._db, self._tally = database.connect(self.path)
        self._files = (self.path, f"{self.path}-wal")
        state.claim(*self._files)
        self._state = state
        self._loop = loop
        self._events = events
        self.failure: GenswapError | None = None  # The latest error, until a write succeeds.
        self._inbox: SimpleQueue[Item | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="journal", daemon=True)
        self._thread.start()

    def write(self, transaction: Callable[[sqlite3.Connection], T]) -> Promise[T]:
        promise: Promise[T] = Promise()
        self._inbox.put((transaction, True, promise))
        return promise

    def read(self, query: Callable[[sqlite3.Connection], T]) -> Promise[T]:
        promise: Promise[T] = Promise()
        self._inbox.put((query, False, promise))
        return promise

    def wait_for(self, work: Callable[[sqlite3.Connection], T], writes: bool = False) -> T:
        """For threads other than the loop's."""
        results: SimpleQueue[Result] = SimpleQueue()
        self._inbox.put((work, writes, results))
        value, error = results.get()
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join(5)

    def _serve(self) -> None:
        while True:
            batch = [self._inbox.get()]
            while len(batch) < _LARGEST_BATCH and not self._inbox.empty():
                batch.append(self._inbox.get())
            self._deliver([item for item in batch if item is not None])
            if None in batch:
                with contextlib.suppress(sqlite3.Error):
                    self._db.close()
                    self._tally.close()
                return

    def _deliver(self, batch: list[Item]) -> None:
        settled = []
        for (_, writes, receiver), result in zip(batch, self._run(batch), strict=True):
            if isinstance(receiver, Promise):
                settled.append((receiver, writes, result))
            else:
                receiver.put(result)
        if settled:
            post(self._loop, self._settle, settled)

    def _run(self, batch: list[Item]) -> list[Result]:
        db, changes = self._db, self._db.total_changes
        try:
            if any(writes for _, writes, _ in batch):
                db.execute("BEGIN IMMEDIATE")
            results: list[Result] = [(work(db), None) for work, _, _ in batch]
            if db.in_transaction:
                self._state.check(*self._files)  # SQLite would gladly write to a deleted file.
                commits = self._tally.count(db) if db.total_changes > changes else None
                db.execute("COMMIT")
                if commits is not None:
                    self._tally.note(commits)
        except Exception as error:
            with contextlib.suppress(sqlite3.Error):
                db.execute("ROLLBACK")
            if len(batch) > 1:  # One large write must not fail its neighbours.
                return [result for item in batch for result in self._run([item])]
            return [(None, database.failure(error, self.path))]
        return results

    def _settle(self, settled: list[tuple[Promise[Any], bool, Result]]) -> None:
        for promise, writes, (value, error) in settled:
            if error is not None and (
                self.failure is None or error.message != self.failure.message
            ):
                self._events.note(
                    "error", "storage_failed", error=error.message, remedy=error.remedy
                )
            if writes or error is not None:
                self.failure = error
            try:
                if error is None:
                    promise.keep(value)
                else:
                    promise.fail(error)
            except Exception as bug:  # The rest of the batch is owed its results all the same.
                self._loop.call_exception_handler({"message": "", "exception": bug})
