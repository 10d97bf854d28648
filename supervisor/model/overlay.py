"""What differs by machine: the values of `--overlay` and `--env-file`, as one deploy has read them.

They are laid over a plugin's table, and are no part of its revision. They may be secrets, so they
stay in memory, and no message quotes one.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...protocol.bundle.config import Sandbox, merged
from ...protocol.bundle.reader import PluginSpec
from ...protocol.errors import BundleInvalidError, did_you_mean
from ...protocol.text import sendable
from .seat import Seat

EVERY_PLUGIN = "*"  # This table's sandbox is for each plugin that the overlay gives no other.


class OverlayError(BundleInvalidError):
    """The overlay or the env file is at fault, and not the generation."""


def malformed(path: str, line: int, problem: str) -> OverlayError:
    message = sendable(f"{path}, line {line}: {problem}")
    return OverlayError(message, "Correct that file and try again.", {"path": path, "line": line})


class Overlay(Struct, frozen=True):
    tables: dict[str, dict[str, Any]] = {}  # By plugin, with the keys of its own table.
    variables: dict[str, str] = {}  # Those of the env file, which are for every plugin.
    path: str = ""
    line_of: Callable[[tuple[str, ...]], int] = lambda keys: 0  # The line in it of a path of keys.
    # A job stores what its gates were started with. This keeps that from giving a secret away.
    salt: bytes = b""

    def over(self, spec: PluginSpec) -> PluginSpec:
        """Raises if the two do not go together."""
        table = self.tables.get(EVERY_PLUGIN, {}) | self.tables.get(spec.name, {})
        if not (table or self.variables):
            return spec
        own = spec.config
        config = merged(own.config, table.get("config", {}))
        sandbox: Sandbox | None = table.get("sandbox", own.sandbox)
        variables = self.variables if sandbox is None else sandbox.passed_on(self.variables)
        env = variables | own.env | table.get("env", {})
        both = replace(own, **table | {"config": config, "env": env})
        if both.exclusive and both.replicas != 1:
            line = self.line_of(("plugins", spec.name, "replicas"))
            problem = f"{spec.name} is `exclusive`, so it cannot have `replicas`."
            raise malformed(self.path, line, problem)
        described = msgspec.msgpack.encode(both, order="sorted")
        digest = hashlib.blake2s(described, digest_size=8, key=self.salt).hexdigest()
        sandbox_from = sendable(self.path) if "sandbox" in table else ""
        return replace(spec, config=both, overlaid=digest, sandbox_from=sandbox_from)

    @property
    def sandboxes(self) -> list[Sandbox]:
        return [table["sandbox"] for table in self.tables.values() if "sandbox" in table]

    def is_in(self, seat: Seat) -> bool:
        """Whether the seat's workers were started under these very values."""
        return self.over(seat.copy.bundle.plugins[seat.name]).overlaid == seat.spec.overlaid

    def warnings(self, plugins: Mapping[str, PluginSpec], builtins: Collection[Seat]) -> list[str]:
        if self is NO_OVERLAY:
            return []
        known = [*plugins, *(seat.name for seat in builtins)]
        absent = [
            f"{self.path} has a table for {name!r}, and there is no such plugin."
            + did_you_mean(name, known)
            for name in self.tables
            if name not in (*known, EVERY_PLUGIN)
        ]
        overruled = [
            f"{name} gets {variable!r} from `env` in genswap.toml, and not from the env file. "
            "Take it out there, or set it in an overlay."
            for name, spec in plugins.items()
            for variable, value in spec.config.env.items()
            if self.variables.get(variable, value) != value
            and variable not in self.tables.get(name, {}).get("env", ())
        ]
        outdated = [
            f"The built-in plugin {seat.name} keeps the values of the overlay and the env file "
            "that it was started with. Restart the supervisor to give it the new ones."
            for seat in builtins
            if not self.is_in(seat)
        ]
        return absent + overruled + outdated


NO_OVERLAY = Overlay()
