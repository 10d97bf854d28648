"""A call through Temporal and a bridge, beside a plain activity in a plain workflow."""

import asyncio
import contextlib
import itertools
import os
import shutil
import socket
import statistics
import sys
import time

from temporalio.client import Client

from genswap.temporal import call

from .report import REPO, Goals
from .serving import BIN, running, supervisor, versioned, wait_until, write_plugin

IN_FLIGHT = 16
_ids = map(str, itertools.count())


class Plain:
    """Its code is its worker's, so a deploy is a restart."""

    def __init__(self, stack, folder, temporal):
        self._folder, self._temporal, self._process = folder, temporal, contextlib.ExitStack()
        stack.enter_context(self._process)

    def prepare(self, number):
        self._number = number

    def deploy(self):
        self._process.close()
        address = self._temporal.service_client.config.target_host
        command = [sys.executable, "-P", REPO / "bench/plain_worker.py", address, str(self._number)]
        self._process.enter_context(running(command, self._folder))

    async def version(self):
        return await self._temporal.execute_workflow("plain", id=next(_ids), task_queue="plain")


class Bridged:
    def __init__(self, stack, folder, temporal):
        self._bundle, self._temporal = folder / "plugins", temporal
        self.prepare(0)
        self._client = stack.enter_context(supervisor(folder))
        address = temporal.service_client.config.target_host
        bridge = [BIN / "genswap", "temporal", "--state=state", f"--address={address}", "--queue=q"]
        stack.enter_context(running(bridge, folder))

    def prepare(self, number):
        write_plugin(self._bundle, "app", versioned(number))

    def deploy(self):
        self._client.deploy(self._bundle)

    async def version(self):
        return await call(self._temporal, "app.version", queue="q")


async def lone(system):
    """The pause lets the server finish its work on the call before."""
    await asyncio.sleep(0.05)
    began = time.perf_counter()
    await system.version()
    return (time.perf_counter() - began) * 1000


async def rate(system, count=192):
    async def caller():
        for _ in range(count // IN_FLIGHT):
            await system.version()

    began = time.perf_counter()
    await asyncio.gather(*(caller() for _ in range(IN_FLIGHT)))
    return count / (time.perf_counter() - began)


async def first_new_answer(system):
    system.prepare(number := int(next(_ids)))
    await asyncio.sleep(0.5)
    began = time.perf_counter()
    system.deploy()
    assert await system.version() == number
    return (time.perf_counter() - began) * 1000


async def alternate(measure, systems, rounds):
    samples = {system: [] for system in systems}
    for number in range(rounds):
        for system in systems[:: -1 if number % 2 else 1]:
            samples[system].append(await measure(system))
    return [statistics.median(each) for each in samples.values()]


async def compare(stack, folder, address, rounds):
    temporal = await Client.connect(address)
    systems = [kind(stack, folder / kind.__name__, temporal) for kind in (Bridged, Plain)]
    for system in systems:
        await first_new_answer(system)
        await rate(system)
    goals = Goals()
    ours, plain = await alternate(lone, systems, 15 * rounds)
    measured = f"{ours / plain:.2f} times: {ours:.1f} against {plain:.1f} ms"
    goals.add("a lone call: at most 1.15 times as long", measured, ours <= 1.15 * plain)
    ours, plain = await alternate(rate, systems, rounds)
    measured = f"{ours / plain:.2f}x: {ours:.0f} against {plain:.0f} calls/s"
    goals.add(f"{IN_FLIGHT} in flight: at least 0.8x", measured, ours >= 0.8 * plain)
    ours, plain = await alternate(first_new_answer, systems, rounds)
    measured = f"{plain / ours:.1f}x: {ours:.0f} against {plain:.0f} ms"
    goals.add("a deploy's first new answer: 8x sooner than a restart", measured, plain >= 8 * ours)
    return goals


def run(folder, quick):
    if shutil.which("temporal") is None:
        print("\nThe fleet is skipped, since Temporal's command is not on the PATH.")
        return
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        del os.environ[name]  # They would be for a real server.
    os.environ["TEMPORAL_CONFIG_FILE"] = os.devnull
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    server = ["temporal", "server", "start-dev", "--headless", f"--port={port}"]
    server += ["--dynamic-config-value=frontend.enableServerVersionCheck=false"]
    # By default it looks for new tasks 20 times a second, and that wait would hide any overhead.
    server += ["--dynamic-config-value=history.transferProcessorMaxPollRPS=10000"]
    with contextlib.ExitStack() as stack:
        stack.enter_context(running(server, folder))
        wait_until(lambda: "Server: " in (folder / "output").read_text())
        yield asyncio.run(compare(stack, folder, f"127.0.0.1:{port}", 3 if quick else 12))
