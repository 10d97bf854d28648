"""Interpreters for plugins: one that the user names, or an environment that uv builds.

An environment is checked before it is used, and built again if it is damaged. That is done in a
new folder, since workers may be running from the old one. A folder is named KEY[-DIGEST][.NUMBER]:
by its requirements, by the code of any local package, and by how often it has been built before.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Collection
from functools import partial

from ...protocol.bundle.reader import PluginSpec
from ...protocol.system.files import Marks
from ..model.events import Events
from ..model.launch import WHEELS_ONLY, Copy, Invocation, Launch, environment_key, launch_of
from ..model.orders import unheard
from ..model.seat import Seat
from ..system.side_thread import SideThread
from ..system.state_folder import StateFolder
from ..tasks.promises import Promise, first, kept
from ..tasks.scopes import Scope
from ..tasks.timers import Timers
from .booting import Upgraded
from .builds import Builds
from .children import Children
from .commands.interpreters import Interpreters
from .commands.resolver import Resolver
from .environment_checks import EnvironmentChecks
from .failures import failure
from .local_sources import local_sources

Report = Callable[[str], None]


class Environments:
    def __init__(
        self,
        state: StateFolder,
        children: Children,
        thread: SideThread,
        timers: Timers,
        events: Events,
        scope: Scope,
    ) -> None:
        """`thread` must be the one on which `prune` runs."""
        self._state = state
        self._root = state.folder("environments")
        self._children = children
        self._thread = thread
        self._events = events
        self._scope = scope
        self._checks = EnvironmentChecks()
        self._resolver = Resolver(children, timers, events)
        loans = partial(state.folder, "loans")
        self._interpreters = Interpreters(loans, children, timers, events, scope)
        self._latest: dict[str, str] = {}  # By key, the folder that was last asked for.
        self._builds = Builds(self._checks, children, thread, timers, scope)

    def interpreter(
        self, spec: PluginSpec, copy: Copy, report: Report
    ) -> Promise[str | Invocation | None]:
        if spec.config.command:
            return self._scope.run(self._program_of(spec, copy))
        if spec.config.python:
            return self._scope.run(_users_own(spec, spec.config.python, copy.bundle.root))
        key = environment_key(spec)
        if key is None:
            return kept(None)
        return self._scope.run(self._provide(key, spec, copy, report))

    def mend(self, seat: Seat) -> Promise[Launch]:
        return self._scope.run(self._mend(seat))

    def problem(self, seat: Seat) -> str | None:
        """Why a new worker would not get the seat's environment as it is. This blocks."""
        folder, key = self._folder_of(seat.launch), environment_key(seat.spec)
        if folder is None or key is None:
            return None
        if _name_of(self._folder_for(key, seat.spec, seat.copy)) != _name_of(folder):
            return "a local package that it requires has changed"
        damage = self._checks.damage(folder)
        return damage and f"its environment is damaged, since {damage}"

    def note_loaded(self, launch: Launch, marks: Marks) -> None:
        if (folder := self._folder_of(launch)) is not None:
            self._checks.note_loaded(folder, marks)

    def doubt(self, seat: Seat) -> None:
        """Have the next check of its environment look at every file."""
        if (folder := self._folder_of(seat.launch)) is not None:
            self._checks.doubt(folder)

    def prune(self, in_use: Collection[Launch], keys: Collection[str]) -> None:
        """This runs on the store's thread, and never while a deploy could begin a build."""
        held = {launch.held for launch in in_use}
        self._children.loop.call_soon_threadsafe(self._resolver.release, held)
        build = self._builds.running
        busy = {*map(self._folder_of, in_use), build and build.folder}
        for name in os.listdir(self._state.folder("environments")):
            folder, key = f"{self._root}/{name}", re.split("[-.]", name)[0]
            # A generation's keys are worked out before an overlay can give it a sandbox.
            is_listed = key in keys or key.removeprefix(WHEELS_ONLY) in keys
            is_needed = is_listed and self._latest.get(key, folder) == folder
            if not is_needed and folder not in busy:
                self._checks.remove(folder)

    def close(self) -> Promise[None]:
        return self._resolver.close()

    def _folder_of(self, launch: Launch) -> str | None:
        is_ours = launch.python is not None and launch.python.startswith(f"{self._root}/")
        return launch.interpreter.removesuffix("/bin/python") if is_ours else None

    def _folder_for(self, key: str, spec: PluginSpec, copy: Copy) -> str:
        """The latest build, or where the first is to be."""
        sources, names = local_sources(spec, copy), os.listdir(self._state.folder("environments"))
        digest = sources.digest(copy.bundle.root) if sources.paths else None
        wanted = f"{key}-{digest}" if digest else key
        if sources.paths and digest is None:
            # A package may be deleted once it is installed, and its last build then serves on.
            built = [f"{self._root}/{name}" for name in names if name.startswith(key)]
            return max(built, key=os.path.getmtime, default=f"{self._root}/{key}")
        same = [name for name in names if _name_of(name) == wanted]
        return f"{self._root}/{max(same, key=_number_of, default=wanted)}"

    async def _provide(self, key: str, spec: PluginSpec, copy: Copy, report: Report) -> str | None:
        folder = await self._thread.submit(partial(self._folder_for, key, spec, copy))
        build = self._builds.running
        if build is None or _name_of(build.folder) != _name_of(folder) or not build.is_for(spec):
            damage = await self._thread.submit(partial(self._checks.damage, folder))
            if damage is None:
                self._latest[key] = folder
                return f"{folder}/bin/python"
            if os.path.lexists(folder):
                self._events.note("warning", "environment_rebuilt", plugin=spec.name, cause=damage)
                folder = f"{self._root}/{_name_of(folder)}.{_number_of(folder) + 1}"
            build = self._builds.begin(folder, spec, local_sources(spec, copy))
        report(f"building the environment of {spec.name}")
        build.report, self._latest[key] = report, build.folder
        await build.done
        return f"{build.folder}/bin/python"

    async def _mend(self, seat: Seat) -> Launch:
        if not seat.spec.config.command:
            if (folder := self._folder_of(seat.launch)) is None:
                return seat.launch
            self._checks.doubt(folder)
            if await self._thread.submit(partial(self._checks.damage, folder)) is None:
                return seat.launch
            while self._builds.running is not None:  # A restart must not end a deploy's build.
                await first(self._builds.running.done)
        python = await self.interpreter(seat.spec, seat.copy, unheard)
        return launch_of(seat.spec, seat.copy.bundle, python)

    async def _program_of(self, spec: PluginSpec, copy: Copy) -> Invocation | None:
        """What a command comes down to, if a worker can run under that interpreter and fork it."""
        if not self._children.forks or spec.config.preload is False:
            return None
        found = await self._resolver.resolve(spec, copy)
        try:
            return found and await self._interpreters.fit(found, spec)
        except Upgraded:
            return None  # The launch of its worker will say so.


def _name_of(folder: str) -> str:
    return os.path.basename(folder).partition(".")[0]


def _number_of(folder: str) -> int:
    number = os.path.basename(folder).partition(".")[2]
    return int(number) if number.isdecimal() else 0


async def _users_own(spec: PluginSpec, given: str, bundle: str) -> str:
    # Links stay as they are: a virtual environment is known by the link, not by its target.
    here = os.path.join(bundle, os.path.expanduser(given))
    path = here if "/" in given or os.path.exists(here) else shutil.which(given)
    if path and os.path.isdir(path):
        path = os.path.join(path, "bin", "python")
    if not path or not os.access(path, os.X_OK):
        raise failure(
            spec,
            f"`python` names {given}, which is not an interpreter that can be run.",
            "Create that environment, or correct `python` in genswap.toml.",
        )
    return path
