"""Attempts: gives out the workers' slots, stamps each run, and hears how it ends.

Calls queue here and never in a worker. So a time-out counts from the real start, a call that is
cancelled in the queue never runs, and a crash is blamed only on calls that the worker had taken.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Protocol

from ...protocol import errors, messages
from ...protocol.errors import GenswapError
from ...protocol.outcomes import Reason
from ...protocol.values import Packed
from ..model.backlog import SUSPECT, Backlog, Passing, lane_of
from ..model.call import Attempt, Call
from ..model.generation import Generation
from ..model.items import FIRST_ROOM
from ..model.ports import Ports
from ..model.routing import Routing
from ..model.seat import Seat, Worker
from ..model.states import RUNNING, SeatState
from ..tables.retry import RETRY_DELAY
from ..tasks.promises import Promise
from . import admission, gates, verdicts
from .clocks import Clocks

STOP_GRACE = 5.0  # How long a handler may ignore a stop before it costs its worker.


class Listener(Protocol):
    """This hears how each attempt ends."""

    def returned(self, call: Call, payload: Packed) -> None: ...

    def exhausted(self, call: Call) -> None: ...

    def lost(
        self, call: Call, reason: Reason, error: GenswapError, retry_after: float | None = None
    ) -> None: ...

    def proceed(self, call: Call, delay: float = 0) -> None:
        """The call has no attempt any more, and nothing is to be held against it."""


class Dispatcher:
    def __init__(self, ports: Ports, routing: Routing, listener: Listener) -> None:
        self._timers = ports.timers
        self._launcher = ports.launcher
        self._routing = routing
        self._listener = listener
        self._ids = itertools.count(1)
        # A seat has a backlog from the first time that a call waits, until it is closed and empty.
        self._backlogs: defaultdict[Seat, Backlog] = defaultdict(Backlog)
        self._attempts: defaultdict[Worker, dict[int, Attempt]] = defaultdict(dict)
        self._held_up: dict[Call, Callable[[Call], None]] = {}  # See `when_unwound`.
        self.clocks = Clocks(ports.timers, listener.lost, self.make_use_of)

    # The backlogs.

    def enqueue(self, call: Call, seat: Seat, handler: messages.Handler) -> None:
        """Start the call or let it wait. Raises if it could only wait in vain."""
        backlog, worker = self._backlogs.get(seat), None
        home = seat.home_of(call.home_key) if seat.has_replicas else None
        for each in seat.by_load(home) if seat.has_replicas else seat.serving:
            if each.has_room(handler.coroutine) and not (
                each.at_gates and call.parent is None and each.is_spoken_for(handler.coroutine)
            ):
                worker = each
                break
        has_queue = backlog is not None and (backlog.waiting or backlog.pauses)
        is_next = worker is not None and not (has_queue or call.retries.crashes)
        if not is_next or call.parent is not None:
            admission.check(call, seat, backlog, self.attempts_in)
        call.seat = seat
        if worker is not None and is_next:
            self._start(call, worker, handler)
        elif handler.hook and handler.name == "settings" and seat.serving and seat.slots[0] > 1:
            # A deploy must not wait for a busy plugin's calls to get its settings.
            self._start(call, seat.by_load()[0], handler)
        else:
            self._backlogs[seat].add(call, handler.coroutine, home)
            if worker is not None:
                self.pump(seat)

    def dequeue(self, call: Call) -> None:
        seat = call.seat
        if seat is not None and (backlog := self._backlogs.get(seat)) and call in backlog.waiting:
            backlog.remove(call)
            self.forget_if_over(seat)

    def pump(self, seat: Seat) -> None:
        """Start as many waiting calls as there is room for."""
        backlog = self._backlogs.get(seat)
        if backlog is None:
            return
        for kind in (False, True):
            while backlog.counts[kind]:
                for worker in seat.by_load() if seat.has_replicas else seat.serving:
                    if worker.has_room(kind) and (call := backlog.take(kind, worker)):
                        assert call.handler is not None
                        self._start(call, worker, call.handler)
                        break
                else:
                    break

    def workers_changed(self, seat: Seat) -> None:
        if seat in self._backlogs:
            self._backlogs[seat].follow_sessions(seat)
            self.pump(seat)

    def waiting_for(self, seat: Seat) -> Collection[Call]:
        return self._backlogs[seat].waiting if seat in self._backlogs else ()

    def waiting_but_jobs(self, seat: Seat) -> list[Call]:
        return self._backlogs[seat].all_but_jobs() if seat in self._backlogs else []

    def pause(self, seat: Seat, passing: Passing) -> None:
        self._backlogs[seat].pauses.append(passing)

    def unpause(self, seat: Seat, passing: Passing) -> None:
        self._backlogs[seat].pauses.remove(passing)
        self.pump(seat)
        self.forget_if_over(seat)

    def forget_if_over(self, seat: Seat) -> None:
        backlog = self._backlogs.get(seat)
        if seat.state is SeatState.CLOSED and backlog and not (backlog.waiting or backlog.pauses):
            del self._backlogs[seat]

    # The attempts.

    def attempts_in(self, worker: Worker) -> Collection[Attempt]:
        return self._attempts[worker].values() if worker in self._attempts else ()

    def find(self, worker: Worker, id: int) -> Attempt | None:
        return self._attempts[worker].get(id) if worker in self._attempts else None

    def finished(self, worker: Worker, reply: messages.Ending) -> None:
        attempt = self.find(worker, reply.attempt)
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
        else:
            self._listener.exhausted(call)
        self.make_use_of(worker)

    def worker_died(self, worker: Worker, exit_code: int, runs_taken: int) -> None:
        """`runs_taken` is how many of the runs that it was sent had reached its plugin."""
        for attempt in list(self.attempts_in(worker)):
            call = attempt.call
            if call.attempt is attempt and attempt.position and not attempt.halted:
                if attempt.position <= runs_taken:
                    call.retries.note_crash()
                    crash = verdicts.crash(call, worker.seat.name, exit_code)
                    self._listener.lost(call, Reason.CRASH, crash)
                else:
                    call.attempts -= 1
            if call.attempt is attempt:
                self._release(attempt)
                self._listener.proceed(call)
        self._attempts.pop(worker, None)
        self.make_use_of(worker)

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
            if worker.seat.slots[0] == 1 and worker.busy[0] and not attempt.has_slot:
                # It cannot heed the stop until it has the only thread again.
                worker.resuming[attempt.id] = partial(self._begin_grace, attempt)
            else:
                self._begin_grace(attempt)
            attempt.lend_slot()
            attempt.holds_up = list(attempt.call.lineage())
            for call in attempt.holds_up:
                call.unwinding += 1
        # This comes later, since our caller may be about to end the calls that are next in line.
        self._timers.after(0, self.make_use_of, worker)

    def _begin_grace(self, attempt: Attempt) -> None:
        cause = f"{attempt.call.name} ignored a stop for {STOP_GRACE:g} s"
        attempt.timer = self._timers.after(STOP_GRACE, attempt.worker.unfit.keep, cause)

    def when_unwound(self, call: Call, go_on: Callable[[Call], None]) -> None:
        """Go on once each handler that was told to stop has done so, its own and those below it.

        A call has one next step, so this replaces any `go_on` that is waiting for the same call.
        """
        if call.unwinding:
            self._held_up[call] = go_on
        else:
            go_on(call)

    def _start(self, call: Call, worker: Worker, handler: messages.Handler) -> None:
        attempt = call.attempt = Attempt(next(self._ids), call, worker, handler)
        self._attempts[worker][attempt.id] = attempt
        worker.active += 1
        worker.latest_attempt = attempt.id
        worker.busy[handler.coroutine] += 1
        if call.retries.crashes and lane_of(call) == SUSPECT:
            worker.suspect = attempt.id
        if call.job is None:
            self._send(attempt)
        else:
            call.job.store_attempt(call).then(lambda stored: self._stored(attempt, stored))

    def _stored(self, attempt: Attempt, stored: Promise[bool]) -> None:
        if attempt.call.attempt is not attempt:
            return
        if stored.value:
            self._send(attempt)
        else:
            self._release(attempt)
            self._listener.proceed(attempt.call, RETRY_DELAY)
            self.make_use_of(attempt.worker)

    def _send(self, attempt: Attempt) -> None:
        call, worker, handler = attempt.call, attempt.worker, attempt.handler
        generation, grants = call.generation, call.grants
        assert generation is not None
        if generation.stamp not in worker.admitted:
            self._admit(worker, generation)
        call.attempts += 1
        call.enter(RUNNING)
        if grants.count:
            grants.begin("run")
        room = None
        if call.items is not None:
            call.items.rewind()
            attempt.is_gated = gates.sees_results(call)
            room = None if attempt.is_gated else FIRST_ROOM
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
            call.gates.args or call.payload,
            call.id,
            call.earlier_attempts + call.attempts,
            handler.timeout if call.deadline == math.inf else self.clocks.remaining(attempt),
            call.session,
            grants.checkpoint,
            room,
            call.origin.meta,
            call.origin.trace,
        )
        self._launcher.send(worker, run)
        self.clocks.watch(attempt)

    def _admit(self, worker: Worker, generation: Generation) -> None:
        """Tell a worker of a generation's stamp and settings, and which older ones are over."""
        seat = worker.seat
        keep = worker.admitted & {each.stamp for each in self._routing.generations_with(seat)}
        worker.admitted = keep | {generation.stamp}
        revision = generation.seats[seat.name].spec.revision
        admit = messages.Admit(
            generation.stamp, generation.id, revision, generation.settings, list(keep)
        )
        self._launcher.send(worker, admit)

    def _deactivate(self, attempt: Attempt) -> None:
        attempt.halted = True
        attempt.worker.active -= 1
        if attempt.is_gated is not None:
            attempt.worker.forget_generator(attempt.id)
        self._timers.cancel(attempt.timer)
        if attempt.requests:
            withdrawals, attempt.requests = attempt.requests.values(), None
            for withdraw in withdrawals:
                withdraw()

    def _release(self, attempt: Attempt) -> None:
        worker = attempt.worker
        del self._attempts[worker][attempt.id]
        attempt.call.attempt = None
        if attempt.has_slot:
            worker.busy[attempt.handler.coroutine] -= 1
        if worker.suspect == attempt.id:
            worker.suspect = None
        if not attempt.halted:
            self._deactivate(attempt)
            return
        self._timers.cancel(attempt.timer)
        worker.forget_generator(attempt.id)
        for call in attempt.holds_up:
            call.unwinding -= 1
            if not call.unwinding and call in self._held_up:
                self._timers.after(0, self._held_up.pop(call), call)

    def make_use_of(self, worker: Worker) -> None:
        """Give its free slots to the generators that had one before, and then to waiting calls."""
        while worker.resuming:
            attempt = self._attempts[worker][next(iter(worker.resuming))]
            if not worker.has_room(attempt.handler.coroutine):
                break
            attempt.resume()
        backlog = self._backlogs.get(worker.seat)
        if backlog is not None and backlog.waiting:
            self.pump(worker.seat)
        if worker.on_idle is not None and not worker.active:
            idle, worker.on_idle = worker.on_idle, None
            idle.keep(None)
