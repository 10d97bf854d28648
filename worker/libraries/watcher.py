"""Imports one library, and sees what it loads, what it sets, and whether it is too early.

The same is done in a template, in a spare and in a worker, so that all come to the same verdict.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ...protocol.bundle.imports import is_standard, top_of
from ...protocol.messages import Load, Step, TooEarly
from ...protocol.text import sendable
from ..threads.real import threads_are_green
from . import surroundings
from .effects import Effects
from .inputs import Inputs
from .modules import from_folder, is_loaded, is_namespace
from .taps import tapped

# Importing these is an act in itself.
_NEVER = frozenset({"this", "antigravity", "__main__", "__hello__", "readline"})


@dataclass
class Taken:
    """A step that this process has taken, and what came of it."""

    step: Step
    modules: set[str] = field(default_factory=set)
    effect: surroundings.Surroundings = field(default_factory=dict)
    error: BaseException | None = None


class Watcher:
    def __init__(self, on_random_draw: Callable[[], None]) -> None:
        self.inputs = Inputs()
        self.effects = Effects(self.inputs, on_random_draw)
        self.tried: set[str] = set()
        self.too_early: TooEarly | None = None  # This tells of the first such import.
        self._sought_by: dict[str, str] = {}  # For each of `Inputs.sought`, the first to seek it.

    def take(self, step: Step, bundle: Load | None = None) -> Taken:
        """`bundle` is given if its helpers can be imported."""
        taken, before, start = Taken(step), set(sys.modules), surroundings.look()
        settings = surroundings.settings_in(step.change)
        with self._objections(settings) as causes:
            taken.error = self._try(step.name)
        taken.modules = sys.modules.keys() - before
        taken.effect = surroundings.difference(start, surroundings.look())
        causes += [
            f"changes {surroundings.name_of(key)}, which the plugin has set"
            for key in settings.intersection(taken.effect)
        ]
        own = sorted(from_folder(taken.modules, bundle.folder)) if bundle else []
        if bundle and top_of(step.name) not in bundle.imports.own:
            causes += [f"loads the bundle's own module {name}" for name in own]
        if bundle and f"{taken.effect.get(surroundings.FOLDER)}/".startswith(f"{bundle.folder}/"):
            causes.append("makes its copy of the bundle the working directory")
        if causes and self.too_early is None:
            self.too_early = TooEarly(step.name, sendable(causes[0]))
        # A namespace package takes in every folder of its name on `sys.path`.
        namespaces = (it for it in taken.modules.difference(own) if is_namespace(it))
        for name in (*self.inputs.sought, *(it for it in namespaces if "." not in it)):
            self._sought_by.setdefault(name.removesuffix(".py"), step.name)
        return taken

    def try_if_known(self, each: str) -> bool:
        """Deal with an import that needs no watching. False for any other."""
        if each not in self.tried and (is_standard(each) or is_loaded(each)):
            self._try(each)
        return each in self.tried

    def missed_in(self, folder: str) -> TooEarly | None:
        """The first import that would have found something in `folder`, were that on `sys.path`."""
        if not self._sought_by:
            return None
        try:
            names = {name.removesuffix(".py") for name in os.listdir(folder)}
        except OSError:
            return None
        for name, seeker in self._sought_by.items():
            if name in names:
                return TooEarly(seeker, f"looks for {sendable(name)}", lasts=True)
        return None

    def _try(self, each: str) -> BaseException | None:
        self.tried.add(each)
        module, _, name = each.partition(":")
        try:
            if module not in _NEVER:
                __import__(module, fromlist=[name] if name else [])
        except (Exception, SystemExit) as error:
            return error
        return None

    @contextlib.contextmanager
    def _objections(self, settings: set[surroundings.Key]) -> Iterator[list[str]]:
        """Collects what the block does that each worker must do for itself."""
        causes: list[str] = []
        was_green = threads_are_green()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.effects.watch())
            if any(kind == "logger" for kind, _ in settings):
                # A record that is logged ahead would miss the handlers that the plugin sets up.
                cause = "logs after the plugin has set up logging"
                stack.enter_context(
                    tapped(logging, "_logRecordFactory", lambda _: causes.append(cause))
                )
            yield causes
        if self.effects.objection:
            causes.append(self.effects.objection)
        if threads_are_green() and not was_green:
            causes.append("patches threading")
