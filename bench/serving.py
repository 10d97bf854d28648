"""What the suites share: starting genswap and other programs, and timing."""

import contextlib
import os
import statistics
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

import genswap

BIN = Path(sys.executable).parent
HEADER = "import time\nfrom genswap import Context, Plugin\nplugin = Plugin()\n"
ECHO = "@plugin.tool\ndef echo(value):\n    return value\n"


def write_plugin(bundle, name, source, prefix=""):
    bundle.mkdir(parents=True, exist_ok=True)
    (bundle / f"{name}.py").write_text(prefix + HEADER + textwrap.dedent(source))


def versioned(number):
    return f"@plugin.tool\ndef version() -> int:\n    return {number}\n"


@contextlib.contextmanager
def running(command, folder, **environment):
    """Runs a program, and ends it and whatever it started."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "output", "ab") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        yield process
    finally:
        family = psutil.Process(process.pid).children(True) if process.poll() is None else []
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        for each in (process, *family):
            with contextlib.suppress(psutil.Error):
                each.kill()
        process.wait()


@contextlib.contextmanager
def supervisor(folder, *options, program=(BIN / "genswap",)):
    """Serves `folder/plugins`, and gives a client."""
    command = [*program, "run", "plugins", "--state", "state", *options]
    with running(command, folder), genswap.Client(folder / "state") as client:
        wait_until(lambda: client.status().generation)
        yield client


def wait_until(condition, patience=30):
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, ValueError, genswap.SupervisorUnavailableError):
            if (value := condition()) is not None and value is not False:
                return value
        time.sleep(0.005)
    raise TimeoutError(f"{condition} never came true")


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def median_seconds(action, count):
    return statistics.median(seconds(action) for _ in range(count))
