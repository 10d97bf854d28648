"""What makes a call a job: it is written down at each step, and anybody may follow it.

`Job` writes the notes that `tables/job_tables.py` lists, and the functions below it read them back.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from sqlite3 import Connection
from typing import Protocol

import msgspec
from msgspec.msgpack import decode, encode

from ...protocol import errors, values, wire
from ...protocol.outcomes import Outcome, Reason, State, failed
from ...protocol.results import Ask, CallEvent, CallInfo
from ..model.call import Call
from ..model.call_parts import Grants, OpenAsk, Origin, Retries
from ..model.items import Items
from ..model.ports import Ports
from ..model.states import CallState
from ..tables import job_tables
from ..tables.job_tables import DAMAGED, Notes, Row
from ..tables.retry import until_stored, write_if_possible
from ..tasks.promises import Promise
from ..tasks.scopes import Scope

MOST_EVENTS = 1000
MOST_EVENT_BYTES = 1024 * 1024


class Follower(Protocol):
    def event(self, event: bytes, droppable: bool = False, /) -> None: ...

    def end(self, outcome: Outcome, generation: str | None, attempts: int, /) -> None: ...


class Job:
    def __init__(self, id: str, ports: Ports, scope: Scope, on_turn: Callable[[str], None]) -> None:
        """`on_turn` gets the ID whenever the job is about to start, or asks."""
        self._on_turn = on_turn
        self._id = id
        self._journal = ports.journal
        self._timers = ports.timers
        self._scope = scope
        self._events: deque[bytes] = deque()  # The latest ones, encoded.
        self._event_bytes = 0
        self._forgotten = 0
        self.followers: list[Follower] = []

    def events(self) -> list[bytes]:
        """Those that are kept. The first says how many came before it."""
        kept = list(self._events)
        return [wire.after_gap(first, self._forgotten) for first in kept[:1]] + kept[1:]

    def on_event(self, event: CallEvent) -> None:
        data = encode(event)
        self._events.append(data)
        self._event_bytes += len(data)
        while len(self._events) > 1 and (
            len(self._events) > MOST_EVENTS or self._event_bytes > MOST_EVENT_BYTES
        ):
            self._event_bytes -= len(self._events.popleft())
            self._forgotten += 1
        for follower in list(self.followers):
            follower.event(data, event.kind == "progress")

    def on_end(self, call: Call) -> None:
        assert call.outcome is not None
        generation = call.generation.id if call.generation else None
        for follower in list(self.followers):
            follower.end(call.outcome, generation, call.attempts)

    def store_attempt(self, call: Call) -> Promise[bool]:
        assert call.generation is not None
        gates = call.gates
        update = self._update(
            {} if gates.policy is None else {"gate": encode((gates.policy, gates.args))},
            state=State.RUNNING.value,
            reason=None,
            attempts=call.attempts + 1,
            generation=call.generation.id,
        )
        self._on_turn(self._id)
        return self._journal.write(update)

    def store_pause(self, call: Call, reason: Reason | None, delay: float) -> None:
        """If this is lost, the next start merely counts one death too many."""
        update = self._update(
            {},
            state=(State.RETRYING if reason else State.QUEUED).value,
            reason=reason and reason.value,
            attempts=call.attempts,
            retries=call.retries.used,
            crashes=call.retries.crashes,
            not_before=self._timers.wall() + delay,
            **({} if reason else {"deaths": 0}),
        )
        write_if_possible(self._journal, update)

    def store_ask(self, ask: OpenAsk) -> Promise[bool]:
        self._on_turn(self._id)
        return self._journal.write(
            self._annotate({"ask": encode((ask.id, ask.question, ask.position))})
        )

    def store_withdrawal(self) -> None:
        """If this is lost, a restart shows a question that nobody is asking any more."""
        write_if_possible(self._journal, self._annotate({"ask": None}))

    def store_approval(self, position: str, request: bytes) -> Promise[bool]:
        notes = {**grant_note(position, request, ""), "ask": None}
        return self._journal.write(self._annotate(notes))

    def store_checkpoint(self, value: bytes, items: Items | None) -> Promise[None]:
        """Only the items since the last checkpoint are written, however many there are in all."""
        notes = {"checkpoint": value}
        if items is not None:
            notes |= {"items": encode(items.mark()), f"items/{items.saved.size}": items.unsaved()}
        return self._journal.write(partial(job_tables.checkpoint, id=self._id, notes=notes))

    def store_end(self, outcome: Outcome) -> Promise[bool]:
        transaction = ending(self._id, outcome, self.events(), self._timers.wall())
        return self._scope.run(until_stored(self._timers, lambda: self._journal.write(transaction)))

    def _update(self, notes: Notes, **columns: object) -> Callable[[Connection], bool]:
        return lambda db: job_tables.update(db, self._id, notes, **columns)

    def _annotate(self, notes: Notes) -> Callable[[Connection], bool]:
        return partial(job_tables.annotate, id=self._id, notes=notes)


def ending(
    id: str, outcome: Outcome, events: list[bytes], now: float
) -> Callable[[Connection], bool]:
    """The transaction that stores a job's end."""
    notes = {"events": encode(events)} if events else {}
    if isinstance(outcome.error, _DamagedJobError):
        notes = {}  # A new note might land on the damaged page, and its absence says the same.
    elif outcome.error is not None:
        notes["error"] = encode(errors.to_wire(outcome.error))
    else:
        notes["result"] = bytes(outcome.value)
    state, reason = outcome.state.value, outcome.reason.value
    tidy = not isinstance(outcome.error, errors.StorageFailedError)
    return lambda db: job_tables.end(db, id, notes, tidy, state=state, reason=reason, ended=now)


