"""Durable jobs beside huey, a start with many unfinished, and what plain calls pay for all that."""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

import genswap

from . import calls
from .report import REPO, Goals, alternate
from .serving import BIN, ECHO, running, supervisor, wait_until, write_plugin

HUEY = """
from huey import SqliteHuey
huey = SqliteHuey(filename={path!r}, fsync=True, timeout=60)
@huey.task()
def echo(value): return value
"""
WAITS = "@plugin.tool\ndef waits(ctx: Context):\n    ctx.sleep(250)\n"


def submit(state, tool, args, count, wait):
    async def work(client, numbers):
        for _ in numbers:
            job = await client.start(tool, args, durable=True)
            if wait:
                await job.result()

    async def main():
        numbers = iter(range(count))
        async with genswap.AsyncClient(state) as client:
            await asyncio.gather(*(work(client, numbers) for _ in range(64)))

    began = time.perf_counter()
    asyncio.run(main())
    return count / (time.perf_counter() - began)


def against_huey(folder, count, rounds, goals):
    write_plugin(folder / "plugins", "app", ECHO)
    source = HUEY.format(path=str(folder / "huey.db"))
    (folder / "tasks.py").write_text(source)
    tasks = {"__name__": "tasks"}
    exec(source, tasks)

    def huey():
        began, wanted = time.perf_counter(), tasks["huey"].result_count() + count
        list(threads.map(tasks["echo"], [calls.SMALL] * count))
        wait_until(lambda: tasks["huey"].result_count() >= wanted, 300)
        return count / (time.perf_counter() - began)

    consumer = [
        BIN / "huey_consumer",
        "tasks.huey",
        "-w",
        "16",
        "-d",
        "0.02",
        "-m",
        "0.05",
        "-n",
        "-q",
    ]
    with supervisor(folder), running(consumer, folder), ThreadPoolExecutor(16) as threads:
        tasks["echo"](1).get(blocking=True, timeout=30)
        args = {"value": calls.SMALL}
        got = alternate(
            {"ours": lambda: submit(folder / "state", "app.echo", args, count, True), "huey": huey},
            rounds,
        )
    measured = f"{got['ours']:,.0f} against {got['huey']:,.0f} jobs/s"
    goals.add("jobs complete at least as fast as huey's", measured, got["ours"] >= got["huey"])


def restart_with(folder, count):
    """Seconds until the first call is served and until all jobs are back, and MiB."""
    write_plugin(folder / "plugins", "app", ECHO)
    write_plugin(folder / "plugins", "slow", WAITS)
    with supervisor(folder):
        submit(folder / "state", "slow.waits", {}, count, False)
    began = time.perf_counter()
    command = [BIN / "genswap", "run", "plugins", "--state", "state"]
    with running(command, folder) as process, genswap.Client(folder / "state") as client:
        wait_until(lambda: client.call("app.echo", {"value": 1}))
        served = time.perf_counter() - began
        wait_until(lambda: client.status().jobs == count)
        restored = time.perf_counter() - began - served
        return served, restored, psutil.Process(process.pid).memory_info().rss / 2**20


def plain_calls(folder, rounds, goals):
    for name in ("whole", "bare"):
        write_plugin(folder / name / "plugins", "app", ECHO)
    bare = (sys.executable, REPO / "bench" / "bare_supervisor.py")
    with supervisor(folder / "whole") as whole, supervisor(folder / "bare", program=bare) as other:
        journal = folder / "whole/state/journal.sqlite-wal"
        time.sleep(0.5)
        before = journal.stat().st_mtime_ns
        got = alternate(
            {
                "whole": lambda: calls.rate(calls.starter(whole), 0.5),
                "bare": lambda: calls.rate(calls.starter(other), 0.5),
            },
            rounds,
        )
        untouched = journal.stat().st_mtime_ns == before
    goals.add(
        "plain calls never touch the journal", "untouched" if untouched else "written", untouched
    )
    loss = 1 - got["whole"] / got["bare"]
    goals.add("they lose at most 10% to retries, asks, jobs and hooks", f"{loss:.0%}", loss <= 0.1)


def run(folder, quick):
    goals = Goals()
    (folder / "huey").mkdir()
    against_huey(folder / "huey", 2000, 1 if quick else 3, goals)
    plain_calls(folder / "plain", 3 if quick else 11, goals)
    none, half, full = (restart_with(folder / str(count), count) for count in (0, 5000, 10_000))
    grown = [each[2] - none[2] for each in (half, full)]
    goals.add(
        "restoring 5,000 and 10,000 jobs is in proportion",
        f"{half[1]:.2f} and {full[1]:.2f} s; {grown[0]:.0f} and {grown[1]:.0f} MiB",
        full[1] <= 2.5 * half[1] and grown[1] <= 2.5 * grown[0],
    )
    measured = f"first reply after {full[0]:.2f} s, against {none[0]:.2f} s with none"
    goals.add("calls are served meanwhile", measured, full[0] < none[0] + full[1])
    yield goals
