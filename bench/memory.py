"""The supervisor's peak memory under a large bundle, and under a long queue of large jobs."""

import os
import sys
from pathlib import Path

from .report import Goals
from .serving import supervisor, wait_until, write_plugin

HOLDS = "@plugin.tool\ndef hold(data: bytes, ctx: Context):\n    ctx.sleep(250)\n"


def peak(client):
    """In MB, since the process began."""
    lines = Path(f"/proc/{client.status().pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def deploy_large(client, bundle):
    for number in range(400):
        (bundle / f"{number}.bin").write_bytes(os.urandom(10**6))
    client.deploy(bundle)
    wait_until(lambda: len(os.listdir(bundle.parent / "state/generations/.spare")) > 400)


def queue_large(client, bundle):
    for _ in range(200):
        client.start("app.hold", {"data": os.urandom(10**6)}, durable=True)


def run(folder, quick):
    if sys.platform != "linux":
        return  # Only Linux tells one process the peak of another.
    goals = Goals()
    for what, load in (
        ("a bundle of 400 files of 1 MB", deploy_large),
        ("200 queued jobs of 1 MB", queue_large),
    ):
        bundle = folder / load.__name__ / "plugins"
        write_plugin(bundle, "app", HOLDS)
        (bundle / "genswap.toml").write_text("[plugins.app]\nthreads = 1\n")
        with supervisor(bundle.parent) as client:
            before = peak(client)
            load(client, bundle)
            growth = peak(client) - before
        goals.add(f"{what}: under 100 MB more", f"{growth:.0f} MB more", growth < 100)
    yield goals
