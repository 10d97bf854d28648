"""Notes what libraries import by themselves while a plugin starts, for the next template.

What the bundle's own `import` statements bring in is left out. So is whatever is imported in other
surroundings than the plugin's last library was, since that is where the template would load it.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Sequence
from types import FrameType, ModuleType

from ...protocol.bundle.imports import is_standard, top_of
from ..threads.real import threads_are_green
from .modules import from_folder


class LazyImports:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._names: list[str] = []
        self._conditions = conditions()
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> None:
        if not self._is_asked_for() and conditions() == self._conditions:
            self._note(name)

    def follow_new_surroundings(self) -> None:
        if (now := conditions()) != self._conditions:
            self._conditions = now
            self._forget()

    def finish(self, preloaded: Iterable[str]) -> list[str]:
        sys.meta_path.remove(self)
        libraries = set(map(top_of, preloaded))
        return [
            name
            for name in self._names
            if (top_of(name) in libraries or is_standard(name))
            and name in sys.modules
            and not from_folder([name], self._folder)
        ]

    def _note(self, name: str) -> None:
        self._names.append(name)

    def _forget(self) -> None:
        self._names = []

    def _is_own(self, file: str) -> bool:
        return file.startswith(self._folder)

    def _is_asked_for(self) -> bool:
        """Whether the import that is under way comes from one of the plugin's own statements."""
        frame: FrameType | None = sys._getframe(1)
        callee = ""
        while frame and not self._is_own(frame.f_code.co_filename):
            callee, frame = frame.f_code.co_filename, frame.f_back
        return "importlib" in callee


def conditions() -> tuple[object, ...]:
    """The part of the surroundings that is cheap enough to compare at every import."""
    # Copying `os.environ` itself decodes every entry, which would show in a swap.
    variables = dict(os.environ._data)  # type: ignore[attr-defined]
    folder = None
    with contextlib.suppress(OSError):  # It may have been deleted.
        folder = os.getcwd()
    return variables, sys.path[:], folder, threads_are_green()
