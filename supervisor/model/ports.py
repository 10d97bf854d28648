"""All that the deciding modules can do to the world. Tests put fakes behind these."""

from __future__ import annotations

from collections.abc import Callable
from sqlite3 import Connection
from typing import TYPE_CHECKING, Protocol, TypeVar

from ...protocol import messages
from ...protocol.bundle.reader import Bundle
from ..tasks.promises import Promise

if TYPE_CHECKING:
    from .history import Entry
    from .orders import Order
    from .routing import Generation, Seat, Worker

T = TypeVar("T")


class Log(Protocol):
    def __call__(self, level: str, event: str, /, **fields: object) -> None: ...


class Launcher(Protocol):
    """Runs workers. Their messages and exits come back through `Core`."""

    def launch(self, worker: Worker) -> None: ...

    def send(self, worker: Worker, message: messages.ToWorker) -> None: ...

    def kill(self, worker: Worker) -> None: ...

    def trace(self, worker: Worker) -> Promise[str]:
        """Where the worker's code stands. Settles within 0.15 s."""


class Journal(Protocol):
    """Runs transactions in the order given, and settles their promises in that order."""

    def write(self, transaction: Callable[[Connection], T]) -> Promise[T]:
        """Kept once it is on disk. Fails with `STORAGE_FAILED` if nothing changed."""

    def read(self, query: Callable[[Connection], T]) -> Promise[T]: ...


class Copy(Protocol):
    """A generation's files, where workers can run from them."""

    @property
    def folder(self) -> str: ...

    @property
    def bundle(self) -> Bundle: ...

    @property
    def changed(self) -> list[str]: ...


class Store(Protocol):
    def identify(self, path: str) -> Promise[str]:
        """The generation ID of a folder."""

    def prepare(self, order: Order, live: Generation | None) -> Promise[Copy]: ...

    def repair(self, copy: Copy) -> Promise[None]: ...

    def environment(self, seat: Seat, report: Callable[[str], None]) -> Promise[str | None]:
        """The interpreter for a plugin, or None for the supervisor's own."""

    def record(self, entry: Entry, copy: Copy) -> Promise[None]:
        """Store the deploy and its files durably."""
