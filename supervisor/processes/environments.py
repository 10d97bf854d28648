"""Interpreters for plugins: one that the user names, or an environment that uv builds.

An environment is checked before it is used, and built again if it is damaged.

A build belongs to no deploy. It goes on if its deploy is abandoned, since under a watch the next
deploy mostly needs the same one, and joins it. A deploy that needs another ends it first.
"""

from __future__ import annotations

import glob
import os
import re
import shutil
import sys
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from ...protocol.bundle.config import python_command
from ...protocol.bundle.reader import PluginSpec
from ...protocol.bundle.requirements import suits_us
from ...protocol.errors import DeployFailedError
from ...protocol.files import Marks
from ...protocol.shortages import shortage_in
from ..model.events import Events
from ..model.launch import Copy, Launch, environment_key
from ..model.orders import unheard
from ..model.seat import Seat
from ..system.side_thread import SideThread
from ..system.state_folder import StateFolder
from ..tasks.promises import Promise, first, kept
from ..tasks.scopes import Scope
from ..tasks.timers import Timers
from .booting import Upgraded, boot_command
from .children import Children
from .environment_checks import EnvironmentChecks
from .local_sources import LocalSources, local_sources
from .output import Output

LONGEST_BUILD = 1800
_WORKER_NEEDS = ("pyzmq>=26", "msgpack>=1", "msgspec>=0.19", "setproctitle>=1.3")
_OURSELVES = re.compile(r"\s*genswap\s*($|[\[<>=!~;@(])", re.IGNORECASE)
Report = Callable[[str], None]


class _Build:
    def __init__(self, folder: str, spec: PluginSpec, sources: LocalSources, scope: Scope) -> None:
        self.folder = folder
        self.spec = spec
        self.sources = sources
        self.scope = scope
        self.report: Report = unheard  # The last deploy to ask gets the progress.
        self.done: Promise[None] = Promise()

    def is_for(self, folder: str, spec: PluginSpec) -> bool:
        # The variables may hold a password, and the name is in the error if the build fails.
        ours = (self.folder, self.spec.name, self.spec.config.env)
        return (folder, spec.name, spec.config.env) == ours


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
        self._timers = timers
        self._events = events
        self._scope = scope
        self._checks = EnvironmentChecks()
        self._usable = {sys.executable: True}
        self._latest: dict[str, str] = {}  # By key, the folder that was last asked for.
        self._build: _Build | None = None  # The one that is running.
        self._uv_exited: Promise[int] = kept(0)

    def interpreter(self, spec: PluginSpec, copy: Copy, report: Report) -> Promise[str | None]:
        if spec.config.command:
            return self._scope.run(self._interpreter_of(spec.config.command, spec.config.env))
        if spec.config.python:
            return self._scope.run(_users_own(spec, spec.config.python, copy.bundle.root))
        key = environment_key(spec)
        return (
            kept(None) if key is None else self._scope.run(self._provide(key, spec, copy, report))
        )

    def mend(self, seat: Seat) -> Promise[None]:
        async def mend(folder: str) -> None:
            self._checks.doubt(folder)
            while damage := await self._thread.submit(partial(self._checks.damage, folder)):
                if self._build is None:
                    return await self._begin_build(folder, seat.spec, seat.copy, damage).done
                await first(self._build.done)  # A restart must not end a deploy's build.

        folder = self._folder_of(seat.launch)
        return kept(None) if folder is None else self._scope.run(mend(folder))

    def problem(self, seat: Seat) -> str | None:
        """Why a new worker would not get the seat's environment as it is. This blocks."""
        folder, key = self._folder_of(seat.launch), environment_key(seat.spec)
        if folder is None or key is None:
            return None
        if self._folder_for(key, seat.spec, seat.copy) != folder:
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
        build = self._build
        busy = {*map(self._folder_of, in_use), build and build.folder}
        for name in os.listdir(self._state.folder("environments")):
            folder, key = f"{self._root}/{name}", name.partition("-")[0]
            is_needed = key in keys and self._latest.get(key, folder) == folder
            if not is_needed and folder not in busy:
                self._checks.remove(folder)

    def _folder_of(self, launch: Launch) -> str | None:
        is_ours = launch.python is not None and launch.python.startswith(f"{self._root}/")
        return launch.interpreter.removesuffix("/bin/python") if is_ours else None

    def _folder_for(self, key: str, spec: PluginSpec, copy: Copy) -> str:
        folder, sources = f"{self._root}/{key}", local_sources(spec, copy)
        if not sources.paths:
            return folder
        if (digest := sources.digest()) is not None:
            return f"{folder}-{digest}"
        # A package may be deleted once it is installed, and the last build of it then serves on.
        return max(glob.glob(f"{glob.escape(folder)}*"), key=os.path.getmtime, default=folder)

    async def _provide(self, key: str, spec: PluginSpec, copy: Copy, report: Report) -> str | None:
        folder = await self._thread.submit(partial(self._folder_for, key, spec, copy))
        self._latest[key] = folder
        build, python = self._build, f"{folder}/bin/python"
        if build is None or not build.is_for(folder, spec):
            damage = await self._thread.submit(partial(self._checks.damage, folder))
            if damage is None:
                return python
            build = self._begin_build(folder, spec, copy, damage)
        report(f"building the environment of {spec.name}")
        build.report = report
        await build.done
        return python

    def _begin_build(self, folder: str, spec: PluginSpec, copy: Copy, damage: str) -> _Build:
        if os.path.lexists(folder):
            self._events.note("warning", "environment_rebuilt", plugin=spec.name, cause=damage)
        if self._build is not None:
            self._build.scope.cancel()
        sources = local_sources(spec, copy)
        build = self._build = _Build(folder, spec, sources, self._scope.child("build"))

        def ended(result: Promise[None]) -> None:
            self._build = None
            build.scope.cancel()
            build.done.follow(result)

        build.scope.run(self._create(build)).then(ended)
        return build

    async def _create(self, build: _Build) -> None:
        await self._uv_exited  # The last build may have been killed, and still be writing.
        spec, folder = build.spec, build.folder
        await self._thread.submit(partial(self._checks.remove, folder))
        # A worker always runs the supervisor's genswap. On an index the name is not ours.
        wanted = [each for each in spec.requires if not _OURSELVES.match(each)]
        if suits_us(spec.requires_python):
            await self._uv(build, ["venv", "--no-project", folder, "--python", sys.executable])
        else:
            python = f"--python={spec.requires_python}"
            await self._uv(build, ["venv", "--no-project", folder, python])
            wanted += _WORKER_NEEDS  # Ours cannot be lent to another version of Python.
        # Files that were linked to uv's cache would share any damage with it.
        options = ["--compile-bytecode", "--link-mode=copy", f"--python={folder}/bin/python"]
        # uv would take a local package from its cache unless that package's metadata had changed.
        options += [f"--reinstall-package={name}" for name in build.sources.packages]
        if wanted and spec.uv:
            script = Path(folder, "plugin.py")
            text = build.sources.script(wanted, spec.requires_python)
            await self._thread.submit(partial(script.write_text, text, "utf-8"))
            await self._uv(build, ["sync", f"--script={script}", "--active", *options])
        elif wanted:
            await self._uv(build, ["pip", "install", *options, "--", *wanted])
        await self._thread.submit(partial(self._checks.seal, folder))

    async def _interpreter_of(self, command: list[str], env: dict[str, str]) -> str | None:
        """For a Python command, its own interpreter, if a worker can run there and fork it."""
        found = shutil.which(command[0], path=env.get("PATH")) if python_command(command) else None
        if found is None:
            return None
        python = os.path.abspath(found)
        if python not in self._usable:
            try:
                code, _ = await self._run(boot_command(python, ""), env, None)
            except Upgraded:
                return None  # The launch of its worker will say so.
            self._usable[python] = code == 0
        return python if self._usable[python] else None

    async def _uv(self, build: _Build, words: list[str]) -> None:
        spec = build.spec
        command = [_find_uv(spec), "--color=never", "--no-progress", *words]
        code, said = await self._run(
            command, spec.config.env | {"VIRTUAL_ENV": build.folder}, build
        )
        if code:
            said = said or f"uv ended with code {code}."
            cause = f"it cannot be built with its [tool.uv]: {said}" if spec.uv else said
            raise _failure(spec, cause, _remedy_for(said), said)

    async def _run(
        self, command: list[str], env: dict[str, str], build: _Build | None
    ) -> tuple[int, str]:
        """The exit code and the last lines of output. A cancel kills the process."""
        exited: Promise[int] = Promise()
        output = None
        try:
            output = Output(self._children.loop, lambda line: build.report(line) if build else None)
            pid = self._children.spawn(command, {**os.environ, **env}, output, exited.keep)
        except (OSError, ValueError) as error:
            if output is not None:
                output.close()
            return 127, f"{command[0]} cannot be run: {getattr(error, 'strerror', error)}."
        if build is not None:
            self._uv_exited = exited
        try:
            await self._timers.within(LONGEST_BUILD, exited)
        finally:
            if not exited.done:
                self._children.kill(pid)
            output.close()
        return await exited, output.last_words()


