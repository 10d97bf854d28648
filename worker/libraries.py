"""Imports a plugin's libraries ahead of time, in such a way that nobody can tell.

A library that changed on disk is noticed before it is served, and random state is made anew in
each fork.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType, ModuleType
from typing import Any

from .library_files import LibraryFiles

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
# Generators that do not reseed themselves after a fork, as `random` does.
_SEEDED = ("numpy.random", "torch")


class Libraries:
    def __init__(self, supervisor_began_ns: int) -> None:
        self._tried: set[str] = set()
        self.files = LibraryFiles(supervisor_began_ns)

    def preload(self, imports: Iterable[str]) -> None:
        """Each is `module` or `module:name`. A failure is left for the plugin to meet itself."""
        new = [each for each in imports if each not in self._tried]
        for each in new:
            self._tried.add(each)
            module, _, name = each.partition(":")
            if module not in _NEVER:
                with contextlib.suppress(Exception, SystemExit):
                    __import__(module, fromlist=[name] if name else [])
        if new:
            self.exercise()

    def exercise(self) -> None:
        for name, use in _FIRST_USES.items():
            if name in sys.modules:
                with contextlib.suppress(Exception):
                    use(sys.modules[name])


def reseed() -> None:
    for name in _SEEDED:
        if name in sys.modules:
            with contextlib.suppress(Exception):
                sys.modules[name].seed()


class LazyImports:
    """Notes what libraries import by themselves while a plugin starts, for the next template.

    What the bundle's own `import` statements bring in is left out, and so is everything if the
    plugin changed the environment: there, the moment of the import may matter.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._names: list[str] = []
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> None:
        if not is_asked_for(self._folder):
            self._names.append(name)

    def finish(self, preloaded: Iterable[str], environment: dict[bytes, bytes]) -> list[str]:
        sys.meta_path.remove(self)
        libraries = {each.partition(":")[0].partition(".")[0] for each in preloaded}
        found = [
            name
            for name in self._names
            if ((top := name.partition(".")[0]) in libraries or top in sys.stdlib_module_names)
            and name in sys.modules
            and not str(_attributes(sys.modules[name]).get("__file__")).startswith(self._folder)
        ]
        return found if found and dict(os.environb) == environment else []


def is_asked_for(folder: str) -> bool:
    """Whether the import that is under way comes from an `import` statement in `folder`."""
    frame: FrameType | None = sys._getframe(1)
    callee = ""
    while frame and not frame.f_code.co_filename.startswith(folder):
        callee, frame = frame.f_code.co_filename, frame.f_back
    return "importlib" in callee


def _attributes(module: object) -> dict[str, Any]:
    try:
        attributes: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return attributes
