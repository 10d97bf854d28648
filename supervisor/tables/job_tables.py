"""Jobs in the journal. Each function is one transaction, or one query.

The first end that is stored wins: every write leaves an ended job alone. Since writes are applied
in memory in the order in which they were stored, memory and disk agree on how each job ended.

A job's larger parts are notes, each in a row of its own, so that no write can undo another:
`args`, `meta`, `trace`, `checkpoint`, `gate`, `ask`, `result`, `error`, `events`, and grants
(`run:N`, `gate:N`). A generator's checkpoint adds `items`, which is their count and size, and a
piece `items/OFFSET`. Each has a checksum. One that fails it is left out, and the note `DAMAGED`
takes its place.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from sqlite3 import Connection, DatabaseError, OperationalError

from msgspec import Struct

from ...protocol.outcomes import Reason, State

DAMAGED = "damaged"
KEEP_SECONDS = 7 * 24 * 3600
_PAGE_BYTES = 8 * 1024 * 1024
_USER_STOPS = "('cancelled', 'declined')"
_SPENT_NOTES = "name NOT IN ('result', 'error', 'events')"
Notes = Mapping[str, bytes | None]  # None removes a note.


class Row(Struct):
    id: str
    name: str
    key: str | None
    parent: str | None
    session: str | None
    skips_hooks: bool
    created: float
    state: str = "queued"
    reason: str | None = None
    generation: str | None = None
    attempts: int = 0
    retries: int = 0
    crashes: int = 0
    deaths: int = 0
    not_before: float = 0
    ended: float | None = None


Stored = tuple[Row, dict[str, bytes]]
_COLUMNS = ", ".join(Row.__struct_fields__)
_INSERT = f"INSERT INTO jobs ({_COLUMNS}) VALUES ({', '.join('?' * len(Row.__struct_fields__))})"


def insert(db: Connection, row: Row, notes: Notes, parent_notes: Notes) -> str | None:
    """The ID of this job, or of the one that has its key. None if a user stopped its parent."""
    if row.key is not None:
        same = db.execute("SELECT id FROM jobs WHERE name = ? AND key = ?", (row.name, row.key))
        if (found := same.fetchone()) is not None:
            return str(found[0])
    if row.parent is not None:
        stopped = f"SELECT 1 FROM jobs WHERE id = ? AND state IN {_USER_STOPS}"
        if db.execute(stopped, (row.parent,)).fetchone():
            return None
        annotate(db, row.parent, parent_notes)
    db.execute(_INSERT, [getattr(row, field) for field in Row.__struct_fields__])
    _write_notes(db, row.id, notes)
    return row.id


def update(db: Connection, id: str, notes: Notes, **columns: object) -> bool:
    """False if the job has ended."""
    assignments = ", ".join(f"{name} = :{name}" for name in columns)
    statement = f"UPDATE jobs SET {assignments} WHERE id = :id AND ended IS NULL"
    if not db.execute(statement, {**columns, "id": id}).rowcount:
        return False
    _write_notes(db, id, notes)
    return True


def annotate(db: Connection, id: str, notes: Notes) -> bool:
    if not db.execute("SELECT 1 FROM jobs WHERE id = ? AND ended IS NULL", (id,)).fetchone():
        return False
    _write_notes(db, id, notes)
    return True


def checkpoint(db: Connection, id: str, notes: Notes) -> None:
    if update(db, id, notes, deaths=0):
        db.execute("DELETE FROM job_notes WHERE job = ? AND name LIKE 'run:%'", (id,))


def end(db: Connection, id: str, notes: Notes, tidy: bool, **columns: object) -> bool:
    """`tidy` removes the notes that are spent, which fails if they lie on a damaged page."""
    if not update(db, id, notes, **columns):
        return False
    if tidy:
        db.execute(f"DELETE FROM job_notes WHERE job = ? AND {_SPENT_NOTES}", (id,))
    return True


def open_family(db: Connection, roots: list[str]) -> list[str]:
    """The unfinished jobs among `roots` and below them. A root may be a plain call."""
    query = """
        WITH RECURSIVE family(id) AS (
            SELECT ? UNION SELECT jobs.id FROM jobs JOIN family ON jobs.parent = family.id
        )
        SELECT id FROM family JOIN jobs USING (id) WHERE ended IS NULL
    """
    return list(dict.fromkeys(id for root in roots for (id,) in db.execute(query, (root,))))


def open_in_session(db: Connection, session: str) -> list[str]:
    query = "SELECT id FROM jobs WHERE ended IS NULL AND session = ?"
    return [id for (id,) in db.execute(query, (session,))]


def count_deaths(db: Connection) -> int:
    """At a start, a job that is still `running` was caught by a death. Returns the last rowid."""
    db.execute(
        "UPDATE jobs SET state = 'queued', deaths = deaths + NOT EXISTS"
        " (SELECT 1 FROM job_notes WHERE job = id AND job_notes.name = 'ask')"
        " WHERE ended IS NULL AND state = 'running'"
    )
    return int(db.execute("SELECT coalesce(max(rowid), 0) FROM jobs").fetchone()[0])


def open_page(db: Connection, after: int, last: int, size: int) -> tuple[int, list[Stored]]:
    """Unfinished jobs in order of creation, and the rowid to go on after."""
    rows = db.execute(
        f"SELECT rowid, {_COLUMNS} FROM jobs WHERE rowid > ? AND rowid <= ? AND ended IS NULL"
        " ORDER BY rowid LIMIT ?",
        (after, last, size),
    ).fetchall()
    page, held = [], 0
    for rowid, *row in rows:
        page.append((Row(*row), notes := _notes(db, row[0])))
        held += sum(map(len, notes.values()))
        if held > _PAGE_BYTES or len(page) == len(rows):
            return rowid, page
    return last, page


def orders(db: Connection, ids: list[str], most_bytes: int) -> list[dict[str, bytes]]:
    """The notes that say what was asked for, of the first few of these jobs."""
    found = []
    for id in ids:
        found.append(notes := _notes(db, id, ("args", "meta", "trace")))
        most_bytes -= sum(map(len, notes.values()))
        if most_bytes < 0:
            break
    return found


def damaged_jobs(db: Connection) -> list[str]:
    rows = db.execute("SELECT job, name, CAST(value AS BLOB), checksum FROM job_notes")
    damaged = [row[0] for row in rows if not _is_intact(*row)]
    states, reasons = {*State}, {*Reason, None}
    for id, state, reason in db.execute("SELECT id, state, reason FROM jobs"):
        if state not in states or reason not in reasons:
            damaged.append(id)
    return list(dict.fromkeys(damaged))


def find(db: Connection, id: str, notes: tuple[str, ...]) -> Stored | None:
    row = db.execute(f"SELECT {_COLUMNS} FROM jobs WHERE id = ?", (id,)).fetchone()
    return None if row is None else (Row(*row), _notes(db, id, notes))


def listing(db: Connection, limit: int) -> list[Stored]:
    """The unfinished jobs first, then the newest."""
    order = "ORDER BY ended IS NOT NULL, rowid DESC"
    rows = db.execute(f"SELECT {_COLUMNS} FROM jobs {order} LIMIT ?", (limit,)).fetchall()
    return [(Row(*row), _notes(db, row[0], ("ask", "error"))) for row in rows]


def prune(db: Connection, now: float) -> None:
    """An ended job stays while a child of it does, so that a cancel finds the whole family."""
    old = "SELECT id FROM jobs AS it WHERE ended < ? AND NOT EXISTS"
    old += " (SELECT 1 FROM jobs WHERE parent = it.id AND (ended IS NULL OR ended >= ?))"
    limits = (now - KEEP_SECONDS,) * 2
    db.execute(f"DELETE FROM job_notes WHERE job IN ({old})", limits)
    db.execute(f"DELETE FROM jobs WHERE id IN ({old})", limits)


def _write_notes(db: Connection, id: str, notes: Notes) -> None:
    for name, value in notes.items():
        if value is None:
            db.execute("DELETE FROM job_notes WHERE job = ? AND name = ?", (id, name))
        else:
            note = (id, name, value, checksum_of(id, name, value))
            db.execute("INSERT OR REPLACE INTO job_notes VALUES (?, ?, ?, ?)", note)


def _notes(db: Connection, id: str, names: tuple[str, ...] | None = None) -> dict[str, bytes]:
    query = "SELECT name, CAST(value AS BLOB), checksum FROM job_notes WHERE job = ?"
    if names is not None:
        query += f" AND name IN ({', '.join('?' * len(names))})"
    try:
        rows = db.execute(query, (id, *(names or ()))).fetchall()
    except OperationalError:
        raise
    except DatabaseError:  # A page is damaged, and the other jobs must not wait for it.
        return {DAMAGED: b""}
    return dict(row[:2] if _is_intact(id, *row) else (DAMAGED, b"") for row in rows)


def checksum_of(id: str, name: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(f"{id} {name}".encode()))


def _is_intact(id: str, name: str, value: bytes | None, checksum: int | None) -> bool:
    return value is not None and checksum in (None, checksum_of(id, name, value))
