"""What the strictest sandbox costs a swap and a call, against the same plugin with none.

Two supervisors of the same code can differ by several percent for as long as they run. So each
figure is the median of several fresh pairs.
"""

import contextlib
from functools import partial
from statistics import median

from . import swap_timing, swappers
from .calls import LARGE, SMALL, rate, starter
from .report import Goals, alternate
from .serving import ECHO, median_seconds, supervisor, write_plugin
from .workloads import Workload, heavy

TABLES = {"free": "[plugins.app]\n", "confined": "[plugins.app.sandbox]\n"}
CALLS = {
    "a round trip": lambda client: _round_trip(client, SMALL, 300),
    "a call among 64 in flight": lambda client: 1 / rate(starter(client), 0.5),
    "a round trip of 1 MiB": lambda client: _round_trip(client, LARGE, 30),
}


def run(folder, quick):
    goals, pairs = Goals(), range(1 if quick else 7)
    for name, workload in (("tiny", Workload), ("heavy", heavy)):
        results = [_swaps(folder / f"{name}-{number}", workload) for number in pairs]
        ratio, measured = _compared([(free.ms, it.ms) for free, it in results], "{:.1f}", "ms")
        failed, calls = (sum(getattr(it, key) for _, it in results) for key in ("failed", "calls"))
        goals.add(
            f"a swap of the {name} plugin: at most 1.1 times as long",
            f"{measured}; {failed} of {calls:,} calls failed",
            ratio <= 1.1 and not failed,
        )
    results = [_calls(folder / f"calls-{number}") for number in pairs]
    for name in CALLS:
        ratio, measured = _compared([each[name] for each in results], "{:,.0f}", "µs")
        goals.add(f"{name}: at most 1.02 times as long", measured, ratio <= 1.02)
    yield goals


def _compared(pairs, form, unit):
    ratios = sorted(confined / free for free, confined in pairs)
    free, confined = (form.format(median(side)) for side in zip(*pairs, strict=True))
    spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
    return median(ratios), f"{median(ratios):.2f} ({spread}): {confined} against {free} {unit}"


def _swaps(folder, workload):
    systems = {
        kind: swappers.Genswap(folder / kind, workload(settings=table))
        for kind, table in TABLES.items()
    }
    return [*swap_timing.compare(systems, 6, 5).values()]


def _calls(folder):
    with contextlib.ExitStack() as stack:
        clients = {}
        for kind, table in TABLES.items():
            write_plugin(folder / kind / "plugins", "app", ECHO)
            (folder / kind / "plugins/genswap.toml").write_text(table)
            clients[kind] = stack.enter_context(supervisor(folder / kind))
        found = {}
        for name, measure in CALLS.items():
            sides = {kind: partial(measure, client) for kind, client in clients.items()}
            found[name] = [seconds * 1e6 for seconds in alternate(sides, 9).values()]
        return found


def _round_trip(client, value, count):
    return median_seconds(lambda: client.call("app.echo", {"value": value}), count)
