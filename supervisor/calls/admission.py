"""Refuses, at once, a call that could only wait in vain."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ...protocol import errors
from ...protocol.outcomes import Outcome, Reason, failed
from ..model.backlog import MOST_WAITING, Backlog
from ..model.call import Attempt, Call
from ..model.seat import Replica, Seat, Worker
from ..model.states import SeatState

MOST_NESTING = 64
AttemptsIn = Callable[[Worker], Iterable[Attempt]]


def check(call: Call, seat: Seat, backlog: Backlog | None, attempts_in: AttemptsIn) -> None:
    if not seat.serving and (
        seat.state is SeatState.CLOSED
        or (seat.state is SeatState.BACKOFF and not (call.attempts or call.outwaits_a_dead_plugin))
    ):
        raise _unavailable(seat)
    if call.job is None and not call.attempts and backlog is not None and backlog.is_full():
        raise errors.OverloadedError(
            f"{MOST_WAITING:,} calls are waiting for {seat.name} already.",
            "Slow down, or raise the plugin's `threads` or `replicas`.",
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
    """Whether each single thread that could take the call is held by a handler that waits for it.

    A handler may wait for it by way of other single threads. So all that can be reached are first
    taken to be stuck. Then each is cleared that waits for no call whose every choice is stuck.
    """
    wanted = _choices(call, seat)
    if any(worker.has_room(False) for replica in wanted for worker in replica.serving):
        return False
    stuck: dict[Replica, list[list[Replica]]] = {}  # For each call that it waits for, the choices.
    unseen = list(wanted)
    while unseen:
        if (replica := unseen.pop()) not in stuck:
            stuck[replica] = [
                wanted if below is call else _choices(below, below.seat or seat)
                for below in _awaited_in(replica, attempts_in)
                if below is call or (below.seat and below.seat.slots[0] == 1)
            ]
            unseen += [each for choices in stuck[replica] for each in choices]
    while cleared := [
        replica
        for replica, waits in stuck.items()
        if not any(stuck.keys() >= set(choices) for choices in waits)
    ]:
        for replica in cleared:
            del stuck[replica]
    return stuck.keys() >= set(wanted)


def _choices(call: Call, seat: Seat) -> list[Replica]:
    """The replicas on which a call could go on."""
    home = call.attempt.worker.replica if call.attempt else seat.home_of(call.home_key)
    return [home] if home else seat.replicas


def _awaited_in(replica: Replica, attempts_in: AttemptsIn) -> list[Call]:
    """The calls below the handler that has this replica's only thread."""
    return [
        below
        for worker in replica.serving
        for attempt in attempts_in(worker)
        if attempt.has_slot and not (attempt.handler.coroutine or attempt.halted)
        for below in attempt.call.family()
        if below is not attempt.call
    ]
