"""Interpreters for plugins: one that the user names, or an environment that uv builds.

A build belongs to no deploy. It goes on if its deploy is abandoned, since under a watch the next
deploy mostly needs the same one, and joins it. A deploy that needs another ends it first.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Callable, Collection

from ...protocol.bundle.config import python_command
from ...protocol.bundle.reader import Bundle, PluginSpec
from ...protocol.errors import DeployFailedError
from ..model.launch import environment_key
from ..system.state_folder import StateFolder
from ..tasks.promises import Promise, kept
from ..tasks.scopes import Scope
from ..tasks.timers import Timers
from .booting import boot_command
from .children import Children
from .output import Output

LONGEST_BUILD = 1800
_COMPLETE = "genswap-complete"  # This is written last, so that half a build is never reused.
_WORKER_NEEDS = ("pyzmq>=26", "msgpack>=1", "msgspec>=0.19", "setproctitle>=1.3")
_OURSELVES = re.compile(r"\s*genswap\s*($|[\[<>=!~;@(])", re.IGNORECASE)
Report = Callable[[str], None]


class _Build:
    def __init__(self, key: str, spec: PluginSpec, scope: Scope) -> None:
        self.key = key
        self.spec = spec
        self.scope = scope
        self.report: Report = lambda line: None  # The last deploy to ask gets the progress.
        self.done: Promise[str | None] = Promise()

    def is_for(self, key: str, spec: PluginSpec) -> bool:
        # The variables may choose the index, and the name is in the error if the build fails.
        return (key, spec.name, spec.config.env) == (self.key, self.spec.name, self.spec.config.env)


class Environments:
    def __init__(
        self, state: StateFolder, children: Children, timers: Timers, scope: Scope
    ) -> None:
        self._root = state.folder("environments")
        self._children = children
        self._timers = timers
        self._scope = scope
        self._usable = {sys.executable: True}
        self._build: _Build | None = None  # The one that is running.
        self._uv_exited: Promise[int] = kept(0)

    def interpreter(self, spec: PluginSpec, bundle: Bundle, report: Report) -> Promise[str | None]:
        if spec.config.command:
            return self._scope.run(self._interpreter_of(spec.config.command, spec.config.env))
        if spec.config.python:
            return self._scope.run(_users_own(spec, spec.config.python, bundle.root))
        key = environment_key(spec)
        if key is None:
            return kept(None)
        folder = f"{self._root}/{key}"
        if os.path.exists(f"{folder}/{_COMPLETE}") and os.path.exists(f"{folder}/bin/python"):
            return kept(f"{folder}/bin/python")
        report(f"building the environment of {spec.name}")
        build = self._build
        if build is None or not build.is_for(key, spec):
            build = self._begin_build(key, spec)
        build.report = report
        return build.done

    def prune(self, needed: Collection[str]) -> None:
        """This runs on the store's thread, and never while a deploy could begin a build."""
        build = self._build
        for name in os.listdir(self._root):
            if name not in needed and not (build and build.key == name):
                shutil.rmtree(f"{self._root}/{name}/{_COMPLETE}", ignore_errors=True)
                shutil.rmtree(f"{self._root}/{name}", ignore_errors=True)

    def _begin_build(self, key: str, spec: PluginSpec) -> _Build:
        if self._build is not None:
            self._build.scope.cancel()
        build = self._build = _Build(key, spec, self._scope.child("build"))

        def ended(result: Promise[str | None]) -> None:
            self._build = None
            build.scope.cancel()
            build.done.follow(result)

        build.scope.run(self._create(build)).then(ended)
        return build

    async def _create(self, build: _Build) -> str | None:
        await self._uv_exited  # The last build may have been killed, and still be writing.
        spec, folder = build.spec, f"{self._root}/{build.key}"
        python = f"{folder}/bin/python"
        # A worker always runs the supervisor's genswap. On an index the name is not ours.
        wanted = [each for each in spec.requires if not _OURSELVES.match(each)]
        create = ["venv", "--clear", "--no-project", folder]
        if _is_satisfied(spec.requires_python):
            await self._uv(build, [*create, "--python", sys.executable])
        else:
            await self._uv(build, [*create, f"--python={spec.requires_python}"])
            wanted += _WORKER_NEEDS  # Ours cannot be lent to another version of Python.
        if wanted:
            install = ["pip", "install", "--compile-bytecode", "--python", python, "--"]
            await self._uv(build, [*install, *wanted])
        os.mkdir(f"{folder}/{_COMPLETE}")
        return python

    async def _interpreter_of(self, command: list[str], env: dict[str, str]) -> str | None:
        """For a Python command, its own interpreter, if a worker can run there and fork it."""
        found = shutil.which(command[0], path=env.get("PATH")) if python_command(command) else None
        if found is None:
            return None
        python = os.path.abspath(found)
        if python not in self._usable:
            code, _ = await self._run(boot_command(python, ""), env, None)
            self._usable[python] = code == 0
        return python if self._usable[python] else None

    async def _uv(self, build: _Build, words: list[str]) -> None:
        spec = build.spec
        command = [_find_uv(spec), "--color=never", "--no-progress", *words]
        code, said = await self._run(command, spec.config.env, build)
        if code:
            said = said or f"uv ended with code {code}."
            raise _failure(spec, said, "Correct the plugin's requirements and deploy again.", said)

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


def _is_satisfied(requires_python: str | None) -> bool:
    if requires_python is None:
        return True
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        return ".".join(map(str, sys.version_info[:3])) in SpecifierSet(requires_python)
    except InvalidSpecifier:
        return False  # uv will say what is wrong with it.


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
