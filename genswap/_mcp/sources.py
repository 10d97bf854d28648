"""Where a private supervisor's generations come from: a bundle, or a wrapped command."""

from __future__ import annotations

import hashlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Protocol

import tomli_w

from ..protocol.bundle import config
from ..protocol.bundle.gitignore import ignored_below
from ..protocol.bundle.tree import Scanner, check_manifest, watched
from ..protocol.errors import GenswapError
from ..protocol.files import forget_bytecode, replacing
from ..protocol.text import printable

SERVER = "server"  # The plugin that a wrapped command is.


class Source(Protocol):
    watched: list[str]

    def look(self) -> dict[str, str]:
        """The digest of each watched file."""

    def bundle(self, state: str, files: dict[str, str]) -> str:
        """The folder to deploy."""


class BundleSource:
    def __init__(self, path: str, watch: bool) -> None:
        self._path = os.path.abspath(path)
        self._scanner = Scanner()
        self.watched = [self._path] if watch else []

    def look(self) -> dict[str, str]:
        try:
            tree = self._scanner.scan(self._path, time.time_ns())
            check_manifest(tree)
        except GenswapError as error:
            return {self._path: error.message}
        return {path: f"{file.digest}{file.executable}" for path, file in watched(tree).items()}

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
        self._latest: dict[str, str] = {}
        self.watched = [os.path.abspath(path) for path in watched]
        self._scanners = {path: Scanner() for path in self.watched}

    def look(self) -> dict[str, str]:
        files = {}
        for path in self.watched:
            name = os.path.relpath(path)
            try:
                if not os.path.isdir(path):
                    files[name] = hashlib.sha256(Path(path).read_bytes()).hexdigest()
                    continue
                found = self._scanners[path].scan(path, time.time_ns(), ignored_below(path)).files
                files |= {os.path.normpath(f"{name}/{each}"): found[each].digest for each in found}
            except (OSError, GenswapError) as error:
                if files.setdefault(name, str(error)) != self._latest.get(name):
                    print(printable(f"genswap: {name} cannot be watched: {error}"), file=sys.stderr)
        for name, digest in files.items():
            if digest != self._latest.get(name):
                forget_bytecode(os.path.abspath(name))
        self._latest = files
        return files

    def bundle(self, state: str, files: dict[str, str]) -> str:
        content = hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()
        folder = Path(state, "wrapped")
        folder.mkdir(exist_ok=True)
        server = {
            "command": self._command,
            "exclusive": self._exclusive,
            "config": {config.WRAPPED: content},
        }
        settings = {
            "start_timeout": self._start_timeout,
            "handover_timeout": self._start_timeout,
            "retire_after": 86400,  # A call or an open ask takes as long as its client allows.
            "plugins": {SERVER: server},
        }
        with replacing(folder / config.FILE) as file:  # The supervisor may be reading the last one.
            tomli_w.dump(settings, file)
        return str(folder)
