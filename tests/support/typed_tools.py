"""Tools with many return types, and the structured content that every MCP client must accept."""

TYPES = """
import dataclasses, datetime, decimal, enum, pathlib, uuid
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, Union
import attrs, msgspec, pydantic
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
class Closed(pydantic.BaseModel, extra="forbid"): a: int; where: pathlib.Path = pathlib.Path("a")
class Wider(Closed): b: int
class Shut(msgspec.Struct, forbid_unknown_fields=True): a: int
class Longer(Shut): b: int
@dataclasses.dataclass
class Unset: item: Item = None; color: Color = None; one: Literal[1] = None; two: int | str = None
@dataclasses.dataclass
class Apart: either: Item | Tree = None
class Blank(pydantic.BaseModel): cat: Cat = None; kind: Literal["a"] = None
@dataclasses.dataclass
class Count: n: int | None; is_all: bool
class Stamped(pydantic.BaseModel):
    a: int
    @pydantic.field_serializer("a")
    def text(self, a): return str(a)
class Short(pydantic.BaseModel):
    @pydantic.model_serializer
    def text(self): return "short"
Text = Annotated[int, pydantic.PlainSerializer(str, return_type=str, when_used="json")]
class InJson(pydantic.BaseModel): a: Text
class Seconds(pydantic.BaseModel, ser_json_timedelta="float"): a: datetime.timedelta
class Dumped(pydantic.BaseModel):
    a: int
    def model_dump(self, **options): return {}
class Mode(enum.IntFlag): R = 1; W = 2
class File(pydantic.BaseModel): mode: Mode
class Open(TypedDict): modes: list[Mode]
class Memberless(enum.Enum): pass
class Member(Memberless): A = 1
@attrs.define
class Private: _a: int
@dataclasses.dataclass
class Hidden: _a: int
class Holder(msgspec.Struct): it: Hidden
class Tagged(msgspec.Struct, tag=True): pass
class Retagged(Tagged): pass
class Shown(pydantic.BaseModel): a: int
class Between(Shown): pass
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
    ("Closed", "Wider(a=1, b=2)", {"a": 1, "where": "a", "b": 2}),
    ("Shut", "Longer(1, 2)", {"a": 1, "b": 2}),
    ("Unset", "Unset()", dict.fromkeys(("item", "color", "one", "two"))),
    ("Apart", "Apart()", {"either": None}),
    ("Blank", "Blank()", {"cat": None, "kind": None}),
    ("int", "True", {"result": 1}),
    ("list[float]", "[False]", {"result": [0]}),
    ("Count | None", "Count(True, True)", {"n": 1, "is_all": True}),
    ("Sequence[Item]", "(PEN,)", {"result": [PEN]}),
    ("Holder", "Holder(Hidden(1))", {"it": {"_a": 1}}),
]
UNDESCRIBED = [
    ("Any", "1", {"result": 1}),
    ("object", "{}", {}),
    ("list[Aliased]", "[Aliased(A=1)]", {"result": [{"a": 1}]}),
    ("'Unknown'", "1", {"result": 1}),
    ("Image | None", "None", {"result": None}),
    ("list[Image]", "[]", {"result": []}),
    ("list[Stamped]", "[Stamped(a=1)]", {"result": [{"a": "1"}]}),
    ("Short", "Short()", {"result": "short"}),
    ("InJson", "InJson(a=1)", {"a": 1}),
    ("Text", "1", {"result": 1}),
    ("Seconds", "Seconds(a=1)", {"a": "PT1S"}),
    ("Dumped", "Dumped(a=1)", {}),
    ("Mode", "Mode.R | Mode.W", {"result": 3}),
    ("File", "File(mode=Mode(0))", {"mode": 0}),
    ("Open", "{'modes': [Mode(3)]}", {"modes": [3]}),
    ("Memberless", "Member.A", {"result": 1}),
    ("Private", "Private(1)", {}),
    ("Tagged", "Retagged()", {"type": "Retagged"}),
    ("Shown", "Late(a=1)", {}),
    ("Sequence[str]", "'abc'", {"result": "abc"}),
    ("Sequence[int]", "b'x'", {"result": "eA=="}),
    ("Collection[str]", "{'a': 1}", {"a": 1}),
]
CASES = DESCRIBED + UNDESCRIBED
SOURCE = TYPES + "".join(
    f"@plugin.tool\ndef case{number}() -> {hint}: return {value}\n"
    for number, (hint, value, _) in enumerate(CASES)
)
SOURCE += "class Late(Between): a: int = pydantic.Field(exclude=True)\n"  # After its tool.
