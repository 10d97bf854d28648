"""Where a call is retried: the one place that decides what follows an attempt with no result.

    what happened          plain call                      job
    abort, stall           retry, then ABORTED             the same
    crash                  WORKER_CRASHED, unless allowed  retry, then WORKER_CRASHED
    error, timeout         fail                            fail
    swap, shutdown, ...    INTERRUPTED                     resume, using no retry

A stream is a plain call that has no retries left once its reader has been given an item.
A client's job is judged as a job, but is then handed back, since only its client repeats it.
A user's stop never comes here: it ends the call whatever its attempt is doing.
"""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct

from ...protocol import errors
from ...protocol.errors import GenswapError
from ...protocol.outcomes import Outcome, Reason, failed
from ...protocol.results import CallEvent
from ..model.call import Call
from ..model.events import CallRetrying, Events
from .verdicts import INTERRUPTIONS

FIRST_DELAY = 0.1
LONGEST_DELAY = 10.0


class Retry(Struct, frozen=True):
    delay: float


class Resume(Struct, frozen=True):
    """A job is to run again as soon as it can, and nothing is held against it."""


def bearer(call: Call, reason: Reason) -> Call:
    """Whose loss it is. A job must not fail because a worker died under its gate or its ask."""
    if reason is not Reason.CRASH or call.parent is None:
        return call
    root = call.root
    is_gate = call.parent is root and call.target is not None and not root.gates.has_run
    return root if root.is_stored and (root.asks.open or is_gate) else call


def decide(
    call: Call,
    reason: Reason,
    error: GenswapError,
    retry_after: float | None,
    random: Callable[[], float],
) -> Outcome | Retry | Resume:
    is_job, attempts = call.is_stored, call.all_attempts
    # A job that only waited for its user has done nothing to deserve a crash.
    if is_job and (reason in INTERRUPTIONS or (reason is Reason.CRASH and call.asks.open)):
        return Resume() if call.job is not None else failed(_resumable(error, reason), reason)
    handler = call.handler
    if handler is None or reason not in (Reason.ABORT, Reason.STALL, Reason.CRASH):
        return failed(error, reason)
    if reason is Reason.CRASH and not (is_job or handler.retry_on_crash):
        return failed(error, reason)
    is_seen = call.items is not None and call.items.are_seen
    if call.retries.used < handler.retries and not is_seen:
        # The jitter only adds, so that the stated delays are lower bounds.
        delay = FIRST_DELAY * 2 ** min(call.retries.used, 16) * (1 + random() / 4)
        return Retry(max(min(delay, LONGEST_DELAY), retry_after or 0))
    if reason is Reason.CRASH:
        return failed(errors.amended(error, attempts=attempts), reason)
    details = {**error.details, "attempts": attempts}
    if is_seen:
        message = f"{call.name} was given up, since a retry would repeat its items. {error.message}"
        return failed(errors.AbortedError(message, "Begin the stream again.", details), reason)
    message = f"{call.name} was given up after attempt {attempts}. {error.message}"
    return failed(errors.AbortedError(message, details=details), reason)


def _resumable(error: GenswapError, reason: Reason) -> GenswapError:
    return errors.CallInterruptedError(error.message, details={"reason": reason.value})


def hand_back(call: Call) -> Outcome:
    """End a client's job that has just used a retry, with what its next attempt needs."""
    retry = call.retries.latest
    assert retry is not None and retry.reason is not None
    call.send_checkpoint()
    error = errors.CallInterruptedError(
        f"Attempt {call.all_attempts} of {call.name} gave no result. {retry.message}",
        "Make the next attempt after the `delay`, with the last checkpoint.",
        {"reason": retry.reason, "delay": retry.delay},
    )
    return failed(error, Reason(retry.reason))


def record(call: Call, reason: Reason, error: GenswapError, delay: float, events: Events) -> None:
    """Count a retry, and tell the journal, the log and the caller of it."""
    attempt = call.all_attempts + 1
    event = CallEvent("retry", attempt=attempt, delay=delay, reason=reason, message=error.message)
    call.retries.use_one(error, event)
    if call.job is not None:
        call.job.store_pause(call, reason, delay)
    plugin = call.name.partition(".")[0]
    events.publish(
        CallRetrying(
            plugin, call.name, call.id, attempt, round(delay, 3), reason.value, error.message
        )
    )
    call.announce(event)
