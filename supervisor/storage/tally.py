"""Counts the journal's commits, in it and beside it, so that a loss of the latest ones shows.

SQLite takes a damaged or missing write-ahead log for one that ends early, and an empty file for a
new database. Old code would then serve, and acknowledged jobs would be gone, with no error.
"""

from __future__ import annotations

import contextlib
import os
import struct
from sqlite3 import Connection

from ...protocol.errors import StorageFailedError
from ..tables.migrations import format_of

_RECORD = struct.Struct("<QQ")  # The number stands twice, so that damage to it can be told.
_MADE = 1  # The making of the tables is the first commit.


class Tally:
    def __init__(self, journal: str, is_new: bool) -> None:
        self._journal = journal
        self._path = f"{journal}-tally"
        afresh = os.O_TRUNC if is_new else 0  # Whoever moves a journal away wants a new one.
        self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | afresh, 0o600)

    def check(self, db: Connection) -> None:
        record = os.pread(self._file, _RECORD.size, 0).ljust(_RECORD.size, b"\0")
        noted, again = _RECORD.unpack(record)
        if noted == again and (_commits_in(db) if format_of(db) else 0) < noted:
            raise StorageFailedError(
                f"The journal {self._journal} has lost writes that were acknowledged, since it or "
                "its -wal file was damaged, emptied or removed.",
                "Restore the state folder from a backup. To go on without the deploys and jobs "
                f"that are lost, delete {self._path}.",
            )

    def count(self, db: Connection) -> int:
        """Count the open transaction, and return the number to `note` once it is committed."""
        commits = _commits_in(db) + 1
        db.execute("INSERT OR REPLACE INTO facts VALUES ('commits', ?)", (commits,))
        return commits

    def note(self, commits: int) -> None:
        """This needs no sync, since a number that is too low does no harm."""
        with contextlib.suppress(OSError):
            os.pwrite(self._file, _RECORD.pack(commits, commits), 0)

    def close(self) -> None:
        """A journal that was closed has no log to lose, and a backup may now take its place."""
        self.note(_MADE)
        os.close(self._file)


def _commits_in(db: Connection) -> int:
    row = db.execute("SELECT CAST(value AS INTEGER) FROM facts WHERE name = 'commits'").fetchone()
    return int(row[0]) if row else _MADE
