"""The log as an agent reads it: what the server printed, and the deploys and builds between."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from typing import Any

import msgspec

from .._client.asynchronous import AsyncClient
from .._client.steps import control
from ..protocol.text import printable, sendable

USUAL_LINES, MOST_LINES = 100, 1000
_LONGEST_LINE = 1000
_MOST_RECORDS = 2 * MOST_LINES  # Some records are not shown.


async def recent_lines(client: AsyncClient, builds: Iterable[tuple[float, str]], count: int) -> str:
    reply = await client._driver.run(control(client._driver, "logs", {"limit": _MOST_RECORDS}))
    entries = [(at, "build", text) for at, text in builds]
    for record in msgspec.msgpack.decode(reply, type=list[dict[str, Any]]):
        if said := _said_in(record):
            entries.append((datetime.fromisoformat(record["timestamp"]).timestamp(), *said))
    entries.sort(key=lambda entry: entry[0])
    lines = [(at, who, line) for at, who, text in entries for line in text.splitlines()]
    # Each line begins with its speaker, so nothing that a server prints can pose as ours.
    shown = [
        f"{datetime.fromtimestamp(at):%H:%M:%S} [{who}] {printable(sendable(line, _LONGEST_LINE))}"
        for at, who, line in lines[-count:]
    ]
    return "\n".join(shown) or "The log is empty."


def _said_in(record: dict[str, Any]) -> tuple[str, str] | None:
    """Who speaks in a record of the log, and the words."""
    event, plugin = record["event"], record.get("plugin", "")
    if event == "output":
        return plugin, record.get("text", "")
    if event == "plugin_log":
        fields = dict(record.get("fields") or {})
        traceback = fields.pop("traceback", "")
        return plugin, f"{record['level']}: {record.get('message', '')} {fields or ''}\n{traceback}"
    if event == "generation_live":
        return "genswap", f"generation {record['generation']} is live"
    if record["level"] not in ("warning", "error"):
        return None
    keys = ("plugin", "error", "message", "reason", "exit_code")
    details = ", ".join(f"{key}: {record[key]}" for key in keys if key in record)
    return "genswap", f"{event} ({details})\n{record.get('traceback', '')}"
