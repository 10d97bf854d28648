"""Reads `--overlay` and `--env-file`. An error names the file and the line, and quotes no value."""

from __future__ import annotations

import bisect
import contextlib
import io
import os
import re
import stat
import tomllib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from ...protocol import text
from ...protocol.bundle.config import MOST_REPLICAS, plugin_table, sandbox_table
from ...protocol.errors import did_you_mean
from ..model.overlay import EVERY_PLUGIN, Overlay, OverlayError, malformed
from ..system.secrets import Secrets
from ..system.side_thread import SideThread
from ..tasks.promises import Promise

_MOST_BYTES = 128 * 1024  # Linux starts no process that has a longer variable.
# The keys that a plugin's table may have here, and what each takes.
_KEYS = {
    "config": "a table of values that can be sent",
    "env": "a table of strings, each in quotes",
    "threads": "a whole number from 1 to 1024",
    "replicas": f'a whole number from 1 to {MOST_REPLICAS}, or "cpus"',
    "max_memory": 'a size such as "512MiB"',
    "sandbox": "a table",
}
_Fault = tuple[tuple[str, ...], str]  # The keys that lead to it, and what is wrong there.
T = TypeVar("T")


class _Malformed(Exception):
    def __init__(self, line: int, problem: str) -> None:
        self.line, self.problem = line, problem


class OverlayFiles:
    def __init__(
        self, overlay: str | None, env_file: str | None, secrets: Secrets, thread: SideThread
    ) -> None:
        self._overlay = overlay
        self._env_file = env_file
        self._secrets = secrets
        self._thread = thread
        self._salt = os.urandom(16)
        self.paths = [path for path in (overlay, env_file) if path]

    def read(self) -> Promise[Overlay]:
        return self._thread.submit(self._read)

    def _read(self) -> Overlay:
        path = self._overlay or ""
        tables, lines = _load(path, "overlay", _parse_overlay) if path else ({}, [])
        variables = _load(self._env_file, "env file", _parse_env) if self._env_file else {}
        # A sandbox holds no secret, and the remedy for a refusal must be free to name its paths.
        secret = {name: table | {"sandbox": None} for name, table in tables.items()}
        self._secrets.learn({**secret, "": variables})
        return Overlay(tables, variables, path, partial(_line_of, lines), self._salt)


def _load(path: str, what: str, parse: Callable[[str], T]) -> T:
    try:
        # A pipe would be empty at the next deploy, which would then drop every secret.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise OSError(0, "it is no regular file, and each deploy reads it again")
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise OSError(0, "it is larger than 128 KiB")
        return parse(text.decode(data))
    except OSError as error:
        message = f"The {what} {path} cannot be read: {error.strerror}."
        remedy = "Put the file in place and try again."
        raise OverlayError(text.sendable(message), remedy, {"path": path}) from None
    except UnicodeDecodeError as error:
        line, problem = data.count(b"\n", 0, error.start) + 1, "this is not UTF-8."
    except _Malformed as error:
        line, problem = error.line, error.problem
    raise malformed(path, line, problem)


def _parse_env(source: str) -> dict[str, str]:
    """`dotenv_values` would spoil a secret in silence.

    It skips a line that it cannot read, expands `${NAME}` even in single quotes, and takes a name
    that is not set for an empty text.
    """
    from dotenv.parser import parse_stream
    from dotenv.variables import Variable, parse_variables

    variables: dict[str, str] = {}
    for name, value, (written, line), has_error in parse_stream(io.StringIO(source)):
        line += written.removesuffix(written.lstrip()).count("\n")  # It begins with blank lines.
        if name is None and not has_error:
            continue
        if name is None or value is None or "=" in name or "\0" in written:
            raise _Malformed(line, "this is not NAME=VALUE, or a quote is left open.")
        if "${" in value and not written.partition("=")[2].lstrip().startswith("'"):
            known, parts = os.environ | variables, list(parse_variables(value))
            if any(
                isinstance(it, Variable) and known.get(it.name, it.default) is None for it in parts
            ):
                problem = "a ${NAME} here is not set. If it is only text, put it in single quotes."
                raise _Malformed(line, problem)
            value = "".join(part.resolve(known) for part in parts)
        variables[name] = value
    return variables


def _parse_overlay(source: str) -> tuple[dict[str, dict[str, Any]], list[str]]:
    lines = source.split("\n")
    try:
        document = tomllib.loads(source)
    except (ValueError, RecursionError) as error:  # Its own words may quote a part of a value.
        place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = int(place[1]) if place else _first_unparsed(lines)
        problem = "this is not TOML. Look for a missing quote, a lone backslash or a repeated key."
        raise _Malformed(line, problem) from None
    for keys, problem in _faults(document):
        raise _Malformed(_line_of(lines, keys), problem)
    tables = document.get("plugins", {})
    for table in tables.values():
        if "sandbox" in table:
            table["sandbox"] = sandbox_table(table["sandbox"], "")
    return tables, lines


def _faults(document: dict[str, Any]) -> Iterator[_Fault]:
    only_tables = "an overlay holds only tables such as [plugins.greeter]."
    for top, plugins in document.items():
        if top != "plugins" or not isinstance(plugins, dict):
            yield (top,), f"`{top}`: {only_tables}"
            continue
        for name, table in plugins.items():
            if isinstance(table, dict):
                yield from _faults_in_table(name, table)
            else:
                yield (top, name), f"`{top}.{name}`: {only_tables}"


def _faults_in_table(name: str, table: dict[str, Any]) -> Iterator[_Fault]:
    for key, value in table.items():
        keys, where = ("plugins", name, key), f"`plugins.{name}.{key}`"
        if key not in _KEYS:
            hint = did_you_mean(key, _KEYS) or f" It can set {', '.join(_KEYS)}."
            yield keys, f"an overlay cannot set {where}.{hint}"
            continue
        if name == EVERY_PLUGIN and key != "sandbox":
            yield keys, f'[plugins."*"] can have only a `sandbox`, and not `{key}`.'
        # Each entry is judged alone, so that the error has its own line.
        parts: dict[tuple[str, ...], object] = {keys: value}
        if isinstance(value, dict) and value:
            parts = {(*keys, entry): {entry: each} for entry, each in value.items()}
        for at, part in parts.items():
            try:
                plugin_table(name, {key: part})
            except ValueError as error:
                is_public = key == "sandbox"  # The error for any other key may quote a secret.
                said = str(error) if str(error).endswith((".", "?")) else f"{error}."
                yield at, said if is_public else f"{where} must be {_KEYS[key]}."


def _line_of(lines: list[str], keys: tuple[str, ...]) -> int:
    """tomllib keeps no positions, so this finds the fewest first lines that have the keys."""

    def has_keys(count: int) -> bool:
        found = _parsed_start(lines, count)[1]
        for key in keys:
            if key not in found:
                return False
            found = found[key]
        return True

    return bisect.bisect_left(range(len(lines)), True, key=has_keys)


def _first_unparsed(lines: list[str]) -> int:
    """The line of a quote or a bracket that is still open at the end of the file."""
    return _parsed_start(lines, len(lines))[0] + 1


def _parsed_start(lines: list[str], most: int) -> tuple[int, Any]:
    """The most lines that are TOML by themselves, and what they hold."""
    for count in range(most, 0, -1):
        with contextlib.suppress(ValueError, RecursionError):
            return count, tomllib.loads("\n".join(lines[:count]))
    return 0, {}
