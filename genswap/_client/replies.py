"""Results that only clients make."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from ..protocol.errors import GenswapError


class HookOutcome(Struct, frozen=True):
    """How one plugin's hook ended in an `emit`."""

    ok: bool
    value: Any
    error: GenswapError | None


class LogEvent(dict[str, Any]):
    """A line of the supervisor's log. Its fields are both keys and attributes."""

    event: str
    level: str
    timestamp: str
    plugin: str | None
    generation: str | None

    def __getattr__(self, name: str) -> Any:
        if name in self or name in ("plugin", "generation"):
            return self.get(name)
        raise AttributeError(name)
