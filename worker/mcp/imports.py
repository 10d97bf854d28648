"""Which modules of a wrapped Python server can be loaded before it starts."""

from __future__ import annotations

import contextlib
import importlib.util
import mmap
import os
import sys
from importlib.machinery import PathFinder

from ...protocol.bundle import source as sources
from ...protocol.bundle.config import PythonCommand
from ..libraries.lazy_imports import conditions, is_asked_for


def home_of(program: PythonCommand) -> str:
    """What Python would put first on `sys.path`."""
    return os.getcwd() if program.is_module else os.path.dirname(os.path.realpath(program.target))


class ForkImports:
    """As `LazyImports`, but the fork notes the names in memory that its worker shares."""

    def __init__(self, program: PythonCommand) -> None:
        self._home = home_of(program)
        self._program = program.target.partition(".")[0]
        self._conditions: object = None
        self._shared = mmap.mmap(-1, 64 * 1024)

    def begin(self) -> None:
        """Call this in the fork, just before the program runs."""
        self._conditions = conditions()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if not is_asked_for(self._home) and conditions() == self._conditions:
            with contextlib.suppress(ValueError):  # It is full.
                self._shared.write(f"{name}\n".encode())

    def names(self) -> list[str]:
        noted = self._shared[:].rpartition(b"\n")[0].decode().split()
        tops = {name.partition(".")[0] for name in noted} - {self._program}
        tops = {top for top in tops if not _is_local(self._home, top) and _is_installed(top)}
        return [name for name in noted if name.partition(".")[0] in tops]


def _is_local(home: str, top: str) -> bool:
    return any(os.path.isfile(f"{home}/{top}{end}") for end in (".py", "/__init__.py"))


def _is_installed(top: str) -> bool:
    spec = None if top in sys.stdlib_module_names else PathFinder.find_spec(top)
    return top in sys.stdlib_module_names or "-packages/" in ((spec and spec.origin) or "")


class LeadingImports:
    """The installed modules that a program imports first. None if it needs a fresh interpreter."""

    def __init__(self, program: PythonCommand) -> None:
        self._home = home_of(program)
        self._seen: set[str] = set()
        self._found: list[str] = []
        self.imports: list[str] | None = None
        with contextlib.suppress(OSError, SyntaxError, ImportError, ValueError):
            local = {name.removesuffix(".py") for name in os.listdir(self._home)}
            if any(
                _is_local(self._home, name) for name in (local & sys.modules.keys()) - {"__main__"}
            ):
                return  # One of its files would be hidden by a module that is loaded here.
            if program.is_module:
                self._module(program.target, ("__main__",), is_program=True)
            else:
                self._file(program.target)
            self.imports = self._found

    def _module(self, name: str, members: tuple[str, ...], is_program: bool = False) -> bool:
        top, *rest = name.split(".")
        if _is_local(self._home, top) or (
            os.path.isdir(f"{self._home}/{top}/{'/'.join(rest)}") and rest
        ):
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
