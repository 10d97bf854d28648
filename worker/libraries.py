"""Imports a plugin's libraries ahead of time, in such a way that nobody can tell.

A library that changed on disk is noticed before it is served, and random state is made anew in
each fork.
"""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType, ModuleType
from typing import Any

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
    def __init__(self) -> None:
        self._tried: set[str] = set()
        self._installed = tuple(
            place for place in sys.path if place.endswith(("site-packages", "dist-packages"))
        )
        self._stdlib = os.path.dirname(os.__file__)
        self._ours = frozenset(sys.modules)
        # An installer touches the folder it installs into, whatever else it does.
        self._watched = {place: _signature(place) for place in self._installed}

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
            self._watch()

    def exercise(self) -> None:
        for name, use in _FIRST_USES.items():
            if name in sys.modules:
                with contextlib.suppress(Exception):
                    use(sys.modules[name])

    def outdated(self) -> bool:
        changed = [path for path, seen in self._watched.items() if _signature(path) != seen]
        for path in changed:
            # Python would trust the old bytecode after an edit of the same size and second.
            with contextlib.suppress(OSError):
                os.unlink(importlib.util.cache_from_source(path))
        return bool(changed)

    def _watch(self) -> None:
        for name in sys.modules.keys() - self._ours:
            # Not getattr, which would wake a lazy module.
            path = _attributes(sys.modules[name]).get("__file__")
            if not isinstance(path, str) or path in self._watched:
                continue
            installed = path.startswith(self._installed)
            # Every file of an editable library, but only the top file of an installed one: a
            # swap cannot afford a look at each of numpy's.
            if "." not in name if installed else not path.startswith(self._stdlib):
                self._watched[path] = _signature(path)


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


def _signature(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_ino, status.st_size
