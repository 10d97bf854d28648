"""Turns whatever a plugin raises into text and errors that can be sent."""

from __future__ import annotations

import os
import traceback

from ..protocol import values
from ..protocol.errors import PluginError, TooLargeError, ToolError
from ..protocol.messages import Load, StartFailed
from ..protocol.system import shortages
from ..protocol.system.threads import can_start_threads
from ..protocol.text import sendable
from .remedies import causes, remedy_for

_OURS = os.path.dirname(__file__)
_MOST_DATA = 256 * 1024  # The supervisor decodes an error on its loop, unlike a result.
_LONGEST_KIND = 200


def describe(value: object) -> str:
    """`str(value)` in a form that can be sent, even if the plugin's `__str__` raises."""
    try:
        return sendable(str(value))
    except BaseException:
        return f"<{type(value).__name__} whose __str__ fails>"


def summary(error: BaseException) -> str:
    said = getattr(error, "message", error) if isinstance(error, ToolError) else error
    text = sendable(describe(said), 2000)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."


class Failures:
    """Reports errors with the user's own paths in place of the generation's copy."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._folder = load.folder

    def relocate(self, text: str) -> str:
        return sendable(text.replace(self._folder, self._load.source))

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

    def remedy(self, error: BaseException, phase: str) -> str | None:
        said = "\n".join(map(summary, causes(error)))
        return remedy_for(error, self._load, phase, said)

    def of_start(self, phase: str, error: BaseException) -> StartFailed:
        message = self.relocate(summary(error)).removesuffix(".") + self.place(error)
        shortage = _shortage_behind(error)
        remedy = shortage.remedy if shortage else self.remedy(error, phase)
        # The machine gets the blame for this one alone. A plugin may use up the others by itself.
        if shortage is shortages.PROCESSES:
            phase, message = "start", f"{shortage.cause} ({message})"
        return StartFailed(phase, message, self.traceback(error), remedy)

    def plugin_error(self, error: BaseException, message: str) -> PluginError:
        return PluginError(
            self.relocate(sentence(message)),
            self.remedy(error, "call"),
            details={
                "plugin": self._load.plugin,
                "type": sendable(type(error).__name__),
                "traceback": self.traceback(error),
            },
        )

    def tool_error(self, error: ToolError) -> PluginError:
        """The error as its caller is to get it. Raises if it has a part that cannot be sent."""
        kind, data = values.unpack(values.pack(error.kind)), values.pack(error.data)
        if not isinstance(kind, str) or len(kind) > _LONGEST_KIND:
            raise TypeError(f"kind must be a string of up to {_LONGEST_KIND} characters")
        if len(data) > _MOST_DATA:
            raise TooLargeError(f"Its data takes {len(data):,} bytes, and the limit is 256 KiB.")
        details = {"plugin": self._load.plugin, "type": "ToolError", "traceback": ""}
        details |= {"kind": kind, "data": values.unpack(data)}
        return PluginError(describe(error.message), describe(error.remedy), details)


def _shortage_behind(error: BaseException) -> shortages.Shortage | None:
    said = summary(error)
    shortage = shortages.shortage_in(said)
    # A held lock gives the same error as a fork that is refused, so only a try can tell.
    if shortage is shortages.PROCESSES and "new thread" not in said and can_start_threads():
        return None
    return shortage


def _is_theirs(filename: str) -> bool:
    return not filename.startswith((_OURS, "<frozen importlib"))
