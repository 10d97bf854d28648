"""Lets a record of standard `logging` keep its level and its logger's name in the supervisor's log.

The plugin configures `logging` as a script would, and we add no handler. A record that one of its
handlers would have printed is printed as a marked line instead. So it keeps its place among the
rest of the output, works in a fork, and is not lost in a crash.
"""

from __future__ import annotations

import io
import json
import logging
import os
import sys
from typing import Any

from ..protocol.processes.signs import RECORD_MARK
from ..protocol.text import sendable

_LEVELS = ((50, "critical"), (40, "error"), (30, "warning"), (20, "info"))
_print = logging.StreamHandler.emit


def capture() -> None:
    """Call this in each process whose output the supervisor reads, once that is in place."""
    output = os.fstat(sys.stderr.fileno())

    def emit(handler: logging.StreamHandler[Any], record: logging.LogRecord) -> None:
        stream = handler.stream
        try:
            if type(stream) is io.TextIOWrapper and _leads_to(stream, output):
                stream.write(_marked_line(handler, record))
                stream.flush()
                return
        except Exception:
            pass  # The usual way meets the same error, and reports it as `logging` does.
        _print(handler, record)

    logging.StreamHandler.emit = emit  # type: ignore[method-assign, assignment]


def release() -> None:
    logging.StreamHandler.emit = _print  # type: ignore[method-assign]


def _leads_to(stream: io.TextIOWrapper[Any], output: os.stat_result) -> bool:
    return os.path.samestat(os.fstat(stream.fileno()), output)


def _marked_line(handler: logging.Handler, record: logging.LogRecord) -> str:
    """The JSON is that of a `signs.LogRecord`. It is ASCII, so that any stream can take it."""
    # The formatter always has its say, since it may be there to hide secrets.
    text = handler.format(record).removeprefix(f"{record.levelname}:{record.name}:")
    start = text.find(f"\n{record.exc_text}") if record.exc_text else -1
    message, trace = (text, "") if start < 0 else (text[:start], text[start + 1 :])
    level = next((name for least, name in _LEVELS if record.levelno >= least), "debug")
    said = [level, sendable(str(record.name), 200), sendable(message), sendable(trace)]
    return RECORD_MARK + json.dumps(said) + "\n"
