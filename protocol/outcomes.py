"""How calls end, and the words for why a worker or a session does.

An `Outcome` cannot be made without a `Reason`.
"""

from __future__ import annotations

from collections.abc import Sized
from enum import StrEnum

from msgspec import Struct

from .errors import DeclinedError, GenswapError, ToolError
from .values import NIL, Packed, for_json


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    RETRYING = "retrying"
    WAITING = "waiting"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    DECLINED = "declined"


ENDED = (State.COMPLETED, State.FAILED, State.CANCELLED, State.DECLINED)


class Reason(StrEnum):
    """Why an attempt, or a whole call, came to an end."""

    RETURNED = "returned"
    ERROR = "error"
    ABORT = "abort"
    STALL = "stall"
    CRASH = "crash"
    TIMEOUT = "timeout"
    USER = "user"
    DISCONNECT = "disconnect"
    CALLER = "caller"  # The handler that made this nested call no longer waits for it.
    POISON = "poison"  # The supervisor died under this job too often.
    SWAP = "swap"
    SHUTDOWN = "shutdown"
    RESTART = "restart"


class Outcome(Struct, frozen=True, gc=False):
    state: State
    reason: Reason
    value: Packed = NIL
    error: GenswapError | None = None


# Nearly every call ends this way, and Python 3.11 takes long to find a member in its enum.
_COMPLETED, _RETURNED = State.COMPLETED, Reason.RETURNED


def completed(value: Packed) -> Outcome:
    return Outcome(_COMPLETED, _RETURNED, value)


def failed(error: GenswapError, reason: Reason = Reason.ERROR) -> Outcome:
    return Outcome(State.FAILED, reason, NIL, error)


def declined() -> GenswapError:
    return DeclinedError("The call asked for permission, and was declined.")


def advice(error: GenswapError) -> str:
    """What a reader is shown after the message: the remedy, or the rest of a `ToolError`."""
    if not isinstance(error, ToolError):
        return error.remedy
    data = "" if error.data is None else f", data: {for_json(error.data).decode()}"
    return f"(kind: {error.kind}{data})"


def allows(answer: object) -> bool:
    """Whether what an `on_ask` has returned is a yes."""
    # "no", {"allow": False} and (False, "why") are all true, so only a clear answer counts.
    if isinstance(answer, Sized) or answer not in (True, False, None):
        raise TypeError(f"on_ask must return True or False, not {answer!r}")
    return bool(answer)


class CleanupReason(StrEnum):
    """Why a worker runs its cleanups."""

    SWAP = "swap"
    REMOVED = "removed"
    REJECTED = "rejected"
    REPLACED = "replaced"
    SHUTDOWN = "shutdown"
    RESTART = "restart"


SESSION_END_REASONS = (
    "new",
    "reset",
    "idle",
    "daily",
    "compaction",
    "deleted",
    "shutdown",
    "restart",
    "unknown",
)

# The supervisor alone runs these.
OWN_HOOKS = ("settings", "before_call", "after_call", "session_start", "session_end")
