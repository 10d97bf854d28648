"""The outcomes and errors with which the supervisor itself ends a call, and what they mean."""

from __future__ import annotations

from msgspec.structs import replace

from ...protocol import errors, outcomes
from ...protocol.errors import GenswapError
from ...protocol.outcomes import Outcome, Reason, State
from ..model.call import Call

INTERRUPTIONS = (Reason.SWAP, Reason.SHUTDOWN, Reason.RESTART)
_NOT_ITS_FAULT = (
    errors.CallInterruptedError,
    errors.DeniedError,
    errors.InvalidArgumentsError,
    errors.ToolError,
)


def interruption(call: Call, reason: Reason, cause: str | None = None) -> GenswapError:
    usual = "its generation was retired" if reason is Reason.SWAP else "the supervisor stopped"
    return errors.CallInterruptedError(
        f"{call.name} was cut short because {cause or usual}.", details={"reason": reason.value}
    )


def crash(call: Call, plugin: str, exit_code: int) -> GenswapError:
    return errors.WorkerCrashedError(
        f"The worker of {plugin} {describe_exit(exit_code)} while it ran {call.name}.",
        details={"plugin": plugin, "exit_code": exit_code},
    )


def describe_exit(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"


def timed_out(call: Call, what: str) -> GenswapError:
    details = {"attempts": call.all_attempts}
    return errors.CallTimeoutError(f"{call.name} ran past {what}.", details=details)


def cancelled(reason: Reason) -> Outcome:
    message = {
        Reason.USER: "The user cancelled the call.",
        Reason.DISCONNECT: "The call was cancelled because its client left.",
        Reason.CALLER: "The call was cancelled because its caller stopped waiting.",
    }[reason]
    return Outcome(State.CANCELLED, reason, error=errors.CallCancelledError(message))


def declined() -> Outcome:
    return Outcome(State.DECLINED, Reason.USER, error=outcomes.declined())


def after_run(outcome: Outcome) -> Outcome:
    """However a call fails in `after_call`, its caller must know that the tool has run."""
    return replace(outcome, error=outcome.error and errors.amended(outcome.error, ran=True))


def speaks_for_tool(outcome: Outcome) -> bool:
    """Whether an outcome says anything about the tool's health."""
    return outcome.error is None or (
        outcome.state is State.FAILED and not isinstance(outcome.error, _NOT_ITS_FAULT)
    )
