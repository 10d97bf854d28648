"""The state tables: each change that a call, a seat, a worker or a generation may go through.

A table maps each state to the states that may follow it, and says what causes each move. A record
changes its state only through its `enter` method, which refuses any move that is not listed here.
The diagrams in the manual are drawn from these tables.
"""

from __future__ import annotations

from collections import defaultdict
from enum import StrEnum
from typing import Generic, TypeVar

S = TypeVar("S", bound=StrEnum)


class Table(Generic[S]):
    """A record begins in the first state. It ends in one that has no row."""

    def __init__(self, name: str, moves: dict[S, dict[S, str]]) -> None:
        self.name = name
        self.moves = moves
        # A record that has not ended may also stay as it is.
        self.successors: defaultdict[S, set[S]] = defaultdict(set)
        self.successors.update({old: {old, *row} for old, row in moves.items()})

    def move(self, old: S, new: S) -> S:
        """Return `new`, if it may follow `old`."""
        if new not in self.successors[old]:
            raise self.refusal(old, new)
        return new

    def refusal(self, old: S, new: S) -> RuntimeError:
        return RuntimeError(f"a {self.name} cannot go from {old} to {new}")


class CallState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    RETRYING = "retrying"
    ENDING = "ending"  # Nothing more runs, but the outcome may still have to be stored.
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    DECLINED = "declined"


# Every call passes through these, and Python 3.11 takes long to find a member in its enum.
QUEUED, RUNNING, ENDING = CallState.QUEUED, CallState.RUNNING, CallState.ENDING

CALL = Table(
    "call",
    {
        CallState.QUEUED: {
            CallState.RUNNING: "a handler or a hook starts",
            CallState.WAITING: "a job is restored with its ask",
            CallState.ENDING: "refused or stopped",
        },
        CallState.RUNNING: {
            CallState.QUEUED: "past its gate, or to run again",
            CallState.WAITING: "an ask",
            CallState.RETRYING: "abort, stall, crash",
            CallState.ENDING: "a result, an error or a stop",
        },
        CallState.WAITING: {
            CallState.RUNNING: "allowed",
            CallState.QUEUED: "allowed, with its attempt gone",
            CallState.ENDING: "declined or stopped",
        },
        CallState.RETRYING: {
            CallState.QUEUED: "after the delay",
            CallState.ENDING: "stopped",
        },
        CallState.ENDING: {
            CallState.COMPLETED: "",
            CallState.FAILED: "",
            CallState.CANCELLED: "",
            CallState.DECLINED: "",
        },
    },
)


class SeatState(StrEnum):
    """`status` shows these as the state of a plugin."""

    STARTING = "starting"
    READY = "ready"
    RESTARTING = "restarting"
    BACKOFF = "backoff"
    CLOSED = "stopping"


SEAT = Table(
    "seat",
    {
        SeatState.STARTING: {
            SeatState.READY: "its first workers are set up",
            SeatState.CLOSED: "the deploy fails",
        },
        SeatState.READY: {
            SeatState.RESTARTING: "no worker takes new calls",
            SeatState.CLOSED: "no generation needs it",
        },
        SeatState.RESTARTING: {
            SeatState.READY: "a worker is set up",
            SeatState.BACKOFF: "its workers keep dying",
            SeatState.CLOSED: "",
        },
        SeatState.BACKOFF: {
            SeatState.RESTARTING: "after the delay",
            SeatState.CLOSED: "",
        },
    },
)


class WorkerState(StrEnum):
    IMPORTING = "importing"
    SETTING_UP = "setting_up"
    READY = "ready"
    SERVING = "serving"
    UNFIT = "unfit"  # It serves on until a successor can take over.
    DISMISSED = "dismissed"  # It finishes the calls that it has, and gets no more.
    CLEANING = "cleaning"
    CLEANED = "cleaned"
    KILLED = "killed"
    EXITED = "exited"
    FAILED = "failed"
    CRASHED = "crashed"


WORKER = Table(
    "worker",
    {
        WorkerState.IMPORTING: {
            WorkerState.SETTING_UP: "told to set up",
            WorkerState.FAILED: "an error, an exit or a time-out",
            WorkerState.DISMISSED: "",
        },
        WorkerState.SETTING_UP: {
            WorkerState.READY: "its setups have run",
            WorkerState.FAILED: "an error, an exit or a time-out",
            WorkerState.DISMISSED: "",
        },
        WorkerState.READY: {
            WorkerState.SERVING: "its seat is open",
            WorkerState.CRASHED: "",
            WorkerState.DISMISSED: "",
        },
        WorkerState.SERVING: {
            WorkerState.UNFIT: "a leak or a stuck handler",
            WorkerState.CRASHED: "it dies",
            WorkerState.DISMISSED: "its seat wants fewer",
        },
        WorkerState.UNFIT: {
            WorkerState.CRASHED: "",
            WorkerState.DISMISSED: "replaced",
        },
        WorkerState.DISMISSED: {
            WorkerState.CLEANING: "its calls have ended",
            WorkerState.KILLED: "never set up, or past the budget",
            WorkerState.EXITED: "",
        },
        WorkerState.CLEANING: {
            WorkerState.CLEANED: "its cleanups have run",
            WorkerState.KILLED: "past the budget",
            WorkerState.EXITED: "",
        },
        WorkerState.CLEANED: {
            WorkerState.KILLED: "past the budget",
            WorkerState.EXITED: "",
        },
        WorkerState.KILLED: {WorkerState.EXITED: ""},
    },
)


class Phase(StrEnum):
    """The state of a generation."""

    PREPARING = "preparing"
    CANDIDATE = "candidate"
    LIVE = "live"
    DRAINING = "draining"
    WARM = "warm"
    RETIRED = "retired"
    REJECTED = "rejected"


GENERATION = Table(
    "generation",
    {
        Phase.PREPARING: {
            Phase.LIVE: "the switch",
            Phase.CANDIDATE: "a canary",
            Phase.REJECTED: "a failure, or a dry run",
        },
        Phase.CANDIDATE: {Phase.LIVE: "promoted", Phase.DRAINING: "discarded"},
        Phase.LIVE: {Phase.DRAINING: "the next switch"},
        Phase.DRAINING: {
            Phase.RETIRED: "its leases are gone",
            Phase.WARM: "the same, under keep_warm",
        },
        Phase.WARM: {Phase.RETIRED: "its time is up"},
    },
)

TABLES = (GENERATION, SEAT, WORKER, CALL)
