"""What an environment, a handover and metrics cost."""

import contextlib
import itertools
import threading
import time

import genswap

from . import calls
from .report import Goals, alternate
from .serving import ECHO, seconds, supervisor, versioned, write_plugin

SLOW = "@plugin.setup\ndef up(): time.sleep(0.02)\n@plugin.cleanup\ndef down(): time.sleep(0.02)\n"
_versions = itertools.count(1)


def swap(client, bundle, name="app", extra=""):
    write_plugin(bundle, name, versioned(next(_versions)) + extra)
    time.sleep(0.25)
    return seconds(lambda: (client.deploy(bundle), client.call(f"{name}.version")))


def longest_hold(client, folder):
    """The slowest call of a closed loop that runs through one swap."""
    times, over = [], threading.Event()

    def load():
        with genswap.Client(folder / "state") as caller:
            while not over.is_set():
                times.append(seconds(lambda: caller.call("app.version")))

    thread = threading.Thread(target=load)
    thread.start()
    swap(client, folder / "plugins", extra=SLOW)
    over.set()
    thread.join()
    return max(times)


def run(folder, quick):
    tables = {
        "plain": "",
        "own": 'requires = ["idna"]',
        "exclusive": "exclusive = true",
        "metrics": "",
    }
    with contextlib.ExitStack() as stack:
        clients = {}
        for name, table in tables.items():
            write_plugin(
                folder / name / "plugins", "app", versioned(0) + ECHO + SLOW * (name == "exclusive")
            )
            (folder / name / "plugins/genswap.toml").write_text(f"[plugins.app]\n{table}")
            options = ("--http", "127.0.0.1:0") if name == "metrics" else ()
            clients[name] = stack.enter_context(supervisor(folder / name, *options))
        rates = alternate(
            {
                name: lambda name=name: calls.rate(calls.starter(clients[name]), 0.3)
                for name in ("plain", "metrics")
            },
            5 if quick else 31,
        )
        got = alternate(
            {
                "plain": lambda: swap(clients["plain"], folder / "plain/plugins"),
                "own": lambda: swap(clients["own"], folder / "own/plugins"),
                "hold": lambda: longest_hold(clients["exclusive"], folder / "exclusive"),
            },
            5 if quick else 15,
        )
    goals = Goals()
    ratio = got["own"] / got["plain"]
    goals.add("a swap with its own environment: within 2x", f"{ratio:.2f}x", ratio <= 2)
    allowed = 0.04 + got["plain"]
    measured = f"{got['hold'] * 1000:.1f} ms against {allowed * 1000:.1f} ms"
    goals.add(
        "a handover holds calls for cleanup + setup + one swap", measured, got["hold"] <= allowed
    )
    loss = 1 - rates["metrics"] / rates["plain"]
    goals.add("metrics cost under 5% of throughput", f"{loss:.1%}", loss < 0.05)
    yield goals
