"""`ctx.log`."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any

from ..protocol import messages
from ..protocol.text import sendable
from .failures import describe

# A whole record is capped here, since the supervisor holds many of them at a time.
_MOST_CHARACTERS = 100_000
_PER_FIELD = 100  # What each field counts for at least, which bounds their number too.


class Logger:
    """Takes `%` arguments as `logging` does, and keyword fields as structlog does."""

    def __init__(
        self, send: Callable[[messages.Log], None], generation: str, call_id: str | None
    ) -> None:
        self._send = send
        self._origin = {"generation": generation, "call_id": call_id}

    def debug(self, message: object, /, *args: object, **fields: object) -> None:
        self._write("debug", message, args, fields)

    def info(self, message: object, /, *args: object, **fields: object) -> None:
        self._write("info", message, args, fields)

    def warning(self, message: object, /, *args: object, **fields: object) -> None:
        self._write("warning", message, args, fields)

    def error(self, message: object, /, *args: object, **fields: object) -> None:
        self._write("error", message, args, fields)

    def critical(self, message: object, /, *args: object, **fields: object) -> None:
        self._write("critical", message, args, fields)

    def exception(self, message: object, /, *args: object, **fields: object) -> None:
        """An error, with the traceback of the exception that is being handled."""
        self._write("error", message, args, {**fields, "exc_info": True})

    def _write(
        self, level: str, message: object, args: tuple[object, ...], fields: dict[str, object]
    ) -> None:
        if given := fields.pop("exc_info", None):
            error = given if isinstance(given, BaseException) else sys.exception()
            fields.pop("traceback", None)
            # The traceback goes first, so that it is never cut.
            fields = {"traceback": "".join(traceback.format_exception(error)), **fields}
        text = describe(message)
        try:
            text = text % args if args else text
        except (TypeError, ValueError):
            text = " ".join([text, *map(describe, args)])
        # A plugin's words are nested, so that they cannot pose as the supervisor's own events.
        record: dict[str, Any] = {"message": sendable(text), **self._origin}
        if fields:
            kept = record["fields"] = _capped(fields, _MOST_CHARACTERS - len(record["message"]))
            if len(kept) < len(fields):
                record["cut"] = f"{len(fields) - len(kept):,} more fields were cut"
        self._send(messages.Log(level, "plugin_log", record))


def _capped(fields: dict[str, object], room: int) -> dict[str, object]:
    kept = {}
    for key, value in fields.items():
        name, simple = sendable(key), _simple(value)
        room -= max(_PER_FIELD, len(name) + len(str(simple)))
        if room < 0:
            break
        kept[name] = simple
    return kept


def _simple(value: object) -> object:
    exact = type(value) in (type(None), bool, float) or (type(value) is int and abs(value) < 2**63)
    return value if exact else describe(value)
