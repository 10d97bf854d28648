"""Tools with many return types, and the structured content that every MCP client must accept."""

TYPES = """
import dataclasses, datetime, decimal, enum, pathlib, uuid
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, Union
import pydantic
from genswap import Image

@dataclasses.dataclass
class Item: name: str; price: float
@dataclasses.dataclass
class Tree: below: "list[Tree]"
@dataclasses.dataclass
class Größe: n: int = None
@dataclasses.dataclass
class Post: picture: Image
class Pair(NamedTuple): left: int; right: str
class Wrapped(TypedDict): result: int
class Color(enum.Enum): RED = "red"
class Renamed(pydantic.BaseModel):
    a: int = pydantic.Field(serialization_alias="A")
    @pydantic.computed_field
    def twice(self) -> int: return 2 * self.a
@pydantic.dataclasses.dataclass
class Aliased: a: int = pydantic.Field(alias="A")
class Cat(pydantic.BaseModel): kind: Literal["cat"] = "cat"
class Dog(pydantic.BaseModel): kind: Literal["dog"] = "dog"
class Particular(pydantic.BaseModel):
    code: str = pydantic.Field("a", pattern="(?P<only_in_python>a)")
    raw: bytes = pydantic.Field(b"abc", max_length=3)
    pet: Cat | Dog = pydantic.Field(Dog(), discriminator="kind")
class Chain(pydantic.BaseModel): next: "Chain | None" = None
Json = Union[int, None, list["Json"], dict[str, "Json"]]
PEN = Item("pen", 1.5)
"""
PEN = {"name": "pen", "price": 1.5}
# The annotation, what the tool returns, and its structured content.
DESCRIBED = [
    ("int", "1", {"result": 1}),
    ("None", "None", {"result": None}),
    ("Item", "PEN", PEN),
    ("list[Item]", "[PEN]", {"result": [PEN]}),
    ("Item | None", "PEN", PEN),
    ("Item | None", "None", {"result": None}),
    ("Item | list[Item] | str", "[PEN]", {"result": [PEN]}),
    ("Tree", "Tree([Tree([])])", {"below": [{"below": []}]}),
    ("list[Tree]", "[Tree([Tree([])])]", {"result": [{"below": [{"below": []}]}]}),
    ("Chain | None", "Chain(next=Chain())", {"next": {"next": None}}),
    ("Json", "{'a': [1]}", {"a": [1]}),
    ("Json", "[{'a': None}]", {"result": [{"a": None}]}),
    ("dict", "{'a': 1}", {"a": 1}),
    ("dict[int, bytes]", "{1: b'x'}", {"1": "eA=="}),
    ("Wrapped", "{'result': 1}", {"result": 1}),
    ("list[Größe]", "[Größe()]", {"result": [{"n": None}]}),
    ("bytes", "b'x'", {"result": "eA=="}),
    ("float", "float('nan')", {"result": None}),
    ("Item", "Item('pen', float('inf'))", {"name": "pen", "price": None}),
    (
        "datetime.datetime",
        "datetime.datetime(2030, 1, 1, tzinfo=datetime.UTC)",
        {"result": "2030-01-01T00:00:00Z"},
    ),
    ("datetime.time", "datetime.time(12)", {"result": "12:00:00"}),
    ("datetime.timedelta", "datetime.timedelta(seconds=1.5)", {"result": "PT1.5S"}),
    ("decimal.Decimal", "decimal.Decimal('1.10')", {"result": "1.10"}),
    ("pathlib.Path", "pathlib.Path('a')", {"result": "a"}),
    ("tuple[int, str]", "(1, 'a')", {"result": [1, "a"]}),
    ("Pair", "Pair(1, 'a')", {"result": [1, "a"]}),
    ("Color", "Color.RED", {"result": "red"}),
    ("Literal[1, 'a', None]", "'a'", {"result": "a"}),
    ("Renamed", "Renamed(a=1)", {"A": 1, "twice": 2}),
    ("Particular", "Particular()", {"code": "a", "raw": "YWJj", "pet": {"kind": "dog"}}),
    (
        "Post",
        "Post(Image(b'x', 'image/png'))",
        {"picture": {"type": "image", "data": "eA==", "mime_type": "image/png"}},
    ),
    ("list[int]", "list(range(5000))", {"result": list(range(5000))}),
]
UNDESCRIBED = [
    ("Any", "1", {"result": 1}),
    ("object", "{}", {}),
    ("list[Aliased]", "[Aliased(A=1)]", {"result": [{"a": 1}]}),
    ("'Unknown'", "1", {"result": 1}),
    ("Image | None", "None", {"result": None}),
    ("list[Image]", "[]", {"result": []}),
]
CASES = DESCRIBED + UNDESCRIBED
SOURCE = TYPES + "".join(
    f"@plugin.tool\ndef case{number}() -> {hint}: return {value}\n"
    for number, (hint, value, _) in enumerate(CASES)
)
