"""The log: a subscriber that writes events to stderr, and to a file in the state folder.

Each destination has a thread and a bounded queue. A reader that stalls loses lines, which are
counted, and never holds up the supervisor.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from typing import Any

import msgspec

from ...protocol.text import printable, printable_json, sendable
from ..model.events import Note, Report

Record = dict[str, Any]
_MOST_QUEUED = 10_000
_MOST_CHATTER = 4 * 1024 * 1024  # So many characters of what plugins say may be queued.
_MOST_FILE_BYTES = 2 * 1024 * 1024  # The file before it holds as much again.
_GATHER = 0.01  # This delay keeps the writing away from the swap or the call that is being logged.
_BLOCKS = ("traceback", "stack", "output")


def record_of(report: Report) -> Record:
    """An event as the log has it, and as a client that follows the log gets it."""
    level, name, fields = report.describe()
    record: Record = {"event": name, "level": level, "timestamp": _timestamp(report.at)}
    for key, value in fields.items():
        if value is not None:
            record[key] = sendable(value, 128_000) if type(value) is str else value
    return record


def json_line(record: Record) -> bytes:
    return printable_json(msgspec.json.encode(record)) + b"\n"


def console(colors: bool) -> Callable[[Record], str]:
    """Renders a record for people. Values are quoted, so that none can pose as a line of ours."""
    import structlog  # It would be a quarter of the start of a supervisor that has no terminal.

    render = structlog.dev.ConsoleRenderer(colors=colors, sort_keys=False, repr_native_str=True)

    def line(record: Record) -> str:
        fields = {key: value for key, value in record.items() if value not in (None, "", [])}
        blocks = [str(fields.pop(key)) for key in _BLOCKS if key in fields]
        moment = datetime.fromisoformat(fields["timestamp"]).astimezone()
        text = render(None, "", {**fields, "timestamp": f"{moment:%H:%M:%S}"})
        return text + "".join(printable(f"\n{block.rstrip()}") for block in blocks)

    return line


class Log:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._will_wake = False
        self._file: _Sink | None = None
        if sys.stderr is not None and sys.stderr.isatty():
            render = console(colors="NO_COLOR" not in os.environ)
            self._sinks = [_Sink(lambda record: f"{render(record)}\n".encode(), _write_stderr)]
        else:
            self._sinks = [_Sink(json_line, _write_stderr)]

    def write(self, report: Report) -> None:
        if not report.is_logged:
            return
        chatter = _chatter_size(report)
        for sink in self._sinks:
            sink.add(report, chatter)
        if not self._will_wake:
            self._will_wake = True
            self._loop.call_later(_GATHER, self._wake)

    def also_to(self, path: str) -> None:
        self._file = _Sink(json_line, lambda data: _append(path, data))
        self._sinks.append(self._file)

    def flush_file(self) -> None:
        if self._file is not None:
            self._file.flush(1)

    def close(self) -> None:
        for sink in self._sinks:
            sink.flush(0.1)

    def _wake(self) -> None:
        self._will_wake = False
        for sink in self._sinks:
            sink.wake.set()


class _Sink:
    def __init__(self, render: Callable[[Record], bytes], write: Callable[[bytes], None]) -> None:
        self._render = render
        self._write = write
        self._queue: deque[Report] = deque()  # Their records are made on this sink's thread.
        self._chatter = 0
        self._dropped = 0
        self.wake = threading.Event()
        self._written = threading.Condition()
        self._added_count = self._written_count = 0
        threading.Thread(target=self._serve, name="log", daemon=True).start()

    def add(self, report: Report, size: int) -> None:
        """`size` is that of a plugin's chatter, which must not crowd out our own events."""
        if not self._queue:
            self._chatter = 0
        if (
            len(self._queue) >= (_MOST_QUEUED // 2 if size else _MOST_QUEUED)
            or self._chatter + size > _MOST_CHATTER
        ):
            self._dropped += 1
            return
        self._chatter += size
        self._added_count += 1
        self._queue.append(report)
        if self._chatter > _MOST_CHATTER // 4:
            self.wake.set()

    def flush(self, patience: float) -> None:
        added = self._added_count
        self.wake.set()
        with self._written:
            self._written.wait_for(lambda: self._written_count >= added, patience)

    def _serve(self) -> None:
        while self.wake.wait():
            self.wake.clear()
            records = [record_of(self._queue.popleft()) for _ in range(len(self._queue))]
            count = len(records)
            if self._dropped:
                dropped, self._dropped = self._dropped, 0
                notice = Note("warning", "log_dropped", {"lines": dropped}, at=time.time())
                records.append(record_of(notice))
            with contextlib.suppress(OSError):  # There is nowhere left to report this.
                self._write(b"".join(map(self._render, records)))
            with self._written:
                self._written_count += count
                self._written.notify_all()


def _chatter_size(report: Report) -> int:
    """Roughly its length if a plugin said it, and otherwise 0."""
    if not isinstance(report, Note) or report.name not in ("output", "plugin_log"):
        return 0
    values = (*report.fields.values(), *report.fields.get("fields", {}).values())
    return 1 + sum(len(each) for each in values if type(each) is str)


def _timestamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="microseconds")


def _write_stderr(data: bytes) -> None:
    # Not sys.stderr: a thread that is stuck holding its lock would abort the interpreter's exit.
    while data:
        data = data[os.write(2, data) :]


class _LogFile(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk loses the lines. `logging` would print a traceback into our stderr."""


def _append(path: str, data: bytes) -> None:
    # The file is opened for each batch, so that the log goes on if somebody moves or deletes it.
    file = _LogFile(path, maxBytes=_MOST_FILE_BYTES, backupCount=1, encoding="utf-8")
    file.terminator = ""
    with contextlib.closing(file):
        file.emit(logging.makeLogRecord({"msg": data.decode()}))
