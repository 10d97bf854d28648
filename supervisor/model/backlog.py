"""The calls that wait for a slot in one seat's worker."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Container
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .call import Call

MOST_WAITING = 10_000  # Jobs are on disk, and do not count.

Lane = OrderedDict["Call", None]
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
        self.waiting: dict[Call, Lane] = {}
        self._lanes: list[list[Lane]] = [[OrderedDict() for _ in range(4)] for _ in range(2)]
        self._turn = 0

    def is_full(self) -> bool:
        count = len(self.waiting)
        return (
            count >= MOST_WAITING
            and count - sum(len(each[JOB]) for each in self._lanes) >= MOST_WAITING
        )

    def add(self, call: Call, coroutine: bool) -> None:
        lane = self.waiting[call] = self._lanes[coroutine][lane_of(call)]
        lane[call] = None

    def remove(self, call: Call) -> None:
        lane = self.waiting.pop(call, None)
        if lane is not None:
            del lane[call]

    def take(self, coroutine: bool, no_suspect: bool) -> Call | None:
        lanes = self._lanes[coroutine]
        if not any(lanes):
            return None
        for kind in _TURNS[self._turn]:
            if lanes[kind] and not (kind == SUSPECT and no_suspect):
                if kind != NESTED:
                    self._turn = kind == PLAIN
                call, _ = lanes[kind].popitem(last=False)
                del self.waiting[call]
                return call
        return None

    def take_nested(self, coroutine: bool, roots: Container[Call] | None) -> Call | None:
        """With `roots`, only one that is below these."""
        for call in self._lanes[coroutine][NESTED]:
            if roots is None or call.root in roots:
                self.remove(call)
                return call
        return None

    def take_all(self) -> list[Call]:
        calls = list(self.waiting)
        for call in calls:
            self.remove(call)
        return calls
