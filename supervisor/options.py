"""How a supervisor is to run: what `genswap run` and `Supervisor` pass to it."""

from __future__ import annotations

from msgspec import Struct

from ..protocol.processes.births import Measuring


class Options(Struct):
    state: str
    bundle: str | None = None
    builtins: str | None = None
    overlay: str | None = None
    env_file: str | None = None
    host: list[str] = []
    watch: bool = False
    debug: bool = False
    measuring: Measuring | None = None  # Only the fixture `serve_bundle` gives this.
    ignore: list[str] = []
    listen: str | None = None
    keys: str | None = None
    http: str | None = None
    # A socket to the process that owns us. It gets one line, the start's error or null, and we
    # stop when it closes or sends a reason.
    owner_fd: int | None = None
