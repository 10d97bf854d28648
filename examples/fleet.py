"""Three machines on Temporal's dev server, all on this computer. `make fleet` runs it.

It needs the extra `temporal`, and Temporal's own command on the PATH.
"""

import asyncio
import collections
import contextlib
import itertools
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from temporalio.client import Client

import genswap
from genswap.temporal import call

GENSWAP = [sys.executable, "-m", "genswap"]
Process = subprocess.Popen[bytes]
MACHINES = ("a", "b", "c")
PLUGIN = """
import os
from genswap import Context, Plugin

plugin = Plugin()
HERE = os.environ["MACHINE"]

@plugin.tool
def version():
    return f"version {version} on {{HERE}}"

@plugin.tool
def report(ctx: Context):
    pages = ctx.restored or []
    while len(pages) < 6:
        ctx.sleep(0.5)
        pages.append(HERE)
        ctx.checkpoint(pages)
        ctx.progress(pages)
    return pages
"""


@contextlib.contextmanager
def running(*command: str, **variables: str) -> Iterator[Process]:
    # The settings for a real server, if you have any, are not meant for this one.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TEMPORAL_")}
    environment |= {"TEMPORAL_CONFIG_FILE": os.devnull, **variables}
    with open("log", "a") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


async def until_logged(text: str, count: int) -> None:
    for _ in range(600):
        if Path("log").read_text().count(text) >= count:
            return
        await asyncio.sleep(0.1)
    sys.exit(f"The fleet did not start:\n{Path('log').read_text()}")


async def on_all(*words: str) -> None:
    """Run the command with an --endpoint for each machine, as a deploy hook would."""
    print(f"\n$ genswap {' '.join(words)} --endpoint A --endpoint B --endpoint C", flush=True)
    endpoints = [f"--endpoint={Path(name, 'endpoint').read_text().strip()}" for name in MACHINES]
    await asyncio.to_thread(subprocess.run, [*GENSWAP, *words, *endpoints])


async def deploy_under_load(temporal: Client) -> None:
    answers, enough = collections.Counter[str](), asyncio.Event()

    async def keep_calling() -> None:
        while not enough.is_set():
            answers[await call(temporal, "app.version", queue="tools")] += 1

    async with asyncio.TaskGroup() as callers:  # One failed call would end it with its error.
        for _ in range(8):
            callers.create_task(keep_calling())
        await asyncio.sleep(1)
        Path("plugins/app.py").write_text(PLUGIN.format(version=2))
        await on_all("deploy", "plugins")
        await asyncio.sleep(1)
        enough.set()
    print(f"\n{answers.total()} calls ran meanwhile, and none failed:")
    for answer, count in sorted(answers.items()):
        print(f"  {count:4} from {answer}")


async def stale_stamp(temporal: Client, old: str | None) -> None:
    print(f"\nA caller that still stamps its calls with {old} is told why they cannot run:")
    try:
        await call(temporal, "app.version", queue="tools", generation=old)
    except genswap.PluginBundleStaleError as error:
        print(f"  {error}")


async def killed_machine(temporal: Client, processes: Mapping[str, Sequence[Process]]) -> None:
    print("\nA long call saves a checkpoint after each page:")
    reports = itertools.count()

    def on_progress(pages: list[str]) -> None:
        print(f"  page {len(pages)} is done, on {pages[-1]}")
        if next(reports) == 1:
            print(f"  Killing {pages[-1]}. Temporal waits 10 s for its next heartbeat.", flush=True)
            for process in processes[pages[-1]]:
                process.kill()

    pages = await call(temporal, "app.report", queue="tools", on_progress=on_progress)
    print(f"It has resumed elsewhere. Its pages were written on {', '.join(pages)}.")


async def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    address = f"127.0.0.1:{port}"
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        Path("plugins").mkdir()
        Path("plugins/app.py").write_text(PLUGIN.format(version=1))

        def start(*command: str, **variables: str) -> Process:
            return stack.enter_context(running(*command, **variables))

        offline = "--dynamic-config-value=frontend.enableServerVersionCheck=false"
        start("temporal", "server", "start-dev", "--headless", f"--port={port}", offline)
        bridge = [*GENSWAP, "temporal", "--address", address, "--queue", "tools"]
        processes = {
            name: (
                start(*GENSWAP, "run", "plugins", "--state", name, MACHINE=name),
                start(*bridge, "--state", name),
            )
            for name in MACHINES
        }
        await until_logged("bridge_polling", len(MACHINES))
        print(f"Temporal serves at {address}, with three supervisors and their bridges.")
        temporal = await Client.connect(address)
        with genswap.Client("a") as supervisor:
            first = supervisor.status().generation

        await deploy_under_load(temporal)
        await stale_stamp(temporal, first)
        await killed_machine(temporal, processes)
        await on_all("status")
    print("\nEverything has been stopped.")


if __name__ == "__main__":
    asyncio.run(main())
