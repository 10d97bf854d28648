"""Finds the files of a wrapped Python server, so that `Walk` can go through them as a plugin's."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import re
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from msgspec.structs import replace

from ...protocol.bundle.config import PythonCommand
from ...protocol.bundle.imports import Walk, top_of
from ...protocol.bundle.source import Source, analyse
from ...protocol.messages import Imports
from ...protocol.system import files
from ..libraries.library_files import is_standard_file

_ENTRY = "<entry>"  # No import leads to this name.
_INSTALLED = re.compile(r"/(site|dist)-packages(/|$)")
_CONSOLE_SCRIPT = re.compile(
    rb"(?m)^from ([\w.]+) import \w+\n+if __name__ .*\n(?: .*\n)* +sys\.exit\("
)
OURS = tuple(f"{Path(it).parent}/" for it in (os.path.dirname(__file__), files.__file__))


class ServerCode:
    """The code that is never loaded ahead: all that is not installed, and the program's package.

    That package may read `sys.argv`, or even serve, while it is imported.
    """

    def __init__(self, program: PythonCommand) -> None:
        self._program = program
        self.script = None if program.is_module else os.path.join(os.getcwd(), program.target)
        # This is what Python would put first on `sys.path`.
        self.home = os.path.dirname(os.path.realpath(self.script)) if self.script else os.getcwd()
        self.path = sys.path[:] if os.environ.get("PYTHONSAFEPATH") else [self.home, *sys.path]
        stem = program.target.replace(".", "/")
        self._main_files = (_ENTRY,) if self.script else (f"{stem}.py", f"{stem}/__main__.py")
        self._packages: tuple[str, ...] = ()
        self._places_of = functools.cache(self._find_places)
        self._source = functools.cache(self._analyse)
        self._is_broken = False

    def owns(self, path: str) -> bool:
        is_ours = path.startswith(OURS) or is_standard_file(path)
        is_foreign = is_ours or _INSTALLED.search(path) or not path.startswith("/")
        return not is_foreign or f"{path}/".startswith(self._packages)

    def is_library(self, top: str) -> bool:
        places = self._places_of(top)
        return not any(map(self.owns, places)) and bool(places or top in sys.stdlib_module_names)

    def plan(self, copy: str) -> Imports | None:
        """None if it needs a fresh interpreter. Places within `copy` are relative to that."""
        # Python remembers what each folder held, and a new process would not.
        for place in list(filter(self.owns, sys.path_importer_cache)):
            del sys.path_importer_cache[place]
        with contextlib.suppress(OSError, SyntaxError, ImportError, ValueError):
            if main := self._main_module():
                self._packages = tuple(f"{it}/" for it in self._places_of(top_of(main)))
            if self._is_hidden() or not any(map(self._file, self._main_files)):
                return None
            imports = Walk(self, self._source, self._read).plan(_ENTRY, ())
            later = {}
            for place, entries in imports.later.items():
                name, comma, line = place.rpartition(", ")
                later[f"{self._file(name)}{comma}{line}".removeprefix(f"{copy}/")] = entries
            return None if self._is_broken else replace(imports, later=later)
        return None

    def __contains__(self, name: object) -> bool:
        """Whether a name such as `package/module.py` is that of one of its files."""
        return self._file(str(name)) is not None

    def _main_module(self) -> str | None:
        """The one that `-m` names, or that a console script calls."""
        if self.script is None:
            return self._program.target
        found = _CONSOLE_SCRIPT.search(Path(self.script).read_bytes())
        return found[1].decode() if found else None

    def _is_hidden(self) -> bool:
        """Whether one of its files would be hidden by a module that is loaded here."""
        names = {name.removesuffix(".py") for name in os.listdir(self.home)} - {"__main__"}
        stems = (f"{self.home}/{name}" for name in names & sys.modules.keys())
        return any(os.path.isfile(stem + end) for stem in stems for end in (".py", "/__init__.py"))

    def _find_places(self, top: str) -> list[str]:
        """A module's file, or a package's folders."""
        spec: ModuleSpec | None = PathFinder.find_spec(top, self.path)
        if spec is None and top not in sys.modules:
            spec = importlib.util.find_spec(top)  # An editable package may have its own finder.
        if spec is None or top in sys.builtin_module_names:
            return []
        return list(spec.submodule_search_locations or filter(None, [spec.origin]))

    def _file(self, name: str) -> str | None:
        if name == _ENTRY:
            return self.script
        top, slash, rest = name.partition("/")
        places = filter(self.owns, self._places_of(top.removesuffix(".py")))
        paths = (place + slash + rest for place in places)
        return next((it for it in paths if it.endswith(".py") and os.path.isfile(it)), None)

    def _read(self, name: str) -> bytes:
        if name == _ENTRY and self.script is None:
            return f"from {self._program.target} import __main__".encode()
        source = Path(self._file(name) or "").read_bytes()
        if name in self._main_files:
            # The walk passes over `if __name__ == "__main__":`, which in this file does run.
            return source.replace(b"__main__", b"__this__")
        return source

    def _analyse(self, name: str) -> Source:
        try:
            return analyse(self._read(name), name)
        except SyntaxError:
            self._is_broken = True  # A fresh interpreter reports it soonest, and keeps the spares.
            raise
