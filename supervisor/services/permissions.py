"""What a confined handler may ask of the supervisor: which tools, and how much at a time."""

from __future__ import annotations

from fnmatch import fnmatchcase

from ...protocol import errors, messages
from ...protocol.bundle.config import Sandbox
from ...protocol.errors import GenswapError
from ...protocol.sandbox.inspection import LONGEST_QUESTION
from ..model.call import Attempt

# A plugin's queue bounds the calls that wait for it, and nothing but this bounds the other kinds.
_MOST_HELD = 256 * 1024 * 1024
_LEAST_SIZE = _MOST_HELD // 1024


def size_of(payload: bytes) -> int:
    return max(len(payload), _LEAST_SIZE)


def refusal(attempt: Attempt, request: messages.Request, sandbox: Sandbox) -> GenswapError | None:
    seat, kind, name = attempt.worker.seat, request.kind, request.name
    patterns = (pattern for pattern in sandbox.call if fnmatchcase(name, pattern))
    is_allowed = name.partition(".")[0] == seat.name or any(patterns)
    if kind in ("call", "stream", "spawn") and not is_allowed:
        return errors.DeniedError(
            f"The sandbox of {seat.name} does not let it call {name!r}.",
            f"Add that name to `call` in {seat.spec.sandbox_place}.",
            {"plugin": seat.name},
        )
    if kind == "ask" and len(request.payload) > LONGEST_QUESTION:
        return errors.TooLargeError("In a sandbox, a question may take at most 1 MiB.")
    if kind in ("stream", "spawn", "checkpoint", "ask") and _held_for(attempt) >= _MOST_HELD:
        return errors.OverloadedError(
            f"{seat.name} has 1,024 streams, asks, jobs and checkpoints under way, or 256 MiB of "
            "them, which is the limit in a sandbox.",
            "Wait for some of them before you begin more.",
            {"plugin": seat.name},
        )
    return None


def _held_for(attempt: Attempt) -> int:
    asks = sum(size_of(ask.question) for ask in attempt.call.root.asks.open)
    return attempt.worker.storing + asks + len(attempt.streams or ()) * _LEAST_SIZE
