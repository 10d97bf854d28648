"""A thread beside the loop, for work that blocks. Work is done in the order given."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from ...protocol.errors import GenswapError
from ..tasks.promises import Promise
from .state_folder import storage_error

T = TypeVar("T")


class SideThread:
    def __init__(self, loop: asyncio.AbstractEventLoop, name: str) -> None:
        self._loop = loop
        self._inbox: SimpleQueue[tuple[Callable[[], Any], Promise[Any]]] = SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, work: Callable[[], T]) -> Promise[T]:
        """An `OSError` becomes `STORAGE_FAILED`."""
        promise: Promise[T] = Promise()
        self._inbox.put((work, promise))
        return promise

    def _serve(self) -> None:
        while True:
            self._do(*self._inbox.get())

    def _do(self, work: Callable[[], T], promise: Promise[T]) -> None:
        try:
            value = work()
        except GenswapError as error:
            post(self._loop, promise.fail, error.with_traceback(None))
        except OSError as error:
            post(self._loop, promise.fail, storage_error(error))
        except Exception as bug:
            post(self._loop, promise.fail, GenswapError(f"The supervisor failed: {bug!r}."))
            post(self._loop, self._loop.call_exception_handler, {"exception": bug})
        else:
            post(self._loop, promise.keep, value)


def post(loop: asyncio.AbstractEventLoop, action: Callable[..., object], *arguments: Any) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody waits any more.
        loop.call_soon_threadsafe(action, *arguments)
