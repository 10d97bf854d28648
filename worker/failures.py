"""Turns whatever a plugin raises into text and errors that can be sent."""

from __future__ import annotations

import os
import traceback

from ..protocol.errors import PluginError
from ..protocol.text import sendable

_OURS = os.path.dirname(__file__)


def describe(value: object) -> str:
    try:
        return sendable(str(value))
    except BaseException:
        return f"<{type(value).__name__} whose __str__ fails>"


def summary(error: BaseException) -> str:
    text = sendable(describe(error), 2000)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."


class Failures:
    """Reports errors with the user's own paths in place of the generation's copy."""

    def __init__(self, plugin: str, folder: str, source: str) -> None:
        self._plugin = plugin
        self._folder = folder
        self._source = source

    def relocate(self, text: str) -> str:
        return sendable(text.replace(self._folder, self._source))

    def traceback(self, error: BaseException) -> str:
        try:
            report = traceback.TracebackException.from_exception(error)
            report.stack[:] = [frame for frame in report.stack if _is_theirs(frame.filename)]
            return self.relocate("".join(report.format()))
        except BaseException:
            return summary(error)

    def place(self, error: BaseException) -> str:
        """` (FILE, line N)` for the last frame in the bundle, or nothing."""
        frames = traceback.walk_tb(error.__traceback__)
        places = [(frame.f_code.co_filename, line) for frame, line in frames]
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            places.append((error.filename, error.lineno))
        for path, line in reversed(places):
            if path.startswith(self._folder):
                return f" ({self.relocate(path)}, line {line})"
        return ""

    def plugin_error(self, error: BaseException, message: str) -> PluginError:
        return PluginError(
            self.relocate(sentence(message)),
            details={
                "plugin": self._plugin,
                "type": sendable(type(error).__name__),
                "traceback": self.traceback(error),
            },
        )


def _is_theirs(filename: str) -> bool:
    return not filename.startswith((_OURS, "<frozen importlib"))
