"""Starts the process of a `command`.

`python FILE` and `python -m MODULE` need no new interpreter, and the supervisor has turned
`uv run` and a console script into one of those. This worker already runs under that interpreter,
with the program's libraries imported by its template, so it forks and runs the program.
"""

from __future__ import annotations

import builtins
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
from importlib.machinery import SourceFileLoader
from typing import NamedTuple, NoReturn

from msgspec.structs import replace

from ...protocol.bundle.config import PythonCommand, python_command
from ...protocol.messages import Load
from ..children import nothing_borrowed
from ..ending import wind_up
from ..libraries.preloading import Libraries
from .following import ForkFollower, Lesson
from .imports import OURS, ServerCode

StartOver = Callable[[str], NoReturn]


class Process(NamedTuple):
    stdout: int
    stdin: int
    wait: Callable[[], int]
    pid: int
    lesson: Callable[[], Lesson]  # For the template to learn, once the server is up.


def start(command: list[str], load: Load, libraries: Libraries, start_over: StartOver) -> Process:
    their_stdin, stdin = os.pipe()
    stdout, their_stdout = os.pipe()
    try:
        if load.working_directory is not None:
            os.chdir(load.working_directory)  # It may have been replaced since the template began.
        program = python_command(command) if load.may_fork else None
        if program is not None and libraries.survives_fork:
            code = ServerCode(program)
            imports = code.plan(load.folder)
            if imports is not None and not libraries.watcher.missed_in(code.home):
                follower = ForkFollower(replace(load, imports=imports, helpers=[]), libraries, code)
                if (pid := _fork()) == 0:
                    _become(command, program, code, follower, their_stdin, their_stdout)
                return Process(
                    stdout, stdin, lambda: _wait(pid, follower, start_over), pid, follower.finish
                )
        popen = subprocess.Popen(command, stdin=their_stdin, stdout=their_stdout)
        as_before = Lesson(tuple(each.step for each in libraries.ahead))
        return Process(stdout, stdin, popen.wait, popen.pid, lambda: as_before)
    finally:
        os.close(their_stdin)
        os.close(their_stdout)


def _fork() -> int:
    state = random.getstate()
    with warnings.catch_warnings(action="ignore"):  # Our own threads hold no lock.
        pid = os.fork()
    random.setstate(state)  # A fork reseeds it, but a library may have seeded it.
    return pid


def _wait(pid: int, follower: ForkFollower, start_over: StartOver) -> int:
    while os.WIFSTOPPED(status := os.waitpid(pid, os.WUNTRACED)[1]):
        if cause := follower.refusal():
            start_over(cause)
    return os.waitstatus_to_exitcode(status)


def _become(
    command: list[str],
    program: PythonCommand,
    code: ServerCode,
    follower: ForkFollower,
    stdin: int,
    stdout: int,
) -> NoReturn:
    status: object = 1
    with nothing_borrowed():
        try:
            os.dup2(stdin, 0)
            os.dup2(stdout, 1)
            faulthandler.disable()
            faulthandler.unregister(signal.SIGUSR2)
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            was = sys.stdin
            now = open(0, encoding=was.encoding, errors=was.errors, closefd=False)  # noqa: SIM115
            sys.stdin = sys.__stdin__ = now  # type: ignore[misc]
            sys.meta_path[:] = [
                each for each in sys.meta_path if not type(each).__module__.startswith("genswap")
            ]
            sys.path[:], sys.orig_argv = code.path, command
            sys.argv = ["-m" if program.is_module else program.target, *program.arguments]
            _run(program, code.script, follower)
            status = 0
        except SystemExit as exit:
            status = exit.code or 0
        except BaseException as error:
            report = traceback.TracebackException.from_exception(error)
            ours = (*OURS, "<frozen runpy>", "<frozen importlib.")
            report.stack[:] = [it for it in report.stack if not it.filename.startswith(ours)]
            sys.stderr.write("".join(report.format()))
        finally:
            if not isinstance(status, int):
                print(status, file=sys.stderr)
            wind_up(code.owns)
            os._exit(status if isinstance(status, int) else 1)


def _run(program: PythonCommand, script: str | None, follower: ForkFollower) -> None:
    """As Python does: `runpy`'s public functions give other values to `sys.argv` and `__file__`."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    if "__mp_main__" in sys.modules:  # multiprocessing has given it a second name.
        sys.modules["__mp_main__"] = module
    names = vars(module)
    names["__builtins__"] = builtins
    if script is not None:
        loader = SourceFileLoader("__main__", script)
        names.update(__file__=script, __cached__=None, __loader__=loader)
    with follower.follow():
        if script is None:
            runpy._run_module_as_main(program.target)  # type: ignore[attr-defined]
        else:
            with open(script, "rb") as file:
                compiled = compile(file.read(), script, "exec", dont_inherit=True)
            exec(compiled, names)
