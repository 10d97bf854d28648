"""Keeps each seat filled: `reconcile` closes the gap between its wanted and its actual workers.

A deploy, a handover and a stop only say whether a seat is to have workers. A crash, a leak and a
stuck handler only make one worker count no more. Each then calls `reconcile`, which starts and
dismisses workers. A seat is refilled for as long as it is open, and is never given up. Each of its
replicas has a backoff of its own, so one that keeps dying costs the others nothing.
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
from ..model.seat import Replica, Seat, Worker
from ..model.states import Phase, SeatState, WorkerState
from ..tasks.promises import Promise, every
from .pause import Pause
from .workers import Workers

FIRST_DELAY = 0.1
LONGEST_DELAY = 10.0
STEADY_AFTER = 10.0  # A worker that lived this long is restarted at once again.

# A replica that has a worker in one of these states needs no other.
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
        self._sandboxes = ports.sandboxes
        self._routing = routing
        self._workers = workers
        self._calls = calls

    # What others want of a seat.

    def fill(self, seat: Seat) -> None:
        """Launch a new seat's workers. The deploy sets them up, and fails if they fail."""
        seat.wants_workers = True
        self.reconcile(seat)

    def open(self, seat: Seat) -> None:
        """Let a new seat's workers take calls. From now on they are restarted if they die."""
        seat.enter(SeatState.READY)
        self.reconcile(seat)

    def vacate(self, seat: Seat, dismissal: Dismissal) -> None:
        """Dismiss a seat's workers for a handover. Its calls wait."""
        seat.wants_workers = False
        self.reconcile(seat, dismissal=dismissal)

    def reopen(self, seat: Seat) -> Promise[None]:
        """Undo `vacate`. This is kept after the first try to start, whatever came of it."""
        seat.wants_workers = True
        for replica in seat.replicas:
            replica.quick_deaths, replica.start_failed = 0, False
        seat.reopened = reopened = Promise[None]()
        self.reconcile(seat)
        return reopened

    def close(self, seat: Seat, dismissal: Dismissal, to_live: bool = False) -> None:
        """End a seat. With `to_live`, the calls that wait for it move to the live generation."""
        if seat.state is not SeatState.CLOSED:
            seat.enter(SeatState.CLOSED)
            seat.is_rejected = dismissal.reason is CleanupReason.REJECTED
            self.vacate(seat, dismissal)
            self._calls.rerouting.seat_is_closed(seat, to_live)

    # What happens to its workers.

    def worker_dying(self, worker: Worker) -> None:
        self._workers.dying(worker)
        self.reconcile(worker.seat, worker.replica)

    def worker_exited(self, worker: Worker, code: int, runs_taken: int, last_words: str) -> None:
        replica = worker.replica
        self._workers.exited(worker, code, runs_taken, last_words)
        if worker.state is WorkerState.CRASHED:
            is_steady = self._timers.now() - worker.ready_at > STEADY_AFTER
            replica.quick_deaths = 1 if is_steady else replica.quick_deaths + 1
        # This comes before its calls are routed again, so that they know if a delay has begun.
        self.reconcile(worker.seat, replica)
        self._calls.dispatcher.worker_died(worker, code, runs_taken)
        worker.exited.keep(code)

    def _worker_started(self, worker: Worker, ready: Promise[None]) -> None:
        if ready.error is not None and worker.state is WorkerState.FAILED:
            self._count_failure(worker.replica, ready.error)
        if worker.seat.state is not SeatState.STARTING:  # A new seat waits for its deploy.
            self.reconcile(worker.seat, worker.replica)

    def _count_failure(self, replica: Replica, error: GenswapError) -> None:
        seat, replica.start_failed = replica.seat, True
        if not replica.serving:  # Beside an unfit worker, the failure may be that worker's fault.
            replica.quick_deaths += 1
        if seat.state not in (SeatState.STARTING, SeatState.CLOSED):  # Otherwise a deploy says so.
            said = error.message, error.details.get("traceback")
            self._events.publish(
                RestartFailed(seat.name, seat.served.generation, *said, replica.index)
            )

    # Closing the gap.

    def reconcile(
        self,
        seat: Seat,
        only: Replica | None = None,
        dismissal: Dismissal | None = None,
        may_restart: bool = False,
    ) -> None:
        """Bring a seat, or `only` one replica, a step nearer to what it wants. This never waits.

        `dismissal` is given when the seat has come to want none, and `may_restart` when the waits
        of `_before_restart` are over.
        """
        replicas = [only] if only else seat.replicas
        for replica in replicas:
            self._note_changes(replica)
            self._dismiss_unwanted(replica, dismissal)
        if seat.state is SeatState.READY and not seat.serving:
            seat.enter(SeatState.RESTARTING)
        for replica in replicas:
            self._fill_gap(replica, may_restart)
        self._settle(seat)

    def _note_changes(self, replica: Replica) -> None:
        if replica.seat.wants_workers and replica.seat.state is not SeatState.STARTING:
            for worker in replica.workers_in(WorkerState.READY):
                self._put_in_service(worker)
            for worker in replica.workers_in(WorkerState.SERVING):
                if worker.unfit.done and not self._routing.stopping:
                    self._mark_unfit(worker)

    def _dismiss_unwanted(self, replica: Replica, dismissal: Dismissal | None) -> None:
        if not replica.seat.wants_workers:
            for worker in replica.workers_in(*_FIT, WorkerState.UNFIT):
                self._workers.dismiss(worker, *(dismissal or self._replacement(replica.seat)))
        elif replica.workers_in(WorkerState.SERVING):
            self._dismiss_unfit(replica)  # An unfit worker stays until its successor serves.

    def _fill_gap(self, replica: Replica, may_restart: bool) -> None:
        seat = replica.seat
        if not seat.wants_workers or replica.workers_in(*_FIT) or self._routing.stopping:
            self._call_off_restart(replica)
        elif seat.state is SeatState.STARTING:  # It gets one try.
            if not (replica.workers or replica.start_failed or replica.quick_deaths):
                self._launch(replica)
        elif all(each.phase is Phase.WARM for each in self._routing.generations_with(seat)):
            # Old code is not set up again for a rollback that may never come.
            self.close(seat, self._replacement(seat)._replace(reason=CleanupReason.SWAP))
        elif may_restart:
            seat.restarts += 1
            self._workers.set_up(self._launch(replica), self._generation_of(seat))
        elif replica.pending_restart is None and not replica.workers_in(*_DOOMED):
            self._begin_restart(replica)

    def _settle(self, seat: Seat) -> None:
        """Wake whatever waited for this step. That may change the seat, so it comes last."""
        if seat.state is SeatState.CLOSED and not seat.workers:
            seat.scope.cancel()
        self._calls.dispatcher.workers_changed(seat)
        if seat.reopened is not None and not self._is_trying(seat):
            reopened, seat.reopened = seat.reopened, None
            reopened.keep(None)

    def _is_trying(self, seat: Seat) -> bool:
        """Whether a replica still waits for the outcome of a start."""
        if self._routing.stopping or not seat.wants_workers:
            return False
        return any(not (replica.serving or replica.start_failed) for replica in seat.replicas)

    def _put_in_service(self, worker: Worker) -> None:
        seat = worker.seat
        worker.enter(WorkerState.SERVING)
        seat.enter(SeatState.READY)
        worker.replica.start_failed = False
        seat.tools = {each.key: each for each in worker.handlers if each.is_tool}
        seat.hooks = [each for each in worker.handlers if each.hook]
        seat.periodic = {each.name: each for each in worker.handlers if each.every}
        if seat.restarts:
            self._events.publish(
                WorkerRestarted(seat.name, worker.generation, worker.pid, worker.replica.index)
            )

    def _mark_unfit(self, worker: Worker) -> None:
        worker.enter(WorkerState.UNFIT)
        origin = (worker.seat.name, worker.generation, worker.pid)
        self._events.publish(WorkerReplaced(*origin, worker.unfit.value, worker.replica.index))

    def _launch(self, replica: Replica) -> Worker:
        worker = self._workers.launch(replica, self._generation_of(replica.seat))
        worker.ready.then(partial(self._worker_started, worker))
        worker.unfit.then(lambda _: self.reconcile(replica.seat, replica))
        return worker

    def _begin_restart(self, replica: Replica) -> None:
        scope = replica.pending_restart = replica.seat.scope.child("restart")

        def waited(result: Promise[None]) -> None:
            if not scope.is_cancelled:
                if result.error is not None:
                    self._count_failure(replica, result.error)
                self._call_off_restart(replica)
                self.reconcile(replica.seat, replica, may_restart=result.error is None)

        scope.run(self._before_restart(replica)).then(waited)

    def _call_off_restart(self, replica: Replica) -> None:
        scope, replica.pending_restart = replica.pending_restart, None
        if scope is not None:
            self._end_backoff(replica)
            scope.cancel()

    async def _before_restart(self, replica: Replica) -> None:
        """All that a new worker must wait for: room, the backoff, and files that are whole."""
        seat = replica.seat
        # An unfit worker serves on while its successor starts, unless it stands in the way.
        unfit = replica.workers_in(WorkerState.UNFIT)
        if unfit and seat.spec.config.exclusive:
            await self._hand_over(replica, unfit)
        elif unfit and replica.start_failed:
            await self._step_aside(replica, unfit)
        if replica.quick_deaths > 1 and not replica.serving:
            await self._back_off(replica)
        await self._store.repair(seat.copy)
        launch = await self._environments.mend(seat)
        if seat.spec.config.sandbox is not None:
            launch = await self._sandboxes.confine(launch, seat.spec, seat.copy)
        seat.launch = launch

    async def _back_off(self, replica: Replica) -> None:
        seat, replica.is_backing_off = replica.seat, True
        delay = min(FIRST_DELAY * 2 ** min(replica.quick_deaths - 2, 16), LONGEST_DELAY)
        if all(each.is_backing_off for each in seat.replicas):
            seat.enter(SeatState.BACKOFF)
        self._events.publish(WorkerBackoff(seat.name, seat.served.generation, delay, replica.index))
        if not seat.serving and seat.quick_deaths > 1:
            self._calls.rerouting.seat_is_down(seat)
        await self._timers.sleep(delay)
        self._end_backoff(replica)

    def _end_backoff(self, replica: Replica) -> None:
        replica.is_backing_off = False
        if replica.seat.state is SeatState.BACKOFF:
            replica.seat.enter(SeatState.RESTARTING)

    async def _hand_over(self, replica: Replica, unfit: list[Worker]) -> None:
        """Hold new calls, give the running ones `handover_timeout`, and end the unfit workers."""

        def evict(_: Seat, running: list[Call]) -> None:
            for root in dict.fromkeys(call.root for call in running):
                self._calls.evict(root)

        seat = replica.seat
        seat.enter(SeatState.RESTARTING)
        limit = self._generation_of(seat).handover_timeout(seat)
        pause = Pause({seat: limit}, self._calls.dispatcher, self._timers)
        try:
            await pause.until_idle(evict)
            self._dismiss_unfit(replica)
        finally:
            pause.lift()
        await every(worker.exited for worker in unfit)

    async def _step_aside(self, replica: Replica, unfit: list[Worker]) -> None:
        """The successor may have failed for want of a port or of memory that these workers hold.

        They may finish their calls, however long that takes. So the wait for their exit has a
        limit, after which restarts go on as after a crash, and callers are refused if those fail.
        """
        seat = replica.seat
        self._dismiss_unfit(replica)
        if not seat.serving:
            seat.enter(SeatState.RESTARTING)
        self._calls.dispatcher.workers_changed(seat)
        limit = self._generation_of(seat).handover_timeout(seat) + self._replacement(seat).budget
        await self._timers.within(limit, every(worker.exited for worker in unfit))

    def _dismiss_unfit(self, replica: Replica) -> None:
        for worker in replica.workers_in(WorkerState.UNFIT):
            self._workers.dismiss(worker, *self._replacement(replica.seat))

    def _replacement(self, seat: Seat) -> Dismissal:
        return Dismissal(CleanupReason.REPLACED, self._generation_of(seat).config.drain_budget)

    def _generation_of(self, seat: Seat) -> Generation:
        """Whose settings its next worker gets: the live one's, or else the newest that serves."""
        routing = self._routing
        return next(it for it in (*routing.settled, *routing.generations[::-1]) if it.keeps(seat))
