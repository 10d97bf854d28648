"""For the writes that record what has already happened, and so cannot be refused."""

from __future__ import annotations

from collections.abc import Callable
from sqlite3 import Connection
from typing import TypeVar

from ...protocol.errors import StorageFailedError
from ..model.ports import Journal
from ..tasks.timers import Timers

T = TypeVar("T")


async def insist(journal: Journal, timers: Timers, transaction: Callable[[Connection], T]) -> T:
    """Try until it is stored, however long the disk takes to have room."""
    while True:
        try:
            return await journal.write(transaction)
        except StorageFailedError:
            await timers.sleep(1)
