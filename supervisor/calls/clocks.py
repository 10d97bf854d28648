"""The time-outs of a call, and the waits during which they stand still.

The caller's time-out is for the whole call, and stands still only at a breakpoint. An attempt has
two more, `timeout` and `stall_timeout`. Those also stand still while the user is being asked, and
while a generator waits for its reader or its gate.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ...protocol import errors
from ...protocol.errors import GenswapError
from ...protocol.outcomes import Reason
from ..model.call import Attempt, Call
from ..model.seat import Worker
from ..tasks.timers import Timers
from . import verdicts


class Clocks:
    def __init__(
        self,
        timers: Timers,
        on_overdue: Callable[[Call, Reason, GenswapError], None],
        on_room: Callable[[Worker], None],
    ) -> None:
        """`on_room` is told of a worker in which an attempt that waits has made way for others."""
        self._timers = timers
        self._on_overdue = on_overdue
        self._on_room = on_room

    def watch_deadline(self, root: Call) -> None:
        """Start the caller's time-out."""
        root.expiry = self._timers.at(root.deadline, self._expire, root)

    def watch(self, attempt: Attempt) -> None:
        due, stall = attempt.deadline, attempt.handler.stall_timeout
        if stall is not None:
            due = min(due, attempt.heard_at + stall)
        if due != math.inf:
            attempt.timer = self._timers.at(due, self._check, attempt)

    def remaining(self, attempt: Attempt) -> float | None:
        deadline = min(attempt.deadline, attempt.call.deadline)
        return None if deadline == math.inf else deadline - self._timers.now()

    def heard(self, call: Call) -> None:
        """Note a sign of life, which counts for the callers above too."""
        for each in call.lineage():
            if each.attempt is not None:
                each.attempt.heard_at = self._timers.now()

    def stop_at_breakpoint(self, root: Call) -> None:
        self.stop_below(root)
        if root.paused_at is None and not root.is_ending:
            root.paused_at = self._timers.now()
            self._timers.cancel(root.expiry)
            if root.on_pause is not None:
                root.on_pause()

    def restart_after_breakpoint(self, root: Call) -> None:
        if root.paused_at is None or root.is_ending:
            return
        for call in root.family():
            call.deadline += self._timers.now() - root.paused_at
        root.paused_at = None
        if root.expiry is not None:
            self.watch_deadline(root)
        if not root.asks.open:
            self.restart_below(root)

    def stop_below(self, root: Call) -> None:
        """The user is being asked, or debugs. That counts against no attempt below `root`."""
        for call in root.family():
            if (attempt := call.attempt) and attempt.position and not attempt.halted:
                self.stop(attempt)
                # A user may take any time, so no slot is kept for a generator whose gate asks.
                if attempt.worker.at_gates.pop(attempt.id, None) is not None:
                    self._timers.after(0, self._on_room, attempt.worker)

    def restart_below(self, root: Call) -> None:
        for call in root.family():
            if (attempt := call.attempt) and not (attempt.halted or attempt.is_held_back):
                self.restart(attempt)

    def stop(self, attempt: Attempt) -> None:
        if attempt.clock_stopped_at is None:
            attempt.clock_stopped_at = self._timers.now()
            self._timers.cancel(attempt.timer)
        if attempt.worker.suspect == attempt.id:
            attempt.worker.suspect = None
            self._timers.after(0, self._on_room, attempt.worker)

    def restart(self, attempt: Attempt) -> None:
        if attempt.clock_stopped_at is not None and attempt.call.root.paused_at is None:
            attempt.heard_at = self._timers.now()
            attempt.deadline += attempt.heard_at - attempt.clock_stopped_at
            attempt.clock_stopped_at = None
            self.watch(attempt)

    def _expire(self, root: Call) -> None:
        self._on_overdue(root, Reason.TIMEOUT, verdicts.timed_out(root, "its caller's time-out"))

    def _check(self, attempt: Attempt) -> None:
        call, handler, now = attempt.call, attempt.handler, self._timers.now()
        if now >= attempt.deadline:
            error = verdicts.timed_out(call, f"its time-out of {handler.timeout:g} s")
            plugin = attempt.worker.seat.name
            self._on_overdue(call, Reason.TIMEOUT, errors.amended(error, plugin=plugin))
        elif handler.stall_timeout and now >= attempt.heard_at + handler.stall_timeout:
            silence = f"{call.name} was silent for {handler.stall_timeout:g} s."
            self._on_overdue(call, Reason.STALL, errors.AbortedError(silence))
        else:
            self.watch(attempt)
