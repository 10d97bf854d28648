"""Follows a plugin's imports as it starts, and compares them with the steps that were taken ahead.

A spare's libraries are as a cold start would have them only if the plugin imports the same ones, in
the same order and in the same surroundings. Otherwise it starts over in another process. Steps
follow only quiet statements, which may run twice. The next spare takes this plugin's steps ahead.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import glob
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NoReturn

from ...protocol.bundle.imports import Walk, is_standard, module_of, place_of, top_of
from ...protocol.bundle.source import analyse
from ...protocol.messages import Load, Step, TooEarly
from . import surroundings
from .lazy_imports import LazyImports
from .modules import is_loaded, is_step
from .preloading import Libraries
from .taps import as_part_of_importlib, replaced
from .watcher import Taken


class Follower:
    def __init__(
        self,
        load: Load,
        libraries: Libraries,
        ahead: list[Taken],
        start_over: Callable[[str], NoReturn],
    ) -> None:
        """`start_over` gets the cause, as a clause."""
        self._load = load
        self._libraries = libraries
        self._watcher = libraries.watcher
        self._pending = deque(ahead)  # The steps taken ahead that the plugin has yet to come to.
        self._start_over = start_over
        self._unreached = load.imports.every()
        self._last_seen: surroundings.Surroundings | None = None
        self._changes: surroundings.Surroundings = {}  # All that the plugin's statements have set.
        self._change = b""  # The same, as it is described for other processes.
        self._is_in_step = False
        self._helpers = set(load.helpers).difference(load.imports.own)
        # The helpers that the plugin's own code has imported, and those that its steps have.
        self._plugins_helpers: set[str] = set()
        self._steps_helpers = self._helpers & libraries.own.modules.keys()
        self._extras: list[str] = []
        self._lazy_imports: LazyImports | None = None
        self.steps: list[Step] = []
        self.obstacle = ""  # Why no more steps may be taken ahead, as a clause.

    @contextlib.contextmanager
    def follow(self) -> Iterator[None]:
        """Import the plugin in this block."""
        imports = self._load.imports
        self._require_reachable()
        if (early := self._watcher.too_early) and any(it.step.change for it in self._pending):
            # It may have met a stand-in for something that the plugin sets, such as a handler.
            self._start_over(early.explained())
        for each in imports.leading:
            self._reach(each)  # If it fails, the plugin's own statement is to raise the error.
        self._require_reachable()
        self._lazy_imports = self._watch_lazy_imports()
        with contextlib.ExitStack() as stack:
            if imports.later:
                self._last_seen = surroundings.look()
                stack.enter_context(replaced(builtins, "__import__", self._hook()))
            yield
        self._unreached.clear()
        self._require_reachable()

    def extras(self) -> list[str]:
        """What else the next spare may load. Call this once, when the plugin is set up."""
        assert self._lazy_imports is not None
        lazy = self._lazy_imports.finish(step.name for step in self.steps)
        return list(filter(is_standard, self._extras)) if self.obstacle else self._extras + lazy

    def _watch_lazy_imports(self) -> LazyImports:
        return LazyImports(self._load.folder)

    def _hook(self) -> Callable[..., object]:
        real = builtins.__import__

        @as_part_of_importlib
        def reach_and_import(name: str, *args: Any, **kwargs: Any) -> object:
            top = top_of(name)
            if top in self._helpers:
                self._note_helper(top)
            if self._unreached and not self._is_in_step:
                frame = sys._getframe(1)
                path = frame.f_code.co_filename.removeprefix(f"{self._load.folder}/")
                entries = self._load.imports.later.get(place_of(path, frame.f_lineno), ())
                self._reach_later([it for it in entries if top_of(it) == top], name)
            return real(name, *args, **kwargs)

        return reach_and_import

    def _note_helper(self, helper: str) -> None:
        (self._steps_helpers if self._is_in_step else self._plugins_helpers).add(helper)
        is_pending = any(top_of(it.step.name) in self._load.imports.own for it in self._pending)
        if is_pending and not self._is_in_step and helper in self._libraries.own.modules:
            self._start_over(f"the plugin now imports {helper} before a package that uses it")

    def _reach_later(self, entries: list[str], module: str) -> None:
        """`module` is the one that the statement names. `preload` may have added others."""
        if self._unreached.isdisjoint(entries) or (self.obstacle and not self._pending):
            return
        assert self._last_seen is not None and self._lazy_imports is not None
        steps, self._is_in_step = len(self.steps), True
        try:
            self._note_changes(surroundings.difference(self._last_seen, surroundings.look()))
            for each in entries:
                if (error := self._reach(each)) and each.partition(":")[0] == module:
                    raise error
        finally:
            self._is_in_step, self._last_seen = False, surroundings.look()
            if len(self.steps) > steps:
                self._lazy_imports.follow_new_surroundings()

    def _note_changes(self, changes: surroundings.Surroundings) -> None:
        if changes:
            self._changes |= changes
            try:
                self._change = surroundings.describe(self._changes, self._load.folder)
            except surroundings.UnrepeatableError as error:
                self.obstacle = self.obstacle or f"the plugin {error} before importing it"
                if self._pending:
                    self._start_over(self.obstacle)

    def _reach(self, each: str) -> BaseException | None:
        """The plugin has come to this import. Returns the error, if it was run and has failed."""
        if each not in self._unreached:
            return None
        self._unreached.remove(each)
        if is_standard(each):
            self._watcher.try_if_known(each)
            self._extras.append(each)
            return None
        taken = None
        if self._pending and self._pending[0].step.name == each:
            taken = self._pending.popleft()
            self._require_change(taken.step.change, each)
            surroundings.put(taken.effect)
        elif is_step(each):
            taken = self._take_new_step(each)
        else:
            self._pass_by(each)
        if (early := self._watcher.too_early) and early.library == each:
            self.obstacle = self.obstacle or early.explained()
        if taken and not self.obstacle:
            self.steps.append(taken.step)
        return taken.error if taken else None

    def _take_new_step(self, each: str) -> Taken:
        """Take a step that was not taken ahead.

        A cold start would have taken it before the pending steps, so it must not affect those.
        """
        is_moved = {surroundings.PATH, surroundings.FOLDER} & self._changes.keys()
        if self._pending and (is_moved or not _is_self_contained(each)):
            self._start_over(f"{module_of(each)} is new, and comes before other libraries")
        taken = self._watcher.take(Step(each, self._change), self._load)
        self._steps_helpers |= self._helpers & taken.modules
        shared = self._plugins_helpers & self._steps_helpers
        if shared and top_of(each) in self._load.imports.own:
            # Ahead of the plugin, the package would not see what the plugin does to that helper.
            cause = f"follows a use of the helper {min(shared)}, which `preload` does not name"
            self._watcher.too_early = self._watcher.too_early or TooEarly(each, cause)
        if self._pending and (taken.effect or self._watcher.too_early):
            self._start_over(f"{module_of(each)} is new, and sets something for other libraries")
        return taken

    def _pass_by(self, each: str) -> None:
        """Check an import that needs no step, perhaps only because its module was loaded ahead."""
        module = module_of(each)
        extra = self._libraries.loaded_by_extra.get(module)
        if extra and extra.name not in self._extras:
            self._require_change(extra.change, each)
        for taken in self._pending:
            if taken.step.name == each or (module in taken.modules and taken.effect):
                self._start_over(f"the plugin now imports {module} earlier")
            if module in taken.modules:
                self._require_change(taken.step.change, each)
        if not is_loaded(each) or each in self._watcher.tried:
            self._extras.append(each)
        if not self._watcher.try_if_known(each):
            self._watcher.take(Step(each, self._change))

    def _require_change(self, change: bytes, each: str) -> None:
        if change != self._change:
            self._start_over(f"what the plugin sets before importing {module_of(each)} has changed")

    def _require_reachable(self) -> None:
        """Start over if a step was taken ahead that the plugin can no longer come to."""
        for taken in self._pending:
            if taken.step.name not in self._unreached:
                self._start_over(f"the plugin no longer imports {module_of(taken.step.name)} there")


def _is_self_contained(each: str) -> bool:
    """Whether a library's text shows that importing it cannot affect any other."""
    top = top_of(each)
    spec = PathFinder.find_spec(top)
    if spec is None or not (spec.origin or "").endswith(".py"):
        return False
    root = os.path.dirname(str(spec.origin).removesuffix("/__init__.py"))
    files = {f"{top}.py"}
    if spec.submodule_search_locations:
        files = set(glob.glob(f"{top}/**/*.py", root_dir=root, recursive=True))

    def read(path: str) -> bytes:
        return Path(root, path).read_bytes()

    walk = Walk(files, functools.cache(lambda path: analyse(read(path), path)), read)
    with contextlib.suppress(OSError):
        return walk.is_self_contained(module_of(each))
    return False
