"""Reads a function's annotations: where its context goes, how arguments are checked, schemas."""

from __future__ import annotations

import contextlib
import inspect
import re
import sys
import typing
from collections import abc
from inspect import Parameter
from typing import Any

import msgspec

from ...protocol.errors import InvalidArgumentsError, did_you_mean
from ...protocol.text import sendable
from ..activity import Activity
from ..context import AsyncContext, Context
from .checks import Checks, Convert, Schema
from .inexact import INEXACT, is_inexact
from .pydantic_types import is_field
from .whole_numbers import with_ints
from .wrappers import Function, Wrapper, is_generator

if sys.version_info >= (3, 14):
    import annotationlib

_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_ITERATORS = (abc.Iterator, abc.Generator, abc.AsyncIterator, abc.AsyncGenerator)


class Signature:
    """A function that takes at most a context, and the base for those that take a value too."""

    may_yield = False

    def __init__(self, function: Function, name: str | None = None) -> None:
        self.function = function
        self.name = name or getattr(function, "__name__", repr(function))
        self.wrapper = Wrapper(function)
        self.coroutine = self.wrapper.has_coroutine
        if is_generator(function) and not self.may_yield:
            raise TypeError(
                f"{self.name} is a generator, which only a tool or a setup may be; use `return`"
            )
        self._context_type = AsyncContext if self.wrapper.looks_async else Context
        self._context_name: str | None = None
        self._parameters: list[Parameter] = []
        self._signature = _signature_of(function)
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
                f"{self.name} is a setup, a cleanup or an `every` function, which takes a context "
                f"or nothing, but it requires {self._required()[0].name!r}"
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
            words = re.findall(r"\w+", str(annotation))
            named = {kind for kind in (Context, AsyncContext) if kind.__name__ in words}
        if len(named) == 1 and self.wrapper.is_mixed:
            (self._context_type,) = named  # Only its author knows which layer uses the context.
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
    may_yield = True
    input_schema: Schema
    output_schema: Schema | None

    def _inspect(self) -> None:
        self._mandatory = [each.name for each in self._required()]
        self._checks: dict[str, tuple[Any, Convert]] = {}
        self._fields: dict[str, Any] = {}  # Defaults that pydantic has to work out.
        self._others: tuple[Any, Convert] | None = None  # For `**kwargs`.
        try:
            self.input_schema = self._read_parameters()
        except (TypeError, NameError) as error:
            raise TypeError(f"the parameters of {self.name} cannot be checked: {error}") from None
        try:
            returns, checks = self._result_type(), Checks(for_results=True)
            schema = None if returns is Any else checks.compile(returns)[1]
            self.output_schema = schema and checks.standalone(schema)
            if self.output_schema and is_inexact(returns):
                self.output_schema |= INEXACT
        except (TypeError, NameError):
            self.output_schema = None  # A result needs no schema to be sent.

    def _result_type(self) -> Any:
        """What `call` gives, which for a generator is the list of its items."""
        returns = self._resolve(self._signature.return_annotation)
        kind = typing.get_origin(returns) or returns
        # A decorator may join the items or count them, so under one the annotation proves nothing.
        hands_one_on = kind in _ITERATORS and not hasattr(self.function, "__wrapped__")
        if not (is_generator(self.function) or hands_one_on):
            return returns
        is_of_items = kind in (*_ITERATORS, abc.Iterable, abc.AsyncIterable)
        item = next(iter(typing.get_args(returns) if is_of_items else ()), Any)
        return list[item]  # type: ignore[valid-type]

    def _read_parameters(self) -> Schema:
        checks, properties = Checks(), Schema()
        others: Schema | bool = False
        for each in self._parameters:
            hint = self._resolve(each.annotation)
            if each.default is None and hint is not Any:
                hint = typing.Optional[hint]  # noqa: UP045
            elif is_field(each.default):
                constraints = each.default.metadata
                hint = typing.Annotated[hint, *constraints] if constraints else hint
                if each.default.is_required():
                    self._mandatory.append(each.name)
                else:
                    self._fields[each.name] = each.default
            convert, schema = checks.compile(hint)
            if each.kind is Parameter.VAR_KEYWORD:
                self._others, others = (hint, convert), schema
            elif each.kind in _BY_NAME:
                self._checks[each.name] = (hint, convert)
                properties[each.name] = schema | _default_of(each)
        whole = {"type": "object", "properties": properties, "required": self._mandatory}
        return checks.standalone({**whole, "additionalProperties": others})

    def _arguments(self, value: Any) -> dict[str, Any]:
        if type(value) is not dict:
            if value is not None:
                raise self._refusal(f"its arguments must be a map, not {type(value).__name__}.")
            value = {}
        arguments = {}
        for name, given in value.items():
            check = self._checks.get(name, self._others)
            if check is None or type(name) is not str or name == self._context_name:
                near = did_you_mean(str(name), self._checks)
                raise self._refusal(f"it has no parameter {name!r}.{near}", name)
            hint, convert = check
            try:
                arguments[name] = given if type(given) is hint or hint is Any else convert(given)
            except (ValueError, msgspec.ValidationError) as error:
                arguments[name] = self._convert_again(name, given, convert, error)
        for name in self._mandatory:
            if name not in arguments:
                raise self._refusal(f"the parameter {name!r} is missing.", name)
        for name, field in self._fields.items():
            if name not in arguments:
                arguments[name] = field.get_default(call_default_factory=True)
        return arguments

    def _convert_again(self, name: str, given: Any, convert: Convert, error: Exception) -> Any:
        """Try a value that did not fit once more, with its whole floats as ints, or refuse it."""
        mended = with_ints({name: given}, self.input_schema)[name]
        try:
            if mended is not given:
                return convert(mended)
        except (ValueError, msgspec.ValidationError) as later:
            error = later
        problem = str(error).replace("`$", f"`{name}")
        raise self._refusal(f"the parameter {name!r} is wrong: {problem}.", name) from None

    def _refusal(self, problem: str, parameter: object = None) -> InvalidArgumentsError:
        return InvalidArgumentsError(
            sendable(f"{self.name} was not called: {problem}", 2000),
            f"It takes {', '.join(self._checks) or 'no arguments'}; `genswap tools` has the types.",
            {"parameter": parameter},
        )


def _signature_of(function: Function) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        # A name that is imported only for the type checker is then treated as if it were quoted.
        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def _default_of(parameter: Parameter) -> Schema:
    """What a parameter's default adds to its schema."""
    default, found = parameter.default, Schema()
    if is_field(default):
        if default.description:
            found["description"] = sendable(default.description)
        default = default.default
    with contextlib.suppress(TypeError, ValueError, OverflowError, msgspec.MsgspecError):
        default = msgspec.json.decode(msgspec.json.encode(default))  # Fails if there is none.
        msgspec.msgpack.encode(default)
        found["default"] = default
    return found
