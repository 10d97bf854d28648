"""The journal's format. Its version is the format version of the whole state folder."""

from __future__ import annotations

import contextlib
import os
import sqlite3

from ...protocol.errors import StorageFailedError

# Step N takes format N to N + 1. Add a step for each change, and never edit one.
MIGRATIONS = (
    """
    CREATE TABLE facts (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
    CREATE TABLE deploys (
        serial INTEGER PRIMARY KEY, generation TEXT NOT NULL, previous TEXT,
        kind TEXT NOT NULL, source TEXT NOT NULL, at REAL NOT NULL, stack TEXT NOT NULL
    );
    CREATE TABLE generations (id TEXT PRIMARY KEY, contents BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE blobs (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
    CREATE TABLE jobs (
        id TEXT PRIMARY KEY, name TEXT NOT NULL, key TEXT, parent TEXT, session TEXT,
        skips_hooks INTEGER NOT NULL, created REAL NOT NULL, state TEXT NOT NULL, reason TEXT,
        generation TEXT, attempts INTEGER NOT NULL, retries INTEGER NOT NULL,
        crashes INTEGER NOT NULL, deaths INTEGER NOT NULL, not_before REAL NOT NULL, ended REAL
    );
    CREATE UNIQUE INDEX jobs_by_key ON jobs (name, key) WHERE key IS NOT NULL;
    CREATE INDEX jobs_by_parent ON jobs (parent) WHERE parent IS NOT NULL;
    CREATE INDEX jobs_by_session ON jobs (session) WHERE session IS NOT NULL;
    CREATE TABLE job_notes (
        job TEXT NOT NULL, name TEXT NOT NULL, value BLOB NOT NULL, PRIMARY KEY (job, name)
    );
    CREATE TABLE sessions (id TEXT PRIMARY KEY, ended REAL) WITHOUT ROWID;
    """,
)
FORMAT = len(MIGRATIONS)
_LOG_BYTES = 1024 * 1024


def connect(path: str) -> sqlite3.Connection:
    """Open a journal, and bring it to the present format."""
    try:
        if path != ":memory:":
            os.close(os.open(path, os.O_CREAT, 0o600))  # SQLite would let everybody read it.
        db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        (found,) = db.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            db.close()
            raise StorageFailedError(
                f"{path} has format {found}, from a newer genswap; this one reads up to {FORMAT}.",
                "Upgrade genswap, or use another state folder. Nothing was changed.",
            )
        db.executescript(
            """
            PRAGMA auto_vacuum = INCREMENTAL;
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = FULL;
            PRAGMA fullfsync = ON;
            PRAGMA wal_autocheckpoint = 240;
            PRAGMA journal_size_limit = 2097152;
            """
        )
        for version, step in enumerate(MIGRATIONS[found:], found + 1):
            db.executescript(f"BEGIN IMMEDIATE; {step}; PRAGMA user_version = {version}; COMMIT")
        if path != ":memory:":
            _reserve_log(db, f"{path}-wal")
    except (sqlite3.Error, OSError) as error:
        raise StorageFailedError(
            f"The journal {path} cannot be opened: {error}.",
            "Check the disk's free space and permissions. If the file is damaged, restore it "
            "or move the state folder aside.",
        ) from None
    return db


def _reserve_log(db: sqlite3.Connection, path: str) -> None:
    """Syncing a file that grows costs three times as much as syncing one that is overwritten.

    SQLite ignores what follows the last valid frame of its write-ahead log.
    """
    db.execute("SELECT count(*) FROM facts").fetchall()  # Opens the log.
    with contextlib.suppress(OSError), open(path, "ab") as file:
        file.write(bytes(max(0, _LOG_BYTES - file.tell())))
        file.flush()
        os.fsync(file.fileno())
