"""Starts the process of a `command`.

`python FILE` and `python -m MODULE` need no new interpreter. This worker already runs under that
one, with the program's leading libraries imported by its template, so it forks and runs the file.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib.util
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from ..protocol import source as sources
from ..protocol.config import PythonCommand, python_command
from .ending import wind_up
from .libraries import Libraries, reseed


class Process(NamedTuple):
    stdout: int
    stdin: int
    wait: Callable[[], int]
    pid: int
    imports: list[str]  # For the template to learn.


def start(command: list[str], libraries: Libraries, warm: bool) -> Process:
    their_stdin, stdin = os.pipe()
    stdout, their_stdout = os.pipe()
    try:
        program = python_command(command) if warm else None
        imports = _Leading(program).imports if program else None
        if program is not None and imports is not None:
            libraries.preload(imports)
            if all(
                each.name.startswith(("genswap-", "MainThread")) for each in threading.enumerate()
            ):
                with warnings.catch_warnings(action="ignore"):  # Our own threads hold no lock.
                    pid = os.fork()
                if pid == 0:
                    _run(program, their_stdin, their_stdout)
                return Process(stdout, stdin, lambda: _wait(pid), pid, imports)
        popen = subprocess.Popen(command, stdin=their_stdin, stdout=their_stdout)
        return Process(stdout, stdin, popen.wait, popen.pid, [])
    finally:
        os.close(their_stdin)
        os.close(their_stdout)


def _wait(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _home(program: PythonCommand) -> str:
    """What Python would put first on `sys.path`."""
    return os.getcwd() if program.is_module else os.path.dirname(os.path.realpath(program.target))


def _run(program: PythonCommand, stdin: int, stdout: int) -> NoReturn:
    code: object = 1
    home = _home(program)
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
        reseed()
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


class _Leading:
    """The installed modules that a program imports first. None if it needs a fresh interpreter."""

    def __init__(self, program: PythonCommand) -> None:
        self._home = _home(program)
        self._seen: set[str] = set()
        self._found: list[str] = []
        self.imports: list[str] | None = None
        with contextlib.suppress(OSError, SyntaxError, ImportError, ValueError):
            local = {name.removesuffix(".py") for name in os.listdir(self._home)}
            if any(self._local(name) for name in (local & sys.modules.keys()) - {"__main__"}):
                return  # One of its files would be hidden by a module that is loaded here.
            if program.is_module:
                self._module(program.target, ("__main__",), is_program=True)
            else:
                self._file(program.target)
            self.imports = self._found

    def _local(self, top: str) -> bool:
        return any(os.path.isfile(f"{self._home}/{top}{end}") for end in (".py", "/__init__.py"))

    def _module(self, name: str, members: tuple[str, ...], is_program: bool = False) -> bool:
        top, *rest = name.split(".")
        if self._local(top) or (os.path.isdir(f"{self._home}/{top}/{'/'.join(rest)}") and rest):
            return self._files(self._home, [top, *rest], members)
        spec = None if top in sys.modules else importlib.util.find_spec(top)
        origin = (spec.origin if spec else None) or ""
        is_source = origin.endswith(".py") and top not in sys.stdlib_module_names
        # An editable package is the user's own code, which changes with each edit.
        if is_source and (is_program or "-packages/" not in origin):
            return self._files(
                os.path.dirname(origin.removesuffix("/__init__.py")), [top, *rest], members
            )
        if top != "__future__" and not is_program:
            self._found += [name, *(f"{name}:{member}" for member in members)]
        return True

    def _files(self, root: str, parts: list[str], members: tuple[str, ...]) -> bool:
        stems = [os.path.join(root, *parts[: count + 1]) for count in range(len(parts))]
        stems += [os.path.join(root, *parts, member) for member in members]
        paths = [stem + end for stem in stems for end in ("/__init__.py", ".py")]
        return all(self._file(path) for path in paths if os.path.isfile(path))

    def _file(self, path: str) -> bool:
        """False once any statement other than an import would run."""
        if path in self._seen:
            return True
        self._seen.add(path)
        with open(path, "rb") as file:
            source = sources.analyse(file.read(), path)
        for each in source.leading:
            if each.level:
                root = os.path.join(os.path.dirname(path), *[".."] * (each.level - 1))
                parts = [part for part in each.module.split(".") if part]
                goes_on = self._files(os.path.normpath(root), parts, each.names)
            else:
                goes_on = self._module(each.module, each.names)
            if not goes_on:
                return False
        return source.only_imports
