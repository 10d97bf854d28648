"""Names the key of the sandbox that would have allowed what failed.

The kernel gives only an error number: EACCES for a file, a program or a TCP port, and EPERM for
what no key allows. That, any path in the error, and the line that raised it are all there is.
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
# These three are looked for in the file, the function and the line that raised.
_RUNS = re.compile(r"_execute_child|posix_spawn|\bos\.exec|_execvpe|uvloop\S*/process")
_SHARES_MEMORY = re.compile(r"multiprocessing/(synchronize|shared_memory|heap)")
_CONNECTS = re.compile(r"(?i)connect|\bbind\b|socket|sendto")


def remedy_for_refusal(errors: Iterable[BaseException], said: str, place: str) -> str | None:
    """`errors` are an error and its causes, `said` is their text, and `place` has the table."""
    for error in errors:
        if remedy := _remedy(error):
            return f"{remedy} in {place}."
    return guess(place) if _REFUSED.search(said) else None


def guess(place: str) -> str:
    keys = "`read`, `write`, `run`, `connect` or `env`"
    return f"If the sandbox is the cause, {keys} lifts it, in {place}."


def _remedy(error: BaseException) -> str | None:
    if isinstance(error, socket.gaierror):
        return "The sandbox allows name look-ups only if `connect` has a port, such as [443],"
    if isinstance(error, ModuleNotFoundError):
        places = [each for each in sys.path if _is_hidden(each)]
        if places:
            return f"The sandbox hides {places[0]!r}. If the module is there, add that to `read`"
    if not isinstance(error, PermissionError):
        return None
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    raiser = "".join(f"{each.filename} {each.name} {each.line}" for each in frames)
    named = error.filename2 or error.filename
    path = os.fsdecode(named) if isinstance(named, str | bytes | os.PathLike) else None
    if _SHARES_MEMORY.search(raiser):
        return 'For locks and memory that processes share, add "/dev/shm" to `write`'
    if _RUNS.search(raiser):
        program = repr(path) if path else "that program"
        return f"The sandbox does not let it run {program}. Add it, and any interpreter, to `run`"
    if path is not None:
        return _for_path(os.path.abspath(path))
    if error.errno == errno.EPERM:
        return (
            "A sandbox has no key for listening, for sockets other than TCP, or for signals to "
            "other processes. Name look-ups come with `connect`,"
        )
    if _CONNECTS.search(raiser) or "onnect" in str(error):
        return "The sandbox lets it bind no port. To reach a server, add the port to `connect`"
    return None


def _for_path(path: str) -> str:
    if path.startswith("/proc/"):
        return "A sandbox has no key for another process's memory or environment. The table is"
    if _is_hidden(path):
        return f"The sandbox hides {path!r}. Add it or its folder to `read`, or to `write`,"
    folder = os.path.dirname(path)
    return f"The sandbox lets it write in `ctx.data_dir` and `~`. For {folder!r}, add it to `write`"


def _is_hidden(path: str) -> bool:
    """Landlock has no say in `os.access`, so only a try can tell."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False
