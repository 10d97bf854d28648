"""What a confined handler may ask of the supervisor: which tools, and how much at a time."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase

from ...protocol import errors, messages
from ...protocol.bundle.config import Sandbox
from ...protocol.errors import GenswapError
from ...protocol.sandbox.inspection import LONGEST_QUESTION
from ...protocol.values import Packed
from ..model.call import Attempt
from ..model.seat import Worker

# The supervisor keeps a request's value until it is answered, and a stream's until it is closed.
_MOST_HELD = 256 * 1024 * 1024
_LEAST_SIZE = _MOST_HELD // 4096


def size_of(payload: Packed) -> int:
    return max(len(payload), _LEAST_SIZE)


def refusal(
    attempt: Attempt, request: messages.Request, sandbox: Sandbox, attempts: Iterable[Attempt]
) -> GenswapError | None:
    """`attempts` are all those of its worker."""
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
    if kind != "room" and _held(attempt.worker, attempts) >= _MOST_HELD:
        return errors.OverloadedError(
            f"The worker of {seat.name} waits for 4,096 calls, streams, asks and the like, or has "
            "given them 256 MiB, which is the limit in a sandbox.",
            "Wait for some of them before you begin more.",
            {"plugin": seat.name},
        )
    return None


def _held(worker: Worker, attempts: Iterable[Attempt]) -> int:
    running = [each for each in attempts if not each.halted]
    asked = sum(sum(each.sizes.values()) for each in running if each.sizes)
    streams = [it for each in running if each.streams for it in each.streams.values()]
    return worker.storing + asked + sum(size_of(stream.call.payload) for stream in streams)
