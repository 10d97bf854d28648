"""A seat, and the workers that fill it.

A seat is one revision of one plugin. It belongs to every generation that contains that revision,
and it has one place for a worker, or several: its replicas. Each replica outlasts its workers,
which crash and are replaced.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ...protocol.bundle.config import WRAPPED, replica_count
from ...protocol.bundle.reader import PluginSpec
from ...protocol.messages import Handler, SlowImport
from ...protocol.results import Breakpoint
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
    """`seats/reconciler.py` keeps a worker in each replica for as long as it `wants_workers`."""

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
        self.replicas = [Replica(self, index) for index in range(replica_count(spec.config))]
        self.has_replicas = len(self.replicas) > 1
        self.wants_workers = False  # Not before its deploy, during a handover, or once closed.
        self.workers: list[Worker] = []  # All that have not exited, oldest first.
        self.serving: list[Worker] = []  # Those of them that take calls, by replica.
        self.tools: dict[str, Handler] = {}
        self.hooks: list[Handler] = []
        self.periodic: dict[str, Handler] = {}  # Its `every` functions, by name.
        self.was_live = False
        self.is_superseded = False  # A forced deploy came after it, so no other may take it up.
        self.is_rejected = False  # It was closed before it was ever live.
        self.served = Served("", b"")

        self.restarts = 0
        self.reopened: Promise[None] | None = None  # See `Reconciler.reopen`.
        self._homes: dict[str, Replica] = {}  # By session.

    def enter(self, state: SeatState) -> None:
        self.state = SEAT.move(self.state, state)

    def by_load(self, home: Replica | None = None) -> list[Worker]:
        """The workers that a call with this `home` may go to, the least busy first."""
        return sorted((home or self).serving, key=Worker.load)

    def home_of(self, session: str | None) -> Replica | None:
        """The replica for a session's calls, or None if any will do. See `Call.home_key`.

        A session leaves its home only while that has no worker and another replica has one.
        """
        if session is None or not self.has_replicas:
            return None
        home = self._homes.get(session)
        if home is None or (self.serving and not home.serving):
            self.forget_session(session)
            home = min(self.replicas, key=lambda each: (not each.serving, each.sessions))
            self._homes[session] = home
            home.sessions += 1
        return home

    def forget_session(self, session: str) -> None:
        if (home := self._homes.pop(session, None)) is not None:
            home.sessions -= 1

    @property
    def is_whole(self) -> bool:
        return all(replica.serving for replica in self.replicas)

    @property
    def is_wrapped(self) -> bool:
        """A wrapped command runs in place, so an old process may have read files of any age."""
        return WRAPPED in self.spec.config.config

    @property
    def may_come_back(self) -> bool:
        """Whether a deploy may take it from a generation that is not live."""
        return self.is_whole and not (self.is_wrapped or self.is_superseded)

    @property
    def may_stay_warm(self) -> bool:
        return not (self.spec.config.exclusive or self.is_wrapped)

    @property
    def quick_deaths(self) -> int:
        """The fewest of any replica, since one that stays up is enough to serve."""
        return min(replica.quick_deaths for replica in self.replicas)

    def emptied(self) -> Promise[None]:
        """Kept once the workers that it has now have all exited."""
        return every(worker.exited for worker in self.workers)


class Replica:
    """One place for a worker. It has a second for as long as an old one takes to leave."""

    def __init__(self, seat: Seat, index: int) -> None:
        self.seat = seat
        self.index = index
        self.workers: list[Worker] = []  # These two are its part of the seat's.
        self.serving: list[Worker] = []
        self.sessions = 0  # The number whose home it is.

        self.pending_restart: Scope | None = None  # The waits that come before the next start.
        self.is_backing_off = False
        self.quick_deaths = 0  # Deaths and failed restarts in a row, which set the backoff.
        self.start_failed = False  # Whether the latest try to start a worker has failed.

    def workers_in(self, *states: WorkerState) -> list[Worker]:
        return [worker for worker in self.workers if worker.state in states]


class Worker:
    """One process of a seat, from its launch to its exit."""

    def __init__(self, replica: Replica, generation: str, start_timeout: float) -> None:
        self.replica = replica
        self.seat = replica.seat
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
        self.breakpoints: dict[str, Breakpoint] = {}  # Where its threads are paused, by ID.
        self.storing = 0  # The size of its spawns and checkpoints that are not yet on disk.

        # The rest is the dispatcher's account of what it has given to this worker.
        self.active = 0  # The number of attempts that have not been told to stop.
        self.busy = [0, 0]  # The slots that are taken, as in `Seat.slots`.
        self.suspect: int | None = None  # The attempt, if any, from the backlog's suspect lane.
        # The generators that wait for a slot, by attempt, each with the function that wakes it.
        self.resuming: dict[int, Callable[[], None]] = {}
        # The generators that have an item at a gate, by attempt, and whether each is a coroutine.
        self.at_gates: dict[int, bool] = {}
        self.runs_sent = 0
        self.latest_attempt = 0
        self.admitted: set[int] = set()  # The stamps that it has been told of.
        self.on_idle: Promise[None] | None = None

    def enter(self, state: WorkerState) -> None:
        self.state = WORKER.move(self.state, state)
        self.replica.serving = self.replica.workers_in(*_TAKING_CALLS)
        self.seat.serving = [each for replica in self.seat.replicas for each in replica.serving]

    def origin(self) -> dict[str, object]:
        """The fields that say in the log whose line it is."""
        origin: dict[str, object] = {"plugin": self.seat.name, "generation": self.generation}
        return origin | {"replica": self.replica.index} if self.seat.has_replicas else origin

    def has_room(self, coroutine: bool) -> bool:
        """Whether it could start a coroutine, or else a plain function, right now."""
        busy, slots = self.busy, self.seat.slots
        # With one thread, a plain function holds up the event loop too.
        return busy[coroutine] < slots[coroutine] and not (slots[0] == 1 and busy[0])

    def is_spoken_for(self, coroutine: bool) -> bool:
        """Whether each free slot of this kind is kept for a generator that waits for its gate."""
        kept = sum(each == coroutine for each in self.at_gates.values())
        return self.busy[coroutine] + kept >= self.seat.slots[coroutine]

    def forget_generator(self, attempt: int) -> None:
        self.resuming.pop(attempt, None)
        self.at_gates.pop(attempt, None)

    def load(self) -> tuple[int, int, int]:
        """What it has to do. Handlers that only wait count less, and equals take turns."""
        return sum(self.busy), self.active, self.latest_attempt

    def idle(self) -> Promise[None]:
        """Kept once the supervisor holds every reply of this worker's that anybody waits for."""
        if not self.active:
            return kept(None)
        self.on_idle = self.on_idle or Promise()
        return self.on_idle
