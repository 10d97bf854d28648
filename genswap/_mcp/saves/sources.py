"""Where a private supervisor's generations come from: a bundle, or a wrapped command."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any, Protocol

import tomli_w

from ...protocol.bundle import config, gitignore, manifest, tree
from ...protocol.bundle.exclusion import has_dot_name, is_settings_file
from ...protocol.bundle.patterns import Matches
from ...protocol.bundle.watching import unwatched
from ...protocol.errors import GenswapError
from ...protocol.system.files import forget_bytecode, replacing
from .files import Files, WatchedPath

SERVER = "server"  # The plugin that a wrapped command is.
_SETTINGS = ".env"
_INSTALLED_COPY = (
    "with --no-editable, uv runs an installed copy, so the old code may have answered. Leave that "
    "option out, or add `--reinstall-package NAME`."
)
_TYPESCRIPT, _JAVASCRIPT = (".ts", ".mts", ".cts", ".tsx"), (".js", ".mjs", ".cjs")


class Source(Protocol):
    watched: list[WatchedPath]
    doubt: str | None  # Why the last swap may have started code that is older than the save.

    def bundle(self, state: str, files: Files, is_in_doubt: bool) -> str:
        """The folder to deploy. `is_in_doubt` says that the swap before failed or was rushed."""


class BundleSource:
    def __init__(self, path: str, watch: bool, ignore: list[str]) -> None:
        self.doubt: str | None = None
        self._path = os.path.abspath(path)
        self.watched = [WatchedPath(path, _BundleRules(ignore))] if watch else []

    def bundle(self, state: str, files: Files, is_in_doubt: bool) -> str:
        return self._path


class CommandSource:
    """The command runs in place. Its bundle only names it, and says what was on disk."""

    def __init__(
        self,
        command: list[str],
        watch: list[str],
        ignore: list[str],
        exclusive: bool,
        start_timeout: float,
        sandbox: dict[str, Any] | None = None,
    ) -> None:
        self.doubt: str | None = None
        self.sandbox = sandbox
        self._command = command
        self._exclusive = exclusive
        self._start_timeout = start_timeout
        self._latest: Files = {}
        self._epoch = 0
        # Most servers read the `.env` of their working directory, wherever their source lies.
        is_ignored = gitignore.ignored_by(ignore, os.getcwd())
        paths = [path for path in (*watch, _SETTINGS) if watch and not is_ignored(path)]
        self.watched = [WatchedPath(path, _CommandRules(ignore)) for path in paths]

    def bundle(self, state: str, files: Files, is_in_doubt: bool) -> str:
        for name, _ in files.items() - self._latest.items():
            forget_bytecode(os.path.abspath(name))
        self.doubt = _uncompiled(self._command, files)
        if self._latest and "--no-editable" in self._command:
            self.doubt = None if "--reinstall" in " ".join(self._command) else _INSTALLED_COPY
        self._latest = files
        # The live process may then have read other files than its own. So it must not be kept, even
        # if an undo has brought those back.
        self._epoch += is_in_doubt
        lines = [f"{files[name].digest} {name}\0" for name in sorted(files)]
        content = hashlib.sha256(os.fsencode(f"{''.join(lines)}{self._epoch}"))
        folder = Path(state, "wrapped")
        folder.mkdir(exist_ok=True)
        server = {
            "command": self._command,
            "exclusive": self._exclusive,
            "config": {config.WRAPPED: content.hexdigest()},
        }
        if self.sandbox is not None:
            server["sandbox"] = self.sandbox
        settings = {
            "start_timeout": self._start_timeout,
            "handover_timeout": self._start_timeout,
            "retire_after": 86400,  # A call or an open ask takes as long as its client allows.
            "plugins": {SERVER: server},
        }
        with replacing(folder / config.FILE) as file:  # The supervisor may be reading the last one.
            tomli_w.dump(settings, file)
        return str(folder)


class _BundleRules:
    """A file counts if it is part of the generation, and its change would set off `run --watch`.

    These are the rules by which `tree.Scanner` walks a bundle, put for a single path.
    """

    file_name = config.FILE

    def __init__(self, ignore: list[str]) -> None:
        self._ignore = ignore

    def outer_files(self, folder: str) -> list[str]:
        return []

    def read(self, folder: str) -> Matches:
        exclusion, file = None, Path(folder, config.FILE)
        with contextlib.suppress(OSError, GenswapError):  # The deploy says what is wrong with it.
            if file.is_file():
                exclusion = tree.exclusion_of(config.parse(file.read_bytes(), ""), "")
        is_unwatched = unwatched(os.path.realpath(folder), tuple(self._ignore))

        def ignores(path: str) -> bool:
            name = _name_in(path)
            if path in (config.FILE, manifest.FILE):
                return False
            if tree.is_never_included(name) or (exclusion and exclusion.excludes(path)):
                return True
            if path.endswith("/"):
                return name[0] == "." and not (exclusion and exclusion.enters(path))
            if has_dot_name(path) and not (exclusion and exclusion.brings_in(path)):
                return True
            return is_unwatched is not None and is_unwatched(path)

        return ignores


class _CommandRules:
    file_name = gitignore.FILE

    def __init__(self, ignore: list[str]) -> None:
        self._ignore = ignore

    def outer_files(self, folder: str) -> list[str]:
        return [str(place / gitignore.FILE) for place in gitignore.places_above(folder)]

    def read(self, folder: str) -> Matches:
        by_flag = gitignore.ignored_by(self._ignore, folder)
        by_git = gitignore.ignored_below(folder)

        def ignores(path: str) -> bool:
            name = _name_in(path)
            # A `.env` is hidden from git because it is secret, and not because it is output.
            is_settings = is_settings_file(name) and path[-1] != "/"
            if tree.is_never_included(name) or (name[0] == "." and not is_settings):
                return True
            said = by_flag(path)
            return (not is_settings and by_git(path)) if said is None else said

        return ignores


def _uncompiled(command: list[str], files: Files) -> str | None:
    """A compiled server starts as well as ever from the output of an earlier build."""
    program = next((it for it in command if it.endswith(_JAVASCRIPT) and os.path.isfile(it)), None)
    if program is None or any(word.endswith(_TYPESCRIPT) or "tsx" in word for word in command):
        return None
    folder, built = os.path.dirname(os.path.abspath(program)), os.stat(program).st_mtime_ns
    sources = {}
    for name, file in files.items():
        if name.endswith(_TYPESCRIPT) and not name.endswith(".d.ts"):
            sources[name] = file.modified_ns
        elif name.endswith(_JAVASCRIPT) and os.path.abspath(name).startswith(f"{folder}/"):
            built = max(built, file.modified_ns)  # A build need not write its main file again.
    newest = max(sources, key=sources.__getitem__, default=None)
    if newest is None or sources[newest] <= built:
        return None
    return (
        f"{program} is older than {newest}, so the old code may have answered. If it is compiled "
        'from that, start genswap with `--build "npx tsc"`, or with your own build.'
    )


def _name_in(path: str) -> str:
    return path.removesuffix("/").rpartition("/")[2]
