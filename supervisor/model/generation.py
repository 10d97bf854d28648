"""A generation, and the leases that keep it from retiring."""

from __future__ import annotations

import itertools
from fnmatch import fnmatchcase

from msgspec import Struct

from ...protocol.errors import NotFoundError, did_you_mean, near_matches
from ...protocol.messages import HIDDEN, Handler
from ..tasks.promises import Promise
from .launch import Copy
from .seat import Seat
from .states import GENERATION, Phase

Target = tuple[str, Handler]  # A plugin's name and one of its hooks.


def applies(hook: Handler, tool: str) -> bool:
    return hook.tools is None or fnmatchcase(tool, hook.tools)


class Generation:
    """One copy of a bundle, with a seat for each of its plugins and for each built-in one."""

    _stamps = itertools.count(1)

    def __init__(self, copy: Copy, source: str) -> None:
        self.copy = copy
        self.id = copy.bundle.generation
        self.config = copy.bundle.config
        self.source = source  # The path that was deployed, with its links unresolved.
        self.phase = Phase.PREPARING
        self.seats: dict[str, Seat] = {}
        self.hooks: dict[str, list[Target]] = {}  # By name, in the order in which they run.
        self.handed_over: dict[str, Seat] = {}  # Its exclusive seats that newer ones have replaced.
        self.settings = b""
        self.stamp = 0
        self.leases: dict[Lease, None] = {}  # In order of arrival.
        self.drained: Promise[None] = Promise()  # Kept when it is draining and has no lease.
        self.is_on_trial = False  # It is a candidate, or was one and has been discarded.

    def enter(self, phase: Phase) -> None:
        self.phase = GENERATION.move(self.phase, phase)
        if phase in (Phase.CANDIDATE, Phase.LIVE):
            self.is_on_trial = phase is Phase.CANDIDATE
        if phase is Phase.DRAINING and not self.leases:
            self.drained.keep(None)

    def keeps(self, seat: Seat) -> bool:
        """Whether the seat must stay open for this generation's sake."""
        is_ours = self.seats.get(seat.name) is seat
        return is_ours and (self.phase is not Phase.WARM or seat.may_stay_warm)

    def lease(self, holder: object) -> Lease:
        """A lease on this very generation. For a user's request, `Routing.lease` chooses one."""
        lease = Lease(self, holder)
        self.leases[lease] = None
        return lease

    def set_settings(self, settings: bytes) -> None:
        """Workers know a generation by its stamp, so new settings take a new one."""
        self.settings, self.stamp = settings, next(self._stamps)

    def handover_timeout(self, seat: Seat) -> float:
        return seat.spec.config.handover_timeout or self.config.handover_timeout

    def index_hooks(self) -> None:
        def rank(seat: Seat) -> tuple[int, int, str]:
            # A built-in plugin's hooks come after the bundle's, or before with a negative order.
            order = seat.spec.config.order
            return (0 if not seat.builtin else -1 if order < 0 else 1), order, seat.name

        self.hooks = {}
        for seat in sorted((each for each in self.seats.values() if each.hooks), key=rank):
            for handler in seat.hooks:
                self.hooks.setdefault(handler.name, []).append((seat.name, handler))

    def hooks_around(self, hook: str, tool: str) -> list[Target]:
        """The `before_call` or `after_call` hooks that apply to a tool."""
        return [target for target in self.hooks.get(hook, ()) if applies(target[1], tool)]

    def tools(self) -> dict[str, Handler]:
        return {
            f"{name}.{tool}": handler
            for name, seat in sorted((self.seats | self.handed_over).items())
            for tool, handler in seat.tools.items()
            if not tool.startswith(HIDDEN)
        }

    def has_tool(self, name: str) -> bool:
        plugin, _, tool = name.partition(".")
        return plugin in self.seats and tool in self.seats[plugin].tools

    def find(self, name: str) -> tuple[Seat, Handler]:
        """The seat and the handler of a tool such as `greeter.greet`."""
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


class Lease(Struct, eq=False):
    """The right to go on using a generation after another has gone live, up to `retire_after`."""

    generation: Generation
    holder: object  # A top-level call holds one for itself, its hooks and its nested calls.

    def release(self) -> None:
        generation = self.generation
        del generation.leases[self]
        if not generation.leases and generation.phase is Phase.DRAINING:
            generation.drained.keep(None)
