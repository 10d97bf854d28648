"""This checkout's swaps and calls beside those of an earlier commit, in alternating rounds."""

import argparse
import compileall
import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median, quantiles

from . import calls, swap_timing, swappers
from .report import REPO, Table, hardware
from .serving import ECHO, median_seconds, supervisor, wait_until, write_plugin
from .workloads import HEAVY, TINY

SOURCES = ("genswap", "protocol", "supervisor", "worker")


def export(revision, folder):
    """Returns the command that runs that revision or, for None, the working tree."""
    if revision is None:
        for name in SOURCES:
            shutil.copytree(REPO / name, folder / name, symlinks=True)
    else:
        folder.mkdir()
        archive = subprocess.check_output(["git", "-C", REPO, "archive", revision, *SOURCES])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    compileall.compile_dir(folder, quiet=1)
    return ("env", f"PYTHONPATH={folder}", sys.executable, "-P", "-m", "genswap")


@contextlib.contextmanager
def swapping(folder, program, workload):
    """Gives a function that makes a few swaps under load, and returns their median."""
    swapper = swappers.Genswap(folder, workload, program)
    swapper.write(0)
    with swapper.start() as process:
        wait_until(swapper.connect())

        def measure():
            result = swap_timing.Result()
            swap_timing.measure(swapper, process, 3, result, pause=0.2)
            assert not result.failed
            return result.ms

        measure()  # The first swaps still teach the template.
        yield measure


def call_measures(client):
    def trip(value, count):
        return median_seconds(lambda: client.call("app.echo", {"value": value}), count)

    return {
        "round trip, µs": lambda: trip(calls.SMALL, 300) * 1e6,
        "a call of 64 in flight, µs": lambda: 1e6 / calls.rate(calls.starter(client), 0.25),
        "1 MiB each way, ms": lambda: trip(calls.LARGE, 40) * 1e3,
    }


def one_round(folder, programs, samples):
    """Add figures by measure and side. Every round has new processes, whose luck also varies."""
    for name, workload in (("tiny swap, ms", TINY), ("heavy swap, ms", HEAVY)):
        with contextlib.ExitStack() as stack:
            sides = {
                side: stack.enter_context(swapping(folder / f"{side}-{name[0]}", program, workload))
                for side, program in programs.items()
            }
            for side, measure in [*sides.items()] * 4:
                samples[name][side].append(measure())
    with contextlib.ExitStack() as stack:
        sides = {}
        for side, program in programs.items():
            write_plugin(folder / side / "plugins", "app", ECHO)
            client = stack.enter_context(supervisor(folder / side, program=program))
            sides[side] = call_measures(client)
        for name in [*sides["now"]] * 8:
            for side, measures in sides.items():
                samples[name][side].append(measures[name]())


def main():
    parser = argparse.ArgumentParser(prog="make bench-against ARGS=", description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        folder = Path(scratch)
        programs = {
            "was": export(options.revision, folder / "was"),
            "now": export(None, folder / "now"),
        }
        samples = defaultdict(lambda: defaultdict(list))
        for number in range(options.rounds):
            programs = dict(reversed(programs.items()))  # Neither side always goes first.
            one_round(folder / str(number), programs, samples)
    table = Table(["", options.revision, "now", "median ratio", "its quartiles"])
    for name, sides in samples.items():
        was, now = sides["was"], sides["now"]
        low, ratio, high = quantiles(new / old for old, new in zip(was, now, strict=True))
        figures = f"{median(was):.2f} {median(now):.2f} {ratio:.3f}".split()
        table.rows.append([name, *figures, f"{low:.2f} to {high:.2f}"])
    print(hardware(), table.markdown(), sep="\n")


if __name__ == "__main__":
    main()
