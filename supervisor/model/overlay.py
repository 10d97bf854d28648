"""What differs by machine: the values of `--overlay` and `--env-file`, as one deploy has read them.

They are laid over a plugin's table, and are no part of its revision. They may be secrets, so they
stay in memory, and no message quotes one.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...protocol.bundle.config import merged
from ...protocol.bundle.reader import PluginSpec
from ...protocol.errors import BundleInvalidError, did_you_mean
from .seat import Seat


class Overlay(Struct, frozen=True):
    tables: dict[str, dict[str, Any]] = {}  # By plugin, with the keys of its own table.
    variables: dict[str, str] = {}  # Those of the env file, which are for every plugin.
    path: str = ""
    # A job stores what its gates were started with. This keeps that from giving a secret away.
    salt: bytes = b""

    def over(self, spec: PluginSpec) -> PluginSpec:
        table = self.tables.get(spec.name, {})
        if not (table or self.variables):
            return spec
        own = spec.config
        config = merged(own.config, table.get("config", {}))
        env = self.variables | own.env | table.get("env", {})
        both = replace(own, **table | {"config": config, "env": env})
        if both.exclusive and both.replicas != 1:
            raise BundleInvalidError(
                f"{self.path}: {spec.name} is `exclusive`, so it cannot have `replicas`.",
                "Take `replicas` out of its table in the overlay.",
                {"path": self.path},
            )
        described = msgspec.msgpack.encode(both, order="sorted")
        digest = hashlib.blake2s(described, digest_size=8, key=self.salt).hexdigest()
        return replace(spec, config=both, overlaid=digest)

    def is_in(self, seat: Seat) -> bool:
        """Whether the seat's workers were started under these very values."""
        return self.over(seat.copy.bundle.plugins[seat.name]).overlaid == seat.spec.overlaid

    def warnings(self, plugins: Collection[str], builtins: Collection[Seat]) -> list[str]:
        known = [*plugins, *(seat.name for seat in builtins)]
        return [
            f"{self.path} has a table for {name!r}, and there is no such plugin."
            + did_you_mean(name, known)
            for name in self.tables
            if name not in known
        ] + [
            f"The built-in plugin {seat.name} keeps the values of the overlay and the env file "
            "that it was started with. Restart the supervisor to give it the new ones."
            for seat in builtins
            if not self.is_in(seat)
        ]


NO_OVERLAY = Overlay()
