"""What the supervisor tells whoever cares to listen: the log, the metrics, a client's `events`.

Each kind of event is a class. Subscribers are called at once and none is ever skipped, so
behaviour may depend on an event. It may never depend on a line of the log, which can be dropped.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from msgspec import Struct

from ...protocol.outcomes import Outcome
from .call import Call


class Event(Struct):
    pass


class CallEnded(Event):
    call: Call
    outcome: Outcome


class DeployBegan(Event):
    """A deploy has come to the front of the queue."""


class DeployEnded(Event):
    """A deploy has left the queue, for good or ill, and the next one has not begun."""


class GenerationRetired(Event):
    pass


class Report(Event, kw_only=True):
    """An event that may leave the process. Its fields are those of its record in the log."""

    title: ClassVar[tuple[str, str]]  # Its level, and the name by which the manual knows it.
    is_logged: ClassVar[bool] = True
    at: float = 0  # The wall clock, when it was published.

    def describe(self) -> tuple[str, str, dict[str, Any]]:
        """Its level, its name and its fields."""
        fields = {name: getattr(self, name) for name in self.__struct_fields__ if name != "at"}
        return *self.title, fields


class Note(Report):
    """A line from a plugin or from the doing packages, which is only for people to read."""

    level: str
    name: str
    fields: dict[str, Any]

    def describe(self) -> tuple[str, str, dict[str, Any]]:
        return self.level, self.name, self.fields


class GenerationLive(Report):
    title = "info", "generation_live"
    generation: str
    previous: str | None
    files: list[str]
    started: list[str]
    removed: list[str]
    swap_ms: float


class DeployFailed(Report):
    title = "error", "deploy_failed"
    generation: str | None
    serving: str | None
    code: str
    error: str
    remedy: str
    plugin: str | None
    phase: str | None
    traceback: str | None


class DeployWarning(Report):
    title = "warning", "deploy_warning"
    generation: str | None
    message: str


class RolledBack(Report):
    title = "warning", "rolled_back"
    generation: str
    previous: str | None


class CandidateReady(Report):
    title = "info", "candidate_ready"
    generation: str
    live: str | None
    share: float
    started: list[str]


class CandidateShare(Report):
    title = "info", "candidate_share"
    generation: str
    share: float


class CandidatePromoted(Report):
    title = "info", "candidate_promoted"
    generation: str
    calls: int
    failures: int


class CandidateDiscarded(Report):
    title = "warning", "candidate_discarded"
    generation: str
    reason: str
    calls: int
    failures: int


class CandidateNotResumed(Report):
    """At a start, BUNDLE holds a candidate that was never promoted."""

    title = "warning", "candidate_not_resumed"
    generation: str
    remedy: str


class GenerationHeld(Report):
    title = "info", "generation_held"
    generation: str
    holds: int


class HoldsExpired(Report):
    title = "warning", "holds_expired"
    generation: str
    holds: int
    remedy: str = "End each turn sooner, or raise `retire_after`."


class GenerationWarm(Report):
    title = "info", "generation_warm"
    generation: str
    seconds: float


class ServingLastGood(Report):
    title = "warning", "serving_last_good"
    generation: str
    error: str


class WaitingForDeploy(Report):
    title = "info", "waiting_for_deploy"


class Stopping(Report):
    title = "info", "stopping"
    reason: str
    budget: float


class LibrariesChanged(Report):
    title = "info", "libraries_changed"
    plugin: str
    cause: str


class WorkerCrashed(Report):
    title = "error", "worker_crashed"
    plugin: str
    generation: str
    pid: int | None
    exit_code: int
    output: str
    replica: int


class WorkerBackoff(Report):
    title = "warning", "worker_backoff"
    plugin: str
    generation: str
    delay: float
    replica: int


class WorkerReplaced(Report):
    title = "warning", "worker_replaced"
    plugin: str
    generation: str
    pid: int | None
    reason: str
    replica: int


class WorkerRestarted(Report):
    title = "info", "worker_restarted"
    plugin: str
    generation: str
    pid: int | None
    replica: int


class RestartFailed(Report):
    title = "error", "restart_failed"
    plugin: str
    generation: str
    error: str
    traceback: str | None
    replica: int


class CleanupDied(Report):
    """A worker exited in the middle of its cleanups. One that raises is logged by the worker."""

    title = "error", "cleanup_failed"
    plugin: str
    generation: str
    pid: int | None
    error: str
    output: str


class HookFailed(Report):
    title = "error", "hook_failed"
    plugin: str
    hook: str
    session: str | None
    error: str
    traceback: str | None


class EveryFailed(Report):
    title = "error", "every_failed"
    plugin: str
    function: str
    generation: str | None
    code: str
    error: str
    traceback: str | None


class BreakpointReached(Report):
    title = "warning", "breakpoint"
    plugin: str
    generation: str
    call_id: str | None
    place: str
    remedy: str


class DrainBudgetExceeded(Report):
    title = "warning", "drain_budget_exceeded"
    plugin: str
    generation: str
    budget: float
    cut: list[str]
    stack: str


class CallRetrying(Report):
    title = "warning", "call_retrying"
    plugin: str
    name: str
    call_id: str
    attempt: int
    delay: float
    reason: str
    error: str


class StreamStalled(Report):
    title = "warning", "stream_stalled"
    name: str
    call_id: str
    items: int
    remedy: str = "Its reader should go on reading, or close the stream."


class StreamBroken(Report):
    """A stream has failed after its first item, so its reader has only a part."""

    title = "warning", "stream_broken"
    name: str
    call_id: str
    generation: str | None
    items: int
    code: str
    error: str


class JobsRestored(Report):
    title = "info", "jobs_restored"
    count: int


class JobPoisoned(Report):
    title = "error", "job_poisoned"
    call_id: str
    name: str
    error: str


class McpNotified(Report):
    """A wrapped server has sent a notification, which the MCP front passes on to its client."""

    title = "info", "mcp_notification"
    is_logged = False
    json: bytes


E = TypeVar("E", bound=Event)


class Events:
    def __init__(self, wall: Callable[[], float]) -> None:
        self._wall = wall
        # Each entry is replaced whole, so that a subscriber may leave while it is being called.
        self.subscribers: dict[type, tuple[Callable[[Any], object], ...]] = {}

    def subscribe(self, kind: type[E], subscriber: Callable[[E], object]) -> Callable[[], None]:
        """Have it called for each event of this class, or for each `Report`. Returns the undo."""

        def leave() -> None:
            rest = tuple(each for each in self.subscribers.pop(kind) if each is not subscriber)
            if rest:
                self.subscribers[kind] = rest

        self.subscribers[kind] = (*self.subscribers.get(kind, ()), subscriber)
        return leave

    def publish(self, event: Event) -> None:
        if isinstance(event, Report):
            event.at = self._wall()
            # These come first, so that the log has an event before it has that event's effects.
            for subscriber in self.subscribers.get(Report, ()):
                subscriber(event)
        for subscriber in self.subscribers.get(type(event), ()):
            subscriber(event)

    def note(self, level: str, name: str, /, **fields: object) -> None:
        self.publish(Note(level, name, fields))
