"""Starts the process of a `command`.

`python FILE` and `python -m MODULE` need no new interpreter. This worker already runs under that
one, with the program's leading libraries imported by its template, so it forks and runs the file.
"""

from __future__ import annotations

import faulthandler
import os
import random
import runpy
import signal
import subprocess
import sys
import traceback
import types
import warnings
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from ...protocol.bundle.config import PythonCommand, python_command
from ..ending import wind_up
from ..libraries.preloading import Libraries
from .imports import ForkImports, LeadingImports, home_of


class Process(NamedTuple):
    stdout: int
    stdin: int
    wait: Callable[[], int]
    pid: int
    imports: Callable[[], list[str]]  # So far, for the template to learn.


def start(command: list[str], libraries: Libraries, warm: bool) -> Process:
    their_stdin, stdin = os.pipe()
    stdout, their_stdout = os.pipe()
    try:
        program = python_command(command) if warm else None
        imports = LeadingImports(program).imports if program else None
        if program is not None and imports is not None and _may_fork(program, libraries):
            # What the template has yet to learn, the fork imports for itself.
            lazy, state = ForkImports(program), random.getstate()
            with warnings.catch_warnings(action="ignore"):  # Our own threads hold no lock.
                pid = os.fork()
            if pid == 0:
                random.setstate(state)  # A fork reseeds it, but a library may have seeded it.
                _run(program, their_stdin, their_stdout, lazy)
            return Process(stdout, stdin, lambda: _wait(pid), pid, lambda: imports + lazy.names())
        popen = subprocess.Popen(command, stdin=their_stdin, stdout=their_stdout)
        return Process(stdout, stdin, popen.wait, popen.pid, list)
    finally:
        os.close(their_stdin)
        os.close(their_stdout)


def _may_fork(program: PythonCommand, libraries: Libraries) -> bool:
    """Whether the libraries would be, in a fork, as a new interpreter would have loaded them."""
    return libraries.survives_fork and not libraries.watcher.missed_in(home_of(program))


def _wait(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _run(program: PythonCommand, stdin: int, stdout: int, lazy: ForkImports) -> NoReturn:
    code: object = 1
    home = home_of(program)
    try:
        os.dup2(stdin, 0)
        os.dup2(stdout, 1)
        faulthandler.disable()
        faulthandler.unregister(signal.SIGUSR2)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
        sys.meta_path[:] = [
            each for each in sys.meta_path if not type(each).__module__.startswith("genswap")
        ]
        sys.path.insert(0, home)
        sys.argv = [program.target, *program.arguments]
        lazy.begin()
        if program.is_module:
            runpy.run_module(program.target, run_name="__main__", alter_sys=True)
        else:
            _run_file(os.path.abspath(program.target))
        code = 0
    except SystemExit as exit:
        code = exit.code or 0
    except BaseException as error:
        report = traceback.TracebackException.from_exception(error)
        ours = (__file__, "<frozen runpy>")
        report.stack[:] = [frame for frame in report.stack if frame.filename not in ours]
        sys.stderr.write("".join(report.format()))
    finally:
        if not isinstance(code, int):
            print(code, file=sys.stderr)
        wind_up(home)
        os._exit(code if isinstance(code, int) else 1)


def _run_file(path: str) -> None:
    """Unlike `runpy`, Python makes `__file__` absolute and leaves `sys.argv[0]` as it was typed."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = path
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(module))
