"""The records of prepared processes.

Plugins with an equal `Launch` share a pool. A pool has one spare and, on Linux, a template from
which the next spare is forked.
"""

from __future__ import annotations

import os
import socket
import tempfile
import time
from collections.abc import Iterable
from itertools import takewhile

from ...protocol import messages
from ...protocol.files import Marks
from ..model.launch import Launch
from ..model.seat import Worker
from ..system.router_socket import Peer
from .output import Output

_MOST_LEARNED = 2000


class Process:
    """A spare, and later the process of a worker."""

    def __init__(self, token: str, pool: Pool, output: Output) -> None:
        self.token = token
        self.pool = pool
        self.output = output
        self.black_box = _black_box()
        self.ordered_at = time.monotonic()
        self.start_error: OSError | None = None
        self.pid: int | None = None
        self.peer: Peer | None = None  # This is set once it has said hello.
        self.worker: Worker | None = None
        self.unsent: list[messages.ToWorker] = []
        # This is kept to be sent to another process, should this one's libraries prove outdated.
        self.set_up: messages.SetUp | None = None
        self.libraries: Marks = {}  # What it has loaded.
        self.checks_libraries = True
        self.early_import: str | None = None  # It has reported this one as `TooEarly`.
        self.unwanted = False
        self.has_exited = False

    def read_black_box(self) -> tuple[int, str]:
        """The number of runs that it has taken, and the last of the stacks that it has dumped."""
        size = messages.RUNS_TAKEN.size
        end = os.fstat(self.black_box).st_size
        (taken,) = messages.RUNS_TAKEN.unpack(os.pread(self.black_box, size, 0))
        return taken, os.pread(self.black_box, 16_000, max(size, end - 16_000)).decode(
            errors="replace"
        )

    def close(self) -> None:
        self.output.close()
        os.close(self.black_box)


class Pool:
    def __init__(self, launch: Launch, imports: tuple[str, ...], forks: bool) -> None:
        self.launch = launch
        self.imports = dict.fromkeys(imports)  # What its spares load. It grows as the pool learns.
        self.survives_fork = forks  # This is false once its libraries have proved unfit for any.
        self.uses_template = forks  # This is false also if several forks would share something.
        self.held_back: set[str] = set()  # The imports that any process has found `TooEarly`.
        self.template: tuple[int, socket.socket] | None = None
        self.spare: Process | None = None
        self.has_learned = False
        self.unused_since: float | None = None

    def learn(self, leading: Iterable[str], lazy: Iterable[str], too_early: str | None) -> None:
        """Have later spares load what a worker has, up to the import that was `too_early` in it.

        Each worker watches its leading imports, so one that only filled a cache is learned from the
        next. Lazy imports are not watched, so for them the earlier findings stand.
        """
        imports = [*leading, *takewhile(lambda each: each not in self.held_back, lazy)]
        new = [
            it
            for it in takewhile(lambda each: each != too_early, imports)
            if it not in self.imports
        ]
        if new and self.launch.is_warm and len(self.imports) + len(new) < _MOST_LEARNED:
            self.imports.update(dict.fromkeys(new))
            self.has_learned = True

    def unlearn(self, first: str) -> bool:
        """Forget an import and all after it, which may depend on it. False if it was not known."""
        was_known = first in self.imports
        self.imports = dict.fromkeys(takewhile(first.__ne__, self.imports))
        return was_known


def _black_box() -> int:
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("genswap-black-box")
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    os.write(fd, messages.RUNS_TAKEN.pack(-1))
    return fd
