"""From a type annotation to a check of values, and to a JSON Schema.

msgspec does the work. What it refuses, above all a union whose members it cannot tell apart at a
glance, is taken apart here until it does not. pydantic is used only for what is its own.
"""

from __future__ import annotations

import dataclasses
import enum
import pathlib
import types
import typing
from collections import abc
from datetime import datetime
from typing import Any

import msgspec

from . import pydantic_types

Schema = dict[str, Any]
Convert = abc.Callable[[Any], Any]  # Raises ValueError for a value that does not fit.
Check = tuple[Convert, Schema]

# Asking msgspec for these schemas would cost a swap 0.1 ms per tool.
_SIMPLE: dict[object, Schema] = {
    Any: {},
    str: {"type": "string"},
    int: {"type": "integer"},
    float: {"type": "number"},
    bool: {"type": "boolean"},
    datetime: {"type": "string", "format": "date-time"},
}
_LISTS = (list, set, frozenset, tuple, abc.Sequence, abc.Collection, abc.Iterable)


class Checks:
    """Makes the checks for a tool's parameters, or for its result, which share definitions."""

    def __init__(self, for_results: bool = False) -> None:
        self._for_results = for_results
        self._definitions: Schema = {}
        self._open: dict[int, list[Convert]] = {}  # The hints that are being taken apart.

    def compile(self, hint: Any) -> Check:
        """Raises TypeError for a `hint` that no value on the wire can fit."""
        if (hint is Any or type(hint) is type) and hint in _SIMPLE:
            return _converter(hint), dict(_SIMPLE[hint])
        if id(hint) in self._open:  # It contains itself.
            later = self._open[id(hint)]
            return lambda given: later[0](given), {}
        try:
            if pydantic_types.is_theirs(hint):
                return pydantic_types.converter(hint), self._pydantic_schema(hint)
            return _converter(hint), self._msgspec_schema(hint)
        except (TypeError, RecursionError) as refusal:
            later = self._open[id(hint)] = []
            try:
                check = self._take_apart(hint)
            finally:
                del self._open[id(hint)]
            if check is None:
                raise TypeError(str(refusal)) from None
            later.append(check[0])
            return check

    def standalone(self, schema: Schema) -> Schema:
        """`schema` with its top level written out, and its definitions inside it."""
        definitions = self._definitions
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            schema = definitions[name]
            if f"#/$defs/{name}'" not in repr(definitions):
                definitions = {key: each for key, each in definitions.items() if key != name}
        return {**schema, "$defs": definitions} if definitions else schema

    def _take_apart(self, hint: Any) -> Check | None:
        origin, members = typing.get_origin(hint), typing.get_args(hint)
        if origin in (typing.Union, types.UnionType):
            checks, schemas = zip(*map(self.compile, members), strict=True)
            return _first_fit(checks), {"anyOf": list(schemas)}
        if origin in _LISTS and members and members[1:] in ((), (...,)):
            item, schema = self.compile(members[0])
            kind = origin if origin in (set, frozenset, tuple) else list
            as_list = _converter(list)
            return lambda given: kind(map(item, as_list(given))), {"type": "array", "items": schema}
        if origin in (dict, abc.Mapping) and members:
            value, schema = self.compile(members[1])
            as_map = _converter(types.GenericAlias(dict, (members[0], Any)))
            whole = {"type": "object", "additionalProperties": schema}
            return lambda given: {k: value(v) for k, v in as_map(given).items()}, whole
        if pydantic_types.is_theirs(hint):
            return None  # Its constraints must not be dropped in silence.
        if origin is typing.Literal or isinstance(hint, enum.EnumType):
            return _choice(members or list(hint))
        if isinstance(hint, type) and (dataclasses.is_dataclass(hint) or typing.is_typeddict(hint)):
            return self._record(hint)
        if isinstance(hint, typing.ForwardRef):  # Where an alias names itself.
            return self.compile(Any)
        if origin is typing.Annotated or hasattr(hint, "__value__"):
            return self.compile(members[0] if members else hint.__value__)
        return None

    def _record(self, kind: Any) -> Check:
        hints = typing.get_type_hints(kind)
        if typing.is_typeddict(kind):
            required = [name for name in hints if name in kind.__required_keys__]
        else:
            fields = [each for each in dataclasses.fields(kind) if each.init]
            hints = {each.name: hints[each.name] for each in fields}
            unset = (dataclasses.MISSING,) * 2
            required = [
                each.name for each in fields if (each.default, each.default_factory) == unset
            ]
        checks = {name: self.compile(hint) for name, hint in hints.items()}
        as_map = _converter(dict)

        def convert(given: object) -> object:
            fields = as_map(given)
            for name in required:
                if name not in fields:
                    raise ValueError(f"{kind.__name__} lacks its field `{name}`")
            return kind(
                **{name: checks[name][0](fields[name]) for name in checks if name in fields}
            )

        properties = {name: schema for name, (_, schema) in checks.items()}
        if self._for_results:
            for name, field in getattr(kind, "__dataclass_fields__", {}).items():
                if name in properties and field.default is None:
                    properties[name] = {**properties[name], "default": None}
        return convert, {"type": "object", "properties": properties, "required": required}

    def _msgspec_schema(self, hint: Any) -> Schema:
        def custom(kind: Any) -> Schema:
            if kind is object:
                return {"description": "any value"}
            if issubclass(kind, pathlib.PurePath):
                return {"type": "string", "format": "path"}
            if not pydantic_types.is_theirs(kind):
                raise TypeError(
                    f"{kind.__name__} is no dataclass, TypedDict, enum or pydantic model"
                )
            return self._pydantic_schema(kind)

        (schema,), found = msgspec.json.schema_components([hint], schema_hook=custom)
        return self._hoisted(schema, found)

    def _pydantic_schema(self, hint: Any) -> Schema:
        schema = pydantic_types.schema(hint, self._for_results)
        return self._hoisted(schema, schema.pop("$defs", {}))

    def _hoisted(self, schema: Schema, found: Schema) -> Schema:
        """Keep what `schema` refers to, under new names if another class has taken one."""
        if any(self._definitions.get(name, each) != each for name, each in found.items()):
            names = {name: f"{name}_{len(self._definitions)}" for name in found}
            schema = _renamed(schema, names)
            found = {names[name]: _renamed(each, names) for name, each in found.items()}
        self._definitions.update(found)
        return schema


