"""Where calls go: a generation has a seat for each plugin, and a worker fills the seat.

A seat is one revision of one plugin. It outlasts its workers, which crash and are replaced, and
it belongs to every generation that contains its revision.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING

from ...protocol.bundle.config import Config
from ...protocol.bundle.reader import PluginSpec
from ...protocol.errors import (
    NotFoundError,
    PluginBundleStaleError,
    SupervisorUnavailableError,
    did_you_mean,
    near_matches,
)
from ...protocol.messages import HIDDEN, Handler
from ...protocol.outcomes import Reason
from ..tasks.promises import Promise
from .backlog import Backlog
from .ports import Copy

if TYPE_CHECKING:
    from .call import Attempt, Call

MOST_COROUTINES = 1024  # Running at once in one worker.

Target = tuple[str, Handler]  # A plugin's name and one of its hooks.


class Phase(StrEnum):
    STAGING = "staging"
    LIVE = "live"
    DRAINING = "draining"
    RETIRED = "retired"
    REJECTED = "rejected"


_NEXT_PHASES = {
    Phase.STAGING: {Phase.LIVE, Phase.REJECTED},
    Phase.LIVE: {Phase.DRAINING},
    Phase.DRAINING: {Phase.RETIRED},
}


class SeatState(StrEnum):
    STARTING = "starting"
    READY = "ready"
    RESTARTING = "restarting"
    BACKOFF = "backoff"
    CLOSED = "stopping"


class Worker:
    def __init__(self, seat: Seat, generation: Generation) -> None:
        self.seat = seat
        self.generation = generation.id  # The one it was started for.
        self.pid: int | None = None
        self.loaded: Promise[None] = Promise()
        self.ready: Promise[None] = Promise()
        self.exited: Promise[int] = Promise()
        self.unfit: Promise[str] = Promise()  # Kept, with the cause, to have it replaced.
        self.start_time_left = generation.config.start_timeout
        self.setting_up = False
        self.dismissed = False
        self.has_cleanups = True
        self.cleaning_up = False
        self.cut_off = False
        self.handlers: list[Handler] = []
        self.ready_at = 0.0
        self.attempts: dict[int, Attempt] = {}
        self.active = 0  # The attempts that have not been told to stop.
        self.on_idle: Promise[None] | None = None
        self.busy = [0, 0]  # Slots taken by plain functions and by coroutines.
        self.suspect: Attempt | None = None  # See `backlog.lane_of`.
        self.runs_sent = 0
        self.admitted: set[int] = set()

    def has_room(self, coroutine: bool) -> bool:
        slots = self.seat.slots
        # With one thread, a plain function holds up the event loop too.
        return self.busy[coroutine] < slots[coroutine] and not (slots[0] == 1 and self.busy[0])

    def idle(self) -> Promise[None]:
        """Kept once the supervisor holds every reply that anybody waits for."""
        promise = self.on_idle or Promise()
        if self.active:
            self.on_idle = promise
        else:
            promise.keep(None)
        return promise


class Seat:
    def __init__(self, spec: PluginSpec, copy: Copy, builtin: bool = False) -> None:
        self.spec = spec
        self.name = spec.name
        self.copy = copy
        self.builtin = builtin
        self.python: str | None = None
        self.state = SeatState.STARTING
        self.worker: Worker | None = None  # The one that takes calls.
        self.vacancy: object = None  # Identifies the restart that is under way.
        self.generations: list[Generation] = []
        self.tools: dict[str, Handler] = {}
        self.hooks: list[Handler] = []
        self.slots = (spec.config.threads, MOST_COROUTINES)
        self.backlog = Backlog()
        self.holds = 0  # While there is one, only nested calls and hooks get through,
        self.passing: Callable[[], set[Call] | None] = lambda: None  # or only those of these.
        self.served = ("", b"")  # The ID and settings that its cleanups see.
        self.is_rejected = False
        self.restarts = 0
        self.quick_deaths = 0


class Generation:
    _stamps = itertools.count(1)

    def __init__(self, copy: Copy, source: str) -> None:
        self.copy = copy
        self.id = copy.bundle.generation
        self.config: Config = copy.bundle.config
        self.source = source  # The path that was deployed, with its links unresolved.
        self.phase = Phase.STAGING
        self.seats: dict[str, Seat] = {}
        self.hooks: dict[str, list[Target]] = {}
        self.calls: dict[Call, None] = {}  # The top-level ones, in order of arrival.
        self.emptied: Promise[None] = Promise()  # Once it drains.
        self.settings = b""
        self.stamp = 0

    def enter(self, phase: Phase) -> None:
        assert phase in _NEXT_PHASES[self.phase], (self.phase, phase)
        self.phase = phase

    def set_settings(self, settings: bytes) -> None:
        """Workers know a generation by its stamp, so new settings take a new one."""
        self.settings, self.stamp = settings, next(self._stamps)

    def seat(self, seat: Seat) -> None:
        self.seats[seat.name] = seat
        seat.generations.append(self)

    def index_hooks(self) -> None:
        def rank(seat: Seat) -> tuple[int, int, str]:
            order = seat.spec.config.order
            return (0 if not seat.builtin else -1 if order < 0 else 1), order, seat.name

        self.hooks = {}
        for seat in sorted((each for each in self.seats.values() if each.hooks), key=rank):
            for handler in seat.hooks:
                self.hooks.setdefault(handler.name, []).append((seat.name, handler))

    def tools(self) -> dict[str, Handler]:
        return {
            f"{name}.{tool}": handler
            for name, seat in sorted(self.seats.items())
            for tool, handler in seat.tools.items()
            if not tool.startswith(HIDDEN)
        }

    def find(self, name: str) -> tuple[Seat, Handler]:
        plugin, _, tool = name.partition(".")
        try:
            seat = self.seats[plugin]
            return seat, seat.tools[tool]
        except KeyError:
            tools = list(self.tools())
            near = [each for each in tools if each.partition(".")[2] == name] or tools
            hint = did_you_mean(name, near) or (f" Try {near[0]!r}." if len(near) == 1 else "")
            raise NotFoundError(
                f"Generation {self.id} has no tool {name!r}.{hint}",
                "`genswap tools` lists the tools.",
                {"matches": near_matches(name, near)},
            ) from None


class Routing:
    """The one place that says which generation is live."""

    def __init__(self, was_live: set[str]) -> None:
        self.live: Generation | None = None
        self.draining: list[Generation] = []
        self.builtins: dict[str, Seat] = {}
        self.stopping: Reason | None = None
        self.was_live = was_live
        self.refusals = 0
        self.worked: dict[str, bool] = {}  # By tool, across swaps: whether its last call succeeded.

    def check_running(self) -> None:
        if self.stopping:
            raise stopping_error()

    def check(self, pinned: str | None) -> None:
        """Refuse a request that names another generation than the live one."""
        deployed = self.live.id if self.live else None
        if pinned is None or pinned == deployed:
            return
        self.refusals += 1
        if pinned in self.was_live:
            remedy = f"Restart the host, or re-pin it to {deployed}."
        else:
            remedy = f"Generation {pinned} was never live here: deploy it with `genswap deploy`."
        raise PluginBundleStaleError(
            f"The request is for generation {pinned}, but {deployed or 'none'} is live.",
            remedy,
            {"loaded": pinned, "deployed": deployed},
        )


def stopping_error() -> SupervisorUnavailableError:
    return SupervisorUnavailableError(
        "The supervisor is stopping.", "Try again once it has been started.", {"sent": False}
    )
