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

from ...protocol.messages import Load

_MAY_BE_REFUSED = re.compile(
    r"(?i)permission denied|EACCES|cannot be run|CalledProcessError|(open|readonly) database"
)
# These are looked for in the error, and in the file, the function and the line that raised it.
_RUNS = re.compile(r"_execute_child|posix_spawn|\bos\.exec|_execvpe|uvloop\S*/process")
_WITHOUT_PATH = {
    r"multiprocessing/(synchronize|shared_memory|heap)": (
        'For locks and memory that processes share, add "/dev/shm" to `write` in {}.'
    ),
    r"load_verify_locations|load_cert_chain": "Add the certificate's file to `read` in {}.",
    r"\bbind\b": "No sandbox lets a plugin listen on a port. Its table is {}.",
    r"\.connect\(|\.connect_ex\(|\.sendto\(|Connect call": "Add that port to `connect` in {}.",
}


def remedy_for_refusal(errors: Iterable[BaseException], said: str, load: Load) -> str | None:
    """`errors` are an error and its causes, and `said` is their text."""
    for error in errors:
        if remedy := _remedy(error, load):
            return remedy
    return guess(load) if _MAY_BE_REFUSED.search(said) else None


def guess(load: Load) -> str:
    keys = "`read`, `write`, `run`, `connect` or `env`"
    return f"If the sandbox is the cause, {keys} lifts it, in {load.sandbox}."


def _remedy(error: BaseException, load: Load) -> str | None:
    place = load.sandbox
    if isinstance(error, socket.gaierror):
        return f"The sandbox allows name look-ups only if `connect` has a port, in {place}."
    if isinstance(error, ModuleNotFoundError):
        for hidden in filter(_is_hidden, sys.path):
            remedy = f"If the module is there, add that to `read` in {place}."
            return f"The sandbox hides {hidden!r}. {remedy}"
    if not isinstance(error, PermissionError):
        return None
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    raiser = "".join(f"{each.filename} {each.name} {each.line} {error}" for each in frames)
    named = error.filename2 or error.filename
    path = os.fsdecode(named) if isinstance(named, str | bytes | os.PathLike) else None
    if _RUNS.search(raiser):
        program = repr(path) if path else "that program"
        return f"Add {program}, or the interpreter that it names, to `run` in {place}."
    if path is not None and "multiprocessing/" not in raiser:
        return _for_path(os.path.abspath(path), load)
    if error.errno == errno.EPERM:
        return (
            "A sandbox has no key for listening, for sockets other than TCP, or for signals to "
            f"other processes. Name look-ups come with `connect` in {place}."
        )
    found = (remedy for sign, remedy in _WITHOUT_PATH.items() if re.search(sign, raiser))
    return next((remedy.format(place) for remedy in found), None)


def _for_path(path: str, load: Load) -> str:
    state, folder = os.path.dirname(os.path.dirname(load.data_dir)), os.path.dirname(path)
    own = "A confined plugin can write in `ctx.data_dir`, and in its temporary folder."
    if path.startswith("/proc/"):
        return "No sandbox lets a plugin read another process's memory or environment."
    if path.startswith(f"{state}/") and not path.startswith(f"{state}/data/"):
        return f"No sandbox opens the state folder, or lets a plugin write in its copy. {own}"
    if _is_hidden(path):
        return (
            f"The sandbox hides {path!r}. Add it or its folder to `read`, or to `write`, in "
            f"{load.sandbox}. If it is there but the file is new, deploy with --force."
        )
    if state.startswith(f"{folder}/"):
        return f"{own} No `write` may hold the state folder, as {folder!r} does."
    return f"{own} For {folder!r}, add it to `write` in {load.sandbox}."


def _is_hidden(path: str) -> bool:
    """Landlock has no say in `os.access`, so only a try can tell."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False
