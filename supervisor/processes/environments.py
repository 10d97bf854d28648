"""Interpreters for plugins: one that the user names, or an environment that uv builds."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Collection

from ...protocol.bundle.config import python_command
from ...protocol.bundle.reader import Bundle, PluginSpec
from ...protocol.errors import DeployFailedError
from ..system.state_folder import StateFolder
from ..tasks.promises import Promise
from ..tasks.timers import Timers
from .booting import boot_command
from .children import Children
from .output import Output

LONGEST_BUILD = 1800
_COMPLETE = "genswap-complete"  # Written last, so that a build cut off half way is not reused.
_WORKER_NEEDS = ("pyzmq>=26", "msgpack>=1", "msgspec>=0.19", "setproctitle>=1.3")
_OURSELVES = re.compile(r"\s*genswap\s*($|[\[<>=!~;@(])", re.IGNORECASE)


def environment_keys(bundle: Bundle) -> list[str]:
    return [_key(spec) for spec in bundle.plugins.values() if spec.requires or spec.requires_python]


def _key(spec: PluginSpec) -> str:
    described = repr((sorted(spec.requires), spec.requires_python, sys.base_prefix, sys.version))
    return hashlib.sha256(described.encode()).hexdigest()[:16]


class Environments:
    def __init__(self, state: StateFolder, children: Children, timers: Timers) -> None:
        self._root = state.folder("environments")
        self._children = children
        self._timers = timers
        self._usable = {sys.executable: True}

    async def interpreter(
        self, spec: PluginSpec, bundle: str, report: Callable[[str], None]
    ) -> str | None:
        if spec.config.command:
            return await self._interpreter_of(spec.config.command, spec.config.env)
        if spec.config.python:
            return _users_own(spec, spec.config.python, bundle)
        # A worker always runs the supervisor's genswap. On an index the name is not ours.
        wanted = [each for each in spec.requires if not _OURSELVES.match(each)]
        folder = f"{self._root}/{_key(spec)}"
        python = f"{folder}/bin/python"
        if not (os.path.exists(f"{folder}/{_COMPLETE}") and os.path.exists(python)):
            report(f"building the environment of {spec.name}")
            create = ["venv", "--clear", "--no-project", folder, "--python"]
            if _is_satisfied(spec.requires_python):
                await self._uv(spec, [*create, sys.executable], report)
            else:
                await self._uv(spec, [*create[:-1], f"--python={spec.requires_python}"], report)
                wanted += _WORKER_NEEDS  # Ours cannot be lent to another version of Python.
            if wanted:
                install = ["pip", "install", "--compile-bytecode", "--python", python, "--"]
                await self._uv(spec, [*install, *wanted], report)
            os.mkdir(f"{folder}/{_COMPLETE}")
        return python

    def prune(self, needed: Collection[str]) -> None:
        for name in os.listdir(self._root):
            if name not in needed:
                shutil.rmtree(f"{self._root}/{name}/{_COMPLETE}", ignore_errors=True)
                shutil.rmtree(f"{self._root}/{name}", ignore_errors=True)

    async def _interpreter_of(self, command: list[str], env: dict[str, str]) -> str | None:
        """For a Python command, its own interpreter, if a worker can run there and fork it."""
        found = shutil.which(command[0], path=env.get("PATH")) if python_command(command) else None
        if found is None:
            return None
        python = os.path.abspath(found)
        if python not in self._usable:
            code, _ = await self._run(boot_command(python, ""), env, lambda line: None)
            self._usable[python] = code == 0
        return python if self._usable[python] else None

    async def _uv(self, spec: PluginSpec, words: list[str], report: Callable[[str], None]) -> None:
        command = [_find_uv(spec), "--color=never", "--no-progress", *words]
        code, said = await self._run(command, spec.config.env, report)
        if code:
            said = said or f"uv ended with code {code}."
            raise _failure(spec, said, "Correct the plugin's requirements and deploy again.", said)

    async def _run(
        self, command: list[str], env: dict[str, str], report: Callable[[str], None]
    ) -> tuple[int, str]:
        """The exit code, and the last lines of output."""
        output = Output(self._children.loop, report)
        exited: Promise[int] = Promise()
        try:
            pid = self._children.spawn(command, {**os.environ, **env}, output, exited.keep)
        except OSError as error:
            output.close()
            return 127, f"{command[0]} cannot be run: {error.strerror}."
        if not await self._timers.within(LONGEST_BUILD, exited):
            self._children.kill(pid)
        code = await exited
        output.close()
        return code, output.last_words()


def _users_own(spec: PluginSpec, given: str, bundle: str) -> str:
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
