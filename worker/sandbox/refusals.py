"""Names the key of the sandbox that would have allowed what failed.

The kernel gives only an error number. It is EACCES for a file or a TCP port, and EPERM for what no
key allows, so that and any path in the error are what there is to go by.
"""

from __future__ import annotations

import errno
import os
import re
import socket
import sys
import traceback
from collections.abc import Iterable

_REFUSED = re.compile(r"(?i)permission denied|EACCES|unable to open database|cannot be run")
_STARTS_PROGRAMS = ("_execute_child", "_posix_spawn", "_execvpe")


def remedy_for_refusal(errors: Iterable[BaseException], said: str, place: str) -> str | None:
    """`errors` are an error and its causes, `said` is their text, and `place` has the table."""
    for error in errors:
        if remedy := _remedy(error):
            return f"{remedy} in {place}."
    if _REFUSED.search(said):
        keys = "`read`, `write`, `run` or `connect`"
        return f"If the sandbox is the cause, {keys} lifts it, in {place}."
    return None


def _remedy(error: BaseException) -> str | None:
    if isinstance(error, socket.gaierror):
        return "The sandbox allows name look-ups only if `connect` has a port, such as [443],"
    if isinstance(error, ModuleNotFoundError):
        places = [each for each in sys.path if os.path.exists(each) and not _can_read(each)]
        if places:
            return f"The sandbox hides {places[0]!r}. If the module is there, add that to `read`"
    if not isinstance(error, PermissionError):
        return None
    if isinstance(error.filename, str | bytes | os.PathLike):
        return _for_path(error, os.path.abspath(os.fsdecode(error.filename2 or error.filename)))
    if error.errno == errno.EPERM:
        return (
            "A sandbox has no key for listening, for sockets other than TCP, or for signals to "
            "other processes. Name look-ups come with `connect`,"
        )
    if error.errno == errno.EACCES:
        return "The sandbox lets it bind no port. To reach a server, add the port to `connect`"
    return None


def _for_path(error: PermissionError, path: str) -> str:
    functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    if functions and functions[-1] in _STARTS_PROGRAMS:
        program = os.fsdecode(error.filename)
        return (
            f"The sandbox does not let it run {program!r}. Add that, and any interpreter, to `run`"
        )
    if path.startswith("/proc/"):
        return "A sandbox has no key for another process's memory or environment. The table is"
    if os.path.exists(path) and not _can_read(path):
        return f"The sandbox hides {path!r}. Add it or its folder to `read`, or to `write`,"
    folder = os.path.dirname(path)
    return f"The sandbox lets it write in `ctx.data_dir` and `~`. For {folder!r}, add it to `write`"


def _can_read(path: str) -> bool:
    """Landlock has no say in `os.access`."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
