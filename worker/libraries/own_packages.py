"""Lets the bundle's own packages be loaded from one copy, and serve in a worker of another.

That takes two things. Each of the bundle's files that they used must be the same in the other
copy. And each path that they kept must be made to lead there, or they would read old files.
"""

from __future__ import annotations

import _imp
import contextlib
import gc
import hashlib
import inspect
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from operator import setitem
from pathlib import PurePath
from types import CellType, CodeType
from typing import Any

from ...protocol.system.files import has_changed, mark_of
from .inputs import Inputs
from .modules import attributes_of, from_folder, places_of

_Store = Callable[[Any], object]
# Python 3.14 lists its own table of interned strings among the objects. This is a key of it alone.
_INTERNED = sys.intern("genswap interned this")


class OwnPackages:
    def __init__(self) -> None:
        self.folder = ""  # The copy that they were loaded from.
        self.modules: dict[str, CodeType | None] = {}
        self._used: list[tuple[bytes, object]] = []  # What each relative path held.
        self._looked_at: list[tuple[bytes, object]] = []
        self._texts: list[tuple[_Store, Any]] = []
        self._paths: list[PurePath] = []

    def take_note(self, modules: set[str], inputs: Inputs) -> None:
        """Take over from `inputs` what these new modules have learned from the copy."""
        prefix = os.fsencode(self.folder)
        for name in from_folder(modules, self.folder):
            self.modules[name] = getattr(attributes_of(name).get("__loader__"), "code", None)
            for place in places_of(name):
                inputs.note_read(place)
        for path, mark in inputs.read.items():
            if (path + b"/").startswith(prefix + b"/"):
                content = _content_of(path)
                # If it has changed since it was read, we cannot say what it held.
                is_as_read = not has_changed(mark, mark_of(path)) or type(content) is frozenset
                self._used.append((path.removeprefix(prefix), content if is_as_read else object()))
        for path in inputs.looked_at:
            if path.startswith(prefix + b"/"):
                self._looked_at.append((path.removeprefix(prefix), _kind_of(path)))
        inputs.forget_below(prefix)

    def find_paths(self) -> str | None:
        """Find all that leads to the copy. Returns the kind of an object that cannot be changed."""
        if not self.modules:
            return None
        self._forget_caches()
        self._texts, self._paths, stuck = [], [], None
        for holder in _all_containers():
            kind = type(holder)
            if issubclass(kind, PurePath):
                if self._leads_here(str(holder)):
                    self._paths.append(holder)
                continue
            count = sum(map(self._leads_here, gc.get_referents(holder)))
            found = _contents(holder) if count or issubclass(kind, type) else ()
            texts = [(store, value) for store, value in found if self._leads_here(value)]
            self._texts += texts
            # A key that is changed would no longer be found by its hash.
            keys = holder if kind in (dict, set, frozenset) else ()
            keys = (str(key) if issubclass(type(key), PurePath) else key for key in keys)
            if len(texts) < count or any(map(self._leads_here, keys)):
                stuck = kind.__name__
        return stuck

    def first_changed(self, folder: str) -> bytes | None:
        """The relative path of something that they used, and which differs in that copy."""
        prefix = os.fsencode(folder)
        for noted, look in ((self._used, _content_of), (self._looked_at, _kind_of)):
            for path, was in dict.fromkeys(noted):
                if look(prefix + path) != was:
                    return path[1:] or b"."
        return None

    def move_to(self, folder: str) -> None:
        """Make all that `find_paths` has found lead to this copy instead."""
        old, self.folder = self.folder, folder
        for store, text in self._texts:
            moved = os.fsdecode(text).replace(old, folder)
            store(moved if type(text) is str else os.fsencode(moved))
        # A path's parts may be among those texts, so it is rebuilt from what it says by now.
        for path in self._paths:
            _overwrite(path, type(path)(str(path).replace(old, folder)))
        self._texts, self._paths = [], []
        for code in filter(None, self.modules.values()):
            _imp._fix_co_filename(code, code.co_filename.replace(old, folder))  # type: ignore[attr-defined]

    def _forget_caches(self) -> None:
        for place in [it for it in sys.path_importer_cache if str(it).startswith(self.folder)]:
            del sys.path_importer_cache[place]
        linecache.clearcache()
        inspect.modulesbyfile.clear()

    def _leads_here(self, value: object) -> bool:
        """Our own mention of the folder, which is also the one on `sys.path`, does not count."""
        if type(value) is bytes:
            return os.fsencode(self.folder) in value
        return type(value) is str and self.folder in value and value is not self.folder


def _all_containers() -> Iterator[Any]:
    gc.unfreeze()  # Frozen objects are not listed.
    gc.collect()
    containers, seen = gc.get_objects(), set[int]()
    for container in containers:
        if type(container) is not dict or _INTERNED not in container:
            yield container
        # A dict or a tuple that holds only such things as text is not listed either.
        for each in gc.get_referents(container):
            if type(each) in (dict, tuple) and not gc.is_tracked(each) and id(each) not in seen:
                seen.add(id(each))
                containers.append(each)


def _contents(holder: Any) -> Iterator[tuple[_Store, object]]:
    """Each value that can be replaced in an object, with a function that does so."""
    kind = type(holder)
    if issubclass(kind, dict):
        yield from ((partial(dict.__setitem__, holder, k), v) for k, v in dict.items(holder))
    elif kind is list:
        yield from ((partial(setitem, holder, index), it) for index, it in enumerate(holder))
    elif kind is CellType:
        yield partial(setattr, holder, "cell_contents"), holder.cell_contents
    else:
        # Python caches what a class holds, and is told of a change only in this way.
        store = type.__setattr__ if issubclass(kind, type) else object.__setattr__
        with contextlib.suppress(AttributeError):
            for name, value in object.__getattribute__(holder, "__dict__").items():
                yield partial(store, holder, name), value


def _overwrite(path: PurePath, new: PurePath) -> None:
    """Changing the object itself also reaches a tuple, or a default argument, that holds it."""
    for name in (it for kind in type(path).__mro__ for it in vars(kind).get("__slots__", ())):
        with contextlib.suppress(AttributeError):
            delattr(path, name)
        with contextlib.suppress(AttributeError):
            setattr(path, name, getattr(new, name))


def _content_of(path: bytes) -> object:
    try:
        with open(path, "rb", buffering=0) as file:
            return hashlib.file_digest(file, "sha256").digest()
    except IsADirectoryError:
        return frozenset(os.listdir(path)) - {b"__pycache__"}
    except OSError:
        return None


def _kind_of(path: bytes) -> object:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mode
    return None
