"""Streamed items beside grpcio's server streaming, the first item, and a reader that stops."""

import contextlib
import random
import statistics
import time

import grpc
import psutil

from .calls import FRESH, SMALL, serve_grpc
from .report import Goals, alternate
from .serving import seconds, supervisor, wait_until, write_plugin

PLUGIN = """
@plugin.tool
def one():
    return b"x" * 100

@plugin.tool
def many(count: int):
    for _ in range(count):
        yield b"x" * 100

@plugin.tool
def tokens():
    for _ in range(2):
        yield b"x" * 100
        time.sleep(0.002)

@plugin.tool
def endless(size: int):
    while True:
        yield b"x" * size
"""
ITEMS = 50_000
FLAT = 2**20


def rate(items):
    began = time.perf_counter()
    assert sum(item == SMALL for item in items()) == ITEMS
    return ITEMS / (time.perf_counter() - began)


def first_item(client, tool, args=None):
    began = time.perf_counter()
    items = client.stream(tool, args)
    next(items)
    took = time.perf_counter() - began
    list(items)
    return took


def shuffled(measures, count):
    """The median of each. In a random order, each finds the same remains of the one before."""
    order = [*measures] * count
    random.Random(0).shuffle(order)
    samples = {name: [] for name in measures}
    for name in order:
        time.sleep(0.002)
        samples[name].append(measures[name]())
    return {name: statistics.median(taken) for name, taken in samples.items()}


def growth_under_stopped_reader(client, size, wait):
    """What client, supervisor and worker gain in the first second, and in `wait` more."""
    status = client.status()
    processes = [psutil.Process(pid) for pid in (None, status.pid, status.plugins["app"].pid)]

    def memory():
        return sum(each.memory_info().rss for each in processes)

    before = memory()
    with client.stream("app.endless", {"size": size}) as items:
        next(items)
        time.sleep(1)
        filled = memory()
        time.sleep(wait)
        return filled - before, memory() - filled


def run(folder, quick):
    write_plugin(folder / "plugins", "app", PLUGIN)
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(supervisor(folder))
        server = FRESH.Process(target=serve_grpc, args=(f"unix:{folder}/grpc",), daemon=True)
        server.start()
        stack.callback(server.kill)
        wait_until(lambda: (folder / "grpc").exists())
        channel = stack.enter_context(grpc.insecure_channel(f"unix:{folder}/grpc"))
        many = channel.unary_stream("/bench/Many")
        rates = {
            "genswap": lambda: rate(lambda: client.stream("app.many", {"count": ITEMS})),
            "grpcio": lambda: rate(lambda: many(b"%d" % ITEMS)),
        }
        rates = alternate(rates, 1 if quick else 5)
        delays = {
            "call": lambda: seconds(lambda: client.call("app.one")),
            "2 ms apart": lambda: first_item(client, "app.tokens"),
            "with no pause": lambda: first_item(client, "app.many", {"count": 1000}),
        }
        delays = shuffled(delays, 300 if quick else 1500)
        wait = 2 if quick else 10
        grown = {
            name: growth_under_stopped_reader(client, size, wait)
            for name, size in (("100 bytes", 100), ("1 MiB", 2**20))
        }

    goals, (ours, theirs), reply = Goals(), rates.values(), delays.pop("call")
    measured = f"{ours / theirs:.1f}x: {ours:,.0f} against {theirs:,.0f} items/s"
    goals.add("items of 100 bytes: 2x grpcio's server streaming", measured, ours >= 2 * theirs)
    for pace, delay in delays.items():
        goals.add(
            f"the first of items {pace}: no later than a call's reply",
            f"{delay / reply:.2f}x: {delay * 1e6:.0f} against {reply * 1e6:.0f} µs",
            delay <= reply,
        )
    for name, (filling, later) in grown.items():
        goals.add(
            f"memory is flat once a reader of {name} at a time has stopped",
            f"{filling / 2**20:+.1f} MiB in the first second, {later / 2**20:+.1f} in {wait} more",
            later < FLAT,
        )
    yield goals
