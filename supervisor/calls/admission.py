"""Refuses, at once, a call that could only wait in vain."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ...protocol import errors
from ...protocol.outcomes import Outcome, Reason, failed
from ..model.backlog import MOST_WAITING, Backlog
from ..model.call import Attempt, Call
from ..model.seat import Seat, Worker
from ..model.states import SeatState

MOST_NESTING = 64
AttemptsIn = Callable[[Worker], Iterable[Attempt]]


def check(call: Call, seat: Seat, backlog: Backlog | None, attempts_in: AttemptsIn) -> None:
    if not seat.serving and (
        seat.state is SeatState.CLOSED
        or (seat.state is SeatState.BACKOFF and not call.attempts and call.root.job is None)
    ):
        raise _unavailable(seat)
    if call.job is None and not call.attempts and backlog is not None and backlog.is_full():
        raise errors.OverloadedError(
            f"{MOST_WAITING:,} calls are waiting for {seat.name} already.",
            "Slow down, or raise the plugin's `threads`.",
            {"plugin": seat.name},
        )
    if call.parent is None:
        return
    if call.target is None and sum(1 for _ in call.lineage()) > MOST_NESTING:
        raise errors.TooLargeError(
            f"{call.name} is nested more than {MOST_NESTING} calls deep.",
            "Look for tools that call each other without end.",
            {"plugin": seat.name},
        )
    if seat.slots[0] == 1 and _waits_for_itself(call, seat, attempts_in):
        raise errors.DeadlockError(
            f"{call.name} needs the only thread of {seat.name}, which is waiting for this call.",
            details={"plugin": seat.name},
        )


def given_up(call: Call, seat: Seat) -> Outcome:
    """The end of a call whose worker does not come back. If it has run, its error says so."""
    error, latest = call.retries.last_error, call.retries.latest
    if call.attempts and error is not None and latest is not None:
        error = errors.amended(error, attempts=call.attempts)
        return failed(error, Reason(latest.reason or Reason.ERROR))
    return failed(_unavailable(seat))


def _unavailable(seat: Seat) -> errors.GenswapError:
    cause = "has been stopped" if seat.state is SeatState.CLOSED else "keeps dying"
    return errors.PluginUnavailableError(
        f"The worker of {seat.name} {cause}.", details={"plugin": seat.name}
    )


def _waits_for_itself(call: Call, seat: Seat, attempts_in: AttemptsIn) -> bool:
    """Follow who holds each single thread, and whom they wait for, back to this call's callers."""
    callers = set(call.lineage())
    seats, seen = [seat], {seat}
    while seats:
        for attempt in (each for worker in seats.pop().serving for each in attempts_in(worker)):
            if attempt.handler.coroutine or attempt.halted:
                continue
            if attempt.call in callers:
                return True
            for below in attempt.call.family():
                if below.seat and below.seat.slots[0] == 1 and below.seat not in seen:
                    seen.add(below.seat)
                    seats.append(below.seat)
    return False
