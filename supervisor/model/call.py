"""The records of the call machine.

A call is a tool call, a transform, an emit or one hook's part in those. Calls form trees: hooks
and nested calls are children, and share their root's generation. An attempt is one run of a
call's handler in one worker, and may outlast its call if the handler ignores a stop.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from ...protocol.errors import GenswapError
from ...protocol.messages import Handler
from ...protocol.outcomes import Outcome, State
from ...protocol.results import CallEvent
from ...protocol.values import Packed

if TYPE_CHECKING:
    from ..services.job import Job
    from ..tasks.promises import Promise
    from ..tasks.timers import Timer
    from .routing import Generation, Seat, Target, Worker

RunHook = Callable[["Target", Packed], "Promise[Outcome]"]
Plan = Callable[["Generation", "Call", RunHook], Awaitable[Outcome]]


class Call:
    # These defaults sit on the class, so that a plain call pays only for what it uses.
    parent: Call | None = None
    session: str | None = None
    pinned: str | None = None
    began = 0.0
    deadline = math.inf  # For the whole call, waiting included.
    plan: Plan | None = None  # What a transform or an emit does in place of a handler.
    target: Target | None = None  # A hook's part.
    job: Job | None = None
    on_event: Callable[[CallEvent], None] | None = None  # Without it, an ask is declined.
    skips_hooks = False
    is_own = False  # The supervisor made it, so no user stands behind it.

    state = State.QUEUED
    generation: Generation | None = None
    seat: Seat | None = None
    handler: Handler | None = None
    attempt: Attempt | None = None
    attempts = 0
    retries = 0
    crashes = 0
    last_error: GenswapError | None = None
    retry: CallEvent | None = None  # The latest.
    expiry: Timer | None = None
    backoff: Timer | None = None
    ending = False  # Nothing more runs, though the outcome may not be stored yet.
    outcome: Outcome | None = None

    children: dict[Call, None] | None = None
    asks: tuple[OpenAsk, ...] = ()
    gated: tuple[str, Packed] | None = None  # The policy that passed it, and the new arguments.
    hooks_called_out = False
    checkpoint: bytes | None = None
    memo: dict[str, tuple[bytes, str]] | None = None  # Position: (request's digest, answer).
    path = ""  # The position of this call among its callers' requests.
    position = ("run", 0)
    has_run = False  # Its handler has returned a result.
    unwinding = 0  # Handlers below it that were told to stop, and still run.
    awaits_unwinding = False
    has_spawned = False

    def __init__(
        self, id: str, name: str, payload: Packed, on_end: Callable[[Call], None] | None
    ) -> None:
        self.id = id
        self.name = name
        self.payload = payload
        self.on_end = on_end

    @property
    def root(self) -> Call:
        call = self
        while call.parent is not None:
            call = call.parent
        return call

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


class Attempt:
    position = 0  # Among the runs sent to its worker; 0 until it is sent.
    halted = False
    holds_up: Sequence[Call] = ()  # Once halted: the callers whose next attempt waits for it.
    has_slot = True
    deadline = math.inf
    heard_at = 0.0
    paused_at: float | None = None
    timer: Timer | None = None
    requests: dict[int, Callable[[], object]] | None = None  # How to withdraw each.

    def __init__(self, id: int, call: Call, worker: Worker, handler: Handler) -> None:
        self.id = id
        self.call = call
        self.worker = worker
        self.handler = handler


class OpenAsk:
    """`resume` is None once the attempt that asked is gone; a job then waits without one."""

    def __init__(self, id: str, question: bytes, position: str) -> None:
        self.id = id
        self.question = question
        self.position = position
        self.resume: Callable[[bytes | None], None] | None = None
        self.answered = False
