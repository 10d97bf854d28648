"""Ends a forked process as Python would, without taking its libraries apart.

A normal exit frees every module, which copies each page that the template shares and takes
longer than a swap. Only what the user's own code holds has to be let go.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn


def wind_up(is_own: Callable[[str], bool]) -> None:
    """Join threads, run exit handlers and close files. `is_own` knows the user's own files."""
    with contextlib.suppress(BaseException):
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
    for name, module in list(sys.modules.items()):
        with contextlib.suppress(Exception):
            if is_own(object.__getattribute__(module, "__dict__")["__file__"]):
                names = vars(sys.modules.pop(name))
                # Data goes first, while finalizers can still use modules, classes and functions.
                for key in [k for k, value in names.items() if _is_data(k, value)]:
                    names[key] = None
    gc.collect()
    for each in (*gc.get_objects(), sys.stdout, sys.stderr):
        if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(Exception):
                each.flush()


def exit_work() -> int:
    """Counts the exit handlers and the threads that `wind_up` would wait for."""
    return atexit._ncallbacks() + sum(not each.daemon for each in threading.enumerate())


def end_fork(error: BaseException | None) -> NoReturn:
    """For a plugin's own fork that leaves its handler. It has no worker to go back to."""
    code = error.code if isinstance(error, SystemExit) else 1 if error else 0
    if error is not None and not isinstance(error, SystemExit):
        traceback.print_exception(error)
    os._exit(code if isinstance(code, int) else 1 if code else 0)


def _is_data(name: str, value: object) -> bool:
    return not (name.startswith("__") or callable(value) or type(value) is type(sys))
