"""From a type annotation to a check of values, and to a JSON Schema.

msgspec does the work. pydantic is used only for what is its own, and only if the plugin loaded it.
"""

from __future__ import annotations

import pathlib
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import msgspec

Schema = dict[str, Any]
Convert = Callable[[Any], Any]  # Raises ValueError for a value that does not fit.
_PLAIN: dict[object, str] = {str: "string", int: "integer", float: "number", bool: "boolean"}


def compile_check(hint: Any, definitions: Schema) -> tuple[Convert, Schema]:
    """Adds to `definitions` what the schema refers to. Raises TypeError for an unfit `hint`."""

    def convert(given: object) -> object:
        # JSON callers can only give a map's int keys as strings.
        str_keys = type(given) is dict and all(type(key) is str for key in given)
        return msgspec.convert(given, hint, dec_hook=_build, str_keys=str_keys)

    if hint is Any:
        return convert, {}
    if type(hint) is type and hint in _PLAIN:
        return convert, {"type": _PLAIN[hint]}  # Spares a swap 0.1 ms per tool.
    if _has_pydantic_constraints(hint):
        adapter = sys.modules["pydantic"].TypeAdapter(hint)
        return adapter.validate_python, _hoisted(adapter.json_schema(), definitions)
    try:
        return convert, _schema(hint, definitions)
    except TypeError:
        if typing.get_origin(hint) not in (typing.Union, types.UnionType):
            raise
    # msgspec takes only unions whose members it can tell apart at a glance.
    members = [compile_check(each, definitions) for each in typing.get_args(hint)]
    return _first_fit([check for check, _ in members]), {"anyOf": [each for _, each in members]}


def standalone(schema: Schema, definitions: Schema) -> Schema:
    """One schema with its top level written out, and its definitions inside it."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        schema = definitions[name]
        if f"#/$defs/{name}'" not in repr(definitions):
            definitions = {key: each for key, each in definitions.items() if key != name}
    return {**schema, "$defs": definitions} if definitions else schema


def _schema(hint: Any, definitions: Schema) -> Schema:
    def custom(kind: Any) -> Schema:
        if kind is object:
            return {"description": "any value"}
        if issubclass(kind, pathlib.PurePath):
            return {"type": "string", "format": "path"}
        if not hasattr(kind, "model_json_schema"):
            raise TypeError(f"{kind.__name__} is no dataclass, TypedDict, enum or pydantic model")
        return _hoisted(kind.model_json_schema(), definitions)

    (schema,), found = msgspec.json.schema_components([hint], schema_hook=custom)
    definitions.update(found)
    return schema


def _hoisted(schema: Schema, definitions: Schema) -> Schema:
    definitions.update(schema.pop("$defs", {}))
    return schema


def _has_pydantic_constraints(hint: Any) -> bool:
    if "pydantic" not in sys.modules:
        return False
    marks = (type(each).__module__ for each in getattr(hint, "__metadata__", ()))
    return any(mark.startswith(("pydantic", "annotated_types")) for mark in marks) or any(
        map(_has_pydantic_constraints, typing.get_args(hint))
    )


def _first_fit(checks: list[Convert]) -> Convert:
    def convert(given: object) -> object:
        problems = []
        for check in checks:
            try:
                return check(given)
            except (ValueError, msgspec.ValidationError) as error:
                problems.append(str(error))
        raise ValueError("; or: ".join(problems))

    return convert


def _build(kind: type, given: Any) -> object:
    if kind is object:
        return given
    build: Convert = getattr(kind, "model_validate", kind)
    return build(given)
