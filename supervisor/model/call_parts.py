"""The parts of a call that last from one attempt to the next.

Anybody may read a part, but only its own methods change it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable

from msgspec import Struct

from ...protocol.errors import GenswapError
from ...protocol.results import CallEvent
from ...protocol.values import Packed


class Origin(Struct, frozen=True, gc=False):
    """Who has asked for the call. Each field is a packed map, which only a worker reads."""

    meta: bytes | None = None
    trace: bytes | None = None

    @property
    def size(self) -> int:
        return len(self.meta or b"") + len(self.trace or b"")

    def below(self, trace: bytes | None) -> Origin:
        """That of a call which a handler makes. It has its own span, but cannot change `meta`."""
        return self if trace is None else Origin(self.meta, trace)


ANONYMOUS = Origin()


class Retries(Struct):
    """How often the call's attempts have been lost, and why the last one was."""

    used: int = 0
    crashes: int = 0
    last_error: GenswapError | None = None
    latest: CallEvent | None = None  # What the caller was told of the last retry.

    def note_crash(self) -> None:
        self.crashes += 1

    def use_one(self, error: GenswapError, event: CallEvent) -> None:
        self.used += 1
        self.last_error, self.latest = error, event


class OpenAsk(Struct, eq=False):
    id: str
    question: bytes
    position: str  # See `Grants`.
    # This lets the handler that asked go on. If that attempt is gone, it is None.
    resume: Callable[[bytes | None], None] | None = None
    is_answered: bool = False


class Asks(Struct):
    """The questions of a top-level call and of those below it. The user is shown the first."""

    open: tuple[OpenAsk, ...] = ()

    def add(self, ask: OpenAsk) -> None:
        self.open += (ask,)

    def remove(self, ask: OpenAsk) -> None:
        self.open = tuple(each for each in self.open if each is not ask)

    def clear(self) -> None:
        self.open = ()

    def outlive_attempt(self) -> None:
        """Keep the question that the user has been shown, for a job's next attempt to find."""
        self.open = self.open[:1]
        for ask in self.open:
            ask.resume = None


class Gates(Struct):
    """How far the call has come through its `before_call` and `after_call` hooks."""

    policy: str | None = None  # What it passed under, as `calls/gates.py` describes it.
    args: Packed | None = None  # The arguments as the `before_call` hooks left them.
    called_out: bool = False  # One of its hooks has called another plugin.
    has_run: bool = False  # The tool has returned, and its result is with the `after_call` hooks.

    def let_in(self, policy: str, args: Packed) -> None:
        self.policy, self.args = policy, args

    def turn_back(self) -> None:
        self.policy = self.args = None

    def note_call_out(self) -> None:
        self.called_out = True

    def note_run(self) -> None:
        self.has_run = True

    def forget_run(self) -> None:
        self.has_run = False


class Grants(Struct, gc=False):
    """What earlier attempts were given, so that a later one neither asks nor spawns again.

    Each request of a handler has a position, which counts from the last checkpoint. A later attempt
    gets the same answer only if it makes an equal request at the same position.
    """

    path: str = ""  # The position of this call itself among its callers' requests.
    stage: str = "run"  # While its `before_call` hooks run, this is "gate".
    count: int = 0
    # By position, the digest of a request and its answer. A top-level call keeps these for all
    # the calls below it too.
    given: dict[str, tuple[bytes, str]] = {}
    checkpoint: bytes | None = None
    has_spawned: bool = False

    def begin(self, stage: str) -> None:
        self.stage, self.count = stage, 0

    def next_position(self) -> str:
        """Each call counts its own requests, so a nested one that is retried finds them again."""
        self.count += 1
        return f"{self.path}{self.stage}:{self.count - 1}"

    def recall(self, position: str, request: bytes) -> str | None:
        granted = self.given.get(position)
        return granted[1] if granted and granted[0] == request else None

    def remember(self, position: str, request: bytes, answer: str) -> None:
        self.given[position] = (request, answer)

    def note_spawn(self) -> None:
        self.has_spawned = True

    def save(self, checkpoint: bytes) -> None:
        """Keep a checkpoint. For a top-level call, the positions then count from the start."""
        self.checkpoint = checkpoint
        if not self.path:
            self.begin("run")
            # What a `before_call` hook was granted still holds.
            self.given = {at: each for at, each in self.given.items() if not at.startswith("run:")}


def request_digest(name: str, payload: bytes) -> bytes:
    """`name` is the tool for a spawn, and empty for an ask."""
    return hashlib.sha256(name.encode() + b"\0" + payload).digest()
