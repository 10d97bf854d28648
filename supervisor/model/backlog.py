"""The calls that wait for a slot in one of a seat's workers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container

from .call import Call
from .states import Phase

MOST_WAITING = 10_000  # Jobs are on disk, and do not count.

Lane = OrderedDict[Call, None]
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
        # Plain functions and coroutines have slots of their own, and so lanes of their own.
        self._lanes: list[list[Lane]] = [[OrderedDict() for _ in range(4)] for _ in range(2)]
        self._order = 0

    def is_full(self) -> bool:
        count = len(self.waiting)
        return (
            count >= MOST_WAITING
            and count - sum(len(each[JOB]) for each in self._lanes) >= MOST_WAITING
        )

    def all_but_jobs(self) -> list[Call]:
        """This never looks through the lanes of jobs, whose length has no bound."""
        lanes = [each[kind] for kind in (NESTED, SUSPECT, PLAIN) for each in self._lanes]
        return [call for lane in lanes for call in lane if call.job is None]

    def add(self, call: Call, coroutine: bool) -> None:
        lane = self._lanes[coroutine][lane_of(call)]
        lane[call] = None
        self.waiting[call] = (coroutine, lane)
        self.counts[coroutine] += 1

    def remove(self, call: Call) -> None:
        coroutine, lane = self.waiting.pop(call)
        del lane[call]
        self.counts[coroutine] -= 1

    def take(self, coroutine: bool, no_suspect: bool) -> Call | None:
        """The next call that may start, if any."""
        lanes = self._lanes[coroutine]
        if self.pauses:
            return self._take_passing(lanes[NESTED])
        for kind in _ORDERS[self._order]:
            lane = lanes[kind]
            if not lane or (kind == SUSPECT and no_suspect):
                continue
            call = next(iter(lane))
            if call.job is not None and call.generation and call.generation.phase is not Phase.LIVE:
                continue  # A job starts only on the live generation, and is about to be moved.
            if kind != NESTED:
                self._order = kind == PLAIN
            self.remove(call)
            return call
        return None

    def _take_passing(self, nested: Lane) -> Call | None:
        limits = [roots for passing in self.pauses if (roots := passing()) is not None]
        for call in nested:
            if all(call.root in roots for roots in limits):
                self.remove(call)
                return call
        return None
