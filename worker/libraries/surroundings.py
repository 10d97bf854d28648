"""What a plugin's quiet statements can set before an import, and what an import can set for them.

A template sets these as a plugin last did, imports, and then puts them back. So the plugin starts
in untouched surroundings, and each import has its effect on them only when the plugin comes to it.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from ..threads.real import threads_are_green
from .modules import attributes_of, from_folder

# A key is a kind and a name. A variable that is not set and a logger that is untouched are left
# out of the surroundings, and are None in a difference.
Key = tuple[str, Any]
Surroundings = dict[Key, Any]
PATH, FOLDER, _FILTERS = ("sys.path", ""), ("the working directory", ""), ("filters", "")
# What an import does to these stays done, since their values hold paths of one process alone.
_LASTING = {PATH, FOLDER}
_FIRST_PATH = frozenset(sys.path)
_MODULE = re.compile(r"(?!__pycache__)\w+(\.py|\..*so)?")
_encode = msgspec.msgpack.Encoder(order="sorted").encode


class _Logger(NamedTuple):
    level: int = logging.NOTSET
    handlers: tuple[tuple[Any, ...], ...] = ()  # Each is a handler, followed by its settings.
    propagate: bool = True
    filters: tuple[Any, ...] = ()
    disabled: bool = False


_UNTOUCHED = _Logger()


class UnrepeatableError(Exception):
    """Another process could not set up the same. The text says what the plugin has done."""


def look() -> Surroundings:
    found: Surroundings = {("variable", name): value for name, value in _variables().items()}
    found[PATH], found[_FILTERS] = tuple(sys.path), tuple(warnings.filters)
    if folder := _working_directory():
        found[FOLDER] = folder
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            handlers = tuple((it, it.level, it.formatter, *it.filters) for it in logger.handlers)
            state = (logger.level, handlers, logger.propagate, (*logger.filters,), logger.disabled)
            if state != _UNTOUCHED:
                found["logger", logger.name] = _Logger(*state)
    return found


def glance() -> object:
    """What is cheap enough to compare at every import, and so leaves out loggers and filters."""
    return _variables().copy(), sys.path[:], _working_directory(), threads_are_green()


def difference(old: Surroundings, new: Surroundings) -> Surroundings:
    if old == new:
        return {}
    changed = {key: value for key, value in new.items() if old.get(key) != value}
    return changed | dict.fromkeys(old.keys() - new.keys())


def redoable(effect: Surroundings) -> Surroundings:
    """The part of an import's effect that is undone at first, and done again for the plugin."""
    return {key: value for key, value in effect.items() if key not in _LASTING}


def put_back(start: Surroundings, description: bytes, effects: Iterable[Surroundings]) -> None:
    """Undo what `repeat` has done, and these effects of imports."""
    keys = {key for key, _ in _described(description)}.union(*effects)
    put({key: start.get(key) for key in keys})


def put(changes: Surroundings) -> None:
    for (kind, name), value in changes.items():
        if kind == "variable" and value is None:
            os.environb.pop(name, None)
        elif kind == "variable":
            os.environb[name] = value
        elif kind == "logger":
            logger, state = logging.getLogger(name), value or _UNTOUCHED
            logger.handlers[:], logger.filters[:] = [it[0] for it in state.handlers], state.filters
            logger.propagate, logger.disabled = state.propagate, state.disabled
            logger.setLevel(state.level)
        elif kind == "filters":
            warnings.resetwarnings()  # This also makes Python forget which ones it has shown.
            warnings.filters.extend(value)  # type: ignore[attr-defined]
        elif kind == PATH[0]:
            sys.path[:] = value
        elif value is not None:
            with contextlib.suppress(OSError):  # It is gone, so no plugin will get there either.
                os.chdir(value)


def describe(changes: Surroundings, bundle: str) -> bytes:
    """`changes` in a form that `repeat` can use in a process with another copy than `bundle`."""
    described = []
    for kind, name in sorted(changes):
        value = changes[kind, name]
        if kind == "logger":
            state = value or _UNTOUCHED
            value = (state.level, bool(state.handlers), state.propagate)
        elif kind == "filters":
            value = [_describe_filter(each, bundle) for each in value]
        elif kind == PATH[0]:
            value = list(_describe_path(value, bundle))
        elif value is not None and os.fsencode(bundle) in (value := os.fsencode(value)):
            raise UnrepeatableError(f"points {name_of((kind, name))} at its copy of the bundle")
        described.append(((kind, name), value))
    return _encode(described) if described else b""


def repeat(description: bytes, done: bytes) -> None:
    """Do what `describe` told of, but for what an earlier description has `done` already."""
    earlier = _described(done)
    for (kind, name), value in (it for it in _described(description) if it not in earlier):
        if kind == "logger":
            level, has_handlers, propagate = value
            stand_in = (logging.NullHandler(),)
            value = _Logger(level, (stand_in,) if has_handlers else (), propagate)
        elif kind == "filters":
            value = [_filter(*each) for each in value]
        elif kind == PATH[0]:
            value = [os.fsdecode(place) for place, is_bundle, _ in value if not is_bundle]
        put({(kind, name): value})


def settings_in(description: bytes) -> set[Key]:
    """What the plugin has set, and no import may change. Any import may add a warning filter."""
    return {key for key, _ in _described(description)} - {_FILTERS}


def name_of(key: Key) -> str:
    kind, name = key
    return f"the {kind} {os.fsdecode(name)}" if name else kind


def _variables() -> dict[bytes, bytes]:
    """Going through `os.environ` itself decodes every entry, which would show in a swap."""
    return os.environ._data  # type: ignore[attr-defined, no-any-return]


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # It has been deleted.
        return None


def _described(description: bytes) -> list[tuple[Key, Any]]:
    return msgspec.msgpack.decode(description, type=list[tuple[Key, Any]]) if description else []


def _describe_path(places: tuple[object, ...], bundle: str) -> Iterator[tuple[object, ...]]:
    """A folder that the plugin adds is listed, since a new module in it may hide a library."""
    for place in places:
        if not isinstance(place, str) or "/__pycache__/" in place:
            continue  # Python ignores the first kind, and the second is the worker's own.
        inside = os.path.normpath(place).removeprefix(bundle)
        names = []
        if inside and place not in _FIRST_PATH:
            with contextlib.suppress(OSError):
                names = sorted(filter(_MODULE.fullmatch, os.listdir(place or ".")))
        is_bundle = bundle in place
        yield os.fsencode(place.replace(bundle, "")), is_bundle, names


def _describe_filter(each: tuple[Any, ...], bundle: str) -> tuple[object, ...]:
    action, message, category, module, line = each
    home, name = category.__module__, category.__qualname__
    if attributes_of(home).get(name) is not category or from_folder([home], bundle):
        raise UnrepeatableError(f"sets a warning filter for its own class {name}")
    patterns = [
        (it.pattern, it.flags) if type(it) is re.Pattern else it for it in (message, module)
    ]
    return action, *patterns, home, name, line


def _filter(action: str, message: Any, module: Any, home: str, name: str, line: int) -> object:
    category = attributes_of(home).get(name, Warning)
    message, module = (re.compile(*it) if type(it) is list else it for it in (message, module))
    return action, message, category, module, line
