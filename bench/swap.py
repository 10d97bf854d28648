"""Swaps of a tiny and a heavy plugin beside every peer, and then the everyday edits."""

import contextlib
import subprocess
import sys
import time

import genswap

from . import edits, swappers
from .report import Goals, Table, alternate, percentile
from .serving import BIN, median_seconds, seconds, supervisor, versioned, wait_until, write_plugin
from .swap_timing import Result, compare, measure, versions
from .workloads import HEAVY, TINY


def systems(folder, workload):
    found = {
        "genswap": swappers.Genswap(folder / "genswap", workload),
        "granian": swappers.Granian(folder / "granian", workload),
        "gunicorn": swappers.Gunicorn(folder / "gunicorn", workload),
        "circus": swappers.Circus(folder / "circus", workload),
        "supervisord": swappers.Supervisord(folder / "supervisord", workload),
    }
    if workload.lasting:
        found["granian, preloaded"] = swappers.Granian(folder / "granian-p", workload, True)
        found["gunicorn, preloaded"] = swappers.Gunicorn(folder / "gunicorn-p", workload, True)
    return found


def run(folder, quick):
    table = Table(["plugin", "system", "p50 ms", "p99 ms", "failed calls", "longest gap ms"])
    p50, tidy = {}, {}
    for kind, workload, rounds in (("tiny", TINY, 10), ("heavy", HEAVY, 4)):
        results = compare(systems(folder / kind, workload), 1 if quick else rounds, 6)
        tidy[kind] = results
        p50[kind] = {name: each.ms for name, each in results.items()}
        for name, each in results.items():
            figures = (p50[kind][name], percentile(each.swaps, 0.99) * 1000)
            failed = f"{each.failed:,} of {each.calls:,}"
            table.rows.append(
                [kind, name, *(f"{ms:.1f}" for ms in figures), failed, f"{each.gap * 1000:.1f}"]
            )
    panels = {f"{kind} plugin": bars for kind, bars in p50.items()}
    table.chart = ("swap.svg", "median swap in ms, lower is better", panels)
    yield table

    yield edits.table(folder / "edits", quick, **tidy)

    goals, heavy = Goals(), dict(p50["heavy"])
    ours = heavy.pop("genswap")
    ratio = min(ms for name, ms in heavy.items() if "preloaded" not in name) / ours
    goals.add("heavy: 25x any peer as it comes", f"{ratio:.0f}x", ratio >= 25)
    many_swaps(folder / "many", 100 if quick else 1000, goals)
    refusal_and_command(folder / "command", goals)
    yield goals


def many_swaps(folder, count, goals):
    swapper, result = swappers.Genswap(folder, TINY), Result()
    swapper.write(0)
    with swapper.start() as process:
        wait_until(swapper.connect())
        measure(swapper, process, count, result, pause=0)
    measured = f"{result.failed} of {result.calls:,} calls; p50 {result.ms:.1f} ms"
    goals.add(f"no failed call in {count:,} swaps, back to back", measured, not result.failed)


def refusal_and_command(folder, goals):
    bundle = folder / "plugins"
    write_plugin(bundle, "app", versioned(0))
    with (
        supervisor(folder) as client,
        genswap.Client(folder / "state", generation="0" * 16) as stale,
    ):

        def refused():
            with contextlib.suppress(genswap.PluginBundleStaleError):
                stale.call("app.version")

        def deploy(action):
            write_plugin(bundle, "app", versioned(next(versions)))
            time.sleep(0.15)
            return seconds(action)

        def command(*words):
            subprocess.run(words, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        calls = alternate(
            {
                "call": lambda: median_seconds(lambda: client.call("app.version"), 300),
                "refusal": lambda: median_seconds(refused, 300),
            },
            5,
        )
        words = (BIN / "genswap", "deploy", "plugins", "--state", "state")
        whole = alternate(
            {
                "command": lambda: deploy(lambda: command(*words)),
                "swap": lambda: deploy(lambda: client.deploy(bundle)),
                "floor": lambda: deploy(
                    lambda: command(sys.executable, "-c", "import zmq, msgpack, click")
                ),
            },
            15,
        )
    measured = f"{calls['refusal'] * 1e6:.0f} µs against {calls['call'] * 1e6:.0f} µs"
    goals.add(
        "a stale refusal is no slower than a call", measured, calls["refusal"] <= calls["call"]
    )
    ratio = (whole["command"] - whole["swap"]) / whole["floor"]
    measured = f"{whole['command'] * 1000:.0f} ms, or {ratio:.2f}x plus the swap"
    goals.add("`genswap deploy`: 1.5x the bare imports, plus the swap", measured, ratio <= 1.5)