def _renamed(schema: Any, names: dict[str, str]) -> Any:
    if isinstance(schema, dict):
        return {key: _renamed(each, names) for key, each in schema.items()}
    if isinstance(schema, list):
        return [_renamed(each, names) for each in schema]
    name = schema.removeprefix("#/$defs/") if isinstance(schema, str) else schema
    return f"#/$defs/{names[name]}" if name != schema and name in names else schema


def _converter(hint: Any) -> Convert:
    def convert(given: object) -> object:
        try:
            return msgspec.convert(given, hint, dec_hook=_build)
        except msgspec.ValidationError as error:
            if "`key`" not in str(error):
                raise
        # JSON callers can only give a map's int keys as strings.
        return msgspec.convert(given, hint, dec_hook=_build, str_keys=True)

    return convert


def _build(kind: type, given: Any) -> object:
    if kind is object:
        return given
    return pydantic_types.converter(kind)(given) if pydantic_types.is_theirs(kind) else kind(given)


def _first_fit(checks: abc.Sequence[Convert]) -> Convert:
    def convert(given: object) -> object:
        problems = []
        for check in checks:
            try:
                return check(given)
            except (ValueError, msgspec.ValidationError) as error:
                problems.append(str(error))
        raise ValueError("; or: ".join(problems))

    return convert


def _choice(options: abc.Sequence[object]) -> Check:
    forms = [msgspec.json.decode(msgspec.json.encode(each)) for each in options]

    def convert(given: object) -> object:
        if given not in forms:
            raise ValueError(f"Expected one of {forms}")
        return options[forms.index(given)]

    return convert, {"enum": forms}
