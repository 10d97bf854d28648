"""What makes a call a job: it is written down at each step, and anybody may follow it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from sqlite3 import Connection
from typing import Protocol

import msgspec
from msgspec.msgpack import decode, encode

from ...protocol import errors, values
from ...protocol.outcomes import Outcome, Reason, State
from ...protocol.results import Ask, CallEvent, CallInfo
from ..model.call import Call, OpenAsk
from ..model.ports import Journal
from ..tables import job_tables
from ..tables.job_tables import Notes, Row
from ..tables.retry import insist
from ..tasks.promises import Promise, begin
from ..tasks.timers import Timers

MOST_EVENTS = 1000
MOST_EVENT_BYTES = 1024 * 1024


class Follower(Protocol):
    def event(self, event: bytes, /) -> None: ...

    def end(self, outcome: Outcome, generation: str | None, attempts: int, /) -> None: ...


class Job:
    def __init__(self, id: str, journal: Journal, timers: Timers) -> None:
        self._id = id
        self._journal = journal
        self._timers = timers
        self.events: deque[bytes] = deque()  # The latest, encoded.
        self._event_bytes = 0
        self.followers: list[Follower] = []

    def on_event(self, event: CallEvent) -> None:
        data = encode(event)
        self.events.append(data)
        self._event_bytes += len(data)
        while len(self.events) > 1 and (
            len(self.events) > MOST_EVENTS or self._event_bytes > MOST_EVENT_BYTES
        ):
            self._event_bytes -= len(self.events.popleft())
        for follower in list(self.followers):
            follower.event(data)

    def on_end(self, call: Call) -> None:
        assert call.outcome is not None
        generation = call.generation.id if call.generation else None
        for follower in list(self.followers):
            follower.end(call.outcome, generation, call.attempts)

    def store_attempt(self, call: Call) -> Promise[bool]:
        assert call.generation is not None
        return self._update(
            {} if call.gated is None else {"gate": encode(call.gated)},
            state=State.RUNNING.value,
            reason=None,
            attempts=call.attempts + 1,
            generation=call.generation.id,
        )

    def store_pause(self, call: Call, reason: Reason | None, delay: float) -> None:
        """Between attempts. If this is lost, the next start merely counts one death too many."""
        self._update(
            {},
            state=(State.RETRYING if reason else State.QUEUED).value,
            reason=reason and reason.value,
            attempts=call.attempts,
            retries=call.retries,
            crashes=call.crashes,
            not_before=self._timers.wall() + delay,
            **({} if reason else {"deaths": 0}),
        )

    def store_notes(self, notes: Notes) -> Promise[bool]:
        return self._journal.write(partial(job_tables.annotate, id=self._id, notes=notes))

    def store_checkpoint(self, value: bytes) -> Promise[None]:
        return self._journal.write(partial(job_tables.checkpoint, id=self._id, value=value))

    def store_end(self, call: Call, outcome: Outcome) -> Promise[bool]:
        transaction = ending(self._id, outcome, list(self.events), self._timers.wall())
        return begin(insist(self._journal, self._timers, transaction))

    def _update(self, notes: Notes, **columns: object) -> Promise[bool]:
        return self._journal.write(lambda db: job_tables.update(db, self._id, notes, **columns))


def ending(
    id: str, outcome: Outcome, events: list[bytes], now: float
) -> Callable[[Connection], bool]:
    notes = {"events": encode(events)} if events else {}
    if outcome.error is not None:
        notes["error"] = encode(errors.to_wire(outcome.error))
    elif outcome.value != values.NIL:
        notes["result"] = bytes(outcome.value)
    state, reason = outcome.state.value, outcome.reason.value
    return lambda db: job_tables.end(db, id, notes, state=state, reason=reason, ended=now)


def ask_note(ask: OpenAsk) -> bytes:
    return encode((ask.id, ask.question, ask.position))


def revive(row: Row, notes: dict[str, bytes], job: Job) -> Call:
    """The call for an unfinished job."""
    call = Call(row.id, row.name, notes["args"], job.on_end)
    call.job, call.on_event = job, job.on_event
    call.session, call.skips_hooks = row.session, bool(row.skips_hooks)
    call.attempts, call.retries, call.crashes = row.attempts, row.retries, row.crashes
    call.checkpoint = notes.get("checkpoint")
    if "gate" in notes:
        call.gated = decode(notes["gate"], type=tuple[str, bytes])
    if memo := {name: note for name, note in notes.items() if ":" in name}:
        call.memo = {name: decode(note, type=tuple[bytes, str]) for name, note in memo.items()}
    if "ask" in notes:
        ask = OpenAsk(*decode(notes["ask"], type=tuple[str, bytes, str]))
        call.asks, call.state = (ask,), State.WAITING
        job.on_event(CallEvent("ask", question=msgspec.Raw(ask.question), ask_id=ask.id))
    return call


def stored_outcome(row: Row, notes: dict[str, bytes]) -> Outcome:
    assert row.reason is not None
    error = errors.from_wire(decode(notes["error"])) if "error" in notes else None
    return Outcome(State(row.state), Reason(row.reason), notes.get("result", values.NIL), error)


def stored_info(row: Row, notes: dict[str, bytes]) -> CallInfo:
    ask = None
    if "ask" in notes:
        id, question, _ = decode(notes["ask"])
        ask = Ask(id, msgspec.Raw(question))
    return CallInfo(
        id=row.id,
        name=row.name,
        state=State.WAITING if ask else row.state,
        reason=row.reason,
        attempt=row.attempts,
        parent=row.parent,
        ask=ask,
        session=row.session,
        key=row.key,
        created_at=datetime.fromtimestamp(row.created, UTC),
        error=decode(notes["error"]) if "error" in notes else None,
    )