async def _users_own(spec: PluginSpec, given: str, bundle: str) -> str:
    # Links stay as they are: a virtual environment is known by the link, not by its target.
    here = os.path.join(bundle, os.path.expanduser(given))
    path = here if "/" in given or os.path.exists(here) else shutil.which(given)
    if path and os.path.isdir(path):
        path = os.path.join(path, "bin", "python")
    if not path or not os.access(path, os.X_OK):
        raise _failure(
            spec,
            f"`python` names {given}, which is not an interpreter that can be run.",
            "Create that environment, or correct `python` in genswap.toml.",
        )
    return path


def _remedy_for(said: str) -> str:
    if shortage := shortage_in(said):
        return shortage.remedy
    if "Failed to initialize cache" in said:
        return "Set UV_CACHE_DIR for the supervisor to a folder that it may write in."
    return "Correct the plugin's requirements and deploy again."


def _find_uv(spec: PluginSpec) -> str:
    try:
        from uv import find_uv_bin

        return find_uv_bin()
    except (ImportError, FileNotFoundError):
        if found := shutil.which("uv"):
            return found
    raise _failure(
        spec,
        "it has requirements, and uv is not installed to build its environment.",
        f"Run `{sys.executable} -m pip install uv`, or name an environment with `python`.",
    )


def _failure(
    spec: PluginSpec, cause: str, remedy: str | None = None, output: str = ""
) -> DeployFailedError:
    details = {"plugin": spec.name, "phase": "environment", "traceback": output}
    return DeployFailedError(f"{spec.name} failed in environment: {cause}", remedy, details)
