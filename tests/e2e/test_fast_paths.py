"""The short cuts that a call takes must not show: who receives it, and how a large one travels."""

import os
import socket

import pytest
from rig import alive, until

from genswap.protocol import values
from genswap.protocol.system import send_buffers

TOOLS = """
@plugin.tool
def echo(value): return value

@plugin.tool
def hold(name: str, ctx: Context):
    note(name)
    try:
        gate(name, ctx.sleep)
    finally:
        note(f"{name} ended")

@plugin.tool
def relay(value, ctx: Context): return ctx.call("app.echo", {"value": value})

@plugin.cleanup
def clean(): note("cleaned")
"""


def warm(client):
    """After a few calls, one at a time, a handler's thread receives the next one itself."""
    for number in range(20):
        assert client.call("app.echo", {"value": number}) == number


def test_a_worker_hears_calls_and_cancels_while_the_thread_that_received_is_busy(rig):
    client = rig.serve(app=TOOLS)
    for turn in range(3):
        warm(client)
        held = client.start("app.hold", {"name": f"held-{turn}"})
        rig.noted(f"held-{turn}")
        warm(client)
        assert client.call("app.relay", {"value": turn}) == turn
        assert held.cancel()
        rig.noted(f"held-{turn} ended")


def test_calls_that_come_together_all_start_though_none_of_them_ends(rig):
    client = rig.serve(app=TOOLS)
    for turn in range(3):
        warm(client)
        calls = [client.start("app.hold", {"name": f"gate-{turn}"}) for _ in range(16)]
        rig.noted(f"gate-{turn}", 16)
        rig.open(f"gate-{turn}")
        assert [call.result() for call in calls] == [None] * 16


def test_a_worker_that_has_served_cleans_up_and_exits_by_itself(rig):
    client = rig.serve(app=TOOLS)
    warm(client)
    pid = rig.pid("app")
    rig.deploy(app=TOOLS + "\n# edited")
    rig.noted("cleaned")
    until(lambda: not alive(pid))
    assert [line for line in rig.log() if line["level"] in ("warning", "error")] == []


def test_payloads_of_every_size_arrive_whole_when_they_travel_together(rig):
    client = rig.serve(app=TOOLS)
    sizes = [0, *range(values.LARGE - 16, values.LARGE + 2), 2**20, 5 * 2**20]
    sent = [os.urandom(size) for size in sizes]
    for tool in ("app.echo", "app.relay"):
        calls = [client.start(tool, {"value": value}) for value in sent]
        assert all(call.result() == value for call, value in zip(calls, sent, strict=True))


def test_a_large_payload_outlives_its_packer():
    payloads = [values.pack_payload(bytes([n]) * 2**20) for n in range(4)]
    assert [set(values.unpack(each)) for each in payloads] == [{0}, {1}, {2}, {3}]


@pytest.mark.parametrize("family", [socket.AF_UNIX, socket.AF_INET])
def test_only_a_unix_socket_gets_a_wider_buffer_and_it_stays_open(family):
    with socket.socket(family) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
        before = connection.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
        send_buffers.widen(connection.fileno())
        after = connection.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
    assert (after > before) == (family == socket.AF_UNIX)


def test_widening_a_descriptor_that_is_no_socket_does_nothing(tmp_path):
    with open(tmp_path / "file", "wb", buffering=0) as file:
        send_buffers.widen(file.fileno())
        send_buffers.widen(-1)
        assert file.write(b"open") == 4
