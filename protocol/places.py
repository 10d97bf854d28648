"""Where things are in a state folder, for the supervisor and for those who look for it."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import msgspec

DEFAULT_STATE = ".genswap"
MCP_PREFIX = "mcp-"  # `genswap mcp` keeps its state folders in the default one, under this name.
ENDPOINT = "endpoint"
LOCK = "lock"
WARDEN_LOCK = "warden.lock"
DEBUGGER_PREFIX = "pdb-"  # With a pause's ID, this names its socket, beside the supervisor's own.
LOG = os.path.join("logs", "genswap.log")


def beyond_project() -> str:
    """A confined server may write in the working directory, so its state folder is kept here."""
    import hashlib  # The command's start-up time counts.

    base = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return f"{base}/genswap/{hashlib.sha256(os.getcwdb()).hexdigest()[:16]}"


def owner(state: str) -> int | None:
    """The process that last took this folder, if it still exists. This does not touch the lock."""
    try:
        with open(os.path.join(state, LOCK)) as file:
            pid = int(file.read())
        os.kill(pid, 0)
    except (OSError, ValueError, OverflowError):
        return None
    return pid


def read_log(state: str, count: int) -> list[dict[str, Any]]:
    """The newest `count` records of the log, oldest first."""
    lines: list[bytes] = []
    for name in (LOG, f"{LOG}.1"):
        if len(lines) < count:
            with contextlib.suppress(OSError), open(os.path.join(state, name), "rb") as file:
                lines = file.readlines() + lines
    records = []
    for line in lines[max(0, len(lines) - count) :]:
        with contextlib.suppress(ValueError, msgspec.DecodeError):  # Torn by a kill or a full disk.
            records.append(msgspec.json.decode(line, type=dict[str, Any]))
    return records
