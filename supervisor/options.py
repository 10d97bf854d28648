"""How a supervisor is to run: what `genswap run` and `Supervisor` pass to it."""

from __future__ import annotations

from msgspec import Struct


class Options(Struct):
    state: str
    bundle: str | None = None
    builtins: str | None = None
    overlay: str | None = None
    env_file: str | None = None
    host: list[str] = []
    watch: bool = False
    ignore: list[str] = []
    listen: str | None = None
    keys: str | None = None
    http: str | None = None
    # A socket to the process that owns us. It gets one line, the start's error or null, and we
    # stop when it closes or sends a reason.
    owner_fd: int | None = None
