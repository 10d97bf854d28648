"""Imports a plugin in a spare, or refuses it if the spare's warm start would show."""

from __future__ import annotations

import contextlib
import importlib
import os
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING, NoReturn

from ..protocol import messages
from ..protocol.bundle.imports import module_of, top_of
from ..protocol.text import sendable
from . import loader, standard_logging
from .libraries import bytecode
from .libraries.costs import Costs
from .libraries.follower import Follower
from .libraries.modules import places_of
from .libraries.preloading import Libraries
from .plugin import Plugin

if TYPE_CHECKING:
    from .mcp.plugin import CommandPlugin


class Importer:
    _follower: Follower  # `load_plugin` makes it, unless the plugin is a command.

    def __init__(
        self,
        libraries: Libraries,
        send: Callable[[messages.FromWorker], None],
        is_rehearsal: bool = False,
    ) -> None:
        self._libraries = libraries
        self._send = send
        self._is_rehearsal = is_rehearsal  # Its dummy takes no steps, and its time does not count.
        self.before_import: Callable[[str], None] = lambda copy: None
        self.command: CommandPlugin | None = None
        self.slow_import: messages.SlowImport | None = None

    def get_ready(self) -> None:
        """Do the slow checks now, while a deploy is still reading its bundle or asking uv."""
        self._libraries.changed_file(since=time.monotonic())
        if self._libraries.are_for_command:
            with contextlib.suppress(Exception):  # `load_plugin` meets it again, and reports it.
                importlib.import_module(".mcp.plugin", __package__)

    def check(self, load: messages.Load) -> None:
        """Refuse the plugin, and never return, if what was loaded ahead does not suit it."""
        libraries, watcher = self._libraries, self._libraries.watcher
        # A command runs in a child, so what its imports have begun here would be of no use to it.
        if too_early := watcher.too_early if load.command else watcher.missed_in(load.folder):
            self._send(too_early)
            self._start_over(too_early.explained())
        if load.check_since is not None and (file := libraries.changed_file(load.check_since)):
            cause = f"{os.fsdecode(file)} has changed since its libraries were loaded"
            self._start_over(cause, has_changed_file=True)
        own = libraries.own
        if own.modules and own.folder != load.folder and not self._is_rehearsal:
            if watcher.too_early:
                self._start_over(watcher.too_early.explained())
            if file := own.first_changed(load.folder):
                self._start_over(f"{os.fsdecode(file)} has changed", has_changed_file=True)
            own.move_to(load.folder)

    def load_plugin(self, load: messages.Load) -> Plugin:
        libraries = self._libraries
        self.before_import(load.folder)
        if load.command is not None:
            from .mcp.plugin import CommandPlugin  # Other plugins' workers never need it.

            standard_logging.release()  # A server's stderr reaches its agent as it was written.
            self.command = CommandPlugin(load, libraries, self._send, self._start_over)
            return self.command.plugin
        name = loader.open_bundle(load, libraries.own.modules)
        ahead = [] if self._is_rehearsal else libraries.ahead
        self._follower = Follower(load, libraries, ahead, self._start_over)
        helpers = set(load.helpers).difference(load.imports.own)
        costs = Costs() if self._is_rehearsal else libraries.costs
        with costs.watch(name, helpers), self._follower.follow():
            plugin = loader.load_plugin(load, name)
        if slowest := costs.slowest(since=load.launched_at):
            self.slow_import = self._explain(load, name, *slowest)
        return plugin

    def ready(self, has_cleanups: bool) -> messages.Ready:
        """The message that tells what the next spare may load. Call this after the setups."""
        if self.command is not None:
            lesson = self.command.lesson
            if lesson.too_early:
                self._send(lesson.too_early)
            return messages.Ready(lesson.extras, lesson.steps, has_cleanups=has_cleanups)
        if too_early := self._libraries.watcher.too_early:
            self._send(too_early)
        extras, steps = self._follower.extras(), tuple(self._follower.steps)
        return messages.Ready(extras, steps, bytecode.take_used(), has_cleanups)

    def _explain(
        self, load: messages.Load, name: str, seconds: float, module: str, module_seconds: float
    ) -> messages.SlowImport:
        top = top_of(module)
        homes = (f"{load.folder}/{top}.py", f"{load.folder}/{top}/")
        is_own = module == name or any(it.startswith(homes) for it in places_of(module))
        is_own &= top not in load.imports.own
        was_step = any(module_of(step.name) == module for step in self._follower.steps)
        cause = "" if was_step else sendable(self._follower.obstacle)
        module = load.plugin if module == name else sendable(module)
        return messages.SlowImport(seconds, module, module_seconds, is_own, cause)

    def _start_over(self, cause: str, has_changed_file: bool = False) -> NoReturn:
        """Ask for another process, and wait to be killed. A plugin could catch an exception."""
        self._send(messages.Outdated(sendable(cause), has_changed_file))
        while True:
            SimpleQueue[None]().get()
