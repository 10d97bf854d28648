"""The records of prepared processes.

Plugins with an equal `Launch` and the same libraries share a pool. A pool has spares and, on Linux,
a template from which they are forked.
"""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterable
from itertools import takewhile

from msgspec.structs import replace

from ...protocol import messages
from ...protocol.bundle.imports import is_standard
from ...protocol.messages import Step, TooEarly
from ...protocol.processes import signs
from ...protocol.processes.births import Ahead
from ...protocol.system.files import Marks, nameless_file
from ..model.launch import Launch
from ..model.seat import Worker
from ..system.router_socket import Peer
from .output import Output
from .sandbox.channel import Channel

_MOST_LEARNED = 2000
_MOST_STACK_BYTES = 16_000


class Process:
    """A spare, and later the process of a worker."""

    def __init__(self, token: str, pool: Pool, output: Output) -> None:
        self.token = token
        self.pool = pool
        self.steps = pool.steps  # What it was told to load.
        self.output = output
        self.black_box = nameless_file(signs.RUNS_TAKEN.pack(-1))
        self.ordered_at = time.monotonic()
        self.start_error: OSError | None = None
        self.pid: int | None = None
        self.has_greeted = False
        self.peer: Peer | None = None
        self.channel: Channel | None = None  # A confined process has this in place of a peer.
        self.worker: Worker | None = None
        self.unsent: list[messages.ToWorker] = []
        # These are kept to be sent to another process, should this one's libraries not fit.
        self.load: messages.Load | None = None
        self.set_up: messages.SetUp | None = None
        self.libraries: Marks = {}  # What it has loaded.
        self.refusals: list[str] = []  # Why each earlier process of its worker would not do.
        self.unwanted = False
        self.has_exited = False

    def read_black_box(self) -> tuple[int, str]:
        """The number of runs that it has taken, and the last of the stacks that it has dumped."""
        size = signs.RUNS_TAKEN.size
        end = os.fstat(self.black_box).st_size
        # A plugin may have cut the file short.
        (taken,) = signs.RUNS_TAKEN.unpack(os.pread(self.black_box, size, 0).ljust(size, b"\1"))
        stacks = os.pread(self.black_box, _MOST_STACK_BYTES, max(size, end - _MOST_STACK_BYTES))
        return taken, stacks.decode(errors="replace")

    def close(self) -> None:
        self.output.close()
        os.close(self.black_box)
        if self.channel is not None:
            self.channel.close()


class Pool:
    def __init__(self, launch: Launch, forks: bool) -> None:
        self.launch = launch
        # These three say what its spares load. The first two grow as the pool learns.
        self.steps: tuple[Step, ...] = ()
        self.extras: dict[str, None] = {}
        self.bundle: messages.Load | None = None
        self.bytecode: list[str] = []  # What the latest of its workers has used.
        self.has_learned = False  # If so, its template and its spares are behind.
        self.held_back: dict[str, TooEarly] = {}  # What any of its processes has found, by import.
        # These two are for `pool_choice.py`.
        self.leading: list[str] = []  # The leading libraries of the plugin that it is modelled on.
        # The imports and the copy that it was made from, until a worker has taught it better.
        self.origin: tuple[tuple[str, ...], str] | None = None

        self.survives_fork = forks  # This is false once its libraries have proved unfit for any.
        self.uses_template = forks  # This is false also if several forks would share something.
        self.template: tuple[int, socket.socket] | None = None
        self.spares: list[Process] = []
        self.taken_at = 0.0
        self.unused_since: float | None = None

    @property
    def libraries(self) -> list[str]:
        return libraries_among(step.name for step in self.steps)

    def is_for(self, leading: list[str]) -> bool:
        """Whether it loads nothing that depends on what a plugin does after those imports."""
        return self.leading == leading and set(leading).issuperset(self.libraries)

    def ahead(self) -> int:
        """A file that says what to load. The caller must close it."""
        bundle = self.bundle and replace(self.bundle, code=None, config=b"")
        ahead = Ahead(self.steps, list(self.extras), bundle, bool(self.launch.forked_command))
        return nameless_file(messages.encode(ahead))

    def allowed(self, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        """The steps that come before the first import that is held back for good.

        What held back any other import may be over, as when it had only filled its cache. A worker
        that had met the same again would not have reported that step.
        """
        barred = {name for name, finding in self.held_back.items() if finding.lasts}
        return tuple(takewhile(lambda step: step.name not in barred, steps))

    def try_again(self) -> None:
        self.held_back = {name: it for name, it in self.held_back.items() if not it.lasts}

    def learn_steps(self, steps: tuple[Step, ...]) -> None:
        if steps != self.steps:
            self.has_learned |= not set(self.steps).issuperset(steps)
            # A new pool takes each leading import for a step. Those that were none are extras.
            tried = (step.name for step in self.steps if step not in steps)
            self.extras |= dict.fromkeys(it for it in tried if not libraries_among([it]))
            self.steps = steps

    def learn_extras(self, extras: Iterable[str]) -> None:
        """A worker does not watch most of these imports, so one that was held back stays so."""
        allowed = takewhile(lambda each: each not in self.held_back, extras)
        new = [each for each in allowed if each not in self.extras]
        if new and self.launch.is_warm and len(self.extras) + len(new) < _MOST_LEARNED:
            self.extras |= dict.fromkeys(new)
            self.has_learned = True

    def unlearn(self, first: str) -> bool:
        """Forget an import and all after it, which may depend on it. False if it was not known."""
        steps = tuple(takewhile(lambda step: step.name != first, self.steps))
        if steps != self.steps:
            self.steps, self.extras = steps, {}
            return True
        was_known = first in self.extras
        self.extras = dict.fromkeys(takewhile(first.__ne__, self.extras))
        return was_known


def libraries_among(imports: Iterable[str]) -> list[str]:
    """Only a worker can tell whether a `module:name` loads anything, so those are left out."""
    return [each for each in imports if ":" not in each and not is_standard(each)]
