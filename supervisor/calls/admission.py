"""Refuses, at once, a call that could only wait in vain."""

from __future__ import annotations

from ...protocol import errors
from ...protocol.outcomes import Outcome, Reason, failed
from ..model.backlog import MOST_WAITING
from ..model.call import Call
from ..model.routing import Seat, SeatState

MOST_NESTING = 64


def check(call: Call, seat: Seat) -> None:
    details = {"plugin": seat.name}
    if seat.state is SeatState.CLOSED or (
        seat.state is SeatState.BACKOFF and not call.attempts and call.root.job is None
    ):
        raise _unavailable(seat)
    if call.job is None and not call.attempts and seat.backlog.is_full():
        raise errors.OverloadedError(
            f"{MOST_WAITING:,} calls are waiting for {seat.name} already.",
            "Slow down, or raise the plugin's `threads`.",
            details,
        )
    if call.parent is None:
        return
    if call.target is None and sum(1 for _ in call.lineage()) > MOST_NESTING:
        raise errors.TooLargeError(
            f"{call.name} is nested more than {MOST_NESTING} calls deep.",
            "Look for tools that call each other without end.",
            details,
        )
    if seat.slots[0] == 1 and _waits_for_itself(call, seat):
        raise errors.DeadlockError(
            f"{call.name} needs the only thread of {seat.name}, which is waiting for this call.",
            details=details,
        )


def given_up(call: Call, seat: Seat) -> Outcome:
    """The end of a call whose worker does not come back. One that has run says so."""
    if call.attempts and call.last_error is not None and call.retry is not None:
        error = errors.amended(call.last_error, attempts=call.attempts)
        return failed(error, Reason(call.retry.reason or Reason.ERROR))
    return failed(_unavailable(seat))


def _unavailable(seat: Seat) -> errors.GenswapError:
    cause = "has been stopped" if seat.state is SeatState.CLOSED else "keeps dying"
    return errors.PluginUnavailableError(
        f"The worker of {seat.name} {cause}.", details={"plugin": seat.name}
    )


def _waits_for_itself(call: Call, seat: Seat) -> bool:
    """Follow who holds each single thread, and whom they wait for, back to this call's callers."""
    callers = set(call.lineage())
    seats, seen = [seat], {seat}
    while seats:
        worker = seats.pop().worker
        for attempt in worker.attempts.values() if worker else ():
            if attempt.handler.coroutine or attempt.halted:
                continue
            if attempt.call in callers:
                return True
            for below in attempt.call.family():
                if below.seat and below.seat.slots[0] == 1 and below.seat not in seen:
                    seen.add(below.seat)
                    seats.append(below.seat)
    return False
