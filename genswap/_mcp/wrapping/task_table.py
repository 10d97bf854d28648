"""Whose each MCP task is, which process made it, and how long that process is kept for it."""

from __future__ import annotations

import asyncio
import os
import time

from msgspec import Struct

from ..._client.asynchronous import AsyncTurn
from ...protocol.errors import OverloadedError
from ...worker.mcp.jsonrpc import Json
from ...worker.mcp.tasks import MOST_TASKS

MOST_PROCESSES = 8  # Beyond so many that are kept for their tasks, the oldest is let go.


class Task(Struct, eq=False):
    id: str  # It is the server's own, unless an earlier task has had that or it must be secret.
    their_id: str
    process: str
    owner: str | None
    made_at: float
    expiry: asyncio.TimerHandle | None = None
    cancelled: Json | None = None  # Its last state, which can be told without its process.


class TaskTable:
    def __init__(self, is_shared: bool) -> None:
        self._is_shared = is_shared
        # A finished task stays for as long as there is room, so that its ID is not given again.
        self.by_id: dict[str, Task] = {}
        self.by_origin: dict[tuple[object, ...], Task] = {}  # By its process and `their_id`.
        self.holds: dict[str, AsyncTurn] = {}  # By process, oldest first.
        self._open: dict[str, set[Task]] = {}  # By process, the tasks for which it is held.

    def of(self, owner: str | None) -> list[Task]:
        return [task for task in self.by_id.values() if task.owner == owner]

    def check_room(self, coming: int) -> None:
        if sum(map(len, self._open.values())) + coming >= MOST_TASKS:
            raise OverloadedError(
                f"There are {MOST_TASKS:,} tasks whose results have not been fetched.",
                "Fetch or cancel some, or give tasks a shorter ttl.",
            )

    def add(self, process: str, their_id: str, owner: str | None, hold: AsyncTurn) -> Task:
        """`hold` is on the generation of `process`, and becomes the table's to release."""
        task = self.by_origin.get((process, their_id))
        is_secret = self._is_shared and owner is None  # Nothing but its ID shows whose it is.
        if task is None or task.owner != owner or is_secret:
            if len(self.by_id) >= MOST_TASKS:
                self._forget(next(each for each in self.by_id.values() if not self._is_open(each)))
            id = os.urandom(16).hex() if is_secret else their_id
            while id in self.by_id:
                id += f"~{process}"
            task = Task(id, their_id, process, owner, time.monotonic())
            self.by_id[id] = self.by_origin[process, their_id] = task
        # A server may use an ID again.
        task.made_at, task.cancelled = time.monotonic(), None
        self._open.setdefault(process, set()).add(task)
        if process in self.holds:
            self.holds[process].release()
        self.holds[process] = hold
        if len(self.holds) > MOST_PROCESSES:
            self.let_go(next(iter(self.holds)))
        return task

    def note_ttl(self, task: Task, state: Json) -> None:
        """The server has the last word on a ttl, and may change it. Null means no limit."""
        key = "ttlMs" if "ttlMs" in state else "ttl"
        if key in state and self._is_open(task):
            if task.expiry is not None:
                task.expiry.cancel()
            if isinstance(ttl := state[key], int | float):
                left = task.made_at + min(max(ttl, 0), 1e12) / 1000 - time.monotonic()
                task.expiry = asyncio.get_running_loop().call_later(left, self.finish, task)

    def finish(self, task: Task) -> None:
        """Its process need no longer be kept for it."""
        if task.expiry is not None:
            task.expiry.cancel()
        if self._is_open(task):
            self._open[task.process].remove(task)
            if not self._open[task.process]:
                del self._open[task.process]
                self.holds.pop(task.process).release()

    def let_go(self, process: str) -> None:
        for task in list(self._open.get(process, ())):
            self.finish(task)

    def abandon(self, owner: str) -> None:
        """Its client has left, so nobody can fetch these any more."""
        for task in [task for each in self._open.values() for task in each if task.owner == owner]:
            self.finish(task)

    def _is_open(self, task: Task) -> bool:
        return task in self._open.get(task.process, ())

    def _forget(self, task: Task) -> None:
        del self.by_id[task.id]
        if self.by_origin.get((task.process, task.their_id)) is task:
            del self.by_origin[task.process, task.their_id]
