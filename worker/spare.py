"""A spare: a process that has done all that can be done before its plugin is known."""

from __future__ import annotations

import atexit
import faulthandler
import mmap
import os
import signal
import sys

from ..protocol import messages
from .lanes import Pool, start_thread
from .libraries import Libraries
from .lifecycle import Worker, set_title
from .link import Link
from .rehearsal import Rehearsal


def serve(endpoint: str, token: str, black_box_fd: int, libraries: Libraries) -> None:
    os.environ[messages.FAMILY_VARIABLE] = token
    os.set_inheritable(black_box_fd, False)
    # These two work even while the plugin holds the GIL.
    faulthandler.enable(black_box_fd)
    faulthandler.register(signal.SIGUSR2, black_box_fd)
    link, pool = Link(endpoint, token), Pool()
    # Runs after the plugin's threads have been joined, so one that hangs can still be traced.
    atexit.register(_close, link, os.getpid())
    worker = Worker(link, pool, mmap.mmap(black_box_fd, messages.RUNS_TAKEN.size), libraries)
    rehearsal = Rehearsal(pool, libraries)

    def listen() -> None:
        rehearsal.worker.listen()
        worker.listen()

    start_thread(listen, "receiver")
    rehearsal.perform()
    set_title("spare")
    link.greet()
    worker.serve()


def _close(link: Link, pid: int) -> None:
    if os.getpid() == pid:  # A plugin's own fork has no ZeroMQ threads to wait for.
        sys.stdout.flush()
        link.close()
