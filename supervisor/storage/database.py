"""Opens the journal's file, with the settings that make each commit both durable and quick."""

from __future__ import annotations

import contextlib
import os
import sqlite3

from ...protocol.errors import StorageFailedError
from ..tables import migrations
from .tally import Tally

_LOG_BYTES = 1024 * 1024
_SETTINGS = """
    PRAGMA auto_vacuum = INCREMENTAL;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA wal_autocheckpoint = 240;
    PRAGMA journal_size_limit = 2097152;
"""


def connect(path: str) -> tuple[sqlite3.Connection, Tally]:
    """Open a journal, and bring it to the present format."""
    try:
        is_new = not os.path.exists(path)
        os.close(os.open(path, os.O_CREAT, 0o600))  # SQLite would let everybody read it.
        db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(db.close)
            migrations.check(db, path)
            tally = Tally(path, is_new)
            tally.check(db)
            db.executescript(_SETTINGS)
            migrations.migrate(db)
            _reserve_log(db, f"{path}-wal")
            on_failure.pop_all()
    except (sqlite3.Error, OSError) as error:
        raise StorageFailedError(
            f"The journal {path} cannot be opened: {error}.",
            "Check the disk's free space and permissions. If the file is damaged, restore it "
            "or move the state folder aside.",
        ) from None
    return db, tally


def failure(error: Exception, path: str) -> StorageFailedError:
    """What to tell a user when a transaction or a query has raised."""
    if isinstance(error, StorageFailedError):
        return error.with_traceback(None)
    # A row that cannot be decoded is as damaged as a page that cannot be read.
    is_storage = isinstance(error, sqlite3.OperationalError | OSError | MemoryError)
    if is_storage and "decode" not in str(error):
        return StorageFailedError(f"The journal {path} cannot be used: {error}.")
    return damaged(path, str(error))


def damaged(path: str, problem: str) -> StorageFailedError:
    return StorageFailedError(
        f"The journal {path} is damaged: {problem}.",
        "Stop the supervisor and restore the state folder from a backup. Without one, move "
        "journal.sqlite* aside and deploy again; the jobs, sessions and history are then lost.",
    )


def try_writing(db: sqlite3.Connection) -> None:
    """A transaction that changes nothing, and fails if the disk is full."""
    db.execute(f"PRAGMA user_version = {migrations.FORMAT}")


def _reserve_log(db: sqlite3.Connection, path: str) -> None:
    """Syncing a file that grows costs three times as much as syncing one that is overwritten.

    SQLite ignores what follows the last valid frame of its write-ahead log.
    """
    db.execute("SELECT count(*) FROM facts").fetchall()  # Opens the log.
    with contextlib.suppress(OSError), open(path, "ab") as file:
        file.write(bytes(max(0, _LOG_BYTES - file.tell())))
        file.flush()
        os.fsync(file.fileno())
