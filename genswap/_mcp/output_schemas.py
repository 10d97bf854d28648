"""A tool's `outputSchema`, which describes its structured content and not its bare result.

Clients refuse a result that does not fit it, and some refuse the whole list of tools over one
schema that they cannot compile. They differ on formats, patterns and tuples, so only the keywords
on which they agree are passed on. A result that fits here then fits there.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ..protocol.text import sendable
from ..worker.mcp.jsonrpc import Json
from ..worker.signatures.inexact import INEXACT

_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
# The keywords that hold no schema, with the types of their values. A `command` may send anything.
_PLAIN = {
    **dict.fromkeys(("title", "description", "contentEncoding"), (str,)),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), (int, float)),
    **dict.fromkeys(("minItems", "maxItems"), (int,)),
}


class OutputSchema:
    def __init__(self, returns: Json | None) -> None:
        """`returns` is the schema of the result itself."""
        self.returns = returns
        try:
            self.json = _of_structured_content(returns) if returns else None
        except RecursionError:  # It is defined as itself.
            self.json = None

    def fit(self, structured: Json) -> Json | str:
        """The structured content as it fits, or else what is wrong with it."""
        if self.misfit(structured) is None:
            return structured
        mended = self._with_numbers(structured)
        return self.misfit(mended) or mended

    def misfit(self, structured: Json) -> str | None:
        """What is wrong with this structured content, if anything."""
        from jsonschema.exceptions import best_match

        try:
            error = next(self._validator.iter_errors(structured), None)
        except RecursionError:
            return None
        if error is None:
            return None
        error = best_match([error])
        return f"at {sendable(error.json_path, 200)}, {sendable(error.message, 400)}"

    def _with_numbers(self, structured: Json) -> Json:
        """A copy with 0 or 1 for each bool that stands for a number, as it may in Python."""
        mended = copy.deepcopy(structured)
        with contextlib.suppress(RecursionError):
            for *path, last in _bools_for_numbers(self._validator.iter_errors(structured)):
                holder: Any = functools.reduce(operator.getitem, path, mended)
                holder[last] = int(holder[last])
        return mended

    @functools.cached_property
    def _validator(self) -> Any:
        import jsonschema  # This is slow, and a front for a wrapped server never needs it.

        return jsonschema.Draft202012Validator(self.json)


def _bools_for_numbers(errors: Iterable[Any]) -> Iterator[Any]:
    for error in errors:
        yield from _bools_for_numbers(error.context)  # Those of a union's members.
        if error.validator == "type" and isinstance(error.instance, bool):
            kinds = _list(error.validator_value) or [error.validator_value]
            if "integer" in kinds or "number" in kinds:
                yield error.absolute_path


def _of_structured_content(returns: Json) -> Json | None:
    """None if the type says nothing for certain, or if the result is given as image blocks."""
    if INEXACT.items() <= returns.items():
        return None
    found = _map(returns.get("$defs"))
    definitions = {name: _portable(each, found) for name, each in found.items()}
    schema = _portable(returns, found)
    maps, others = list[Json](), list[Json]()
    for option in _options(schema, definitions):
        items = {"anyOf": [option.get("items", {}), *option.get("prefixItems", ())]}
        is_vague = not {"type", "enum"} & option.keys()
        if is_vague or any(map(_is_image, [option, *_options(items, definitions)])):
            return None
        is_map = option.get("type") == "object" or dict in map(type, option.get("enum", ()))
        (maps if is_map else others).append(option)
    if others:
        result = _union(others) if maps else schema
        maps.append({"type": "object", "properties": {"result": result}, "required": ["result"]})
    whole = {**_union(maps), "type": "object"}
    # References count from the root, so the definitions must stay there.
    return {**whole, "$defs": definitions} if definitions else whole


def _portable(given: object, definitions: Json) -> Json:
    """A schema that allows at least what `given` does, once that has become JSON."""
    given = _map(given)
    schema = {key: each for key, each in given.items() if type(each) in _PLAIN.get(key, ())}
    if isinstance(given.get("format"), str):
        schema["description"] = f"{schema.get('description', '')} ({given['format']})".lstrip()
    kinds = _list(given.get("type")) or [given.get("type")]
    if all(kind in _TYPES for kind in kinds):
        if "null" not in kinds and "number" in kinds:  # NaN and the infinities become null.
            kinds = [*kinds, "null"]
        schema["type"] = kinds if len(kinds) > 1 else kinds[0]
    if choices := [given["const"]] if "const" in given else _list(given.get("enum")):
        schema["enum"] = choices
    reference = re.fullmatch(r"#/\$defs/([\w.-]+)", str(given.get("$ref")))
    if reference and reference[1] in definitions:
        schema["$ref"] = reference[0]
    if options := _list(given.get("anyOf") or given.get("oneOf")):
        schema["anyOf"] = [_portable(each, definitions) for each in options]
    if leading := _list(given.get("prefixItems")):  # Older drafts would apply `items` to these too.
        schema["prefixItems"] = [_portable(each, definitions) for each in leading]
    elif "items" in given:
        schema["items"] = _portable(given["items"], definitions)
    if fields := _map(given.get("properties")):
        schema["properties"] = {name: _portable(each, definitions) for name, each in fields.items()}
    if required := _list(given.get("required")):
        schema["required"] = [name for name in required if isinstance(name, str)]
    # A record says nothing of other fields, since a subclass may add some.
    rest = given.get("additionalProperties")
    if rest and not {"properties", "patternProperties"} & given.keys():
        schema["additionalProperties"] = _portable(rest, definitions)
    # `n: int = None` is common enough to be believed.
    return _or_null(schema) if given.get("default", ...) is None else schema


def _or_null(schema: Json) -> Json:
    if "enum" in schema or "$ref" in schema:
        return {"anyOf": [schema, {"type": "null"}]}
    if "anyOf" in schema and {"type": "null"} not in schema["anyOf"]:
        schema = {**schema, "anyOf": [*schema["anyOf"], {"type": "null"}]}
    if "type" in schema and "null" not in (kinds := _list(schema["type"]) or [schema["type"]]):
        schema = {**schema, "type": [*kinds, "null"]}
    return schema


def _options(schema: Json, definitions: Json) -> Iterator[Json]:
    """The members of a union, with their references followed."""
    if isinstance(kinds := schema.get("type"), list):
        yield from ({**schema, "type": kind} for kind in kinds)
    elif kinds is None and "$ref" in schema:
        yield from _options(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    elif kinds is None and "anyOf" in schema:
        for each in schema["anyOf"]:
            yield from _options(each, definitions)
    else:
        yield schema


def _union(options: list[Json]) -> Json:
    return options[0] if len(options) == 1 else {"anyOf": options}


def _is_image(schema: Json) -> bool:
    fields: Json = schema.get("properties", {})
    is_tagged: bool = fields.get("type") == {"enum": ["image"]}
    return is_tagged and fields.keys() == {"type", "data", "mime_type"}


def _map(given: object) -> Json:
    return given if isinstance(given, dict) else {}


def _list(given: object) -> list[Any]:
    return given if isinstance(given, list) else []
