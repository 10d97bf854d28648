"""The calls that wait for a slot in one of a seat's workers."""

from __future__ import annotations

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Container

from .call import Call
from .seat import Replica, Seat, Worker
from .states import Phase

MOST_WAITING = 10_000  # Jobs are on disk, and do not count.

Lane = OrderedDict[Call, int]  # Each call has its number in the order of arrival.
NESTED, PLAIN, JOB, SUSPECT = range(4)
# Nested calls go first, since their callers hold resources. The other lanes alternate.
_ORDERS = ((NESTED, PLAIN, SUSPECT, JOB), (NESTED, SUSPECT, JOB, PLAIN))

# While a seat is paused, only nested calls and hooks get through. A pause may narrow that to the
# ones below some top-level calls, by returning those in place of None.
Passing = Callable[[], Container[Call] | None]


def lane_of(call: Call) -> int:
    if call.parent is not None:
        return NESTED
    # After two crashes this call may be the cause. Such calls run one at a time, so that they
    # cannot use up each other's retries.
    if call.retries.crashes >= 2:
        return SUSPECT
    return PLAIN if call.job is None else JOB


class Backlog:
    def __init__(self) -> None:
        self.waiting: dict[Call, tuple[bool, Lane]] = {}  # Whether each is a coroutine, and where.
        self.counts = [0, 0]  # Those for plain functions, and those for coroutines.
        self.pauses: list[Passing] = []
        # Plain functions and coroutines have slots of their own, and so lanes of their own. So
        # have the calls that only one replica may take, which must not hold up the others.
        self._lanes: defaultdict[Replica | None, list[list[Lane]]] = defaultdict(_new_lanes)
        self._order = 0  # Which of the `_ORDERS` is next.
        self._arrivals = itertools.count()

    def is_full(self) -> bool:
        count = len(self.waiting)
        return count >= MOST_WAITING and count - sum(map(len, self._all(JOB))) >= MOST_WAITING

    def all_but_jobs(self) -> list[Call]:
        """This never looks through the lanes of jobs, whose length has no bound."""
        lanes = self._all(NESTED, SUSPECT, PLAIN)
        return [call for lane in lanes for call in lane if call.job is None]

    def add(self, call: Call, coroutine: bool, home: Replica | None) -> None:
        lane = self._lanes[home][coroutine][lane_of(call)]
        lane[call] = next(self._arrivals)
        self.waiting[call] = (coroutine, lane)
        self.counts[coroutine] += 1

    def remove(self, call: Call) -> None:
        coroutine, lane = self.waiting.pop(call)
        del lane[call]
        self.counts[coroutine] -= 1

    def follow_sessions(self, seat: Seat) -> None:
        """Move the calls that wait for a replica with no worker to their sessions' new homes."""
        for home in [each for each in self._lanes if each and seat.serving and not each.serving]:
            for call in [call for lanes in self._lanes.pop(home) for it in lanes for call in it]:
                coroutine, _ = self.waiting[call]
                self.remove(call)
                self.add(call, coroutine, seat.home_of(call.home_key))

    def take(self, coroutine: bool, worker: Worker) -> Call | None:
        """The next call that may start in this worker, if any."""
        shared, own = self._lanes[None][coroutine], self._lanes.get(worker.replica)
        if self.pauses:
            return self._take_passing([*shared[NESTED], *(own[coroutine][NESTED] if own else ())])
        for kind in _ORDERS[self._order]:
            lane = _older(shared[kind], own[coroutine][kind]) if own else shared[kind]
            if not lane or (kind == SUSPECT and worker.suspect is not None):
                continue
            if worker.at_gates and kind != NESTED and worker.is_spoken_for(coroutine):
                return None
            call = next(iter(lane))
            if call.job is not None and call.generation and call.generation.phase is not Phase.LIVE:
                continue  # A job starts only on the live generation, and is about to be moved.
            if kind != NESTED:
                self._order = kind == PLAIN
            self.remove(call)
            return call
        return None

    def _take_passing(self, nested: list[Call]) -> Call | None:
        limits = [roots for passing in self.pauses if (roots := passing()) is not None]
        for call in nested:
            if all(call.root in roots for roots in limits):
                self.remove(call)
                return call
        return None

    def _all(self, *kinds: int) -> list[Lane]:
        return [each[kind] for kind in kinds for lanes in self._lanes.values() for each in lanes]


def _new_lanes() -> list[list[Lane]]:
    return [[OrderedDict() for _ in range(4)] for _ in range(2)]


def _older(one: Lane, other: Lane) -> Lane:
    """The lane whose first call has waited longer."""
    if not (one and other):
        return one or other
    return min(one, other, key=lambda lane: next(iter(lane.values())))
