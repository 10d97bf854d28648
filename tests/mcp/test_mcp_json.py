"""Messages pass through a fast codec where it can take them, and mean the same either way."""

import json

import pytest

from genswap.worker.mcp.jsonrpc import dumps, loads


@pytest.mark.parametrize("value", [10**30, -(2**63) - 1, 0.1, 1.0, "é\u2028", "\ud800", "a\nb\0"])
def test_a_value_passes_unchanged_as_one_line_of_ascii(value):
    for ensure_ascii in (True, False):
        line = json.dumps([value], ensure_ascii=ensure_ascii).encode(errors="surrogatepass")
        passed = dumps(loads(line))
        assert passed.isascii() and b"\n" not in passed
        assert repr(json.loads(passed)) == repr([value])


def test_a_number_that_json_lacks_becomes_null():
    assert dumps(loads(b"[NaN, -Infinity, 1e999]")) == b"[null,null,null]"
