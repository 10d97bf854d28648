"""Builds environments with uv, one at a time.

A build belongs to no deploy. It goes on if its deploy is abandoned, since under a watch the next
deploy mostly needs the same one, and joins it. A deploy that needs another ends it first.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ...protocol.bundle.reader import PluginSpec
from ...protocol.bundle.requirements import suits_us
from ...protocol.system.shortages import shortage_in
from ..model.orders import unheard
from ..system.side_thread import SideThread
from ..tasks.promises import Promise, kept
from ..tasks.scopes import Scope
from ..tasks.timers import Timers
from .children import Children
from .environment_checks import EnvironmentChecks
from .failures import failure
from .local_sources import LocalSources
from .programs import Program
from .sandbox import wheels

WORKER_NEEDS = ("pyzmq>=26", "msgpack>=1", "msgspec>=0.19", "setproctitle>=1.3")
_OURSELVES = re.compile(r"\s*genswap\s*($|[\[<>=!~;@(])", re.IGNORECASE)


class Build:
    def __init__(self, folder: str, spec: PluginSpec, sources: LocalSources, scope: Scope) -> None:
        self.folder = folder
        self.spec = spec
        self.sources = sources
        self.scope = scope
        self.report: Callable[[str], None] = unheard  # The last deploy to ask gets the progress.
        self.done: Promise[None] = Promise()

    def is_for(self, spec: PluginSpec) -> bool:
        # The variables may hold a password, and the name is in the error if the build fails.
        return (spec.name, spec.config.env) == (self.spec.name, self.spec.config.env)


class Builds:
    def __init__(
        self,
        checks: EnvironmentChecks,
        children: Children,
        thread: SideThread,
        timers: Timers,
        scope: Scope,
    ) -> None:
        self._checks = checks
        self._children = children
        self._thread = thread
        self._timers = timers
        self._scope = scope
        self._last_exited: Promise[int] = kept(0)
        self.running: Build | None = None

    def begin(self, folder: str, spec: PluginSpec, sources: LocalSources) -> Build:
        """This ends any build that is running."""
        if self.running is not None:
            self.running.scope.cancel()
        build = self.running = Build(folder, spec, sources, self._scope.child("build"))

        def ended(result: Promise[None]) -> None:
            self.running = None
            build.scope.cancel()
            build.done.follow(result)

        build.scope.run(self._create(build)).then(ended)
        return build

    async def _create(self, build: Build) -> None:
        await self._last_exited  # The last build may have been killed, and still be writing.
        spec, folder = build.spec, build.folder
        is_confined = spec.config.sandbox is not None
        if is_confined:
            await self._check_for_sandbox(build)
        await self._thread.submit(partial(self._checks.remove, folder))
        # A worker always runs the supervisor's genswap. On an index the name is not ours.
        wanted = [each for each in spec.requires if not _OURSELVES.match(each)]
        base = sys.executable if suits_us(spec.requires_python) else spec.requires_python
        if base != sys.executable:
            wanted += WORKER_NEEDS  # Ours cannot be lent to another version of Python.
        await self._uv(build, ["venv", "--no-project", folder, f"--python={base}"])
        python = os.path.realpath(f"{folder}/bin/python")  # A wheel could replace that link.
        # Files that were linked to uv's cache would share any damage with it.
        options = ["--link-mode=copy", f"--python={folder}/bin/python"]
        # To compile, uv starts the environment's Python, which runs the packages' `.pth` files.
        if is_confined:
            options += ["--no-build", "--no-compile-bytecode"]
        else:
            options += ["--compile-bytecode"]
        # uv would take a local package from its cache unless that package's metadata had changed.
        options += [f"--reinstall-package={name}" for name in build.sources.packages]
        if wanted and spec.uv:
            script = Path(folder, "plugin.py")
            text = build.sources.script(wanted, spec.requires_python)
            await self._thread.submit(partial(script.write_text, text, "utf-8"))
            await self._uv(build, ["sync", f"--script={script}", "--active", *options])
        elif wanted:
            await self._uv(build, ["pip", "install", *options, "--", *wanted])
        if is_confined:  # A file that does not compile fails only when it is imported.
            await self._run(
                build, [python, "-I", "-S", "-m", "compileall", "-qq", "-j0", folder], {}
            )
        await self._thread.submit(partial(self._checks.seal, folder))

    async def _check_for_sandbox(self, build: Build) -> None:
        spec = build.spec
        for obstacle in wheels.obstacles(spec):
            cause = f"a sandbox takes only wheels, and no choice of how uv runs. It has {obstacle}."
            raise failure(spec, cause, "Name a wheel, or set uv up for the supervisor instead.")
        _, version = await self._run(build, [find_uv(spec), "--version"], {})
        if not wheels.is_safe_uv(version):
            cause = f"a sandbox needs uv 0.12 or later, and this is {version!r}."
            raise failure(spec, cause, f"Run `{sys.executable} -m pip install --upgrade uv`.")

    async def _uv(self, build: Build, words: list[str]) -> None:
        spec = build.spec
        command = [find_uv(spec), "--color=never", "--no-progress", *words]
        env = spec.config.env if spec.config.sandbox is None else wheels.variables_of(spec)
        code, said = await self._run(build, command, env | {"VIRTUAL_ENV": build.folder})
        if code:
            said = said or f"uv ended with code {code}."
            cause = f"it cannot be built with its [tool.uv]: {said}" if spec.uv else said
            raise failure(spec, cause, _remedy_for(said, spec), said)

    async def _run(self, build: Build, command: list[str], env: dict[str, str]) -> tuple[int, str]:
        program = Program(command, env, self._children, lambda line: build.report(line))
        self._last_exited = program.exited
        return await program.finish(self._timers)


def _remedy_for(said: str, spec: PluginSpec) -> str:
    if shortage := shortage_in(said):
        return shortage.remedy
    if "Failed to initialize cache" in said:
        return "Set UV_CACHE_DIR for the supervisor to a folder that it may write in."
    if spec.config.sandbox is not None:
        return "Correct the plugin's requirements. In a sandbox, each must have a wheel."
    return "Correct the plugin's requirements and deploy again."


def find_uv(spec: PluginSpec) -> str:
    try:
        from uv import find_uv_bin

        return find_uv_bin()
    except (ImportError, FileNotFoundError):
        if found := shutil.which("uv"):
            return found
    raise failure(
        spec,
        "it has requirements, and uv is not installed to build its environment.",
        f"Run `{sys.executable} -m pip install uv`, or name an environment with `python`.",
    )
