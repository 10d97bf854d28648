"""Numbers as numpy makes them, and as JavaScript and models send them."""

import numpy
import pytest

from genswap import InvalidArgumentsError, PluginError

HINTS = {
    "plain": "int",
    "optional": "int | None",
    "either": "int | float",
    "listed": "list[int]",
    "lists": "list[int] | list[float]",
    "pair": "tuple[int, int | float]",
    "by_name": "dict[str, int]",
    "record": "Box",
    "records": "Box | Tree",
    "choice": "Literal[1, 2]",
    "level": "Level",
    "model": "Strict",
}
SOURCE = """
import dataclasses, datetime, enum, numpy as np, pydantic
from typing import Any, Literal, Optional
class Level(enum.IntEnum): HIGH = 2
class Strict(pydantic.BaseModel, strict=True): n: int
@dataclasses.dataclass
class Box:
    n: int
    x: int | float = 0
    other: Any = None
@dataclasses.dataclass
class Tree:
    size: int
    left: Optional["Tree"] = None
@plugin.tool
def make(code: str): return eval(code)
@plugin.tool
def others(**numbers: int): return repr(numbers)
""" + "".join(
    f"@plugin.tool\ndef {name}(value: {hint}): return repr(value)\n" for name, hint in HINTS.items()
)


@pytest.fixture(scope="module")
def client(shared_rig):
    return shared_rig.serve(app=SOURCE)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("np.bool_(1)", True),
        ("np.int64(1)", 1),
        ("np.float32(1)", 1.0),
        ("np.longdouble(0.5)", 0.5),
        (
            "[np.uint8(1), {np.int32(2): np.bool_(0), np.str_('a'): np.float16(2)}]",
            [1, {2: False, "a": 2.0}],
        ),
        ("Box(np.int64(1), np.float32(2), np.bool_(1))", {"n": 1, "x": 2.0, "other": True}),
        ("np.arange(4).reshape(2, 2)", [[0, 1], [2, 3]]),
    ],
)
def test_numpys_numbers_arrive_as_plain_ones(client, code, expected):
    assert repr(client.call("app.make", {"code": code})) == repr(expected)


def test_a_subclass_of_datetime_arrives_as_a_datetime(client):
    code = "type('Timestamp', (datetime.datetime,), {})(2026, 1, 2, tzinfo=datetime.UTC)"
    assert client.call("app.make", {"code": code}).isoformat() == "2026-01-02T00:00:00+00:00"


def test_a_caller_may_send_them_too(client):
    assert client.call("app.listed", {"value": [numpy.int64(2)]}) == "[2]"


def test_one_that_has_no_plain_form_is_refused_by_its_full_name(client):
    with pytest.raises(PluginError, match=r"of type numpy\.complex64"):
        client.call("app.make", {"code": "np.complex64(1)"})


@pytest.mark.parametrize(
    ("tool", "value", "gets"),
    [
        ("plain", 2.0, "2"),
        ("plain", -0.0, "0"),
        ("optional", 2.0, "2"),
        ("either", 2.0, "2.0"),
        ("listed", [1, 2.0], "[1, 2]"),
        ("lists", [2.0], "[2.0]"),
        ("pair", [2.0, 2.0], "(2, 2.0)"),
        ("by_name", {"a": 2.0}, "{'a': 2}"),
        ("record", {"n": 2.0, "x": 2.0, "other": [2.0]}, "Box(n=2, x=2.0, other=[2.0])"),
        (
            "records",
            {"size": 2.0, "left": {"size": 1.0}},
            "Tree(size=2, left=Tree(size=1, left=None))",
        ),
        ("choice", 2.0, "2"),
        ("level", 2.0, "<Level.HIGH: 2>"),
        ("model", {"n": 2.0}, "Strict(n=2)"),
        ("others", 2.0, "{'value': 2}"),
    ],
)
def test_a_whole_float_is_an_int_where_no_float_fits(client, tool, value, gets):
    assert client.call(f"app.{tool}", {"value": value}) == gets


@pytest.mark.parametrize("number", [2.5, float("inf"), float("nan"), 2.0**60])
def test_any_other_float_is_still_refused(client, number):
    for tool, value in (("plain", number), ("optional", number), ("listed", [2.0, number])):
        with pytest.raises(InvalidArgumentsError, match="'value' is wrong"):
            client.call(f"app.{tool}", {"value": value})
