"""Annotations beyond the usual ones: what is accepted, what arrives, and what the schemas say."""

import contextlib
import datetime
import sys

import jsonschema
import msgspec
import pytest
from rig import Rig

import genswap

TYPES = """
import dataclasses, datetime, enum, pydantic
from collections.abc import Iterable
from typing import Literal, TypedDict, Union

class Color(enum.Enum): RED = "red"
class Scale(enum.Enum): HALF = 0.5
class Cat(pydantic.BaseModel): lives: int
class Dog(pydantic.BaseModel): tricks: int
class Site(pydantic.BaseModel): url: pydantic.HttpUrl
class Renamed(pydantic.BaseModel): a: int = pydantic.Field(serialization_alias="A")
class Strict(pydantic.BaseModel, strict=True):
    color: Color
    pair: tuple[int, int]
@pydantic.dataclasses.dataclass
class Limited: n: int = pydantic.Field(default=3, gt=0)
@dataclasses.dataclass
class Leaf: n: int
@dataclasses.dataclass
class Branch: below: "list[Leaf | Branch]"
@dataclasses.dataclass
class Index: by_id: dict[int, set[int]]
class Pen(TypedDict): pet: Cat | Dog
Json = Union[int, str, None, list["Json"], dict[str, "Json"]]
OtherLeaf = dataclasses.make_dataclass("Leaf", [("text", str)])

@plugin.tool
def same_names(a: Leaf, b: OtherLeaf): pass
@plugin.tool
def described(data: bytes = pydantic.Field(description="Some")): return data
@plugin.tool
def fields(n: int = pydantic.Field(3, gt=0), m: int = pydantic.Field(description="Needed")):
    return n + m
"""
NOON = datetime.datetime(2030, 1, 1, 12, tzinfo=datetime.UTC)
# The annotation, a value, how that arrives, and a value that is refused.
CASES = [
    ("list[Cat | Dog]", [{"tricks": 1}], "[Dog(tricks=1)]", [{}]),
    ("Branch", {"below": [{"below": [{"n": 1}]}]}, "Branch(below=[Branch(below=[Leaf(n=1)])])", {}),
    ("Pen", {"pet": {"lives": 9}}, "{'pet': Cat(lives=9)}", {"pet": 1}),
    ("dict[str, int | str | bytes]", {"a": b"x", "b": "y"}, "{'a': b'x', 'b': 'y'}", {"a": None}),
    ("tuple[str | datetime.datetime, ...]", ["a", NOON], repr(("a", NOON)), [1]),
    ("Iterable[int]", [1], "[1]", ["a"]),
    ("Scale", 0.5, "<Scale.HALF: 0.5>", 1),
    ("Literal[Color.RED]", "red", "<Color.RED: 'red'>", "blue"),
    ("Json", {"a": [1, {"b": None}]}, "{'a': [1, {'b': None}]}", 1.5),
    ("Limited | Pen", {"pet": {"lives": 9}, "n": 0}, "{'pet': Cat(lives=9)}", {"n": 0}),
    ("list[Limited]", [{}], "[Limited(n=3)]", [{"n": 0}]),
    ("Strict", {"color": "red", "pair": [1, 2]}, "pair=(1, 2)", {"color": "red", "pair": ["1", 2]}),
    ("Site", {"url": "http://example.org/"}, "example.org", {"url": "x"}),
    ("Renamed", {"a": 1}, "Renamed(a=1)", {}),
    ("list[Index]", [{"by_id": {"1": [2]}}], "[Index(by_id={1: {2}})]", [{"by_id": {"x": []}}]),
]


@pytest.fixture(scope="module")
def client(shared_rig):
    tools = (
        f"@plugin.tool\ndef show{n}(it: {hint}): return repr(it)\n"
        f"@plugin.tool\ndef echo{n}(it: {hint}) -> {hint}: return it\n"
        for n, (hint, *_) in enumerate(CASES)
    )
    return shared_rig.serve(app=TYPES + "".join(tools))


def tool(client, name):
    return next(each for each in client.tools() if each.name == f"app.{name}")


def as_json(value):
    return msgspec.json.decode(msgspec.json.encode(value))


@pytest.mark.parametrize("number", range(len(CASES)), ids=[case[0] for case in CASES])
def test_it_works_as_an_argument_and_as_a_result(client, number):
    _, value, arrives, refused = CASES[number]
    assert arrives in client.call(f"app.show{number}", {"it": value})
    with pytest.raises(genswap.InvalidArgumentsError, match="'it'"):
        client.call(f"app.show{number}", {"it": refused})
    echo = tool(client, f"echo{number}")
    jsonschema.validate(as_json({"it": value}), echo.input_schema)
    jsonschema.validate(as_json(client.call(echo.name, {"it": value})), echo.output_schema)


def test_two_classes_of_one_name_keep_their_own_schemas(client):
    schema = jsonschema.Draft202012Validator(tool(client, "same_names").input_schema)
    assert schema.is_valid({"a": {"n": 1}, "b": {"text": ""}})
    assert not schema.is_valid({"a": {"text": ""}, "b": {"text": ""}})


def test_a_pydantic_field_as_a_default_is_applied(client):
    assert client.call("app.fields", {"m": 1}) == 4
    assert client.call("app.described", {"data": "aGk="}) == b"hi"
    for refused in ({}, {"m": "1"}, {"m": 1, "n": 0}):
        with pytest.raises(genswap.InvalidArgumentsError):
            client.call("app.fields", refused)
    schema = tool(client, "fields").input_schema
    assert (schema["required"], schema["properties"]["m"]["description"]) == (["m"], "Needed")


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from 3.14 on")
def test_a_name_that_only_the_type_checker_imports_needs_no_quotes(tmp_path):
    source = """
    from typing import TYPE_CHECKING
    from genswap import Plugin
    if TYPE_CHECKING:
        from collections.abc import Sequence
        from genswap import Context
    plugin = Plugin()
    @plugin.tool
    def words(count: int, context: Context) -> Sequence[str]: return [context.plugin] * count
    @plugin.hook("saved")
    def saved(value: Sequence[str]) -> None: pass
    """
    with contextlib.closing(Rig(tmp_path)) as rig:
        rig.file("app.py", source)
        assert rig.start().call("app.words", {"count": 2}) == ["app", "app"]
