"""From the deploy request to the first reply by new code, under a caller that never retries."""

import contextlib
import itertools
import multiprocessing
import subprocess
import sys
import time
from dataclasses import dataclass, field
from statistics import median

import genswap

from . import swappers
from .report import Goals, Table, alternate, percentile
from .serving import BIN, median_seconds, seconds, supervisor, versioned, wait_until, write_plugin
from .workloads import HEAVY, TINY

PAUSE = 0.4  # Any sooner, and gunicorn's master is still busy with the last swap.
_versions = itertools.count(1)


@dataclass
class Result:
    swaps: list = field(default_factory=list)
    calls: int = 0
    failed: int = 0
    gap: float = 0


def caller(swapper, pipe, over):
    """Runs in a process of its own. Sends the time of each version's first reply."""
    call, result = swapper.connect(), Result()
    newest, last = call(), time.monotonic()
    pipe.send(None)
    give_up = last + 900
    while not over.value and last < give_up:
        result.calls += 1
        try:
            version = call()
        except (OSError, ValueError, genswap.GenswapError):
            result.failed += 1
            time.sleep(0.001)  # Or failing fast would starve the server that is starting.
            if time.monotonic() > last + 60:
                break
            continue
        now = time.monotonic()
        result.gap, last = max(result.gap, now - last), now
        if version > newest:
            newest = version
            pipe.send(now)
    pipe.send(result)


def measure(swapper, process, count, result, pause=PAUSE):
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    over = context.RawValue("b")
    twin = type(swapper).__new__(type(swapper))
    vars(twin).update({key: value for key, value in vars(swapper).items() if key[0] != "_"})
    load = context.Process(target=caller, args=(twin, theirs, over), daemon=True)
    load.start()
    ours.recv()
    for _ in range(count):
        swapper.write(next(_versions))
        time.sleep(pause)
        began = time.monotonic()
        swapper.request(process)
        assert ours.poll(60), f"{swapper} never answered with the new code"
        result.swaps.append(ours.recv() - began)
    time.sleep(pause)
    over.value = 1
    seen = ours.recv()
    load.join()
    result.calls += seen.calls
    result.failed += seen.failed
    result.gap = max(result.gap, seen.gap)


def compare(systems, rounds, count):
    results = {name: Result() for name in systems}
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, swapper in systems.items():
            swapper.write(0)
            processes[name] = stack.enter_context(swapper.start())
            wait_until(swapper.connect())
        for _ in range(rounds):
            for name, swapper in systems.items():
                measure(swapper, processes[name], count, results[name])
    return results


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
    p50 = {}
    for kind, workload, rounds in (("tiny", TINY, 10), ("heavy", HEAVY, 3)):
        results = compare(systems(folder / kind, workload), 1 if quick else rounds, 6)
        p50[kind] = {name: median(each.swaps) * 1000 for name, each in results.items()}
        for name, each in results.items():
            figures = (p50[kind][name], percentile(each.swaps, 0.99) * 1000)
            failed = f"{each.failed:,} of {each.calls:,}"
            table.rows.append(
                [kind, name, *(f"{ms:.1f}" for ms in figures), failed, f"{each.gap * 1000:.1f}"]
            )
    panels = {f"{kind} plugin": bars for kind, bars in p50.items()}
    table.chart = ("swap.svg", "median swap in ms, lower is better", panels)
    yield table

    goals = Goals()
    tiny, heavy = dict(p50["tiny"]), dict(p50["heavy"])
    ours = tiny.pop("genswap")
    best = min(tiny, key=tiny.get)
    goals.add(
        "tiny: 3x the fastest peer", f"{tiny[best] / ours:.1f}x {best}", tiny[best] >= 3 * ours
    )
    ours = heavy.pop("genswap")
    ratio = heavy["gunicorn, preloaded"] / ours
    goals.add("heavy: 3x gunicorn, preloaded", f"{ratio:.1f}x", ratio >= 3)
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
    measured = (
        f"{result.failed} of {result.calls:,} calls; p50 {median(result.swaps) * 1000:.1f} ms"
    )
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
            write_plugin(bundle, "app", versioned(next(_versions)))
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
