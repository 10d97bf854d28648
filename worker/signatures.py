"""Reads a function's annotations: where its context goes, how arguments are checked, schemas."""

from __future__ import annotations

import inspect
import pathlib
import sys
import typing
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import msgspec

from ..protocol.errors import InvalidArgumentsError, did_you_mean
from ..protocol.text import sendable
from .activity import Activity
from .context import AsyncContext, Context
from .plugin import Function, is_coroutine

_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_LEFT_OUT: Any = object()


class Signature:
    """A setup or a cleanup, and the base for functions that take a value too."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.name = getattr(function, "__name__", repr(function))
        self.coroutine = is_coroutine(function)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{self.name} is a generator; return a value and use ctx.progress")
        self._context_type = AsyncContext if self.coroutine else Context
        self._context_name: str | None = None
        self._parameters: list[Parameter] = []
        self._signature = inspect.signature(function)
        for parameter in self._signature.parameters.values():
            if self._is_context(parameter):
                self._context_name = parameter.name
            else:
                self._parameters.append(parameter)
        self._inspect()

    def bind(self, activity: Activity, value: Any) -> dict[str, Any]:
        """The keyword arguments for one run."""
        arguments = self._arguments(value)
        if self._context_name is not None:
            arguments[self._context_name] = self._context_type(activity)
        return arguments

    def _inspect(self) -> None:
        if self._required():
            raise TypeError(
                f"{self.name} is a setup or a cleanup, which takes a context or nothing, "
                f"but it requires {self._required()[0].name!r}"
            )

    def _arguments(self, value: Any) -> dict[str, Any]:
        return {}

    def _required(self) -> list[Parameter]:
        return [
            each
            for each in self._parameters
            if each.default is Parameter.empty and each.kind in (*_BY_NAME, *_BY_POSITION)
        ]

    def _is_context(self, parameter: Parameter) -> bool:
        if parameter.kind is Parameter.POSITIONAL_ONLY:
            raise TypeError(f"{self.name}: remove the `/`, since arguments are passed by name")
        annotation = parameter.annotation
        if annotation is Parameter.empty:
            return parameter.name == "ctx"
        try:
            hint = self._resolve(annotation)
            named = {*typing.get_args(hint), hint} & {Context, AsyncContext}
        except TypeError:  # Unhashable, so it is some other annotation.
            return False
        except NameError:  # Perhaps imported under TYPE_CHECKING.
            named = {kind for kind in (Context, AsyncContext) if annotation == kind.__name__}
        if named and self._context_type not in named:
            raise TypeError(
                f"{self.name} is {'a coroutine' if self.coroutine else 'a plain function'}, "
                f"so annotate {parameter.name!r} as {self._context_type.__name__}"
            )
        return bool(named)

    def _resolve(self, annotation: object) -> Any:
        if annotation is Parameter.empty:
            return Any
        if isinstance(annotation, type):
            return annotation
        holder = type("Holder", (), {"__annotations__": {"it": annotation}})
        names = getattr(inspect.unwrap(self.function), "__globals__", {})
        return typing.get_type_hints(holder, names, {}, include_extras=True)["it"]


class HookSignature(Signature):
    def _inspect(self) -> None:
        takers = (
            self._required() or [each for each in self._parameters if each.kind in _BY_NAME][:1]
        )
        if len(takers) != 1:
            raise TypeError(
                f"the hook {self.name}{self._signature} must take one value, and may take a "
                f"context: write `def {self.name}(value, ctx: {self._context_type.__name__})`"
            )
        self._value_name = takers[0].name

    def _arguments(self, value: Any) -> dict[str, Any]:
        return {self._value_name: value}


class ToolSignature(Signature):
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None

    def _inspect(self) -> None:
        named = [each for each in self._parameters if each.kind in _BY_NAME]
        self._names = [each.name for each in named]
        self._takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in self._parameters)
        self._known = frozenset(self._names)
        self._mandatory = [each.name for each in self._required()]
        try:
            self._types = {each.name: self._parameter_type(each) for each in named}
            self.input_schema = self._input_schema(named)
        except (TypeError, NameError) as error:
            raise TypeError(f"the parameters of {self.name} cannot be checked: {error}") from None
        try:
            returns = self._resolve(self._signature.return_annotation)
            self.output_schema = None if returns is Any else _whole(*_schemas([returns]))
        except (TypeError, NameError):
            self.output_schema = None  # Results are not checked, so nothing depends on this.

    def _parameter_type(self, parameter: Parameter) -> Any:
        hint = self._resolve(parameter.annotation)
        return hint | None if parameter.default is None and isinstance(hint, type) else hint

    def _input_schema(self, named: list[Parameter]) -> dict[str, Any]:
        schemas, definitions = _schemas(list(self._types.values()))
        properties = dict(zip(self._names, schemas, strict=True))
        for each in named:
            if each.default is not Parameter.empty:
                default = _as_json(each.default)
                if default is not _LEFT_OUT:
                    properties[each.name] = {**properties[each.name], "default": default}
        schema = {"type": "object", "properties": properties, "required": self._mandatory}
        if not self._takes_any:
            schema["additionalProperties"] = False  # type: ignore[assignment]
        return _whole([schema], definitions)

    def _arguments(self, value: Any) -> dict[str, Any]:
        if type(value) is not dict:
            if value is not None:
                raise self._refusal(f"its arguments must be a map, not {type(value).__name__}.")
            value = {}
        arguments = {}
        for name, given in value.items():
            hint = self._types.get(name)
            if hint is None:
                if not (self._takes_any and type(name) is str and name != self._context_name):
                    near = did_you_mean(str(name), self._names)
                    raise self._refusal(f"it has no parameter {name!r}.{near}", name)
            elif type(given) is not hint and hint is not Any:
                given = self._convert(name, given, hint)
            arguments[name] = given
        for name in self._mandatory:
            if name not in arguments:
                raise self._refusal(f"the parameter {name!r} is missing.", name)
        return arguments

    def _convert(self, name: str, given: object, hint: Any) -> object:
        try:
            # JSON callers can only give a map's int keys as strings.
            return msgspec.convert(given, hint, dec_hook=_build, str_keys=_has_str_keys(given))
        except msgspec.ValidationError as error:
            problem = str(error).replace("`$", f"`{name}")
            raise self._refusal(f"the parameter {name!r} is wrong: {problem}.", name) from None

    def _refusal(self, problem: str, parameter: object = None) -> InvalidArgumentsError:
        return InvalidArgumentsError(
            sendable(f"{self.name} was not called: {problem}", 2000),
            f"It takes {', '.join(self._names) or 'no arguments'}; `genswap tools` has the types.",
            {"parameter": parameter},
        )


_PLAIN: dict[object, str] = {str: "string", int: "integer", float: "number", bool: "boolean"}


def _schemas(hints: list[Any]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """A schema for each type, and the definitions that they refer to."""
    if all(type(hint) is type and hint in _PLAIN for hint in hints):
        return [{"type": _PLAIN[hint]} for hint in hints], {}  # Spares a swap 0.1 ms per tool.
    models: dict[str, Any] = {}

    def custom(kind: type) -> dict[str, Any]:
        if kind is object:
            return {"description": "any value"}
        if issubclass(kind, pathlib.PurePath):
            return {"type": "string", "format": "path"}
        if not _is_model(kind):
            raise TypeError(f"{kind.__name__} is no dataclass, TypedDict, enum or pydantic model")
        schema: dict[str, Any] = kind.model_json_schema()  # type: ignore[attr-defined]
        models.update(schema.pop("$defs", {}))
        return schema

    schemas, definitions = msgspec.json.schema_components(hints, schema_hook=custom)
    return list(schemas), {**models, **definitions}


def _whole(schemas: list[dict[str, Any]], definitions: dict[str, Any]) -> dict[str, Any]:
    """One schema that stands alone, with its top level written out."""
    (schema,) = schemas
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        schema = definitions[name]
        if f"#/$defs/{name}'" not in repr(definitions):
            definitions = {key: each for key, each in definitions.items() if key != name}
    return {**schema, "$defs": definitions} if definitions else schema


def _as_json(default: object) -> object:
    try:
        return msgspec.json.decode(msgspec.json.encode(default))
    except (TypeError, ValueError, msgspec.MsgspecError):
        return _LEFT_OUT


def _has_str_keys(given: object) -> bool:
    return type(given) is dict and all(type(key) is str for key in given)


def _is_model(kind: type) -> bool:
    return "pydantic" in sys.modules and hasattr(kind, "model_validate")


def _build(kind: type, given: Any) -> object:
    if kind is object:
        return given
    build: Callable[[Any], object] = getattr(kind, "model_validate", kind)
    return build(given)
