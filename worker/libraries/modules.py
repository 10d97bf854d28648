"""Questions about an import, which is `module` or `module:name`, that load nothing."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from importlib.machinery import NamespaceLoader, PathFinder
from typing import Any

from ...protocol.bundle.imports import is_standard


def is_loaded(each: str) -> bool:
    module, _, name = each.partition(":")
    return module in sys.modules and (not name or name in attributes_of(module))


def is_step(each: str) -> bool:
    """Whether it would load a module of a library, and not only look a name up."""
    module, _, name = each.partition(":")
    if is_standard(each) or is_loaded(each) or f"{module}.{name}" in sys.modules:
        return False
    places = attributes_of(module).get("__path__")
    return not name or bool(places and PathFinder.find_spec(f"{module}.{name}", places))


def is_namespace(module: str) -> bool:
    return type(attributes_of(module).get("__loader__")) is NamespaceLoader


def places_of(module: str) -> list[str]:
    """Its file, and for a package its folders."""
    attributes = attributes_of(module)
    folders = attributes.get("__path__")
    is_listed = type(folders) is list or is_namespace(module)
    places = [attributes.get("__file__"), *(folders if folders and is_listed else ())]
    return [each for each in places if isinstance(each, str)]


def from_folder(modules: Iterable[str], folder: str) -> list[str]:
    return [it for it in modules if any(each.startswith(f"{folder}/") for each in places_of(it))]


def attributes_of(module: str) -> dict[str, Any]:
    """A lazy module would load itself if it were asked in the usual way."""
    try:
        attributes: dict[str, Any] = object.__getattribute__(sys.modules[module], "__dict__")
    except (AttributeError, KeyError):
        return {}
    return attributes
