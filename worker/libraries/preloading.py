"""Loads libraries, and finds out how far ahead of a plugin that may be done.

in a template, for all its forks    if nothing below applies
in a spare, for one worker          the import holds a native thread, a descriptor or shared
                                    memory, or has drawn something at random
in the worker itself                the import is too early: see `effects.py`
"""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterable
from importlib.machinery import NamespaceLoader
from typing import Any

from ...protocol.messages import TooEarly
from ...protocol.text import sendable
from ..threads.real import threads_are_green
from .effects import Effects
from .inputs import Inputs
from .library_files import LibraryFiles
from .randomness import Randomness

# Importing these is an act in itself.
_NEVER = frozenset({"this", "antigravity", "__main__", "__hello__", "readline"})


def _exercise_pydantic(pydantic: Any) -> None:
    class Warm(pydantic.BaseModel):  # type: ignore[misc]
        text: str
        numbers: list[int] | None = None

    Warm.model_json_schema()


# Slow first uses that are more than imports: pydantic's first model reads the metadata of every
# installed distribution.
_FIRST_USES: dict[str, Callable[[Any], None]] = {"pydantic": _exercise_pydantic}


class Libraries:
    def __init__(self, supervisor_began_ns: int) -> None:
        self.files = LibraryFiles(supervisor_began_ns)
        self.randomness = Randomness()
        self._inputs = Inputs()
        self.effects = Effects(self._inputs, self.randomness.note_draw)
        self._tried: set[str] = set()
        self._sought_by: dict[str, str] = {}  # For each of `Inputs.sought`, the first to seek it.
        self.too_early: TooEarly | None = None  # This tells of the first such import.
        self.survives_fork = True

    def preload(self, imports: Iterable[str], helpers: Collection[str] = ()) -> None:
        """Each is `module` or `module:name`. A failure is left for the plugin to meet itself."""
        new = [each for each in imports if each not in self._tried]
        self._tried.update(new)
        if all(map(_is_standard, new)):  # These are known, and need no watching.
            for each in new:
                _import(each)
            return
        held = _holdings()
        with self.randomness.watch():
            for each in new:
                self._import_and_watch(each, helpers)
            self.exercise()
        self.files.also_check(self._inputs.read)
        # A forked thread is lost with its locks held, and the other two would be shared.
        holds_more = any(now > before for now, before in zip(_holdings(), held, strict=True))
        self.survives_fork &= not (holds_more or threads_are_green())

    def exercise(self) -> None:
        for name, use in _FIRST_USES.items():
            if name in sys.modules:
                with contextlib.suppress(Exception):
                    use(sys.modules[name])

    def changed_file(self) -> bytes | None:
        """A file that the libraries have used or looked for, and which is no longer as it was."""
        return self.files.first_changed() or self._inputs.first_that_moved()

    def missed_in(self, folder: str) -> TooEarly | None:
        """The first import that would have found something in `folder`, were that on `sys.path`."""
        names = set[str]()
        if self._sought_by:
            with contextlib.suppress(OSError):
                names = {name.removesuffix(".py") for name in os.listdir(folder)}
        name = next((name for name in self._sought_by if name in names), None)
        return TooEarly(self._sought_by[name], f"looks for {sendable(name)}") if name else None

    def _import_and_watch(self, each: str, helpers: Collection[str]) -> None:
        before, was_green = set(sys.modules), threads_are_green()
        with self.effects.watch():
            _import(each)
        # A namespace package takes in every folder of its name on `sys.path`.
        namespaces = filter(_is_namespace, sys.modules.keys() - before)
        for name in (*self._inputs.sought, *namespaces):
            self._sought_by.setdefault(name.removesuffix(".py"), each)
        causes = [self.effects.objection, threads_are_green() > was_green and "patches threading"]
        causes += [f"imports the helper {name}" for name in helpers if name in sys.modules]
        if self.too_early is None and (cause := next(filter(None, causes), None)):
            self.too_early = TooEarly(each, sendable(str(cause)))


def _import(each: str) -> None:
    module, _, name = each.partition(":")
    if module not in _NEVER:
        with contextlib.suppress(Exception, SystemExit):
            __import__(module, fromlist=[name] if name else [])


def _is_namespace(name: str) -> bool:
    loader = inspect.getattr_static(sys.modules[name], "__loader__", None)  # It may be a lazy one.
    return "." not in name and type(loader) is NamespaceLoader


def _is_standard(each: str) -> bool:
    return each.partition(":")[0].partition(".")[0] in sys.stdlib_module_names


def _holdings() -> tuple[int, int, int]:
    """How many threads, descriptors and pieces of shared memory this process has."""
    if sys.platform != "linux":
        return 0, 0, 0  # Nothing is forked there.
    with open("/proc/self/maps", "rb") as maps:
        shared = maps.read().count(b" rw-s ")
    return len(sys._current_frames()), len(os.listdir("/proc/self/fd")), shared
