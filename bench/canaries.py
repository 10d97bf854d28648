"""A promotion and a warm rollback beside the tiny swap, all measured as a swap is."""

from . import swap_timing, swappers
from .report import Goals
from .serving import versioned, write_plugin
from .workloads import TINY, Workload

SLOW_SETUP = "@plugin.setup\ndef load():\n    time.sleep(1)\n"


class Promotion(swappers.Genswap):
    def write(self, number):
        super().write(number)
        if number:
            self.ask("deploy", path=str(self.folder / "plugins"), canary=0)

    def request(self, process):
        self.ask("promote")


class WarmRollback(swappers.Genswap):
    goes_back = True

    def write(self, number):
        write_plugin(self.folder / "plugins", "app", SLOW_SETUP + versioned(number))
        if number:
            self.ask("deploy", path=str(self.folder / "plugins"))

    def request(self, process):
        self.ask("rollback")


def run(folder, quick):
    systems = {
        "tiny": swappers.Genswap(folder / "tiny", TINY),
        "`promote`": Promotion(folder / "promote", TINY),
        "a warm rollback of a plugin whose setup takes 1 s": WarmRollback(
            folder / "rollback", Workload(settings="keep_warm = 60\n")
        ),
    }
    results = swap_timing.compare(systems, *((1, 5) if quick else (6, 6)))
    goals, tiny = Goals(), results.pop("tiny").ms
    for name, result in results.items():
        goals.add(
            f"{name}: at most 0.6 times the tiny swap",
            f"{result.ms / tiny:.2f} times: {result.ms:.1f} against {tiny:.1f} ms; "
            f"{result.failed} of {result.calls:,} calls failed",
            result.ms <= 0.6 * tiny and not result.failed,
        )
    yield goals
