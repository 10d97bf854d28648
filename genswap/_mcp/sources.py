"""Where a private supervisor's generations come from: a bundle, or a wrapped command."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Protocol

import pathspec

from ..protocol import config
from ..protocol.errors import GenswapError
from ..protocol.tree import Scanner, check_manifest

SERVER = "server"  # The plugin that a wrapped command is.
# A server's own output must not restart it.
_OUTPUT = ("*.log", "*.log.*", "*.db", "*.db-*", "*.sqlite*", "*.jsonl", "*.tmp", "*.pid", "*.out")


class Source(Protocol):
    watched: list[str]

    def look(self, state: str) -> dict[str, str]:
        """The digest of each watched file."""

    def bundle(self, state: str, files: dict[str, str]) -> str:
        """The folder to deploy."""


class BundleSource:
    def __init__(self, path: str, watch: bool) -> None:
        self._path = os.path.abspath(path)
        self._scanner: Scanner | None = None
        self.watched = [self._path] if watch else []

    def look(self, state: str) -> dict[str, str]:
        self._scanner = self._scanner or Scanner(skip=state)
        try:
            tree = self._scanner.scan(self._path, time.time_ns())
            check_manifest(tree)
        except GenswapError as error:
            return {self._path: error.message}
        return {path: f"{file.digest}{file.executable}" for path, file in tree.files.items()}

    def bundle(self, state: str, files: dict[str, str]) -> str:
        return self._path


class CommandSource:
    """The command runs in place. Its bundle only names it, and says what was on disk."""

    def __init__(
        self, command: list[str], watched: list[str], exclusive: bool, start_timeout: float
    ) -> None:
        self._command = command
        self._exclusive = exclusive
        self._start_timeout = start_timeout
        self._scanners: dict[str, Scanner] = {}
        self.watched = [os.path.abspath(path) for path in watched]

    def look(self, state: str) -> dict[str, str]:
        files = {}
        for path in self.watched:
            name = os.path.relpath(path)
            try:
                if not os.path.isdir(path):
                    files[name] = hashlib.sha256(Path(path).read_bytes()).hexdigest()
                    continue
                if path not in self._scanners:
                    self._scanners[path] = Scanner(skip=state, excluded=_ignored(path).match_file)
                found = self._scanners[path].scan(path, time.time_ns()).files
                files |= {os.path.normpath(f"{name}/{each}"): found[each].digest for each in found}
            except (OSError, GenswapError):
                files[name] = f"unreadable at {time.time()}"  # So any event counts as a change.
        return files

    def bundle(self, state: str, files: dict[str, str]) -> str:
        content = hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()
        folder = Path(state, "wrapped")
        folder.mkdir(exist_ok=True)
        (folder / config.FILE).write_text(
            f"start_timeout = {self._start_timeout}\n"
            "retire_after = 86400\n"  # A call or an open ask takes as long as its client allows.
            f"[plugins.{SERVER}]\n"
            f"command = {json.dumps(self._command, ensure_ascii=False)}\n"
            f"exclusive = {json.dumps(self._exclusive)}\n"
            f'config = {{ {config.WRAPPED} = "{content}" }}\n',
            encoding="utf-8",
        )
        return str(folder)


def _ignored(folder: str) -> pathspec.GitIgnoreSpec:
    with contextlib.suppress(OSError, ValueError):
        lines = Path(folder, ".gitignore").read_text().splitlines()
        return pathspec.GitIgnoreSpec.from_lines([*_OUTPUT, *lines])
    return pathspec.GitIgnoreSpec.from_lines(_OUTPUT)
