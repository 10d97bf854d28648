"""The supervisor's check of a confined worker's messages, with no process."""

import math

import pytest
from fuzz import LIFE, SEEDS, check_worker, read_as_supervisor
from hypothesis import given
from hypothesis import strategies as st
from msgspec.msgpack import Ext

from genswap.protocol import errors, values
from genswap.protocol import messages as m
from genswap.protocol.outcomes import Reason
from genswap.protocol.sandbox.records import pieces_of

START = LIFE[:5]
ERROR = errors.to_wire(errors.PluginError("a"))


def encoded(life):
    return b"".join(piece for each in life for piece in pieces_of(each))


@given(st.lists(st.integers(0, 200_000), max_size=5), st.integers(500, 100_000))
def test_a_sound_life_passes_whole_however_it_is_cut_up(sizes, step):
    life = [*START, *(m.Progress(1, values.pack(b"x" * size)) for size in sizes), *LIFE[5:]]
    assert read_as_supervisor(encoded(life), step) == (life, False)


def test_a_sound_life_passes_byte_by_byte():
    assert read_as_supervisor(encoded(LIFE), 1) == (LIFE, False)


@given(st.lists(st.tuples(st.integers(0, len(SEEDS["worker"][0]) - 1), st.binary(max_size=2))))
def test_any_damage_passes_as_a_message_or_is_a_breach(changes):
    data = bytearray(SEEDS["worker"][0])
    for at, new in changes[:3]:
        data[at : at + len(new)] = new
    check_worker(bytes(data))


def loaded(**traits):
    return m.Loaded([m.Handler("a", "a", False, False, **{"timeout": 1.0, **traits})])


@pytest.mark.parametrize(
    "life",
    [
        [m.Cleaned()],
        [m.Hello(1), m.Ready([])],
        [m.Hello(1), loaded(), loaded(), loaded()],
        [m.Hello(1), loaded(timeout=math.nan)],
        [m.Hello(1), loaded(every=-1.0)],
        [m.Hello(1), loaded(input_schema={"a": Ext(1, b"")})],
        [m.Hello(1), m.StartFailed("compatibility", "", "")],
        [m.Hello(1), m.LibrariesLoaded({b"a\0": None})],
        [*START, m.Returned(1, values.NIL), m.Returned(1, values.NIL)],
        [*START, m.Returned(1, b"")],
        [*START, m.Yielded(1, values.NIL), m.Returned(1, values.NIL)],
        [*START, m.Yielded(1, values.NIL), m.Yielded(1, values.NIL), m.Exhausted(1)],
        [*START, m.Yielded(1, values.pack("longer than the room")), m.Yielded(1, values.NIL)],
        [*START, m.Raised(1, Reason.SWAP, ERROR)],
        [*START, m.Raised(1, Reason.ABORT, ERROR, math.inf)],
        [*START, m.Raised(1, Reason.ERROR, {})],
        [*START, m.Raised(1, Reason.ERROR, ERROR | {"code": "SUPERVISOR_UNAVAILABLE"})],
        [*START, m.Raised(1, Reason.ERROR, ERROR | {"details": {"plugin": []}})],
        [*START, m.Request(1, 1, "more", "", values.pack([]))],
        [*START, m.Request(1, 1, "ask", "", b"\xa1\xff")],
        [*START, m.Request(1, 1, "call", "a.b", values.NIL, trace=b"\x01")],
        [*START, m.Log("info", "plugin_log", {"event": "stopped"})],
        [*START, *(m.Request(1, id, "room", "", values.NIL) for id in (1, 2))],
        [*START, m.Echo()],
    ],
    ids=lambda life: type(life[-1]).__name__,
)
def test_a_message_that_no_worker_would_send_is_a_breach(life):
    assert read_as_supervisor(encoded(life), 1) == (life[:-1], True)
