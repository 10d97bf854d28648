"""Turns 2.0 into 2 wherever a JSON Schema wants an integer and would take no other number.

JavaScript and models cannot tell the two apart, and neither does JSON Schema.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .checks import Schema

_MOST_EXACT = 2**53  # A larger float may be some other integer, rounded on its way here.


def with_ints(value: Any, schema: Schema) -> Any:
    """What needs no change is returned as the very same object."""
    definitions = schema.get("$defs", {})

    def alternatives(schemas: Iterable[object], depth: int = 0) -> Iterator[Schema]:
        for each in schemas:
            if isinstance(each, dict) and depth < 20:
                inner = [*each.get("anyOf", ()), *each.get("oneOf", ()), *each.get("allOf", ())]
                if "$ref" in each:
                    inner.append(definitions.get(each["$ref"].rpartition("/")[2]))
                yield from alternatives(inner, depth + 1) if inner else [each]

    def mend(given: Any, schemas: Iterable[object]) -> Any:
        if type(given) is float:
            is_whole = given.is_integer() and abs(given) <= _MOST_EXACT
            return int(given) if is_whole and _want_int(given, [*alternatives(schemas)]) else given
        if type(given) not in (list, dict):
            return given
        # Equal alternatives are dropped, or a recursive union would double them at each level.
        options = {id(each): each for each in alternatives(schemas)}.values()
        changed = {}
        for key, item in given.items() if type(given) is dict else enumerate(given):
            mended = mend(item, (_part(each, type(given), key) for each in options))
            if mended is not item:
                changed[key] = mended
        if type(given) is list and changed:
            return [changed.get(index, item) for index, item in enumerate(given)]
        return given | changed if changed else given

    return mend(value, [schema])


def _want_int(number: float, options: list[Schema]) -> bool:
    kinds = {str(each.get("type")) for each in options}
    choices = [choice for each in options for choice in each.get("enum", [each.get("const")])]
    is_choice = any(type(choice) is int and choice == number for choice in choices)
    return "number" not in kinds and ("integer" in kinds or is_choice)


def _part(schema: Schema, container: type, key: Any) -> object:
    """The schema of one item of a list or a map."""
    if container is list:
        leading = schema.get("prefixItems", ())
        return leading[key] if key < len(leading) else schema.get("items")
    return schema.get("properties", {}).get(key, schema.get("additionalProperties"))
