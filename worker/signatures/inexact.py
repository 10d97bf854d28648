"""Whether a correct result may be sent in a form that its annotation's schema does not allow.

Such a schema still tells a reader what to expect, and a deploy what has changed. It is marked, so
that no result is refused for its sake.
"""

from __future__ import annotations

import dataclasses
import enum
import typing
from collections import abc
from typing import Any

import msgspec

from . import pydantic_types

INEXACT = {"$comment": "A result may be sent in a form that this schema does not describe."}
_ABSTRACT = (abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)


def is_inexact(hint: Any) -> bool:
    found, seen = [hint], {id(hint)}
    try:
        for each in found:  # It grows as we go.
            if _has_other_forms(each):
                return True
            fresh = {id(part): part for part in _parts(each) if id(part) not in seen}
            seen.update(fresh)
            found += fresh.values()
    except Exception:  # Reading a class's annotations runs them, and they may raise anything.
        return True
    return False


def _has_other_forms(hint: Any) -> bool:
    if (typing.get_origin(hint) or hint) in _ABSTRACT:
        # Unless its items are containers or records, it may be a string, bytes or a map.
        item = next(iter(typing.get_args(hint)), Any)
        item = typing.get_origin(item) or item
        return item not in (dict, list) and not _fields(item)
    if isinstance(hint, enum.EnumType):
        # A flag has more values than members, as has any enum that makes them when asked.
        bases = hint.__mro__[: hint.__mro__.index(enum.Enum)]
        return not hint.__members__ or any("_missing_" in vars(each) for each in bases)
    if pydantic_types.has_own_serializer(hint):
        return True
    if fields := _fields(hint):
        if hasattr(hint, "__attrs_attrs__") and any(name.startswith("_") for name in fields):
            return True  # These are not sent.
        # A subclass may add fields, but must send those that it inherits as they are described.
        inherited = (_fields(each) for each in type.__subclasses__(hint))
        return any(each.get(name) != form for each in inherited for name, form in fields.items())
    return False


def _parts(hint: Any) -> abc.Iterator[Any]:
    yield from typing.get_args(hint)
    if (origin := typing.get_origin(hint)) not in _ABSTRACT:
        yield origin
    for name in ("__value__", "__supertype__", "__bound__"):  # An alias, a NewType, a TypeVar.
        yield getattr(hint, name, None)
    yield from pydantic_types.classes_in(hint)
    if fields := _fields(hint):
        yield from type.__subclasses__(hint)
        if not hasattr(hint, "model_dump"):
            yield from (form[0] for form in fields.values())


def _fields(kind: Any) -> dict[str, tuple[Any, ...]]:
    """Each field of a record, with its type first and then all else that decides how it is sent."""
    if not isinstance(kind, type):
        return {}
    if issubclass(kind, msgspec.Struct):
        config = kind.__struct_config__
        layout = config.tag_field, config.tag, config.array_like and len(kind.__struct_fields__)
        fields = {each.name: (each.type, each.encode_name) for each in msgspec.structs.fields(kind)}
        return {**fields, "": (None, *layout)}
    if hasattr(kind, "model_dump"):
        return pydantic_types.fields(kind)
    is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__")
    if is_record or issubclass(kind, dict | tuple):  # A TypedDict or a NamedTuple has annotations.
        hints = typing.get_type_hints(kind, include_extras=True)
        names = [each.name for each in getattr(kind, "__attrs_attrs__", ())] or hints
        return {name: (hints.get(name),) for name in names}
    return {}
