"""Annotations that only pydantic understands. It is never imported here: the plugin has."""

from __future__ import annotations

import contextlib
import json
import sys
import typing
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any


def is_theirs(hint: Any) -> bool:
    """A model, a pydantic dataclass, or anything that holds one of pydantic's constraints."""
    return "pydantic" in sys.modules and (_is_model(hint) or _holds_more_than_models(hint))


def is_field(default: object) -> bool:
    """Whether a parameter was written as `n: int = Field(3, gt=0)`."""
    return type(default).__name__ == "FieldInfo" and "pydantic" in sys.modules


def converter(hint: Any) -> Callable[[Any], Any]:
    if _is_model(hint) and hasattr(hint, "model_validate"):
        from_python, from_json = hint.model_validate, hint.model_validate_json
    else:
        adapter = _adapter(hint)
        from_python, from_json = adapter.validate_python, adapter.validate_json

    def convert(given: object) -> object:
        try:
            return from_python(given)
        except ValueError:
            # A strict model takes a list for a tuple, or a value for an enum, only from JSON.
            with contextlib.suppress(ValueError, TypeError):
                return from_json(json.dumps(given, default=datetime.isoformat))
            raise

    return convert


def schema(hint: Any, for_results: bool) -> dict[str, Any]:
    if for_results and _is_sent_otherwise(hint):
        raise TypeError("pydantic's schema has aliases or computed fields that are not sent")
    make = getattr(hint, "model_json_schema", None) if _is_model(hint) else None
    mode = "serialization" if for_results else "validation"
    with _as_type_error():
        return dict((make or _adapter(hint).json_schema)(mode=mode))


def fields(model: Any) -> dict[str, tuple[Any, ...]]:
    """What decides how a model sends each field. The entry with no name is for the whole."""
    found = {
        name: (it.annotation, it.serialization_alias, it.exclude, getattr(it, "exclude_if", None))
        for name, it in model.model_fields.items()
    }
    return {**found, "": (None, model.__pydantic_root_model__)}


def classes_in(hint: Any) -> list[type]:
    """The models, dataclasses and enums that pydantic meets when it serializes a `hint`."""
    return [node["cls"] for node in _core_nodes(hint) if isinstance(node.get("cls"), type)]


def has_own_serializer(hint: Any) -> bool:
    """pydantic's schema describes its JSON, but a result is what `model_dump` gives."""
    if _is_model(hint):
        config = getattr(hint, "model_config", {})
        if any(key.startswith(("ser_json_", "json_encoders")) for key in config):
            return True
        if hasattr(hint, "model_dump") and not _is_pydantics(hint.model_dump):
            return True
    return any(
        callable(function := node["serialization"].get("function")) and not _is_pydantics(function)
        for node in _core_nodes(hint)
        if isinstance(node.get("serialization"), dict)
    )


def _is_pydantics(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("pydantic.")


def _core_nodes(hint: Any) -> Iterator[dict[str, Any]]:
    """Each map in the description from which pydantic builds its serializer."""
    left = [_adapter(hint).core_schema] if is_theirs(hint) else []
    while left:
        node = left.pop()
        if isinstance(node, dict):
            yield node
            left += node.values()
        elif isinstance(node, list | tuple):
            left += node


def _is_sent_otherwise(hint: Any) -> bool:
    """Outside a model, a pydantic dataclass is sent as a plain one is: each field by its name."""
    if _is_model(hint) and hasattr(hint, "__dataclass_fields__"):
        aliases = (each.serialization_alias for each in hint.__pydantic_fields__.values())
        return any(aliases) or bool(hint.__pydantic_decorators__.computed_fields)
    return any(map(_is_sent_otherwise, typing.get_args(hint)))


def _adapter(hint: Any) -> Any:
    with _as_type_error():
        return sys.modules["pydantic"].TypeAdapter(hint)


@contextlib.contextmanager
def _as_type_error() -> Iterator[None]:
    try:
        yield
    except sys.modules["pydantic"].PydanticUserError as error:
        raise TypeError(str(error)) from None


def _is_model(hint: Any) -> bool:
    return isinstance(hint, type) and hasattr(hint, "__pydantic_validator__")


def _holds_more_than_models(hint: Any) -> bool:
    """msgspec hands a model to us, but would take a pydantic dataclass for a plain one."""
    marks = (type(each).__module__ for each in getattr(hint, "__metadata__", ()))
    return (
        any(mark.startswith(("pydantic", "annotated_types")) for mark in marks)
        or (_is_model(hint) and hasattr(hint, "__dataclass_fields__"))
        or any(map(_holds_more_than_models, typing.get_args(hint)))
    )
