"""`genswap.toml`: its keys, their defaults, and errors that name the key."""

from __future__ import annotations

import os
import re
import sys
import tomllib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from .. import text, values
from ..errors import BundleInvalidError, GenswapError, did_you_mean

FILE = "genswap.toml"
# A key of `config`, by which `genswap mcp` marks the command that it wraps.
WRAPPED = "genswap_mcp"
MOST_REPLICAS = 256
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
_Table = TypeVar("_Table", bound=Struct)
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30}
_Words = Annotated[tuple[Annotated[str, Meta(min_length=1)], ...], Meta(max_length=256)]
_Ports = Annotated[tuple[Annotated[int, Meta(ge=1, le=65535)], ...], Meta(max_length=256)]


class Sandbox(Struct, frozen=True, omit_defaults=True):
    """A `[plugins.NAME.sandbox]` table. Each key allows something, so an empty one is strictest."""

    read: _Words = ()
    write: _Words = ()
    connect: _Ports = ()
    run: _Words = ()
    env: _Words = ()
    call: _Words = ()
    hooks: _Words = ()
    best_effort: bool = False

    def passed_on(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Those of the machine's variables that the plugin gets."""
        names = ("PATH", "LANG", "TZ", *self.env)
        return {name: variables[name] for name in names if name in variables}


class PluginConfig(Struct, frozen=True, omit_defaults=True):
    """A `[plugins.NAME]` table. Defaults are left out of revisions, so new keys change none."""

    config: dict[str, Any] = {}
    env: dict[str, str] = {}
    order: Annotated[int, Meta(ge=-(10**9), le=10**9)] = 0
    threads: Annotated[int, Meta(ge=1, le=1024)] = 16
    replicas: int | str = 1
    preload: bool | list[str] = True
    uses: list[str] | None = None  # None stands for all the shared files.
    enabled: bool = True
    exclusive: bool = False
    handover_timeout: Seconds | None = None
    requires: list[str] = []
    max_memory: int | str | None = None
    python: str | None = None
    command: Annotated[list[str], Meta(min_length=1)] | None = None
    sandbox: Sandbox | None = None


class Config(Struct, frozen=True):
    exclude: list[str] = []
    start_timeout: Seconds = 30
    retire_after: Annotated[float, Meta(ge=0, le=1e9)] = 300
    keep_warm: Annotated[float, Meta(ge=0, le=1e9)] = 0
    drain_budget: Seconds = 2
    handover_timeout: Seconds = 5
    settings: dict[str, Any] = {}
    plugins: dict[str, PluginConfig] = {}


def parse(data: bytes, path: str) -> Config:
    """Read the bytes of a `genswap.toml`. `path` is for error messages."""
    try:
        table = tomllib.loads(text.decode(data))
        plugins = table.pop("plugins", {})
        if not isinstance(plugins, dict):
            raise ValueError("`plugins` must hold tables such as [plugins.greeter]")
        config = _convert(table, Config, "")
        _check_sendable(config.settings, "settings")
        tables = {name: plugin_table(name, each) for name, each in plugins.items()}
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BundleInvalidError(
            f"{path}: line {line} is not UTF-8.", "Save the file as UTF-8.", {"path": path}
        ) from None
    except (ValueError, RecursionError) as error:
        problem = str(error)
        raise BundleInvalidError(
            f"{path}: {problem}{'' if problem.endswith(('.', '?')) else '.'}",
            f"Correct {FILE} and deploy again.",
            {"path": path},
        ) from None
    return msgspec.structs.replace(config, plugins=tables)


class PythonCommand(Struct, frozen=True):
    target: str
    is_module: bool
    arguments: list[str]


def python_command(command: Sequence[str]) -> PythonCommand | None:
    """What `python FILE ...` or `python -m MODULE ...` runs. None for any other command."""
    if not re.fullmatch(r"python[\d.]*", command[0].rpartition("/")[2]):
        return None
    words = list(command[1:])
    words = words[1:] if words[:1] == ["-u"] else words
    if len(words) > 1 and words[0] == "-m":
        return PythonCommand(words[1], True, words[2:])
    if words and not words[0].startswith("-"):
        return PythonCommand(words[0], False, words[1:])
    return None


def merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Tables are merged entry by entry, at every depth. Any other value is replaced."""
    both = {**base, **over}
    for key in base.keys() & over.keys():
        if isinstance(base[key], dict) and isinstance(over[key], dict):
            both[key] = merged(base[key], over[key])
    return both


def memory_limit(config: PluginConfig) -> int | None:
    """`max_memory` in bytes."""
    if config.max_memory is None:
        return None
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([a-z]*)", str(config.max_memory).lower())
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise ValueError(f'max_memory is {config.max_memory!r}, not a size such as "512MiB"')
    return int(float(match[1]) * _UNITS[match[2]])


def replica_count(config: PluginConfig) -> int:
    if isinstance(config.replicas, int):
        return config.replicas
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return min(cpus or 1, MOST_REPLICAS)


def plugin_table(name: str, table: object) -> PluginConfig:
    where = f"plugins.{name}"
    if not isinstance(table, dict):
        raise ValueError(f"`{where}` must be a table")
    if "sandbox" in table:
        table = table | {"sandbox": sandbox_table(table["sandbox"], f"{where}.sandbox.")}
    for key in table:
        if key in Sandbox.__struct_fields__ and key not in PluginConfig.__struct_fields__:
            raise ValueError(f"unknown key `{where}.{key}`. It belongs in [{where}.sandbox]")
    config = _convert(table, PluginConfig, f"{where}.")
    _check_sendable(config.config, f"{where}.config")
    try:
        memory_limit(config)
    except ValueError as error:
        raise ValueError(f"{where}.{error}") from None
    if config.replicas not in ("cpus", *range(1, MOST_REPLICAS + 1)):
        wanted = f'a number from 1 to {MOST_REPLICAS}, or "cpus"'
        raise ValueError(f"{where}.replicas is {config.replicas!r:.100}, not {wanted}")
    if config.exclusive and config.replicas != 1:
        raise ValueError(f"{where} is `exclusive`, so it has one worker and cannot have `replicas`")
    if sum(map(bool, (config.python, config.requires, config.command))) > 1:
        raise ValueError(f"{where} may have only one of `python`, `requires` and `command`")
    words = [*config.env, *config.env.values(), *(config.command or ()), config.python or ""]
    if any("\0" in word for word in words) or any("=" in key or not key for key in config.env):
        raise ValueError(f"{where} has a variable or command that no process can be given")
    return config


def sandbox_table(table: object, prefix: str) -> Sandbox:
    """`prefix` comes before each key that an error names."""
    if not isinstance(table, dict):
        raise ValueError(f"`{prefix.rstrip('.')}` must be a table")
    ports = table.get("connect")
    if isinstance(ports, list) and any(isinstance(it, str) and not it.isdecimal() for it in ports):
        raise ValueError(
            f"`{prefix}connect` takes only ports, such as [443], which are open on any host"
        )
    sandbox = _convert(table, Sandbox, prefix)
    for key in ("read", "write", "run"):
        if any("\0" in path for path in getattr(sandbox, key)):
            raise ValueError(f"`{prefix}{key}` has a path that no file can have")
    if any(re.search("[=*\0]", name) for name in sandbox.env):
        raise ValueError(f"`{prefix}env` takes the whole names of variables, and no values")
    for pattern in sandbox.call:
        if "." not in pattern and "*" not in pattern:
            raise ValueError(
                f'`{prefix}call` takes names such as "geo.where", or "geo.*" for a plugin'
            )
    return sandbox


def _convert(table: dict[str, Any], kind: type[_Table], prefix: str) -> _Table:
    for key in table:
        if key not in kind.__struct_fields__:
            hint = did_you_mean(key, kind.__struct_fields__)
            known = f" The keys are {', '.join(kind.__struct_fields__)}."
            raise ValueError(f"unknown key `{prefix}{key}`.{hint or known}")
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        hint = " Write it without quotes." if problem.endswith("got `str`") else ""
        if problem.startswith("Expected `array"):
            hint = " Write it as a list, in square brackets."
        raise ValueError(f"`{prefix}{key.rstrip('`')}`: {problem}.{hint}") from None


def _check_sendable(table: dict[str, Any], where: str) -> None:
    try:
        values.pack(table)
    except GenswapError as error:
        raise ValueError(f"`{where}`: {error.message}") from None
