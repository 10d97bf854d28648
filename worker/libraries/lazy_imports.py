"""Notes what libraries import by themselves while a plugin starts, for the next template.

What the bundle's own `import` statements bring in is left out. So is whatever is imported in other
surroundings than the plugin's last library was, since that is where the template would load it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from types import FrameType, ModuleType

from ...protocol.bundle.imports import is_standard, top_of
from . import surroundings
from .modules import from_folder


class LazyImports:
    """An import finder that finds nothing, and only notes what it is asked for."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._names: list[str] = []
        self._surroundings = surroundings.glance()
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> None:
        if not self._is_asked_for() and surroundings.glance() == self._surroundings:
            self._note(name)

    def follow_new_surroundings(self) -> None:
        """Call this after each step. If the surroundings differ now, the list begins anew."""
        if (now := surroundings.glance()) != self._surroundings:
            self._surroundings = now
            self._forget()

    def finish(self, preloaded: Iterable[str]) -> list[str]:
        """Stop noting. Returns the modules that belong to these libraries, or are standard."""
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
