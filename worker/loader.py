"""Imports one plugin from a generation's copy.

Helpers are found first, as beside a script. A plugin's name never hides a library: the plugin
gives way and is loaded under another name.
"""

from __future__ import annotations

import _imp
import contextlib
import importlib.util
import marshal
import os
import sys
from collections.abc import Container, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

from ..protocol.messages import Load
from . import children
from .libraries import bytecode
from .libraries.library_files import LibraryFiles
from .plugin import Plugin


def open_bundle(load: Load, preloaded: Container[str]) -> str:
    """Make the helpers importable. Returns the name under which the plugin is to be loaded."""
    for helper in load.helpers:
        if helper in sys.modules and helper != "__main__" and helper not in preloaded:
            raise ImportError(
                f"the helper {helper!r} has the name of a module that is already loaded, so "
                f"`import {helper}` would not find it. Rename the helper."
            )
    finder = _Finder(load)
    name = f"_genswap_plugin_{load.plugin}" if finder.is_library(load.plugin) else load.plugin
    # A child has only `sys.path`, where an installed module would win over a helper of its name.
    hidden = {} if name == load.plugin else {name: f"{load.folder}/{load.entry}"}
    for helper in children.installed_names().intersection(load.helpers):
        if (spec := PathFinder.find_spec(helper, [load.folder])) and spec.origin:
            hidden[helper] = spec.origin
        elif finder.is_withheld(helper):
            hidden[helper] = f"{load.folder}/{helper}.py"  # Its import fails there as it does here.
    children.point_to(hidden, finder.signposts)
    sys.meta_path.insert(0, finder)
    sys.path.append(load.folder)  # For namespace packages, and for children.
    return name


@contextlib.contextmanager
def opened(load: Load) -> Iterator[None]:
    """Make the helpers importable for a while, in a process that has no plugin yet."""
    sys.meta_path.insert(0, finder := _Finder(load))
    sys.path.append(load.folder)
    yield
    sys.meta_path.remove(finder)
    sys.path[:] = [place for place in sys.path if place is not load.folder]


def load_plugin(load: Load, name: str) -> Plugin:
    path = os.path.join(load.folder, load.entry)
    loader = _Loader(name, path, load.bytecode_dir, load.code)
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    plugin = getattr(module, "plugin", None)
    if not isinstance(plugin, Plugin):
        raise TypeError(
            f"`plugin` in {load.entry} is {type(plugin).__name__}, not a genswap.Plugin. "
            "Write `plugin = Plugin()`, or rename the variable if this file is a helper."
        )
    return plugin


class _Finder:
    def __init__(self, load: Load) -> None:
        self._load = load
        self.signposts = f"{load.folder}/__pycache__/{load.plugin}"
        if load.sandbox:  # It cannot write in its copy.
            self.signposts = f"{load.bytecode_dir}/{os.path.basename(load.folder)}"

    def is_library(self, name: str) -> bool:
        if name in sys.modules or name in sys.stdlib_module_names:
            return True
        places = [place for place in sys.path if place not in (self._load.folder, self.signposts)]
        for finder in sys.meta_path:
            if not isinstance(finder, _Finder | LibraryFiles):
                spec = finder.find_spec(name, places if finder is PathFinder else None)
                if spec is not None and spec.loader is not None:
                    return True
        return False

    def is_withheld(self, helper: str) -> bool:
        """Whether `uses` hides a helper, in whose place something else would be imported."""
        if not self._load.has_uses:
            return False
        if (spec := PathFinder.find_spec(helper, [self._load.folder])) is None:
            return helper in children.installed_names() or self.is_library(helper)
        # A folder with a standard module's name is a helper even if it has no `__init__.py`.
        return spec.origin is None and helper not in sys.stdlib_module_names

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        load = self._load
        if path is None and name in load.plugins and not self.is_library(name):
            raise ImportError(
                f"{name!r} is a plugin, and runs in a process of its own. Reach it with "
                f'ctx.call("{name}.TOOL", args), or move the shared code into a helper.',
                name=name,
            )
        if path is None and name in load.helpers:
            if self.is_withheld(name):
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            path = [load.folder]
        elif name in children.installed_names() and os.path.isdir(f"{load.folder}/{name}"):
            # A folder with no `__init__.py` comes before a library's of the same kind and name.
            others = (place for place in sys.path if place != load.folder)
            shared = PathFinder.find_spec(name, [load.folder, *others])
            return shared if shared and shared.loader is None else None
        if not (path and any(str(place).startswith(load.folder) for place in path)):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.origin, load.bytecode_dir)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, cache: str, compiled: bytes | None = None) -> None:
        super().__init__(name, path)
        self._cache = cache
        self._compiled = compiled
        self.code: CodeType | None = None  # For `own_packages.py`, which may move it again.

    def get_code(self, fullname: str) -> CodeType:
        compiled, magic = self._compiled, importlib.util.MAGIC_NUMBER
        if compiled and compiled.startswith(magic) and not sys.flags.optimize:
            code: CodeType = marshal.loads(compiled[len(magic) :])
        else:
            code = bytecode.code_for(self.path, self._cache)
        # As importlib does for a .pyc that has moved.
        _imp._fix_co_filename(code, self.path)  # type: ignore[attr-defined]
        self.code = code
        return code
