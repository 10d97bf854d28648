"""Which changes to tools would break a caller that was written for the live generation.

It errs toward silence: a keyword that it does not know is no break.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...protocol.messages import Handler
from ..model.routing import Generation, Worker

Schema = dict[str, Any]
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")


def breaks(live: Generation, staged: Generation, started: list[Worker]) -> list[tuple[str, str]]:
    """Each break, with its plugin."""
    loaded = {worker.seat: worker.handlers for worker in started}
    found = []
    for name, old in live.seats.items():
        new = staged.seats.get(name)
        # A command's tools are not known before it has been started.
        if new is old or (new and new.spec.config.command and loaded.get(new) == []):
            continue
        handlers = loaded.get(new, new.tools.values()) if new else ()
        tools = {each.key: each for each in handlers if not each.hook}
        for key, tool in old.tools.items():
            problems = _compare(tool, tools[key]) if key in tools else ["was removed"]
            found += [(name, f"{name}.{key}: {problem}") for problem in problems]
    return found


def _compare(old: Handler, new: Handler) -> Iterator[str]:
    if old.input_schema != new.input_schema:
        yield from _Fit(old.input_schema, new.input_schema, True).problems("arguments")
    if old.output_schema and new.output_schema and old.output_schema != new.output_schema:
        yield from _Fit(new.output_schema, old.output_schema, False).problems("result")


class _Fit:
    """Whether all that `given` allows is `accepted`: old arguments, or a new result."""

    def __init__(self, given: Schema, accepted: Schema, is_input: bool) -> None:
        self._given = given
        self._accepted = accepted
        self._is_input = is_input
        self._open: set[tuple[int, int]] = set()

    def problems(self, where: str) -> list[str]:
        try:
            return self._check(self._given, self._accepted, where)
        except (TypeError, AttributeError, RecursionError):
            return []  # A wrapped server's schema may be anything.

    def _check(self, given: Schema, accepted: Schema, where: str) -> list[str]:
        options = _options(accepted, self._accepted)
        for each in _options(given, self._given):
            tries = [self._check_one(each, option, where) for option in options]
            if all(tries):
                same_type = [t for t, o in zip(tries, options, strict=True) if _type_fits(each, o)]
                old, new = (given, accepted) if self._is_input else (accepted, given)
                roots = (self._given, self._accepted)[:: 1 if self._is_input else -1]
                change = f"{where} changed from {_name(old, roots[0])} to {_name(new, roots[1])}"
                return same_type[0] if same_type else [change]
        return []

    def _check_one(self, given: Schema, accepted: Schema, where: str) -> list[str]:
        pair = (id(given), id(accepted))
        if pair in self._open:
            return []  # A type that contains itself.
        if not _type_fits(given, accepted):
            return [where]
        self._open.add(pair)
        found = self._narrowed(given, accepted, where) + self._fields(given, accepted, where)
        for ours, theirs in _members(given, accepted):
            found += self._check(ours, theirs, f"{where}[]")
        self._open.discard(pair)
        return found

    def _narrowed(self, given: Schema, accepted: Schema, where: str) -> list[str]:
        values = accepted.get("enum")
        narrower = values is not None and any(v not in values for v in given.get("enum", [...]))
        for key in () if "enum" in given else ("format", "pattern", "propertyNames"):
            narrower |= accepted.get(key) not in (None, "path", "binary", given.get(key))
        if self._is_input and accepted.get("additionalProperties") is False:
            narrower |= given.get("additionalProperties", False) is not False
        for keys, sign in ((_LOWER_BOUNDS, 1), (_UPPER_BOUNDS, -1)):
            for key in keys:
                if key in accepted and (
                    key not in given or sign * (accepted[key] - given[key]) > 0
                ):
                    narrower = True
        verb = "takes fewer values" if self._is_input else "has new values"
        return [f"{where} {verb}"] if narrower else []

    def _fields(self, given: Schema, accepted: Schema, where: str) -> list[str]:
        ours, theirs = given.get("properties", {}), accepted.get("properties", {})
        found = [
            f"{where}.{name} " + ("is now required" if self._is_input else "may now be missing")
            for name in accepted.get("required", ())
            if name not in given.get("required", ())
        ]
        for name, schema in ours.items():
            if name in theirs:
                found += self._check(schema, theirs[name], f"{where}.{name}")
            elif self._is_input and accepted.get("additionalProperties") is False:
                found.append(f"{where}.{name} was removed")
        return found


def _members(given: Schema, accepted: Schema) -> Iterator[tuple[Schema, Schema]]:
    """The schemas to compare for what a list, a tuple or a map holds."""
    for key, named in (("items", "prefixItems"), ("additionalProperties", "properties")):
        ours = given.get(key, None if named in given else {})
        if isinstance(ours, dict) and isinstance(accepted.get(key), dict):
            yield ours, accepted[key]
    yield from zip(given.get("prefixItems", ()), accepted.get("prefixItems", ()), strict=False)


def _options(schema: Schema, root: Schema) -> list[Schema]:
    if "$ref" in schema:
        return _options(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {}), root)
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        return [option for each in alternatives for option in _options(each, root)]
    if isinstance(schema.get("type"), list):
        return [{**schema, "type": each} for each in schema["type"]]
    if "type" not in schema and "enum" in schema:
        kinds = {type(value): _JSON_TYPES.get(type(value)) for value in schema["enum"]}
        return [
            {"type": name, "enum": [value for value in schema["enum"] if type(value) is kind]}
            if name != "null"
            else {"type": name}
            for kind, name in kinds.items()
        ]
    return [schema]


def _type(schema: Schema) -> str | None:
    is_bytes = "contentEncoding" in schema or schema.get("format") == "binary"
    return "bytes" if is_bytes else schema.get("type")


def _type_fits(given: Schema, accepted: Schema) -> bool:
    pair = (_type(given), _type(accepted))
    return pair[1] in (None, pair[0]) or pair == ("integer", "number")


def _name(schema: Schema, root: Schema) -> str:
    return " or ".join(_type(each) or "anything" for each in _options(schema, root))
