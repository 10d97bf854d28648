"""What a process shows without its link: in its black box, its output and its exit code."""

from __future__ import annotations

import struct
from typing import Literal

from msgspec import Struct

# A worker's black box is a file that it shares with the supervisor, readable after any death. It
# opens with the count of `Run` messages taken, which is -1 until the plugin has been imported.
# faulthandler appends stacks to it.
RUNS_TAKEN = struct.Struct("q")
# In a process's output, this is followed by a `LogRecord` as one line of JSON.
RECORD_MARK = "\x1egenswap-record "
# A template exits with this when its libraries cannot be forked,
UNFORKABLE = 86
# and with this when they can be forked once, but several forks would share something.
UNSHAREABLE = 85
# `boot.py` exits with this when the interpreter cannot run a worker. Its last line says why.
UNUSABLE = 87


class LogRecord(Struct, array_like=True):
    """A record of standard `logging`."""

    level: Literal["debug", "info", "warning", "error", "critical"]
    logger: str
    message: str
    traceback: str
