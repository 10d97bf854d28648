"""Which generations went live, in which order, and where a rollback leads."""

from __future__ import annotations

from datetime import UTC, datetime

from msgspec import Struct

from ...protocol.errors import NotFoundError, did_you_mean
from ...protocol.results import HistoryEntry

KEPT_GENERATIONS = 10
KEPT_ENTRIES = 500


class Entry(Struct, frozen=True):
    """`stack` has the generations that rollbacks from here lead to, nearest first.

    `kind` is `deploy`, `rollback`, or `unchanged` for live content that came from a new source.
    """

    serial: int
    generation: str
    previous: str | None
    kind: str
    source: str
    at: float
    stack: list[str]


class History:
    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.current: Entry | None = entries[-1] if entries else None
        self.was_live = {entry.generation for entry in entries}

    def kept(self) -> list[str]:
        """The generations whose files are stored, newest first."""
        found = {self.current.generation: None} if self.current else {}
        for entry in reversed(self.entries):
            if len(found) == KEPT_GENERATIONS:
                break
            found[entry.generation] = None
        return list(found)

    def latest(self, generation: str) -> Entry:
        kept = self.kept()
        if generation not in kept:
            raise NotFoundError(
                f"Generation {generation!r} is not among the last {KEPT_GENERATIONS}."
                + did_you_mean(generation, kept),
                "`genswap history` lists them.",
            )
        return next(each for each in reversed(self.entries) if each.generation == generation)

    def earlier(self) -> list[str]:
        kept = self.kept()
        return [each for each in self.current.stack if each in kept] if self.current else []

    def went_live_after(self, generation: str, serial: int) -> bool:
        return any(each.generation == generation and each.serial > serial for each in self.entries)

    @property
    def serial(self) -> int:
        """That of the latest entry."""
        return self.entries[-1].serial if self.entries else 0

    def last_from(self, source: str) -> str | None:
        """What was last deployed from a path."""
        for entry in reversed(self.entries):
            if entry.source == source and entry.kind != "rollback":
                return entry.generation
        return None

    def draft(self, generation: str, kind: str, source: str, at: float, back: bool) -> Entry:
        """The entry for a deploy that is about to be tried. `back` is a step down the stack."""
        current = self.current
        if current is None or current.generation == generation:
            stack = current.stack if current else []
        elif back:
            stack = self.earlier()[1:]
        else:
            stack = [current.generation, *current.stack][:KEPT_GENERATIONS]
        previous = current.generation if current else None
        return Entry(self.serial + 1, generation, previous, kind, source, at, stack)

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.current = entry
        self.was_live.add(entry.generation)

    def trim(self, source: str | None) -> list[int]:
        """Forget old entries, but not the last from `source`. Returns their serials."""
        if len(self.entries) <= KEPT_ENTRIES + 50:
            return []
        needed = {self.latest(generation).serial for generation in self.kept()}
        sourced = [
            each for each in self.entries if each.source == source and each.kind != "rollback"
        ]
        needed |= {each.serial for each in sourced[-1:] + self.entries[-KEPT_ENTRIES:]}
        dropped = [each.serial for each in self.entries if each.serial not in needed]
        self.entries = [each for each in self.entries if each.serial in needed]
        self.was_live.intersection_update(each.generation for each in self.entries)
        return dropped

    def listing(self) -> list[HistoryEntry]:
        """Newest first."""
        kept = self.kept()
        shown = [each for each in reversed(self.entries) if each.kind != "unchanged"]
        limit = self.current.serial if self.current else 0
        live = next((each for each in shown if each.serial <= limit), None)
        return [
            HistoryEntry(
                each.generation,
                each.previous,
                each.kind,
                each.source,
                datetime.fromtimestamp(each.at, UTC),
                live=each is live,
                available=each.generation in kept,
            )
            for each in shown
        ]
