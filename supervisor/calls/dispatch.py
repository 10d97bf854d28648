"""Attempts: gives out a worker's slots, stamps each run, and watches its deadlines.

Calls queue here and never in a worker. So a time-out counts from the real start, a call that is
cancelled in the queue never runs, and a crash is blamed only on calls that the worker had taken.
"""

from __future__ import annotations

import itertools
import math
from typing import Protocol

from ...protocol import errors, messages
from ...protocol.errors import GenswapError
from ...protocol.outcomes import Reason, State
from ...protocol.values import Packed
from ..model.backlog import SUSPECT, lane_of
from ..model.call import Attempt, Call
from ..model.ports import Launcher
from ..model.routing import Seat, Worker
from ..tasks.promises import Promise
from ..tasks.timers import Timers
from . import verdicts

STOP_GRACE = 5.0  # How long a handler may ignore a stop before it costs its worker.
STORAGE_PAUSE = 1.0


class Listener(Protocol):
    def returned(self, call: Call, payload: Packed) -> None: ...

    def lost(
        self, call: Call, reason: Reason, error: GenswapError, retry_after: float | None = None
    ) -> None: ...

    def proceed(self, call: Call, delay: float = 0) -> None:
        """The call has no attempt any more, and nothing is to be held against it."""


class Dispatcher:
    def __init__(self, timers: Timers, launcher: Launcher, listener: Listener) -> None:
        self._timers = timers
        self._launcher = launcher
        self._listener = listener
        self._ids = itertools.count(1)

    def enqueue(self, call: Call, seat: Seat, handler: messages.Handler) -> None:
        call.seat, call.handler = seat, handler
        worker, kind = seat.worker, handler.coroutine
        has_room = worker is not None and worker.has_room(kind)
        is_next = has_room and not (seat.backlog.waiting or seat.holds or call.crashes)
        # A deploy must not wait for a busy plugin's calls to get its settings.
        if worker and (
            is_next or (handler.name == "settings" and handler.hook and seat.slots[0] > 1)
        ):
            self._start(call, worker, handler)
        else:
            seat.backlog.add(call, kind)
            if has_room:
                self.pump(seat)

    def pump(self, seat: Seat) -> None:
        """Start as many waiting calls as there is room for."""
        for kind in (False, True):
            while (
                seat.backlog.waiting
                and (worker := seat.worker) is not None
                and worker.has_room(kind)
                and (call := _next_call(seat, worker, kind))
            ):
                assert call.handler is not None
                self._start(call, worker, call.handler)

    def finished(self, worker: Worker, reply: messages.Returned | messages.Raised) -> None:
        attempt = worker.attempts.get(reply.attempt)
        if attempt is None:
            return
        call, was_halted = attempt.call, attempt.halted
        self._release(attempt)
        if was_halted:
            self._listener.proceed(call)
        elif type(reply) is messages.Returned:
            self._listener.returned(call, reply.payload)
        elif type(reply) is messages.Raised:
            error = errors.from_wire(reply.error)
            self._listener.lost(call, reply.reason, error, reply.retry_after)
        self._make_use_of(worker)

    def worker_died(self, worker: Worker, exit_code: int, runs_taken: int) -> None:
        for attempt in list(worker.attempts.values()):
            call = attempt.call
            if attempt.id not in worker.attempts:
                continue
            if attempt.halted:
                pass
            elif 0 < attempt.position <= runs_taken:
                call.crashes += 1
                self._listener.lost(call, Reason.CRASH, _crash(call, worker, exit_code))
            elif attempt.position:
                call.attempts -= 1
            if attempt.id in worker.attempts:
                self._release(attempt)
                self._listener.proceed(call)
        self._make_use_of(worker)

    def halt(self, attempt: Attempt, reason: Reason) -> None:
        """Tell the handler to stop. The attempt lasts until it has."""
        if attempt.halted:
            return
        worker = attempt.worker
        if not attempt.position:
            self._release(attempt)
        else:
            self._deactivate(attempt)
            self._launcher.send(worker, messages.Halt(attempt.id, reason))
            cause = f"{attempt.call.name} ignored a stop for {STOP_GRACE:g} s"
            attempt.timer = self._timers.after(STOP_GRACE, worker.unfit.keep, cause)
            self.lend_slot(attempt)
            attempt.holds_up = [*attempt.call.lineage()][1:]
            for above in attempt.holds_up:
                above.unwinding += 1
        # Later, since our caller is in the middle of ending calls that may be next in the queue.
        self._timers.after(0, self._make_use_of, worker)

    def lend_slot(self, attempt: Attempt) -> None:
        """A handler that is blocked or stuck does not count, unless it has the only thread."""
        worker, kind = attempt.worker, attempt.handler.coroutine
        if attempt.has_slot and worker.seat.slots[kind] > 1:
            attempt.has_slot = False
            worker.busy[kind] -= 1

    def reclaim_slot(self, attempt: Attempt) -> None:
        if not attempt.has_slot:
            attempt.has_slot = True
            attempt.worker.busy[attempt.handler.coroutine] += 1

    def heard(self, call: Call) -> None:
        """A sign of life, which counts for the callers above too."""
        for each in call.lineage():
            if each.attempt is not None:
                each.attempt.heard_at = self._timers.now()

    def pause(self, root: Call) -> None:
        for call in root.family():
            attempt = call.attempt
            if attempt and attempt.position and not attempt.halted and attempt.paused_at is None:
                attempt.paused_at = self._timers.now()
                self._timers.cancel(attempt.timer)
                if attempt.worker.suspect is attempt:
                    attempt.worker.suspect = None
                    self._timers.after(0, self._make_use_of, attempt.worker)

    def unpause(self, root: Call) -> None:
        for call in root.family():
            attempt = call.attempt
            if attempt and not attempt.halted and attempt.paused_at is not None:
                attempt.heard_at = self._timers.now()
                attempt.deadline += attempt.heard_at - attempt.paused_at
                attempt.paused_at = None
                self._watch(attempt)

    def remaining(self, attempt: Attempt) -> float | None:
        deadline = min(attempt.deadline, attempt.call.deadline)
        return None if deadline == math.inf else deadline - self._timers.now()

    def _start(self, call: Call, worker: Worker, handler: messages.Handler) -> None:
        attempt = call.attempt = Attempt(next(self._ids), call, worker, handler)
        worker.attempts[attempt.id] = attempt
        worker.active += 1
        worker.busy[handler.coroutine] += 1
        if call.crashes and lane_of(call) == SUSPECT:
            worker.suspect = attempt
        if call.job is None:
            self._send(attempt)
        else:
            call.job.store_attempt(call).then(lambda stored: self._stored(attempt, stored))

    def _stored(self, attempt: Attempt, stored: Promise[bool]) -> None:
        if attempt.id not in attempt.worker.attempts:
            return
        if stored.value:
            self._send(attempt)
        else:
            self._release(attempt)
            self._listener.proceed(attempt.call, STORAGE_PAUSE)
            self._make_use_of(attempt.worker)

    def _send(self, attempt: Attempt) -> None:
        call, worker, handler = attempt.call, attempt.worker, attempt.handler
        generation = call.generation
        assert generation is not None
        if generation.stamp not in worker.admitted:
            worker.admitted = {each.stamp for each in worker.seat.generations} & worker.admitted
            keep = list(worker.admitted)
            worker.admitted.add(generation.stamp)
            revision = generation.seats[worker.seat.name].spec.revision
            admit = messages.Admit(
                generation.stamp, generation.id, revision, generation.settings, keep
            )
            self._launcher.send(worker, admit)
        call.attempts += 1
        call.state = State.RUNNING
        if call.position[1]:
            call.position = ("run", 0)
        worker.runs_sent += 1
        attempt.position = worker.runs_sent
        now = attempt.heard_at = self._timers.now()
        if handler.timeout is not None:
            attempt.deadline = now + handler.timeout
        run = messages.Run(
            attempt.id,
            generation.stamp,
            generation.id,
            handler.key,
            call.payload if call.gated is None else call.gated[1],
            call.id,
            call.attempts,
            handler.timeout if call.deadline == math.inf else self.remaining(attempt),
            call.session,
            call.checkpoint,
        )
        self._launcher.send(worker, run)
        self._watch(attempt)

    def _watch(self, attempt: Attempt) -> None:
        due, stall = attempt.deadline, attempt.handler.stall_timeout
        if stall is not None:
            due = min(due, attempt.heard_at + stall)
        if due != math.inf:
            attempt.timer = self._timers.at(due, self._check, attempt)

    def _check(self, attempt: Attempt) -> None:
        call, handler, now = attempt.call, attempt.handler, self._timers.now()
        if now >= attempt.deadline:
            error = verdicts.timed_out(call, f"its time-out of {handler.timeout:g} s")
            plugin = attempt.worker.seat.name
            self._listener.lost(call, Reason.TIMEOUT, errors.amended(error, plugin=plugin))
        elif handler.stall_timeout and now >= attempt.heard_at + handler.stall_timeout:
            silence = f"{call.name} was silent for {handler.stall_timeout:g} s."
            self._listener.lost(call, Reason.STALL, errors.AbortedError(silence))
        else:
            self._watch(attempt)

    def _deactivate(self, attempt: Attempt) -> None:
        attempt.halted = True
        attempt.worker.active -= 1
        self._timers.cancel(attempt.timer)
        if attempt.requests:
            withdrawals, attempt.requests = attempt.requests.values(), None
            for withdraw in withdrawals:
                withdraw()

    def _release(self, attempt: Attempt) -> None:
        worker = attempt.worker
        del worker.attempts[attempt.id]
        attempt.call.attempt = None
        if attempt.has_slot:
            worker.busy[attempt.handler.coroutine] -= 1
        if worker.suspect is attempt:
            worker.suspect = None
        if attempt.halted:
            self._timers.cancel(attempt.timer)
            for above in attempt.holds_up:
                above.unwinding -= 1
                if above.awaits_unwinding and not above.unwinding:
                    above.awaits_unwinding = False
                    self._timers.after(0, self._listener.proceed, above)
        else:
            self._deactivate(attempt)

    def _make_use_of(self, worker: Worker) -> None:
        if worker.seat.backlog.waiting:
            self.pump(worker.seat)
        if worker.on_idle is not None and not worker.active:
            idle, worker.on_idle = worker.on_idle, None
            idle.keep(None)


def _next_call(seat: Seat, worker: Worker, coroutine: bool) -> Call | None:
    if seat.holds:
        return seat.backlog.take_nested(coroutine, seat.passing())
    return seat.backlog.take(coroutine, worker.suspect is not None)


def _crash(call: Call, worker: Worker, exit_code: int) -> GenswapError:
    plugin = worker.seat.name
    return errors.WorkerCrashedError(
        f"The worker of {plugin} {describe_exit(exit_code)} while it ran {call.name}.",
        details={"plugin": plugin, "exit_code": exit_code},
    )


def describe_exit(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
