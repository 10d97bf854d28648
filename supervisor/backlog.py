"""The calls that wait for a slot in one seat's worker."""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .call import Call

MOST_WAITING = 10_000  # Jobs are on disk, and do not count.

NESTED, PLAIN, JOB, SUSPECT = range(4)
# Nested calls go first, since their callers hold resources. The rest take turns.
_TURNS = ((NESTED, PLAIN, SUSPECT, JOB), (NESTED, SUSPECT, JOB, PLAIN))


def lane_of(call: Call) -> int:
    if call.parent is not None:
        return NESTED
    # After two crashes this call may be the cause. Such calls run one at a time, so that they
    # cannot use up each other's retries.
    if call.crashes >= 2:
        return SUSPECT
    return PLAIN if call.job is None else JOB


class Backlog:
    def __init__(self) -> None:
        self._lanes: dict[tuple[bool, int], OrderedDict[Call, None]] = {}
        self._turn = 0
        self.waiting: dict[Call, OrderedDict[Call, None]] = {}

    def is_full(self) -> bool:
        if len(self.waiting) < MOST_WAITING:
            return False
        jobs = sum(len(self._lanes.get((kind, JOB), ())) for kind in (False, True))
        return len(self.waiting) - jobs >= MOST_WAITING

    def add(self, call: Call, coroutine: bool) -> None:
        key = (coroutine, lane_of(call))
        lane = self._lanes.get(key)
        if lane is None:
            lane = self._lanes[key] = OrderedDict()
        lane[call] = None
        self.waiting[call] = lane

    def remove(self, call: Call) -> None:
        lane = self.waiting.pop(call, None)
        if lane is not None:
            del lane[call]

    def take(self, coroutine: bool, only_nested: bool, no_suspect: bool) -> Call | None:
        for kind in (NESTED,) if only_nested else _TURNS[self._turn]:
            lane = self._lanes.get((coroutine, kind))
            if lane and not (kind == SUSPECT and no_suspect):
                if kind != NESTED:
                    self._turn = int(kind == PLAIN)
                call, _ = lane.popitem(last=False)
                del self.waiting[call]
                return call
        return None

    def take_all(self) -> list[Call]:
        calls = list(self.waiting)
        self.waiting.clear()
        self._lanes.clear()
        return calls
