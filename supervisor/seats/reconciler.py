"""Keeps each seat filled: `reconcile` closes the gap between its wanted and its actual workers.

A deploy, a handover and a stop only say how many workers a seat is to have. A crash, a leak and a
stuck handler only make one worker count no more. Each then calls `reconcile`, which starts and
dismisses workers. A seat is refilled for as long as it is open, and is never given up.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from ...protocol.errors import GenswapError
from ...protocol.outcomes import CleanupReason
from ..calls.machine import Calls
from ..model.call import Call
from ..model.events import RestartFailed, WorkerBackoff, WorkerReplaced, WorkerRestarted
from ..model.generation import Generation
from ..model.ports import Ports
from ..model.routing import Routing
from ..model.seat import Seat, Worker
from ..model.states import Phase, SeatState, WorkerState
from ..tasks.promises import Promise, every
from .pause import Pause
from .workers import Workers

FIRST_DELAY = 0.1
LONGEST_DELAY = 10.0
STEADY_AFTER = 10.0  # A worker that lived this long is restarted at once again.
WORKERS_PER_SEAT = 1

# Workers in these states count toward the number that a seat wants.
_FIT = (WorkerState.IMPORTING, WorkerState.SETTING_UP, WorkerState.READY, WorkerState.SERVING)
# Until one of these has exited, it may hold a port or a lock that its successor needs.
_DOOMED = (WorkerState.FAILED, WorkerState.CRASHED, WorkerState.KILLED)


class Dismissal(NamedTuple):
    """What the cleanups of a dismissed worker are told, and how long they may take."""

    reason: CleanupReason
    budget: float


class Reconciler:
    def __init__(self, ports: Ports, routing: Routing, workers: Workers, calls: Calls) -> None:
        self._timers = ports.timers
        self._events = ports.events
        self._store = ports.store
        self._environments = ports.environments
        self._routing = routing
        self._workers = workers
        self._calls = calls

    # What others want of a seat.

    def fill(self, seat: Seat) -> None:
        """Launch a new seat's workers. The deploy sets them up, and fails if they fail."""
        seat.wanted = WORKERS_PER_SEAT
        self.reconcile(seat)

    def open(self, seat: Seat) -> None:
        """Let a new seat's workers take calls. From now on they are restarted if they die."""
        seat.enter(SeatState.READY)
        self.reconcile(seat)

    def vacate(self, seat: Seat, dismissal: Dismissal) -> None:
        """Dismiss a seat's workers for a handover. Its calls wait."""
        seat.wanted = 0
        self.reconcile(seat, dismissal)

    def reopen(self, seat: Seat) -> Promise[None]:
        """Undo `vacate`. This is kept after the first try to start, whatever came of it."""
        seat.wanted, seat.quick_deaths, seat.start_failed = WORKERS_PER_SEAT, 0, False
        seat.reopened = reopened = Promise[None]()
        self.reconcile(seat)
        return reopened

    def close(self, seat: Seat, dismissal: Dismissal, to_live: bool = False) -> None:
        """End a seat. With `to_live`, the calls that wait for it move to the live generation."""
        if seat.state is not SeatState.CLOSED:
            seat.enter(SeatState.CLOSED)
            seat.is_rejected = dismissal.reason is CleanupReason.REJECTED
            self.vacate(seat, dismissal)
            self._calls.seat_is_closed(seat, to_live)

    # What happens to its workers.

    def worker_dying(self, worker: Worker) -> None:
        self._workers.dying(worker)
        self.reconcile(worker.seat)

    def worker_exited(self, worker: Worker, code: int, runs_taken: int, last_words: str) -> None:
        seat = worker.seat
        self._workers.exited(worker, code, runs_taken, last_words)
        if worker.state is WorkerState.CRASHED:
            is_steady = self._timers.now() - worker.ready_at > STEADY_AFTER
            seat.quick_deaths = 1 if is_steady else seat.quick_deaths + 1
        # This comes before its calls are routed again, so that they know if a delay has begun.
        self.reconcile(seat)
        self._calls.dispatcher.worker_died(worker, code, runs_taken)
        worker.exited.keep(code)

    def _worker_started(self, worker: Worker, ready: Promise[None]) -> None:
        if ready.error is not None and worker.state is WorkerState.FAILED:
            self._count_failure(worker.seat, ready.error)
        if worker.seat.state is not SeatState.STARTING:  # A new seat waits for its deploy.
            self.reconcile(worker.seat)

    def _count_failure(self, seat: Seat, error: GenswapError) -> None:
        seat.start_failed = True
        if not seat.serving:  # Beside an unfit worker, the failure may be that worker's fault.
            seat.quick_deaths += 1
        if seat.state not in (SeatState.STARTING, SeatState.CLOSED):  # Otherwise a deploy says so.
            traceback = error.details.get("traceback")
            self._events.publish(RestartFailed(seat.name, error.message, traceback))

    # Closing the gap.

    def reconcile(
        self, seat: Seat, dismissal: Dismissal | None = None, may_restart: bool = False
    ) -> None:
        """Bring a seat one step nearer to the workers that it wants. This never waits.

        `dismissal` is given when the seat has come to want fewer, and `may_restart` when the waits
        of `_before_restart` are over.
        """
        # First, the workers whose standing has changed.
        if seat.wanted and seat.state is not SeatState.STARTING:
            for worker in seat.workers_in(WorkerState.READY):
                self._put_in_service(worker)
            for worker in seat.workers_in(WorkerState.SERVING):
                if worker.unfit.done and not self._routing.stopping:
                    self._mark_unfit(worker)

        # Then, too many. An unfit worker stays until its successor serves.
        fit = seat.workers_in(*_FIT)
        surplus = fit[seat.wanted :]
        if len(seat.workers_in(WorkerState.SERVING)) >= seat.wanted:
            surplus += seat.workers_in(WorkerState.UNFIT)
        for worker in surplus:
            self._workers.dismiss(worker, *(dismissal or self._replacement(seat)))
        if seat.state is SeatState.READY and not seat.serving:
            seat.enter(SeatState.RESTARTING)

        # Last, too few.
        missing = seat.wanted - len(fit)
        if missing <= 0 or self._routing.stopping:
            self._call_off_restart(seat)
        elif seat.state is SeatState.STARTING:
            if not (seat.workers or seat.start_failed or seat.quick_deaths):  # It gets one try.
                self._launch(seat, missing)
        elif may_restart:
            self._restart(seat, missing)
        elif seat.pending_restart is None and not seat.workers_in(*_DOOMED):
            self._begin_restart(seat)
        self._settle(seat)

    def _settle(self, seat: Seat) -> None:
        """Wake whatever waited for this step. That may change the seat, so it comes last."""
        if seat.state is SeatState.CLOSED and not seat.workers:
            seat.scope.cancel()
        self._calls.dispatcher.pump(seat)
        is_trying = seat.wanted and not (
            seat.serving or seat.start_failed or self._routing.stopping
        )
        if seat.reopened is not None and not is_trying:
            reopened, seat.reopened = seat.reopened, None
            reopened.keep(None)

    def _put_in_service(self, worker: Worker) -> None:
        seat = worker.seat
        worker.enter(WorkerState.SERVING)
        seat.enter(SeatState.READY)
        seat.start_failed = False
        seat.tools = {each.key: each for each in worker.handlers if not each.hook}
        seat.hooks = [each for each in worker.handlers if each.hook]
        if seat.restarts:
            self._events.publish(WorkerRestarted(seat.name, worker.pid))

    def _mark_unfit(self, worker: Worker) -> None:
        worker.enter(WorkerState.UNFIT)
        self._events.publish(WorkerReplaced(worker.seat.name, worker.pid, worker.unfit.value))

    def _launch(self, seat: Seat, count: int) -> list[Worker]:
        workers = [self._workers.launch(seat, self._generation_of(seat)) for _ in range(count)]
        for worker in workers:
            worker.ready.then(partial(self._worker_started, worker))
            worker.unfit.then(lambda _: self.reconcile(seat))
        return workers

    def _restart(self, seat: Seat, count: int) -> None:
        seat.restarts += count
        for worker in self._launch(seat, count):
            self._workers.set_up(worker, self._generation_of(seat))

    def _begin_restart(self, seat: Seat) -> None:
        scope = seat.pending_restart = seat.scope.child("restart")

        def waited(result: Promise[None]) -> None:
            if not scope.is_cancelled:
                if result.error is not None:
                    self._count_failure(seat, result.error)
                self._call_off_restart(seat)
                self.reconcile(seat, may_restart=result.error is None)

        scope.run(self._before_restart(seat)).then(waited)

    def _call_off_restart(self, seat: Seat) -> None:
        scope, seat.pending_restart = seat.pending_restart, None
        if seat.state is SeatState.BACKOFF:
            seat.enter(SeatState.RESTARTING)
        if scope is not None:
            scope.cancel()

    async def _before_restart(self, seat: Seat) -> None:
        """All that a new worker must wait for: room, the backoff, and files that are whole."""
        # An unfit worker serves on while its successor starts, unless it stands in the way.
        unfit = seat.workers_in(WorkerState.UNFIT)
        if unfit and seat.spec.config.exclusive:
            await self._hand_over(seat, unfit)
        elif unfit and seat.start_failed:
            await self._step_aside(seat, unfit)
        if seat.quick_deaths > 1 and not seat.serving:
            delay = min(FIRST_DELAY * 2 ** min(seat.quick_deaths - 2, 16), LONGEST_DELAY)
            seat.enter(SeatState.BACKOFF)
            self._events.publish(WorkerBackoff(seat.name, delay))
            self._calls.seat_is_down(seat)
            await self._timers.sleep(delay)
            seat.enter(SeatState.RESTARTING)
        await self._store.repair(seat.copy)
        seat.launch = await self._environments.mend(seat)

    async def _hand_over(self, seat: Seat, unfit: list[Worker]) -> None:
        """Hold new calls, give the running ones `handover_timeout`, and end the unfit workers."""

        def evict(_: Seat, running: list[Call]) -> None:
            for root in dict.fromkeys(call.root for call in running):
                self._calls.evict(root)

        seat.enter(SeatState.RESTARTING)
        limit = self._generation_of(seat).handover_timeout(seat)
        pause = Pause({seat: limit}, self._calls.dispatcher, self._timers)
        try:
            await pause.until_idle(evict)
            self._dismiss_unfit(seat)
        finally:
            pause.lift()
        await every(worker.exited for worker in unfit)

    async def _step_aside(self, seat: Seat, unfit: list[Worker]) -> None:
        """The successor may have failed for want of a port or of memory that these workers hold.

        They may finish their calls, however long that takes. So the wait for their exit has a
        limit, after which restarts go on as after a crash, and callers are refused if those fail.
        """
        seat.enter(SeatState.RESTARTING)
        self._dismiss_unfit(seat)
        limit = self._generation_of(seat).handover_timeout(seat) + self._replacement(seat).budget
        await self._timers.within(limit, every(worker.exited for worker in unfit))

    def _dismiss_unfit(self, seat: Seat) -> None:
        for worker in seat.workers_in(WorkerState.UNFIT):
            self._workers.dismiss(worker, *self._replacement(seat))

    def _replacement(self, seat: Seat) -> Dismissal:
        return Dismissal(CleanupReason.REPLACED, self._generation_of(seat).config.drain_budget)

    def _generation_of(self, seat: Seat) -> Generation:
        """Whose settings its next worker gets: the newest that has gone live, if any has."""
        generations = self._routing.generations_with(seat)
        settled = [each for each in generations if each.phase is not Phase.PREPARING]
        return (settled or generations)[-1]
