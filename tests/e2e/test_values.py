"""Sets, times and what pandas makes, which the wire has no types for."""

from datetime import UTC, datetime

import pytest

from genswap import PluginError

SOURCE = """
import array, dataclasses, datetime, msgspec, numpy as np, pandas as pd, pydantic
from typing import Any
@dataclasses.dataclass
class Box: it: Any
class Model(pydantic.BaseModel): it: Any
class Struct(msgspec.Struct): it: Any
@plugin.tool
def make(code: str): return eval(code)
@plugin.tool
def typed(tags: set[int], at: datetime.datetime): return repr((tags, at))
"""


@pytest.fixture(scope="module")
def client(shared_rig):
    return shared_rig.serve(app=SOURCE)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("{7}", [7]),
        ("array.array('i', [1, 2])", [1, 2]),
        ("datetime.datetime(2026, 1, 2, 3, 4, 5)", "2026-01-02T03:04:05"),
        ("np.datetime64('2026-01-02T03:04:05')", "2026-01-02T03:04:05"),
        ("np.array(['2026-01-02', 'NaT'], 'datetime64[D]')", ["2026-01-02", None]),
        ("np.datetime64('2026-01-02T03:04')", "2026-01-02T03:04:00"),
        ("np.ma.array(np.array(['2026-01-02'], 'datetime64[D]'), mask=[1])", [None]),
        ("np.timedelta64(90 * 10**9, 'ns')", "PT90S"),
        ("pd.Timestamp('2026-01-02 03:04')", "2026-01-02T03:04:00"),
        ("pd.Timestamp('2026-01-02 01:00+01:00')", datetime(2026, 1, 2, tzinfo=UTC)),
        ("pd.Timedelta(seconds=90)", "PT90S"),
        ("[pd.NA, pd.NaT, np.timedelta64('NaT', 's')]", [None] * 3),
        ("pd.Period('2026-01')", "2026-01"),
        ("pd.Series([1, None], dtype='Int64')", [1, None]),
        ("pd.Series(['a', 'b', 'a']).unique()", ["a", "b"]),
        ("pd.DataFrame({'a': [1]}).columns", ["a"]),
        (
            "pd.DataFrame({'n': [1, 2], 'at': pd.to_datetime(['2026-01-02', None])})"
            ".to_dict('records')",
            [{"n": 1, "at": "2026-01-02T00:00:00"}, {"n": 2, "at": None}],
        ),
    ],
)
def test_a_value_arrives_in_the_same_plain_form_wherever_it_stands(client, code, expected):
    assert repr(client.call("app.make", {"code": code})) == repr(expected)
    for record in ("Box", "Model", "Struct"):
        assert client.call("app.make", {"code": f"{record}(it={code})"}) == {"it": expected}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("set('hello')", [*"ehlo"]),
        ("frozenset({10, 9})", [9, 10]),
        ("{None, 'a', 1}", ["a", 1, None]),
    ],
)
def test_a_set_has_the_same_order_in_every_process(client, code, expected):
    assert client.call("app.make", {"code": code}) == expected


def test_a_parameter_gets_them_back_as_they_were(client):
    given = ({1, 2}, datetime(2026, 1, 2, 3, 4))
    assert client.call("app.typed", {"tags": given[0], "at": given[1]}) == repr(given)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("pd.Series(['a']).value_counts()", "to_dict"),
        ("pd.Series([True, False, False]).value_counts()", "to_dict"),
        ("np.timedelta64(1, 'M')", "timedelta64"),
        ("pd.DataFrame()", "DataFrame"),
    ],
)
def test_what_would_lose_its_meaning_is_refused(client, code, words):
    with pytest.raises(PluginError, match=words):
        client.call("app.make", {"code": code})
