"""Which attempts Temporal is to repeat, and what is held against the call for each.

    the supervisor says                    again?   held against it
    nothing: it died, or went silent       yes      a loss, if it had been sent the call
    nothing: the bridge is stopping        yes      nothing
    OVERLOADED, PLUGIN_UNAVAILABLE         yes      nothing, since the tool has not run
    INTERRUPTED by an abort or a crash     yes      the retry that its checkpoint has counted
    INTERRUPTED by a crash during an ask   yes      a loss, since that uses no retry
    INTERRUPTED by a stop or a swap        yes      nothing
    anything else                          no

A tool may pass on any of these codes from a nested call. Then it has run, and has failed for good.
"""

from __future__ import annotations

from typing import NamedTuple

from ...protocol import errors, wire
from ...protocol.errors import GenswapError
from ...protocol.outcomes import Reason


class Again(NamedTuple):
    error: GenswapError
    has_run: bool
    is_loss: bool = False


def has_run(reply: wire.Reply | None) -> bool:
    return bool(reply and reply.attempt)


def again(error: GenswapError, reply: wire.Reply | None, is_leaving: bool) -> Again | None:
    match error:
        case errors.SupervisorUnavailableError() if not has_run(reply):
            was_sent = bool(error.details.get("sent"))
            if is_leaving:
                message = "The call was cut short because its bridge stopped."
                error = errors.CallInterruptedError(message, details={"reason": "shutdown"})
            return Again(error, was_sent, is_loss=was_sent and not is_leaving)
        case errors.OverloadedError() | errors.PluginUnavailableError() if not has_run(reply):
            return Again(error, has_run=False)
        case errors.CallInterruptedError() if reply and reply.reason != Reason.ERROR:
            is_free_crash = reply.reason == Reason.CRASH and "delay" not in error.details
            return Again(error, has_run(reply), is_loss=is_free_crash)
    return None
