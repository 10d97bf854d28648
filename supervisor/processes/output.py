"""Captures a child's stdout and stderr, line by line."""

from __future__ import annotations

import asyncio
import itertools
import os
from collections.abc import Callable

import msgspec

from ...protocol.processes.signs import RECORD_MARK, LogRecord
from ...protocol.text import excerpt
from ..model.events import Events
from ..system.secrets import Secrets

_LONGEST_LINE = 16 * 1024
_LONGEST_RECORD = 1024 * 1024
_MOST_REMEMBERED = 32 * 1024
_MARK = RECORD_MARK.encode()
_decode_record = msgspec.json.Decoder(LogRecord).decode
_MOST_LINES = 100  # More than this in one read is a flood, and is passed on in one piece.


class Output:
    """Give `writer` to the child, then call `handed_over`."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        secrets: Secrets,
        on_line: Callable[[str], None] = lambda line: None,
    ) -> None:
        self._loop = loop
        self._hide = secrets.hide
        self.on_line = on_line
        self.on_record: Callable[[LogRecord], None] = lambda record: on_line(record.message)
        self.on_end: Callable[[], None] = lambda: None
        self._reader, self.writer = os.pipe()
        self._unfinished = b""
        self._latest = bytearray()
        os.set_blocking(self._reader, False)
        loop.add_reader(self._reader, self._read)

    def log_to(self, events: Events, **origin: object) -> None:
        def on_record(record: LogRecord) -> None:
            fields = {"fields": {"traceback": record.traceback}} if record.traceback else {}
            said = {"logger": record.logger, "message": record.message}
            events.note(record.level, "plugin_log", **origin, **said, **fields)

        self.on_line = lambda line: events.note("info", "output", **origin, text=line)
        self.on_record = on_record

    def handed_over(self) -> None:
        if self.writer >= 0:
            os.close(self.writer)
            self.writer = -1

    def last_words(self) -> str:
        return excerpt(self._latest.decode(errors="backslashreplace"))

    def close(self) -> None:
        """Pass on what is left. A stray that still holds the pipe cannot keep us here."""
        self.handed_over()
        self.on_end = lambda: None
        for _ in range(16):
            if self._reader < 0 or not self._read():
                break
        self._end()

    def _read(self) -> bool:
        try:
            data = os.read(self._reader, 64 * 1024)
        except BlockingIOError:
            return False
        if not data:
            self._end()
            return False
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        longest = _LONGEST_RECORD if _MARK in self._unfinished else _LONGEST_LINE
        if len(self._unfinished) > longest:
            lines.append(self._unfinished)
            self._unfinished = b""
        for is_record, group in itertools.groupby(lines, lambda line: _MARK in line):
            run = list(group)
            for line in [b"\n".join(run)] if len(run) > _MOST_LINES and not is_record else run:
                self._emit(line)
        return True

    def _emit(self, line: bytes) -> None:
        before, mark, rest = line.partition(_MARK)
        try:
            record = _decode_record(rest) if mark else None
        except (msgspec.DecodeError, UnicodeDecodeError):  # Another writer has cut into it.
            record, before = None, line
        if before or record is None:
            said = self._hide(before.rstrip(b"\r").decode(errors="backslashreplace"))
            self._remember(said.encode())
            self.on_line(said)
        if record is not None:
            texts = record.logger, record.message, record.traceback
            record = LogRecord(record.level, *map(self._hide, texts))
            self._remember(f"{record.message}\n{record.traceback}".rstrip().encode())
            self.on_record(record)

    def _remember(self, line: bytes) -> None:
        self._latest += line + b"\n"
        del self._latest[:-_MOST_REMEMBERED]

    def _end(self) -> None:
        if self._reader >= 0:
            self._loop.remove_reader(self._reader)
            os.close(self._reader)
            self._reader = -1
            if self._unfinished:
                self._emit(self._unfinished)
            self.on_end()
