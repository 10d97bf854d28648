"""A call, and its attempts.

A call is a tool call, a transform, an emit, one hook's part in those, or a run of an `every`
function. Calls form trees: hooks and nested calls are children, and share their root's generation.
An attempt is one run of a call's handler in one worker, and may outlast its call if the handler
ignores a stop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, Protocol

from msgspec import Struct, field

from ...protocol.messages import Handler
from ...protocol.outcomes import Outcome, Reason
from ...protocol.results import CallEvent
from ...protocol.values import Packed
from ..tasks.promises import Promise
from ..tasks.scopes import Scope
from ..tasks.timers import Timer
from .call_parts import ANONYMOUS, Asks, Gates, Grants, Origin, Retries
from .client_job import ClientJob
from .generation import Generation, Lease, Target
from .items import Items
from .seat import Seat, Worker
from .states import CALL, ENDING, CallState

RunHook = Callable[[Target, Packed], Promise[Outcome]]
# A plan says which hooks run for a call, and what their results add up to.
Plan = Callable[[Generation, "Call", RunHook], Coroutine[Any, Any, Outcome]]


class Durable(Protocol):
    """The steps of a job that are written to the journal."""

    def store_attempt(self, call: Call) -> Promise[bool]:
        """Whether the attempt may start, which it may not if the job has been stopped."""

    def store_pause(self, call: Call, reason: Reason | None, delay: float) -> None:
        """Note that it is between attempts. A `reason` means that it waits for a retry."""

    def store_end(self, outcome: Outcome) -> Promise[bool]: ...


class Call(Struct, eq=False):
    # These say what was asked for, and are given when the call is made.
    id: str
    name: str
    payload: Packed
    on_end: Callable[[Call], None] | None
    on_event: Callable[[CallEvent], None] | None = None  # Without this, an ask is declined.
    session: str | None = None
    pinned: str | None = None
    deadline: float = math.inf  # This is for the whole call, waiting included.
    plan: Plan | None = None  # A transform or an emit follows one in place of a handler.
    hold: str | None = None  # With this it runs in the held generation, or not at all.
    # A stream has these from the start. Any other call gets them if its tool turns out to yield.
    items: Items | None = None
    origin: Origin = ANONYMOUS
    job: Durable | None = None
    parent: Call | None = None
    target: Target | None = None  # The hook or the `every` function to run, in place of a tool.
    on_pause: Callable[[], None] | None = None  # For a client that has a deadline of its own.
    skips_hooks: bool = False
    is_own: bool = False  # The supervisor made it, so no user stands behind it.
    client_job: ClientJob | None = None
    earlier_attempts: int = 0  # Those of a client's job, which other calls have made.

    retries: Retries = field(default_factory=Retries)
    asks: Asks = field(default_factory=Asks)
    gates: Gates = field(default_factory=Gates)
    grants: Grants = field(default_factory=Grants)

    # Only `calls/machine.py` writes these.
    began: float = 0.0
    lease: Lease | None = None
    generation: Generation | None = None
    handler: Handler | None = None
    children: dict[Call, None] | None = None
    plan_scope: Scope | None = None
    delay: Timer | None = None  # It goes on toward its next attempt when this fires.
    outcome: Outcome | None = None

    # Only `calls/clocks.py` writes these.
    expiry: Timer | None = None  # This fires at the `deadline`.
    paused_at: float | None = None  # It, or a call below it, waits at a breakpoint.

    # Only `calls/dispatch.py` writes these.
    seat: Seat | None = None
    attempt: Attempt | None = None
    attempts: int = 0
    unwinding: int = 0  # How many handlers, its own or below it, still run though told to stop.

    # Only `enter` writes these.
    state: CallState = CallState.QUEUED
    is_ending: bool = False  # This stays true once the call has ended.

    def enter(self, state: CallState) -> None:
        if state not in CALL.successors[self.state]:
            raise CALL.refusal(self.state, state)
        self.state = state
        if state is ENDING:
            self.is_ending = True

    @property
    def root(self) -> Call:
        call = self
        while call.parent is not None:
            call = call.parent
        return call

    @property
    def is_periodic(self) -> bool:
        return self.target is not None and self.target[1].every is not None

    @property
    def home_key(self) -> str | None:
        """Calls with one key stay on one replica: a session's, and all runs of `every` functions.

        The key of those runs is the empty string, which no session has as its ID.
        """
        return "" if self.is_periodic else self.session

    @property
    def is_stored(self) -> bool:
        """Whether it is a job of ours or of its client's. Either outlives a crash or a stop."""
        return self.job is not None or self.client_job is not None

    @property
    def outwaits_a_dead_plugin(self) -> bool:
        """Whether it stays queued while its plugin keeps dying, where others are refused.

        A client's job is refused until it has begun, so that another machine can take it.
        """
        root = self.root
        return root.job is not None or (root.client_job is not None and root.attempts > 0)

    @property
    def all_attempts(self) -> int:
        return self.earlier_attempts + self.attempts

    def resume_from(self, checkpoint: bytes) -> None:
        assert self.client_job is not None
        self.retries, self.grants, self.items = self.client_job.restore(checkpoint)

    def send_checkpoint(self) -> None:
        assert self.client_job is not None
        checkpoint = self.client_job.checkpoint(self.retries, self.grants, self.items)
        self.announce(CallEvent("checkpoint", value=checkpoint))

    def lineage(self) -> Iterator[Call]:
        """This call and those above it."""
        call: Call | None = self
        while call is not None:
            yield call
            call = call.parent

    def family(self) -> Iterator[Call]:
        """This call and those below it."""
        yield self
        for child in self.children or ():
            yield from child.family()

    def announce(self, event: CallEvent) -> None:
        listener = self.root.on_event
        if listener is not None:
            listener(event)


class Attempt(Struct, eq=False):
    id: int
    call: Call
    worker: Worker
    handler: Handler
    position: int = 0  # Its place among the runs sent to its worker, or 0 until it is sent.
    has_slot: bool = True
    halted: bool = False  # It has been told to stop, so its reply no longer counts.
    holds_up: Sequence[Call] = ()  # Once it is halted, it counts in the `unwinding` of these.
    deadline: float = math.inf
    heard_at: float = 0.0
    clock_stopped_at: float | None = None  # Time spent waiting for the user is free.
    is_held_back: bool = False  # Its generator waits for its reader or a gate, which is free too.
    is_gated: bool | None = None  # Whether hooks see its items. That is settled by the first.
    on_room: Callable[[bytes], None] | None = None  # How to answer its request for room.
    timer: Timer | None = None
    requests: dict[int, Callable[[], object]] | None = None  # How to withdraw each open one.
    sizes: dict[int, int] | None = None  # In a sandbox, the size of each open request.
    streams: dict[int, Any] | None = None  # What `services/nested.py` keeps for each `ctx.stream`.

    def lend_slot(self) -> None:
        """A handler that is blocked or stuck gives up its slot, unless it has the only thread."""
        if self.worker.seat.slots[self.handler.coroutine] > 1:
            self.free_slot()

    def free_slot(self) -> None:
        if self.has_slot:
            self.has_slot = False
            self.worker.busy[self.handler.coroutine] -= 1

    def reclaim_slot(self) -> None:
        if not self.has_slot:
            self.has_slot = True
            self.worker.busy[self.handler.coroutine] += 1

    def resume(self) -> None:
        """Its generator has waited for a slot, and now gets one."""
        self.reclaim_slot()
        self.worker.resuming.pop(self.id)()
