"""Whether every value that one JSON Schema gives is accepted by another, and if not, why.

It errs toward silence: a keyword that it does not know is no problem.

Types may contain each other through unions, so following every path would take exponential time.
Each pair of types is therefore judged only once. A pair fits unless it is shown not to, which also
settles a type that contains itself. Only the pairs that do not fit are then walked, to explain.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]
MOST_PROBLEMS = 100  # One broken type can be reached by very many paths.

_ANYTHING: Schema = {}
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")


def misfits(given: Schema, accepted: Schema, is_input: bool) -> list[str]:
    """The problems, in words. `given` is that of the old arguments, or of the new result."""
    where = "arguments" if is_input else "result"
    try:
        return [where + each for each in _Fit(given, accepted, is_input).explain(given, accepted)]
    except (TypeError, AttributeError, RecursionError):
        return []  # A wrapped server's schema may be anything.


class _Pair:
    """A given type and an accepted one, neither of them a union.

    A problem is the rest of a sentence that begins with the place of the pair, such as
    ".name is now required". `parts` has the fields and the items, which must fit too.
    """

    def __init__(self, given: Schema, accepted: Schema, is_input: bool) -> None:
        self.is_same_type = _type_fits(given, accepted)
        self.own: list[str] = []
        self.parts: list[tuple[str, Schema, Schema]] = []
        if self.is_same_type:
            self.own = _own_problems(given, accepted, is_input)
            self.parts = list(_parts(given, accepted))
        self.fits: bool | None = None if self.is_same_type and not self.own else False
        self.is_being_explained = False
        self.explanation: list[str] | None = None


class _Options:
    """Takes the unions of one schema apart. Each result is kept, so its `id` stays its own."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._found: dict[int, list[Schema]] = {}

    def of(self, schema: Schema) -> list[Schema]:
        if id(schema) not in self._found:
            self._found[id(schema)] = list({id(it): it for it in self._split(schema)}.values())
        return self._found[id(schema)]

    def name(self, schema: Schema) -> str:
        return " or ".join(_type(each) or "anything" for each in self.of(schema))

    def _split(self, schema: Schema) -> list[Schema]:
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            return self.of(self._root.get("$defs", {}).get(name, _ANYTHING))
        if alternatives := schema.get("anyOf") or schema.get("oneOf"):
            return [option for each in alternatives for option in self.of(each)]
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


class _Fit:
    def __init__(self, given: Schema, accepted: Schema, is_input: bool) -> None:
        self._given = _Options(given)
        self._accepted = _Options(accepted)
        self._is_input = is_input
        self._pairs: dict[tuple[int, int], _Pair] = {}

    def explain(self, given: Schema, accepted: Schema) -> list[str]:
        """The problems of the first member of the union `given` that `accepted` has no room for."""
        for option in self._given.of(given):
            pairs = list(self._candidates(option, accepted))
            if any(pair.is_being_explained or self._fits(pair) for pair in pairs):
                continue
            closest = next((pair for pair in pairs if pair.is_same_type), None)
            if closest is None:
                names = self._given.name(given), self._accepted.name(accepted)
                old, new = names if self._is_input else reversed(names)
                return [f" changed from {old} to {new}"]
            if problems := self._explain_pair(closest):
                return problems
        return []

    def _explain_pair(self, pair: _Pair) -> list[str]:
        if pair.explanation is None:
            pair.is_being_explained = True
            inner = [
                place + problem
                for place, given, accepted in pair.parts
                for problem in self.explain(given, accepted)
            ]
            pair.is_being_explained = False
            pair.explanation = (pair.own + inner)[:MOST_PROBLEMS]
        return pair.explanation

    def _fits(self, root: _Pair) -> bool:
        """Find a partner for each type below `root`, and start again whenever one lets us down.

        Each round but the last rules out a pair for good, which bounds the number of rounds.
        """
        while root.fits is None:
            assumed, is_sound = [root], True
            seen = {root}
            for pair in assumed:  # It grows as we go.
                for partner in self._partners(pair):
                    if partner is None:
                        pair.fits = is_sound = False
                        break
                    if partner.fits is None and partner not in seen:
                        seen.add(partner)
                        assumed.append(partner)
            for pair in assumed if is_sound else ():
                pair.fits = True
        return root.fits

    def _partners(self, pair: _Pair) -> Iterator[_Pair | None]:
        """For each type in the pair's parts, its first candidate that is not ruled out."""
        for _, given, accepted in pair.parts:
            for option in self._given.of(given):
                candidates = self._candidates(option, accepted)
                yield next((each for each in candidates if each.fits is not False), None)

    def _candidates(self, option: Schema, accepted: Schema) -> Iterator[_Pair]:
        """The type of the same title comes first, since it is nearly always the one meant."""
        title = option.get("title")
        for other in sorted(self._accepted.of(accepted), key=lambda it: it.get("title") != title):
            key = (id(option), id(other))
            if key not in self._pairs:
                self._pairs[key] = _Pair(option, other, self._is_input)
            yield self._pairs[key]


def _own_problems(given: Schema, accepted: Schema, is_input: bool) -> list[str]:
    found = []
    if _is_narrower(given, accepted, is_input):
        found.append(" takes fewer values" if is_input else " has new values")
    for name in accepted.get("required", ()):
        if name not in given.get("required", ()):
            found.append(f".{name} is now required" if is_input else f".{name} may now be missing")
    if is_input and accepted.get("additionalProperties") is False:
        known = accepted.get("properties", {})
        found += [
            f".{name} was removed" for name in given.get("properties", {}) if name not in known
        ]
    return found


def _is_narrower(given: Schema, accepted: Schema, is_input: bool) -> bool:
    values = accepted.get("enum")
    narrower = values is not None and any(v not in values for v in given.get("enum", [...]))
    for key in () if "enum" in given else ("format", "pattern", "propertyNames"):
        narrower |= accepted.get(key) not in (None, "path", "binary", given.get(key))
    if is_input and accepted.get("additionalProperties") is False:
        narrower |= given.get("additionalProperties", False) is not False
    for keys, sign in ((_LOWER_BOUNDS, 1), (_UPPER_BOUNDS, -1)):
        for key in keys:
            if key in accepted and (key not in given or sign * (accepted[key] - given[key]) > 0):
                narrower = True
    return narrower


def _parts(given: Schema, accepted: Schema) -> Iterator[tuple[str, Schema, Schema]]:
    """The schemas to compare for the fields, and for what a list, a tuple or a map holds."""
    theirs = accepted.get("properties", {})
    for name, schema in given.get("properties", {}).items():
        if name in theirs:
            yield f".{name}", schema, theirs[name]
    for key, named in (("items", "prefixItems"), ("additionalProperties", "properties")):
        ours = given.get(key, None if named in given else _ANYTHING)
        if isinstance(ours, dict) and isinstance(accepted.get(key), dict):
            yield "[]", ours, accepted[key]
    for pair in zip(given.get("prefixItems", ()), accepted.get("prefixItems", ()), strict=False):
        yield "[]", *pair


def _type(schema: Schema) -> str | None:
    is_bytes = "contentEncoding" in schema or schema.get("format") == "binary"
    return "bytes" if is_bytes else schema.get("type")


def _type_fits(given: Schema, accepted: Schema) -> bool:
    pair = (_type(given), _type(accepted))
    return pair[1] in (None, pair[0]) or pair == ("integer", "number")
