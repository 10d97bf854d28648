"""Deploys and the files of generations in the journal."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable, Mapping
from sqlite3 import Connection

import msgspec

from ...protocol.bundle.listing import Files, Listing, changes
from ...protocol.wire import UNREADABLE
from ..model.history import Entry


class Base(msgspec.Struct):
    """A list of files that is stored as a blob, and so is checked and pruned as any other is."""

    files: Listing
    digest: str


_NO_BASE = Base(Listing(), "")
_KEPT_CANDIDATES = 1000


class Contents(msgspec.Struct):
    """What a stored generation needs: its files, and the keys of its plugins' environments."""

    files: Listing
    environments: list[str]
    base: Base | None = None  # A long list is stored as its difference from this one.


class _Row(msgspec.Struct, omit_defaults=True):
    files: Files
    environments: list[str]
    base: str = ""
    removed: list[str] = []


def as_base(files: Listing) -> tuple[Base, bytes]:
    data = msgspec.msgpack.encode(files)
    return Base(files, hashlib.sha256(data).hexdigest()), data


def add(db: Connection, entry: Entry) -> None:
    row = (*msgspec.structs.astuple(entry)[:-1], " ".join(entry.stack))
    db.execute("INSERT OR REPLACE INTO deploys VALUES (?, ?, ?, ?, ?, ?, ?)", row)


def erase(db: Connection, serials: Iterable[int]) -> None:
    db.executemany("DELETE FROM deploys WHERE serial = ?", [(each,) for each in serials])


def entries(db: Connection) -> list[Entry]:
    rows = db.execute("SELECT * FROM deploys ORDER BY serial")
    return [Entry(*row[:-1], row[-1].split()) for row in rows]  # type: ignore[call-arg]


def add_generation(db: Connection, id: str, contents: Contents, blobs: Mapping[str, bytes]) -> None:
    base = contents.base or _NO_BASE
    written, removed = changes(base.files, contents.files)
    row = msgspec.msgpack.encode(_Row(written, contents.environments, base.digest, removed))
    db.execute("INSERT OR REPLACE INTO generations VALUES (?, ?)", (id, row))
    add_blobs(db, blobs)


def add_blobs(db: Connection, blobs: Mapping[str, bytes]) -> None:
    db.executemany("INSERT OR REPLACE INTO blobs VALUES (?, ?)", blobs.items())


def generations(db: Connection) -> dict[str, Contents]:
    """Any whose list of files does not hash to its ID is left out."""
    found, bases = {}, {"": _NO_BASE}
    for id, data in db.execute("SELECT id, CAST(contents AS BLOB) FROM generations").fetchall():
        with contextlib.suppress(ValueError, *UNREADABLE):
            row = msgspec.msgpack.decode(data, type=_Row)
            if row.base not in bases:
                bases[row.base] = _read_base(db, row.base)
            files = bases[row.base].files.updated(row.files, row.removed)
            if files.hash() == id:
                found[id] = Contents(files, row.environments, bases[row.base] if row.base else None)
    return found


def _read_base(db: Connection, digest: str) -> Base:
    data = blobs(db, [digest]).get(digest, b"")
    if hashlib.sha256(data).hexdigest() != digest:
        raise ValueError("the list is damaged or gone")
    return Base(Listing(msgspec.msgpack.decode(data, type=Files)), digest)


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


def candidates(db: Connection) -> dict[str, int]:
    """The generations that have been candidates, each with the history's serial at that time."""
    rows = db.execute("SELECT name, value FROM facts WHERE name GLOB 'candidate *'")
    return {name.partition(" ")[2]: serial for name, serial in rows}


def add_candidate(db: Connection, generation: str, serial: int) -> None:
    oldest = "SELECT name FROM facts WHERE name GLOB 'candidate *' ORDER BY value DESC LIMIT -1"
    db.execute(f"DELETE FROM facts WHERE name IN ({oldest} OFFSET {_KEPT_CANDIDATES})")
    db.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", (f"candidate {generation}", serial))
