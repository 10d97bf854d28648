"""A seat, and the workers that fill it.

A seat is one revision of one plugin. It belongs to every generation that contains that revision,
and it outlasts its workers, which crash and are replaced.
"""

from __future__ import annotations

from typing import NamedTuple

from ...protocol.bundle.reader import PluginSpec
from ...protocol.messages import Handler, SlowImport
from ..tasks.promises import Promise, every, kept
from ..tasks.scopes import Scope
from ..tasks.timers import Timer
from .launch import Copy, Launch
from .states import SEAT, WORKER, SeatState, WorkerState

MOST_COROUTINES = 1024  # So many may run at once in one worker.
_TAKING_CALLS = (WorkerState.SERVING, WorkerState.UNFIT)


class Served(NamedTuple):
    """The last generation that a seat has served, which is the one that its cleanups see."""

    generation: str
    settings: bytes


class Seat:
    """`seats/reconciler.py` makes the actual `workers` match the number that is `wanted`."""

    def __init__(
        self, spec: PluginSpec, copy: Copy, launch: Launch, builtin: bool, scope: Scope
    ) -> None:
        self.spec = spec
        self.name = spec.name
        self.copy = copy
        self.launch = launch
        self.builtin = builtin
        self.scope = scope  # It ends once the seat is closed and its last worker has exited.
        # Each worker has so many slots for plain functions, and so many for coroutines.
        self.slots = (spec.config.threads, MOST_COROUTINES)

        self.state = SeatState.STARTING
        self.wanted = 0
        self.workers: list[Worker] = []  # All that have not exited, oldest first.
        self.serving: list[Worker] = []  # Those of them that take calls.
        self.tools: dict[str, Handler] = {}
        self.hooks: list[Handler] = []
        self.is_rejected = False  # It was closed because its deploy failed.
        self.served = Served("", b"")

        self.pending_restart: Scope | None = None  # The waits that come before the next start.
        self.restarts = 0
        self.quick_deaths = 0  # Deaths and failed restarts in a row, which set the backoff.
        self.start_failed = False  # Whether the latest try to start a worker has failed.
        self.reopened: Promise[None] | None = None  # See `Reconciler.reopen`.

    def enter(self, state: SeatState) -> None:
        self.state = SEAT.move(self.state, state)

    def workers_in(self, *states: WorkerState) -> list[Worker]:
        return [worker for worker in self.workers if worker.state in states]

    def worker_with_room(self, coroutine: bool) -> Worker | None:
        """A worker that could start a coroutine, or else a plain function, right now."""
        slots = self.slots
        for worker in self.serving:
            busy = worker.busy
            # With one thread, a plain function holds up the event loop too.
            if busy[coroutine] < slots[coroutine] and not (slots[0] == 1 and busy[0]):
                return worker
        return None

    def emptied(self) -> Promise[None]:
        """Kept once the workers that it has now have all exited."""
        return every(worker.exited for worker in self.workers)


class Worker:
    """One process of a seat, from its launch to its exit."""

    def __init__(self, seat: Seat, generation: str, start_timeout: float) -> None:
        self.seat = seat
        self.generation = generation  # The ID of the one that it was started for.
        self.state = WorkerState.IMPORTING
        self.pid: int | None = None

        # The first two fail with `DEPLOY_FAILED` if the worker does not get that far.
        self.loaded: Promise[None] = Promise()
        self.ready: Promise[None] = Promise()
        self.exited: Promise[int] = Promise()
        self.unfit: Promise[str] = Promise()  # Keep this, with the cause, to have it replaced.

        self.start_timeout = self.start_time_left = start_timeout
        self.start_timer: Timer | None = None
        self.launched_at = self.ready_at = 0.0
        self.handlers: list[Handler] = []
        self.slow_import: SlowImport | None = None
        self.has_cleanups = True

        # The rest is the dispatcher's account of what it has given to this worker.
        self.active = 0  # The number of attempts that have not been told to stop.
        self.busy = [0, 0]  # The slots that are taken, as in `Seat.slots`.
        self.suspect: int | None = None  # The attempt, if any, from the backlog's suspect lane.
        self.runs_sent = 0
        self.admitted: set[int] = set()  # The stamps that it has been told of.
        self.on_idle: Promise[None] | None = None

    def enter(self, state: WorkerState) -> None:
        self.state = WORKER.move(self.state, state)
        self.seat.serving = self.seat.workers_in(*_TAKING_CALLS)

    def idle(self) -> Promise[None]:
        """Kept once the supervisor holds every reply of this worker's that anybody waits for."""
        if not self.active:
            return kept(None)
        self.on_idle = self.on_idle or Promise()
        return self.on_idle
