"""Which plugins can share prepared processes, and the records of those processes.

Plugins that have the same interpreter, `env` and leading libraries are of one kind, and share a
pool. A pool has one spare and, on Linux, a template to fork the next from.
"""

from __future__ import annotations

import os
import socket
import sys
import tempfile
from typing import NamedTuple

from ...protocol import messages
from ..model.routing import Seat, Worker
from ..system.router_socket import Peer
from .output import Output


class Kind(NamedTuple):
    python: str | None
    env: tuple[tuple[str, str], ...]
    libraries: tuple[str, ...]
    shadowed: tuple[str, ...]  # Standard modules that a helper replaces, which must stay unloaded.
    warm: bool
    command: tuple[str, ...]  # Its libraries are only known once it has run.


def kind_of(seat: Seat) -> Kind:
    spec, standard = seat.spec, sys.stdlib_module_names
    helpers = seat.copy.bundle.helpers
    return Kind(
        seat.python,
        tuple(sorted(spec.config.env.items())),
        tuple(
            each for each in spec.imports if ":" not in each and each.split(".")[0] not in standard
        ),
        # The pool of a bundle with such a helper is private to plugins with the same imports.
        (*sorted(shadowed), *spec.imports) if (shadowed := standard.intersection(helpers)) else (),
        spec.config.preload is not False,
        tuple(spec.config.command or ()) if seat.python else (),
    )


class Process:
    """A spare, and later the process of a worker."""

    def __init__(self, token: str, pool: Pool, output: Output) -> None:
        self.token = token
        self.pool = pool
        self.output = output
        self.black_box = _black_box()
        self.pid: int | None = None
        self.peer: Peer | None = None  # Set by its hello.
        self.worker: Worker | None = None
        self.unsent: list[messages.ToWorker] = []
        self.set_up: messages.SetUp | None = None  # To send again, should it prove outdated.
        self.unwanted = False
        self.has_exited = False

    def read_black_box(self) -> tuple[int, str]:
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
    def __init__(self, kind: Kind, imports: tuple[str, ...], forks: bool) -> None:
        self.kind = kind
        self.imports = dict.fromkeys(imports)
        self.forks = forks
        self.template: tuple[int, socket.socket] | None = None
        self.spare: Process | None = None
        self.has_learned = False
        self.unused_since: float | None = None


def _black_box() -> int:
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("genswap-black-box")
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    os.write(fd, messages.RUNS_TAKEN.pack(-1))
    return fd
