"""The journal's format. Its version is the format version of the whole state folder."""

from __future__ import annotations

from sqlite3 import Connection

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
    # The notes of format 1 have no checksum, and are taken as they are. A result of None had no
    # note, and so could not be told from one that is lost.
    """
    ALTER TABLE job_notes ADD COLUMN checksum INTEGER;
    INSERT OR IGNORE INTO job_notes (job, name, value)
        SELECT id, 'result', x'c0' FROM jobs WHERE state = 'completed'
    """,
)
FORMAT = len(MIGRATIONS)


def check(db: Connection, path: str) -> None:
    """Refuse a journal from a newer genswap. This changes nothing in it."""
    if (found := format_of(db)) > FORMAT:
        raise StorageFailedError(
            f"{path} has format {found}, from a newer genswap; this one reads up to {FORMAT}.",
            "Upgrade genswap, or use another state folder. Nothing was changed.",
        )


def migrate(db: Connection) -> None:
    """Bring a journal to the present format. Each step is one transaction."""
    found = format_of(db)
    for version, step in enumerate(MIGRATIONS[found:], found + 1):
        db.executescript(f"BEGIN IMMEDIATE; {step}; PRAGMA user_version = {version}; COMMIT")


def format_of(db: Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])
