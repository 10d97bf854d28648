"""Small and large calls through the public client, beside other ways to call another process."""

import asyncio
import collections
import concurrent.futures
import contextlib
import multiprocessing
import time

import grpc
import pebble
import rpyc
import zmq

import genswap

from .report import Goals, Table, alternate
from .serving import ECHO, median_seconds, supervisor, wait_until, write_plugin

SMALL, LARGE = b"x" * 100, b"x" * 2**20
IN_FLIGHT = 64
FRESH = multiprocessing.get_context("spawn")


def echo(value):
    return value


def rate(start, seconds=1.0):
    """Calls per second. `start(value)` begins a call, and returns a function that waits for it."""
    window = collections.deque(start(SMALL) for _ in range(IN_FLIGHT))
    began, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        window.popleft()()
        window.append(start(SMALL))
        count += 1
    for finish in window:
        finish()
    return count / elapsed


def async_rate(state, seconds=1.0):
    async def work(client, until):
        count = 0
        while time.perf_counter() < until:
            await client.call("app.echo", {"value": SMALL})
            count += 1
        return count

    async def main():
        async with genswap.AsyncClient(state) as client:
            await client.call("app.echo", {"value": SMALL})
            began = time.perf_counter()
            counts = await asyncio.gather(
                *(work(client, began + seconds) for _ in range(IN_FLIGHT))
            )
            return sum(counts) / (time.perf_counter() - began)

    return asyncio.run(main())


def starter(client):
    return lambda value: client.start("app.echo", {"value": value}).result


def repeat(request, context):
    for _ in range(int(request)):
        yield SMALL


def serve_grpc(address):
    method = {
        "Echo": grpc.unary_unary_rpc_method_handler(lambda request, context: request),
        "Many": grpc.unary_stream_rpc_method_handler(repeat),
    }
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(16))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bench", method)])
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


def serve_rpyc(path):
    class Service(rpyc.Service):
        def exposed_echo(self, value):
            return value

    rpyc.utils.server.ThreadedServer(Service, socket_path=path).start()


def serve_proxy(front, back):
    context = zmq.Context()
    router, dealer = context.socket(zmq.ROUTER), context.socket(zmq.DEALER)
    router.bind(front)
    dealer.bind(back)
    zmq.proxy(router, dealer)


def serve_echo(back):
    socket = zmq.Context().socket(zmq.DEALER)
    socket.connect(back)
    while True:
        socket.send(socket.recv(), zmq.SNDMORE)
        socket.send(socket.recv(copy=False), copy=False)


def peers(folder, stack):
    """Each peer's `start`, and its best way to make one call and wait."""

    def background(target, *arguments):
        process = FRESH.Process(target=target, args=arguments, daemon=True)
        process.start()
        stack.callback(process.kill)

    background(serve_grpc, f"unix:{folder}/grpc")
    background(serve_rpyc, f"{folder}/rpyc")
    background(serve_proxy, f"ipc://{folder}/front", f"ipc://{folder}/back")
    background(serve_echo, f"ipc://{folder}/back")
    pool = stack.enter_context(concurrent.futures.ProcessPoolExecutor(1, FRESH))
    pebbles = stack.enter_context(pebble.ProcessPool(1, context=FRESH))
    wait_until(lambda: (folder / "grpc").exists())
    method = stack.enter_context(grpc.insecure_channel(f"unix:{folder}/grpc")).unary_unary(
        "/bench/Echo"
    )
    remote = wait_until(lambda: rpyc.utils.factory.unix_connect(f"{folder}/rpyc"))
    remote_echo = remote.root.echo
    later = rpyc.async_(remote_echo)
    socket = stack.enter_context(zmq.Context.instance().socket(zmq.DEALER))
    socket.linger = 0
    socket.connect(f"ipc://{folder}/front")
    return {
        "grpcio": (lambda value: method.future(value).result, method),
        "ProcessPoolExecutor": (lambda value: pool.submit(echo, value).result, None),
        "Pebble": (lambda value: pebbles.schedule(echo, [value]).result, None),
        "RPyC": (lambda value: later(value).wait, remote_echo),
        "zmq.proxy": (lambda value: socket.send(value) or socket.recv, None),
    }


def run(folder, quick):
    write_plugin(folder / "plugins", "app", ECHO)
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(supervisor(folder))
        ours = (starter(client), lambda value: client.call("app.echo", {"value": value}))
        systems = {"genswap": ours, **peers(folder, stack)}
        measures = {("genswap, asyncio", "rate"): lambda: async_rate(folder / "state")}
        for name, (start, call) in systems.items():
            call = call or (lambda value, start=start: start(value)())
            call(SMALL)
            measures[name, "rate"] = lambda start=start: rate(start)
            measures[name, "trip"] = lambda call=call: median_seconds(lambda: call(SMALL), 500)
            measures[name, "large"] = lambda call=call: median_seconds(lambda: call(LARGE), 40)
        got = alternate(measures, 1 if quick else 5)

    table = Table(["system", "calls/s, 64 in flight", "round trip µs", "1 MiB each way, ms"])
    for name in systems:
        figures = (
            f"{got[name, 'rate']:,.0f} {got[name, 'trip'] * 1e6:.0f} {got[name, 'large'] * 1e3:.2f}"
        )
        table.rows.append([name, *figures.split()])
    table.rows.insert(1, ["genswap, asyncio", f"{got['genswap, asyncio', 'rate']:,.0f}", "", ""])
    rates = {name: value for (name, kind), value in got.items() if kind == "rate"}
    table.chart = ("calls.svg", "calls per second, higher is better", {"100-byte calls": rates})
    yield table
    goals = Goals()
    for peer, factor in (("ProcessPoolExecutor", 2.5), ("grpcio", 5)):
        ratio = rates["genswap"] / rates[peer]
        goals.add(f"throughput: {factor}x {peer}", f"{ratio:.2f}x", ratio >= factor)
    for kind, what in (("trip", "round trip"), ("large", "1 MiB payloads")):
        ratio = got["genswap", kind] / got["grpcio", kind]
        goals.add(f"{what}: no slower than grpcio", f"{ratio:.2f}x its time", ratio <= 1)
    yield goals
