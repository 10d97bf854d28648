"""Captures a child's stdout and stderr, line by line."""

from __future__ import annotations

import asyncio
import os
from collections import deque
from collections.abc import Callable

_LONGEST_LINE = 16 * 1024
_MOST_LINES = 100  # More than this in one read is a flood, and is passed on in one piece.


class Output:
    """Give `writer` to the child, then call `handed_over`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, on_line: Callable[[str], None]) -> None:
        self._loop = loop
        self.on_line = on_line
        self.on_end: Callable[[], None] = lambda: None
        self._reader, self.writer = os.pipe()
        self._unfinished = b""
        self._latest: deque[str] = deque(maxlen=30)
        os.set_blocking(self._reader, False)
        loop.add_reader(self._reader, self._read)

    def handed_over(self) -> None:
        if self.writer >= 0:
            os.close(self.writer)
            self.writer = -1

    def last_words(self) -> str:
        return "\n".join(self._latest)[-4000:]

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
        if len(self._unfinished) > _LONGEST_LINE:
            lines.append(self._unfinished)
            self._unfinished = b""
        for line in [b"\n".join(lines)] if len(lines) > _MOST_LINES else lines:
            self._emit(line)
        return True

    def _emit(self, line: bytes) -> None:
        text = line.rstrip(b"\r").decode(errors="backslashreplace")
        self._latest.append(text)
        self.on_line(text)

    def _end(self) -> None:
        if self._reader >= 0:
            self._loop.remove_reader(self._reader)
            os.close(self._reader)
            self._reader = -1
            if self._unfinished:
                self._emit(self._unfinished)
            self.on_end()
