"""Sessions in the journal."""

from __future__ import annotations

from sqlite3 import Connection

_REMEMBER_SECONDS = 30 * 24 * 3600  # How long an ended ID still counts as `resumed`.


def add(db: Connection, id: str) -> bool:
    """Whether that ID was open before."""
    known = db.execute("SELECT 1 FROM sessions WHERE id = ?", (id,)).fetchone()
    db.execute("INSERT OR REPLACE INTO sessions VALUES (?, NULL)", (id,))
    return known is not None


def end(db: Connection, ids: list[str], now: float) -> None:
    db.executemany("UPDATE sessions SET ended = ? WHERE id = ?", [(now, id) for id in ids])


def still_open(db: Connection) -> list[str]:
    return [id for (id,) in db.execute("SELECT id FROM sessions WHERE ended IS NULL")]


def prune(db: Connection, now: float) -> None:
    db.execute("DELETE FROM sessions WHERE ended < ?", (now - _REMEMBER_SECONDS,))
