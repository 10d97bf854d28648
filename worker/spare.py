"""A spare: a process that has done all that can be done before its plugin is known."""

from __future__ import annotations

import atexit
import faulthandler
import mmap
import os
import signal
import sys
import threading
from queue import SimpleQueue
from typing import Any

from ..protocol import messages, values
from .activity import Activity, Home
from .context import Context
from .lanes import Pool, start_thread
from .libraries import Libraries
from .lifecycle import Worker
from .link import Link
from .loader import load_plugin
from .plugin import Plugin
from .runner import examine


def set_title(title: str) -> None:
    # On macOS a process that has imported this can no longer fork safely, and on Linux the
    # import reads the environment, which a fork has changed since.
    import setproctitle

    setproctitle.setproctitle(f"genswap: {title}")


def serve(endpoint: str, token: str, black_box_fd: int, libraries: Libraries) -> None:
    os.environ[messages.FAMILY_VARIABLE] = token
    os.set_inheritable(black_box_fd, False)
    black_box = mmap.mmap(black_box_fd, messages.RUNS_TAKEN.size)
    # These two work even while the plugin holds the GIL.
    faulthandler.enable(black_box_fd)
    faulthandler.register(signal.SIGUSR2, black_box_fd)
    set_title("spare")
    link = Link(endpoint, token)
    pool = Pool()
    workers: SimpleQueue[Worker] = SimpleQueue()
    start_thread(lambda: workers.get().listen(), "receiver")
    rehearsed: SimpleQueue[None] = SimpleQueue()
    pool.submit(lambda: rehearsed.put(rehearse()))  # type: ignore[func-returns-value]
    rehearsed.get()
    environment = dict(os.environ)
    link.greet()

    load = link.receive()
    assert isinstance(load, messages.Load)
    if load.check_libraries and libraries.outdated():
        link.send(messages.Outdated())
        threading.Event().wait()  # Until the supervisor kills us.
    set_title(f"worker {load.plugin} {load.generation}")
    worker = Worker(link, pool, black_box, load)
    workers.put(worker)

    def import_plugin() -> Plugin:
        libraries.preload(load.imports)
        return load_plugin(load)

    # Late, so that a thread which holds up the exit can still be traced and named.
    atexit.register(_close, link, os.getpid())
    worker.serve(import_plugin, environment)


def _close(link: Link, pid: int) -> None:
    if os.getpid() == pid:  # A plugin's own fork has no ZeroMQ threads to wait for.
        sys.stdout.flush()
        link.close()


def rehearse() -> None:
    """Load and call a dummy plugin, so that a real one finds those pages already copied."""
    plugin = Plugin()

    @plugin.tool
    def dummy(name: str, ctx: Context, tags: list[int] | None = None) -> dict[str, Any]:
        """A tool."""
        return {name: ctx.generation}

    handlers, signatures = examine(plugin)
    messages.encode(messages.Loaded(handlers))
    home = Home("", {}, None, print)  # type: ignore[arg-type]
    arguments = signatures["dummy"].bind(
        Activity(home, "", values.EMPTY_MAP, 1), values.unpack(values.pack({"name": ""}))
    )
    values.pack(dummy(**arguments))
