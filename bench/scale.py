"""Many plugins and many files."""

import contextlib
import os
import time
from functools import partial
from statistics import median

import psutil

from .production import swap
from .report import Goals, alternate
from .serving import median_seconds, supervisor, versioned, write_plugin


def family(client):
    process = psutil.Process(client.status().pid)
    return [process, *process.children(recursive=True)]


def pss(process):
    with contextlib.suppress(psutil.Error):
        info = process.memory_full_info()
        return getattr(info, "pss", info.uss) / 2**20  # macOS has no PSS.
    return 0


def stat_all(bundle):
    for folder, _, names in os.walk(bundle):
        for name in names:
            os.stat(f"{folder}/{name}")


def stats(bundle):
    time.sleep(0.25)  # The tidy after a swap must not slow the yardstick.
    return median_seconds(lambda: stat_all(bundle), 3)


def run(folder, quick):
    goals, clients, started, memory = Goals(), {}, {}, {}
    with contextlib.ExitStack() as stack:
        for name, plugins, files in (
            ("one", 1, 0),
            ("ten", 10, 0),
            ("hundred", 100, 0),
            ("files", 1, 19_999),
        ):
            bundle = folder / name / "plugins"
            for number in range(plugins):
                write_plugin(bundle, f"p{number}", versioned(0))
            for number in range(files):
                (bundle / f"data{number // 100}").mkdir(exist_ok=True)
                (bundle / f"data{number // 100}/{number}.txt").write_text(str(number) * 100)
            began = time.perf_counter()
            clients[name] = stack.enter_context(supervisor(folder / name))
            started[name] = time.perf_counter() - began
            time.sleep(1)
            memory[name] = sum(map(pss, family(clients[name])))
        workers = {
            name: median(
                pss(psutil.Process(each.pid)) for each in clients[name].status().plugins.values()
            )
            for name in ("one", "ten", "hundred")
        }
        process = family(clients["hundred"])[0]
        process.cpu_percent()
        time.sleep(2 if quick else 10)
        idle = process.cpu_percent()
        measures = {}
        for name in ("one", "hundred", "files"):
            bundle = folder / name / "plugins"
            measures[name] = partial(swap, clients[name], bundle, "p0")
            measures[name, "stats"] = partial(stats, bundle)
        got = alternate(measures, 5 if quick else 15)
    for name, what in (("hundred", "1 plugin of 100"), ("files", "1 file of 20,000")):
        allowed = 2 * got["one"] + got[name, "stats"]
        measured = f"{got[name] * 1000:.1f} ms against {allowed * 1000:.1f} ms"
        goals.add(
            f"swapping {what}: 2x one plugin's, plus the stats", measured, got[name] <= allowed
        )
    measured = "{hundred:.1f} MiB as one of 100, {ten:.1f} of 10, {one:.1f} alone".format(**workers)
    goals.add("an idle tiny worker, as one of 100: 5 MiB PSS", measured, workers["hundred"] <= 5)
    goals.add("an idle supervisor with 100 plugins: under 1% of a core", f"{idle:.1f}%", idle < 1)
    for what, figures, unit in (("start-up", started, "s"), ("memory", memory, "MiB")):
        measured = f"{figures['ten']:.1f} to {figures['hundred']:.1f} {unit}"
        goals.add(
            f"{what} from 10 to 100 plugins: linear at worst",
            measured,
            figures["hundred"] <= 10 * figures["ten"],
        )
    yield goals
