"""What control ops return. Attribute names are the wire's field names."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from msgspec import Struct


class Tool(Struct, frozen=True):
    """A tool of the live generation, with JSON Schemas for its arguments and its result.

    `title` and `annotations` are MCP's. If `has_after_call`, a hook may change the result to
    something that `output_schema` does not describe.
    """

    name: str
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None
    title: str | None = None
    annotations: dict[str, Any] = {}
    has_after_call: bool = False


class Receipt(Struct, frozen=True):
    """What a deploy, promotion or rollback did or, after a dry run, would do.

    If `canary` is not None, `generation` is only the candidate, and that is its share.
    """

    generation: str
    previous: str | None
    changed: bool
    started: list[str]
    kept: list[str]
    removed: list[str]
    added: list[str]
    breaking: list[str]
    swap_ms: float
    warnings: list[str] = []
    canary: float | None = None


class HistoryEntry(Struct, frozen=True):
    """One time that a generation went live. `kind` is `deploy` or `rollback`."""

    generation: str
    previous: str | None
    kind: str
    source: str
    at: datetime
    live: bool
    available: bool


class SandboxStatus(Struct, frozen=True):
    """What confines a plugin: its `table`, the kernel's Landlock ABI, and what that leaves open."""

    table: dict[str, Any]
    from_overlay: bool
    landlock_abi: int
    not_enforced: list[str]


class PluginStatus(Struct, frozen=True):
    """One plugin. `state` is `starting`, `ready`, `restarting`, `backoff` or `stopping`.

    `pids` has the workers that serve, of the `replicas` that it should have, and `pid` is the
    first. `memory` is that of the largest, and `cpu_percent` is their sum.
    """

    state: str
    pid: int | None
    revision: str
    restarts: int
    in_flight: int
    queued: int
    builtin: bool
    memory: int | None = None
    cpu_percent: float | None = None
    pids: list[int] = []
    replicas: int = 1
    sandbox: SandboxStatus | None = None


class Draining(Struct, frozen=True):
    """An older generation that is finishing its calls."""

    generation: str
    in_flight: int
    holds: int = 0


class CandidateStatus(Struct, frozen=True):
    """The generation that is on trial. `calls` counts those that have ended, `failures` too."""

    generation: str
    share: float
    calls: int
    failures: int


class Warm(Struct, frozen=True):
    """An older generation whose workers are kept for a rollback."""

    generation: str
    seconds_left: float


class LastDeploy(Struct, frozen=True):
    """The latest deploy that was tried. `error` has the wire's error fields."""

    ok: bool
    generation: str | None
    at: datetime
    error: dict[str, Any] | None = None


class Retrying(Struct, frozen=True):
    """A call that waits `delay` seconds before `attempt`, because of `reason`."""

    id: str
    name: str
    attempt: int
    delay: float
    reason: str


class Breakpoint(Struct, frozen=True):
    """Where a plugin waits for `genswap debug`. `call_id` is None outside a call."""

    id: str
    plugin: str
    call_id: str | None
    place: str


class Status(Struct, frozen=True):
    """The supervisor at one moment. `generation` is None until it serves."""

    generation: str | None
    pid: int
    plugins: dict[str, PluginStatus]
    draining: list[Draining]
    last_deploy: LastDeploy | None
    undeployed: str | None
    source: str | None
    retrying: list[Retrying]
    jobs: int
    sessions: int
    candidate: CandidateStatus | None = None
    warm: list[Warm] = []
    holds: int = 0
    streams: int = 0
    breakpoints: list[Breakpoint] = []


class Finding(Struct, frozen=True):
    """The result of one of `genswap doctor`'s checks."""

    check: str
    ok: bool
    message: str
    remedy: str | None = None


class Ask(Struct, frozen=True):
    """A question that waits for the user's answer."""

    ask_id: str
    question: Any


class CallInfo(Struct, frozen=True):
    """Where a call or job stands. `reason` says why it ended, or why it is retrying."""

    id: str
    name: str
    state: str
    reason: str | None
    attempt: int
    parent: str | None = None
    ask: Ask | None = None
    session: str | None = None
    key: str | None = None
    created_at: datetime | None = None
    error: dict[str, Any] | None = None


class CallEvent(Struct, frozen=True, omit_defaults=True):
    """Something that happened to a call. `kind` says which other fields are set.

    `progress`: value. `retry`: attempt, delay, reason, message. `ask`: question, ask_id.
    `done`: state, reason, and the result as value.

    On any kind, `missed` is the number of events that were dropped just before this one.
    """

    kind: str
    value: Any = None
    attempt: int | None = None
    delay: float | None = None
    reason: str | None = None
    message: str | None = None
    question: Any = None
    ask_id: str | None = None
    state: str | None = None
    missed: int | None = None
