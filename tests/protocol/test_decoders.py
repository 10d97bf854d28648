"""Seeded property tests of what reads outside bytes, and the limits under a cap on memory."""

import datetime
import subprocess
import sys

import msgpack
import pytest
from fuzz import SEEDS, check_bundle, check_wire
from hypothesis import given, settings
from hypothesis import strategies as st

from genswap.protocol import values

wire_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary()
    | st.datetimes(timezones=st.just(datetime.UTC)),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(0, 2**63), inner),
    max_leaves=10,
)


@st.composite
def damaged(draw, seeds):
    data = bytearray(draw(st.sampled_from(seeds)))
    for _ in range(draw(st.integers(0, 4))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 3))] = draw(st.binary(max_size=3))
    return bytes(data)


@given(wire_values)
def test_any_wire_value_comes_back_equal_and_is_plain_msgpack(value):
    packed = values.pack(value)
    assert (
        values.unpack(packed) == msgpack.unpackb(packed, timestamp=3, strict_map_key=False) == value
    )


@settings(max_examples=1000)
@given(st.binary() | damaged(SEEDS["wire"]))
def test_the_wire_decoder_gives_a_value_or_a_typed_error(data):
    check_wire(data)


@settings(max_examples=1000)
@given(damaged(SEEDS["bundle"]))
def test_the_bundle_reader_gives_a_bundle_or_a_typed_error(data):
    check_bundle(data)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize(
    ("attempt", "code"),
    [
        (r"values.unpack(b'\xdd\x00\x0f\xff\xff' * 900 + bytes(2**20))", "INVALID_ARGUMENTS"),
        (r"values.unpack(b'\x91' * 2**24)", "INVALID_ARGUMENTS"),
        ("values.pack(bytes(65 * 2**20))", "TOO_LARGE"),
        ("values.pack([bytes(2**20)] * 100_000)", "TOO_LARGE"),
        ("x = []; x += [x, x]; values.pack(x)", "TOO_LARGE"),
        (r"wire.decode_request(b'\xdf\xff\xff\xff\xff' * 2**20)", "BAD_REQUEST"),
        ("open('big', 'w').truncate(2**40); tree.Scanner().scan('.', 0)", "BUNDLE_INVALID"),
        (
            "open('genswap.toml', 'w').truncate(2**40); tree.Scanner().scan('.', 0)",
            "BUNDLE_INVALID",
        ),
    ],
)
def test_each_limit_is_a_clear_refusal_within_400_mib(tmp_path, attempt, code):
    program = (
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (400 * 2**20,) * 2)\n"
        "from genswap.protocol import errors, values, wire\n"
        "from genswap.protocol.bundle import tree\n"
        f"try: {attempt}\nexcept errors.GenswapError as error: print(error.code)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
        == f"{code}\n"
    )
