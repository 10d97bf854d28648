"""Transforms, emits, and a stop with many open sessions."""

import json

from .report import Goals, alternate
from .serving import ECHO, median_seconds, seconds, supervisor, write_plugin

HOOKS = """
@plugin.hook("pass")
def passes(value): return value
@plugin.hook("sleep")
def sleeps(value): time.sleep(0.05)
@plugin.hook("sleep_one" if __name__ == "p0" else "unused")
def sleeps_alone(value): time.sleep(0.05)
"""
COUNTS = """
ended = []
@plugin.hook("session_end")
def end(value): ended.append(value)
@plugin.cleanup
def report(ctx: Context): ctx.write_atomic("ended", str(len(ended)))
"""


def run(folder, quick):
    goals = Goals()
    for number in range(10):
        write_plugin(folder / "ten/plugins", f"p{number}", ECHO + HOOKS)
    with supervisor(folder / "ten") as client:

        def ten_calls():
            for number in range(10):
                client.call(f"p{number}.echo", {"value": 1})

        got = alternate(
            {
                "transform": lambda: median_seconds(lambda: client.transform("pass", 1), 50),
                "calls": lambda: median_seconds(ten_calls, 50),
                "emit": lambda: median_seconds(lambda: client.emit("sleep"), 3),
                "one": lambda: median_seconds(lambda: client.emit("sleep_one"), 3),
            },
            1 if quick else 5,
        )
    ratio = got["transform"] / got["calls"]
    goals.add("a transform over 10 plugins: no more than 10 calls", f"{ratio:.2f}x", ratio <= 1)
    ratio = got["emit"] / got["one"]
    goals.add("an emit over 10 that sleep 50 ms: under 1.5x one", f"{ratio:.2f}x", ratio < 1.5)

    for number in range(20):
        write_plugin(folder / "stop/plugins", f"p{number}", COUNTS)
    with supervisor(folder / "stop") as client:
        for _ in range(1000):
            client.open_session()
        took = seconds(client.stop)
    ended = sum(int(path.read_text()) for path in folder.glob("stop/state/data/*/ended"))
    log = map(json.loads, (folder / "stop/output").read_text().splitlines())
    cut = sum(each["event"] == "drain_budget_exceeded" for each in log)
    measured = f"{ended:,} hooks ran and {cut} plugins were cut, in {took:.2f} s"
    goals.add(
        "1,000 sessions and 20 plugins stop within 2 s", measured, ended == 20_000 and not cut
    )
    yield goals
