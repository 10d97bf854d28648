"""Takes a dummy plugin through a worker's whole life, before the real one is known.

A fork copies each page when it first writes to it, and Python writes to whatever it touches. Left
to the swap, those copies took as long as all the rest of it.
"""

from __future__ import annotations

import marshal
import mmap
import sys
import time
from importlib.util import MAGIC_NUMBER
from queue import SimpleQueue

from ...protocol import messages, values
from ...protocol.outcomes import CleanupReason
from ...protocol.processes import signs
from .. import children
from ..importer import Importer
from ..libraries import surroundings
from ..libraries.preloading import Libraries
from ..lifecycle import Worker
from ..threads.lanes import Pool, Work

_NAME = "genswap_rehearsal"
_NOWHERE = f"/dev/null/{_NAME}"  # Not even root can make a file there.
_READINGS = 10  # Python 3.11 specialises a function after eight calls.
_SOURCE = """
from genswap import AsyncContext, Context, Plugin

plugin = Plugin()

@plugin.setup
def set_up(ctx: Context) -> None: ...

@plugin.tool
def simple(name: str, ctx: Context) -> str:
    "A tool."
    return ctx.generation + name

@plugin.tool(timeout=1)
def typed(tags: list[int] | None = None) -> dict[str, int]: ...
"""
_LOAD = messages.Load(
    plugin=_NAME,
    revision="",
    generation="",
    folder=_NOWHERE,
    source="",
    entry=f"{_NAME}.py",
    code=MAGIC_NUMBER + marshal.dumps(compile(_SOURCE, _NAME, "exec", dont_inherit=True)),
    plugins=[_NAME],
    helpers=[],
    imports=messages.Imports(("os",)),
    command=None,
    config=values.EMPTY_MAP,
    threads=2,
    data_dir=_NOWHERE,
    bytecode_dir="",
)
_RUN = messages.Run(1, 1, "", "simple", values.pack({"name": ""}), "", 1, 1)
_STOP = messages.Stop(CleanupReason.SWAP, 0, "", values.EMPTY_MAP)


class Rehearsal:
    """Plays the supervisor's part. Some other thread must run `listen`."""

    def __init__(self, pool: Pool, libraries: Libraries) -> None:
        self._libraries = libraries
        self._script: SimpleQueue[list[values.Packed]] = SimpleQueue()
        importer = Importer(libraries, self.send, is_rehearsal=True)
        self._worker = Worker(self, pool, mmap.mmap(-1, signs.RUNS_TAKEN.size), importer)

    def perform(self) -> None:
        finders, places = sys.meta_path[:], sys.path[:]
        self._libraries.exercise()
        self._libraries.changed_file(since=time.monotonic())
        if self._libraries.ahead:
            surroundings.look()
        self._say(_LOAD, messages.SetUp(values.EMPTY_MAP, 1))
        self._worker.serve()
        sys.meta_path[:], sys.path[:] = finders, places
        sys.modules.pop(_NAME, None)

    def release_listener(self) -> None:
        """Make `listen` return, by giving it an empty batch."""
        self._say()

    def listen(self) -> None:
        while batch := messages.to_worker(self._script.get()):
            self._worker.hear(batch)

    def post(self, message: messages.Returned | messages.Yielded | messages.Loaded) -> None:
        self.send(message)

    def flush(self) -> None:
        pass

    def hear_echo(self) -> None:
        pass

    def send(self, message: messages.FromWorker) -> None:
        messages.encode(message)
        if isinstance(message, messages.Ready):
            self._say(messages.Admit(1, "", "", values.EMPTY_MAP, []), _RUN)
        elif not isinstance(message, messages.Loaded | messages.TooEarly | messages.Cleaned):
            self._say(_STOP)

    def _say(self, *lines: messages.ToWorker) -> None:
        self._script.put([messages.encode(lines)])


def read_through(libraries: Libraries) -> None:
    """Rehearse in a template, which may have no thread.

    Python rewrites code as it warms up, and fills caches. What it does here, all forks share.
    """
    for _ in range(_READINGS):
        _ReadThrough(_NoPool(), libraries).perform()
    children.installed_names.cache_clear()  # Each spare must see what is installed by then.


class _ReadThrough(Rehearsal):
    """A rehearsal with no listening thread: the worker hears each line as it is said."""

    def _say(self, *lines: messages.ToWorker) -> None:
        self._worker.hear(messages.to_worker([messages.encode(lines)]))


class _NoPool(Pool):
    """It starts no thread, and runs all work on the spot."""

    def __init__(self) -> None:
        pass

    def submit(self, work: Work) -> None:
        work()

    def has_backlog(self) -> bool:
        return False
