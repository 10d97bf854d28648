"""The one place that decides what follows when an attempt gives no result.

    what happened          plain call                      job
    abort, stall           retry, then ABORTED             the same
    crash                  WORKER_CRASHED, unless allowed  retry, then WORKER_CRASHED
    error, timeout         fail                            fail
    swap, shutdown, ...    INTERRUPTED                     resume, using no retry

A user's stop never comes here: it ends the call whatever its attempt is doing.
"""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from ...protocol import errors
from ...protocol.errors import GenswapError
from ...protocol.outcomes import Outcome, Reason, State, failed
from ..model.call import Call

FIRST_DELAY = 0.1
LONGEST_DELAY = 10.0
INTERRUPTIONS = (Reason.SWAP, Reason.SHUTDOWN, Reason.RESTART)
_NOT_ITS_FAULT = (errors.CallInterruptedError, errors.DeniedError, errors.InvalidArgumentsError)


class Retry(Struct, frozen=True):
    delay: float


class Resume(Struct, frozen=True):
    pass


def bearer(call: Call, reason: Reason) -> Call:
    """Whose loss it is. A job must not fail because a worker died under its gate or its ask."""
    if reason is not Reason.CRASH or call.parent is None:
        return call
    root = call.root
    is_gate = call.parent is root and call.target is not None and not root.has_run
    return root if root.job is not None and (root.asks or is_gate) else call


def decide(
    call: Call,
    reason: Reason,
    error: GenswapError,
    retry_after: float | None,
    random: Callable[[], float],
) -> Outcome | Retry | Resume:
    is_job = call.job is not None
    # A job that only waited for its user has done nothing to deserve a crash.
    if is_job and (reason in INTERRUPTIONS or (reason is Reason.CRASH and call.asks)):
        return Resume()
    handler = call.handler
    if handler is None or reason not in (Reason.ABORT, Reason.STALL, Reason.CRASH):
        return failed(error, reason)
    if reason is Reason.CRASH and not (is_job or handler.retry_on_crash):
        return failed(error, reason)
    if call.retries < handler.retries:
        # The jitter only adds, so that the stated delays are lower bounds.
        delay = FIRST_DELAY * 2 ** min(call.retries, 16) * (1 + random() / 4)
        return Retry(max(min(delay, LONGEST_DELAY), retry_after or 0))
    if reason is Reason.CRASH:
        return failed(errors.amended(error, attempts=call.attempts), reason)
    message = f"{call.name} was given up after attempt {call.attempts}. {error.message}"
    details = {**error.details, "attempts": call.attempts}
    return failed(errors.AbortedError(message, details=details), reason)


def interruption(call: Call, reason: Reason) -> GenswapError:
    cause = "its generation was retired" if reason is Reason.SWAP else "the supervisor stopped"
    return errors.CallInterruptedError(
        f"{call.name} was cut short because {cause}.", details={"reason": reason.value}
    )


def timed_out(call: Call, what: str) -> GenswapError:
    details = {"attempts": call.attempts}
    return errors.CallTimeoutError(f"{call.name} ran past {what}.", details=details)


def cancelled(reason: Reason) -> Outcome:
    message = {
        Reason.USER: "The user cancelled the call.",
        Reason.DISCONNECT: "The call was cancelled because its client left.",
        Reason.CALLER: "The call was cancelled because its caller stopped waiting.",
    }[reason]
    return Outcome(State.CANCELLED, reason, error=errors.CallCancelledError(message))


def declined() -> Outcome:
    error = errors.DeclinedError("The call asked for permission, and was declined.")
    return Outcome(State.DECLINED, Reason.USER, error=error)


def after_run(outcome: Outcome) -> Outcome:
    """However a call fails in `after_call`, its caller must know that the tool has run."""
    return replace(outcome, error=outcome.error and errors.amended(outcome.error, ran=True))


def speaks_for_tool(outcome: Outcome) -> bool:
    """Whether an outcome says anything about the tool's health."""
    return outcome.error is None or (
        outcome.state is State.FAILED and not isinstance(outcome.error, _NOT_ITS_FAULT)
    )
