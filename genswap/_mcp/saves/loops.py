"""Notices a server that keeps setting off its own swap, by writing a watched file.

Nothing says who wrote a file, and quick saves look much the same. So this makes an experiment. A
change that comes with a start is an echo. After some starts in a row that only echoes caused, each
further one waits until the files lie still. If they change just when there is a start, and never
in between, it is the start that changes them.
"""

from __future__ import annotations

import math

_AFTERMATH = 1.5  # An echo can follow a start's end, from the old process's exit or from a thread.
_AT_ONCE, _MOST_STARTS = 4, 7  # So many echoes in a row get a start at once, and a start at all.
_PATIENCE = 5.0  # This is for a start that does not end, and for files that never lie still.


class LoopBreaker:
    """It has no clock of its own: each method is given the time."""

    def __init__(self) -> None:
        self._culprits: set[str] = set()
        self._restless: set[str] = set()  # These never lie still, so their start keeps waiting.
        self._causes: set[str] = set()  # The changed files for which the last start was made.
        self._streak = 0
        self._began = self._ended = self._echoes_end = -math.inf
        self._has_only_echoes = False
        self._lag = 0.0  # The longest time to an echo, from its start or the change before.
        self._changed_at = self._restless_since = -math.inf

    def start_began(self, changed: set[str], edited: set[str], now: float) -> None:
        """Of the `changed` files, those are `edited` that were neither made nor removed."""
        # The first start has no cause, and is too slow to go by.
        if not (self._causes and self._is_repeat(changed, edited)):
            self._streak, self._lag = 0, 0.0
        elif self._has_only_echoes:
            self._streak += 1
        self._culprits &= changed
        self._restless = set() if changed <= self._restless else self._restless & changed
        self._causes, self._has_only_echoes = changed, True
        self._began, self._ended, self._echoes_end = now, math.inf, math.inf

    def start_ended(self, now: float) -> None:
        self._ended, self._echoes_end = now, now + _AFTERMATH

    def call_passed(self, now: float) -> None:
        """An agent saves again as soon as it has its answer, and that is no echo."""
        if now >= self._ended:
            self._echoes_end = min(self._echoes_end, now)

    def files_changed(self, now: float) -> None:
        was_still = now > self._changed_at + self._stillness()
        if now <= self._echoes_end:
            self._lag = max(self._lag, now - max(self._began, self._changed_at))
        else:
            self._has_only_echoes = False
            self._streak = 0 if was_still else min(self._streak, _AT_ONCE)
        if was_still:
            self._restless_since = now
        self._changed_at = now

    def judge(self, changed: set[str], edited: set[str]) -> tuple[float, bool]:
        """When to start for these changes, and whether calls are to wait for that."""
        is_streak = self._streak >= _AT_ONCE and self._is_repeat(changed, edited)
        if not (is_streak or changed <= self._suspects()):
            return -math.inf, True
        if self._has_only_echoes and (changed <= self._culprits or self._streak >= _MOST_STARTS):
            self._culprits |= changed
            return math.inf, False
        is_endless = self._changed_at - self._restless_since > _PATIENCE + 4 * self._stillness()
        if is_endless:
            self._restless |= changed
        quiet_from = max(self._changed_at, min(self._ended, self._changed_at + _PATIENCE))
        return quiet_from + self._stillness(), not is_endless

    def _suspects(self) -> set[str]:
        return self._culprits | self._restless

    def _is_repeat(self, changed: set[str], edited: set[str]) -> bool:
        # A server may give its file a new name at each start.
        return (edited if self._has_only_echoes else changed) <= self._causes | self._suspects()

    def _stillness(self) -> float:
        """Long enough that somebody who saves at a steady pace would be seen to."""
        return 0.2 + 1.5 * self._lag
