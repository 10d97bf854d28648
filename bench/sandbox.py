"""What the strictest sandbox costs a swap and a call, against the same plugin with none."""

import contextlib

from . import swap_timing, swappers
from .calls import LARGE, SMALL, rate, starter
from .report import Goals, alternate
from .serving import ECHO, median_seconds, supervisor, write_plugin
from .workloads import Workload, heavy

TABLES = {"free": "", "confined": "[plugins.app.sandbox]\n"}


def run(folder, quick):
    goals = Goals()
    for name, workload in (("tiny", Workload), ("heavy", heavy)):
        systems = {
            kind: swappers.Genswap(folder / name / kind, workload(settings=table or "\n"))
            for kind, table in TABLES.items()
        }
        free, confined = swap_timing.compare(systems, *((1, 5) if quick else (16, 6))).values()
        goals.add(
            f"a swap of the {name} plugin: at most 1.1 times as long",
            f"{confined.ms / free.ms:.2f}: {confined.ms:.1f} against {free.ms:.1f} ms; "
            f"{confined.failed} of {confined.calls:,} calls failed",
            confined.ms <= 1.1 * free.ms and not confined.failed,
        )
    with contextlib.ExitStack() as stack:
        clients = {}
        for kind, table in TABLES.items():
            write_plugin(folder / kind / "plugins", "app", ECHO)
            (folder / kind / "plugins/genswap.toml").write_text(table)
            clients[kind] = stack.enter_context(supervisor(folder / kind))
        measures = {
            "a round trip": lambda client: _round_trip(client, SMALL, 300),
            "a call among 64 in flight": lambda client: 1 / rate(starter(client), 0.5),
            "a round trip of 1 MiB": lambda client: _round_trip(client, LARGE, 30),
        }
        for name, measure in measures.items():
            sides = {kind: lambda it=it, take=measure: take(it) for kind, it in clients.items()}
            free, confined = alternate(sides, 3 if quick else 25).values()
            measured = f"{confined / free:.2f}: {confined * 1e6:,.0f} against {free * 1e6:,.0f} µs"
            goals.add(f"{name}: at most 1.02 times as long", measured, confined <= 1.02 * free)
    yield goals


def _round_trip(client, value, count):
    return median_seconds(lambda: client.call("app.echo", {"value": value}), count)
