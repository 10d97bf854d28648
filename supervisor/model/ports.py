"""All that the deciding packages can do to the world. Tests put fakes behind these."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from sqlite3 import Connection
from typing import Protocol, TypeVar

from msgspec import Struct

from ...protocol import messages
from ...protocol.bundle.config import Sandbox
from ...protocol.bundle.reader import PluginSpec
from ..tasks.promises import Promise
from ..tasks.timers import Timers
from .events import Events
from .history import Entry
from .launch import Copy, Invocation, Launch
from .orders import Order
from .overlay import Overlay
from .seat import Seat, Worker

T = TypeVar("T")


class Launcher(Protocol):
    """Runs workers. Their messages and their exits come back through `Core`."""

    def launch(self, worker: Worker) -> None:
        """If no process can be started, that comes back as an exit too."""

    def discard_spares(self, launch: Launch) -> None:
        """Have the next worker with this launch import its libraries anew."""

    def send(self, worker: Worker, message: messages.ToWorker) -> None: ...

    def kill(self, worker: Worker) -> None: ...

    def trace(self, worker: Worker) -> Promise[str]:
        """Where the worker's code stands, or nothing. It is kept within 0.15 s."""


class Environments(Protocol):
    def interpreter(
        self, spec: PluginSpec, copy: Copy, report: Callable[[str], None]
    ) -> Promise[str | Invocation | None]:
        """The plugin's interpreter, built if need be, or None for the supervisor's own.

        For a command it is the Python program that a worker can fork in that command's place.
        """

    def mend(self, seat: Seat) -> Promise[Launch]:
        """The seat's launch, with a new environment if the one that it names is damaged.

        A command is asked again what it would run.
        """


class Sandboxes(Protocol):
    def confine(
        self, launch: Launch, spec: PluginSpec, copy: Copy, others: Collection[Sandbox] = ()
    ) -> Promise[Launch]:
        """The launch with the plugin's sandbox. It fails if that cannot be enforced.

        A deploy gives all its tables as `others`, since a link is no good where any may write.
        """


class Freshness(Protocol):
    def outdated(self, seats: Collection[Seat]) -> Promise[dict[Seat, str]]:
        """Those whose libraries or environment have changed under them, each with the cause."""


class Journal(Protocol):
    """Runs transactions in the order given, and settles their promises in that order."""

    def write(self, transaction: Callable[[Connection], T]) -> Promise[T]:
        """Kept once it is on disk. If it fails with `STORAGE_FAILED`, nothing has changed."""

    def read(self, query: Callable[[Connection], T]) -> Promise[T]: ...


class Store(Protocol):
    def identify(self, path: str) -> Promise[str]:
        """The generation ID of a folder."""

    def copy(
        self, order: Order, live: Copy | None, homes: Mapping[str, Copy], used: Collection[Copy]
    ) -> Promise[Copy]:
        """Read what an order names, and make the copy that its workers will run from.

        `homes` has, for each live revision, the copy that its workers are running from. The
        folder of a copy that is not `used` may be taken for the new one.
        """

    def repair(self, copy: Copy) -> Promise[None]:
        """Write what a copy lacks: all of a new part, or what somebody has changed or deleted."""

    def record(self, entry: Entry, copy: Copy) -> Promise[None]:
        """Store the deploy and its files durably."""


class OverlayFiles(Protocol):
    paths: list[str]  # Those of the two that were given.

    def read(self) -> Promise[Overlay]:
        """The overlay and the env file as they are now. Either may fail with `BUNDLE_INVALID`."""


class SideThread(Protocol):
    def submit(self, work: Callable[[], T]) -> Promise[T]:
        """Do work that grows with a user's input where it keeps no call waiting."""


class Ports(Struct, frozen=True):
    timers: Timers
    events: Events
    launcher: Launcher
    environments: Environments
    sandboxes: Sandboxes
    freshness: Freshness
    journal: Journal
    store: Store
    side_thread: SideThread
    overlay_files: OverlayFiles
    random: Callable[[], float]
    new_id: Callable[[], str]
