"""What replicas gain on work that needs the CPU, and what they cost a swap."""

import collections
import time

from . import swap_timing, swappers
from .report import Goals, alternate
from .serving import supervisor, write_plugin
from .workloads import TINY, Workload

WORK = """
@plugin.tool
def work():
    return sum(number * number for number in range(400_000))
"""
IN_FLIGHT = 4


def rate(client, plugin, count=60):
    began, running = time.perf_counter(), collections.deque()
    for _ in range(count):
        running.append(client.start(f"{plugin}.work"))
        if len(running) == IN_FLIGHT:
            running.popleft().result()
    for call in running:
        call.result()
    return count / (time.perf_counter() - began)


def run(folder, quick):
    goals = Goals()
    for name in ("one", "two"):
        write_plugin(folder / "plugins", name, WORK)
    (folder / "plugins/genswap.toml").write_text("[plugins.two]\nreplicas = 2\n")
    with supervisor(folder) as client:
        measures = {name: lambda name=name: rate(client, name) for name in ("one", "two")}
        one, two = alternate(measures, 2 if quick else 9).values()
    measured = f"{two / one:.2f}x: {two:.0f} against {one:.0f} calls/s"
    goals.add("two replicas: 1.7x one, on work that needs the CPU", measured, two >= 1.7 * one)

    workloads = {"one": TINY, "four": Workload(settings="[plugins.app]\nreplicas = 4\n")}
    systems = {name: swappers.Genswap(folder / name, each) for name, each in workloads.items()}
    one, four = swap_timing.compare(systems, *((1, 5) if quick else (6, 10))).values()
    goals.add(
        "a swap of 4 tiny replicas: at most 2.5 times that of one",
        f"{four.ms / one.ms:.2f} times: {four.ms:.1f} against {one.ms:.1f} ms; "
        f"{four.failed} of {four.calls:,} calls failed",
        four.ms <= 2.5 * one.ms and not four.failed,
    )
    yield goals
