"""Deploys and the files of generations in the journal."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from sqlite3 import Connection

import msgspec

from ...protocol.bundle.tree import Files, hash_files
from ...protocol.wire import UNREADABLE
from ..model.history import Entry


class Contents(msgspec.Struct):
    """What a stored generation needs: its files, and the keys of its plugins' environments."""

    files: Files
    environments: list[str]


def add(db: Connection, entry: Entry) -> None:
    row = (*msgspec.structs.astuple(entry)[:-1], " ".join(entry.stack))
    db.execute("INSERT OR REPLACE INTO deploys VALUES (?, ?, ?, ?, ?, ?, ?)", row)


def erase(db: Connection, serials: Iterable[int]) -> None:
    db.executemany("DELETE FROM deploys WHERE serial = ?", [(each,) for each in serials])


def entries(db: Connection) -> list[Entry]:
    rows = db.execute("SELECT * FROM deploys ORDER BY serial")
    return [Entry(*row[:-1], row[-1].split()) for row in rows]  # type: ignore[call-arg]


def add_generation(db: Connection, id: str, contents: Contents, blobs: Mapping[str, bytes]) -> None:
    row = (id, msgspec.msgpack.encode(contents))
    db.execute("INSERT OR REPLACE INTO generations VALUES (?, ?)", row)
    add_blobs(db, blobs)


def add_blobs(db: Connection, blobs: Mapping[str, bytes]) -> None:
    db.executemany("INSERT OR REPLACE INTO blobs VALUES (?, ?)", blobs.items())


def generations(db: Connection) -> dict[str, Contents]:
    """Any whose list of files does not hash to its ID is left out."""
    found = {}
    for id, data in db.execute("SELECT id, CAST(contents AS BLOB) FROM generations"):
        with contextlib.suppress(*UNREADABLE):
            contents = msgspec.msgpack.decode(data, type=Contents)
            if hash_files(contents.files) == id:
                found[id] = contents
    return found


def blob_digests(db: Connection) -> set[str]:
    return {digest for (digest,) in db.execute("SELECT digest FROM blobs")}


def blobs(db: Connection, digests: Iterable[str]) -> dict[str, bytes]:
    query = "SELECT digest, CAST(data AS BLOB) FROM blobs WHERE digest = ?"
    return dict(row for digest in digests for row in db.execute(query, (digest,)))


def prune(db: Connection, generations: Iterable[str], digests: Iterable[str]) -> None:
    db.executemany("DELETE FROM generations WHERE id = ?", [(each,) for each in generations])
    db.executemany("DELETE FROM blobs WHERE digest = ?", [(each,) for each in digests])
    if db.execute("PRAGMA freelist_count").fetchone()[0] > 256:
        for _ in range(db.execute("PRAGMA freelist_count").fetchone()[0]):
            db.execute("PRAGMA incremental_vacuum(1)")  # sqlite3 takes one step per statement.


def run_path(db: Connection) -> str | None:
    """The BUNDLE of the previous `genswap run`."""
    row = db.execute("SELECT value FROM facts WHERE name = 'run_path'").fetchone()
    return None if row is None else str(row[0])


def set_run_path(db: Connection, path: str) -> None:
    db.execute("INSERT OR REPLACE INTO facts VALUES ('run_path', ?)", (path,))
