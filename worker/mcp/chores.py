"""Work that goes on beside the request that began it."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from ...protocol.errors import GenswapError
from .jsonrpc import RpcError

_T = TypeVar("_T")
_running: set[asyncio.Task[Any]] = set()  # The loop itself keeps no task alive.


def beside(work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """Its result may go unread, and so may a refusal. Any other error is reported as a bug."""
    task = asyncio.ensure_future(work)
    _running.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    error = None if task.cancelled() else task.exception()
    if error is not None and not isinstance(error, RpcError | GenswapError):
        task.get_loop().call_exception_handler({"message": "A chore failed.", "exception": error})