def order_notes(args: bytes, origin: Origin) -> dict[str, bytes]:
    """What was asked for, which a job is stored with."""
    given = {"meta": origin.meta, "trace": origin.trace}
    return {"args": args} | {name: note for name, note in given.items() if note}


def origin_in(notes: dict[str, bytes]) -> Origin:
    return Origin(notes.get("meta"), notes.get("trace"))


def grant_note(position: str, request: bytes, answer: str) -> Notes:
    return {position: encode((request, answer))}


def revive(row: Row, notes: dict[str, bytes], job: Job, on_end: Callable[[Call], None]) -> Call:
    """The call for an unfinished job, as the journal has it."""
    given = {at: decode(note, type=tuple[bytes, str]) for at, note in notes.items() if ":" in at}
    call = Call(
        row.id,
        row.name,
        notes.get("args", b""),
        on_end,
        job.on_event,
        session=row.session,
        items=_stored_items(notes),
        origin=origin_in(notes),
        job=job,
        skips_hooks=bool(row.skips_hooks),
        retries=Retries(row.retries, row.crashes),
        grants=Grants(given=given, checkpoint=notes.get("checkpoint")),
        attempts=row.attempts,
    )
    if "gate" in notes:
        call.gates.let_in(*decode(notes["gate"], type=tuple[str, bytes]))
    if "ask" in notes:
        ask = OpenAsk(*decode(notes["ask"], type=tuple[str, bytes, str]))
        call.asks.add(ask)
        call.enter(CallState.WAITING)
        job.on_event(ask_event(ask))
    return call


def is_whole(notes: dict[str, bytes]) -> bool:
    """Whether an unfinished job can go on from these notes."""
    has_items = "items" not in notes or _stored_items(notes) is not None
    return DAMAGED not in notes and "args" in notes and has_items


def _stored_items(notes: dict[str, bytes]) -> Items | None:
    """None also if a piece is missing."""
    if "items" not in notes:
        return None
    (count, size), collected = decode(notes["items"]), bytearray()
    for offset in sorted(int(name[6:]) for name in notes if name.startswith("items/")):
        if offset <= len(collected):  # Two checkpoints that were stored at once may overlap.
            collected[offset:] = notes[f"items/{offset}"]
    items = Items()
    items.restore(count, collected)
    return items if len(collected) == size else None


def ask_event(ask: OpenAsk) -> CallEvent:
    return CallEvent("ask", question=msgspec.Raw(ask.question), ask_id=ask.id)


class _DamagedJobError(errors.StorageFailedError):
    pass


def damage(id: str) -> errors.GenswapError:
    return _DamagedJobError(
        f"What the journal holds of the job {id} is damaged.",
        "Start the job again, and check the disk. `genswap doctor` looks for more damage.",
    )


def stored_outcome(row: Row, notes: dict[str, bytes]) -> Outcome:
    if DAMAGED in notes or ("result" if row.state == State.COMPLETED else "error") not in notes:
        return failed(damage(row.id))
    assert row.reason is not None
    error = errors.from_wire(decode(notes["error"])) if "error" in notes else None
    return Outcome(State(row.state), Reason(row.reason), notes.get("result", values.NIL), error)


def stored_info(row: Row, notes: dict[str, bytes]) -> CallInfo:
    ask, error = None, decode(notes["error"]) if "error" in notes else None
    if DAMAGED in notes or (error is None and row.state == State.FAILED):
        error = errors.to_wire(damage(row.id))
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
        error=error,
    )
