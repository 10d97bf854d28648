"""Threads of the operating system, even after gevent or eventlet has patched `threading`.

Such a library turns each new thread into a green one, which runs only while the real thread that
started it waits through that library. The worker's own threads wait in ZeroMQ and in C.
"""

from __future__ import annotations

import _thread
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")
# `threading` knows nothing of such a thread, so no patch of it can harm one.
start_bare_thread = _thread.start_new_thread


def threads_are_green() -> bool:
    return _thread.start_new_thread is not start_bare_thread


def start_thread(target: Callable[[], object], name: str) -> None:
    if threads_are_green():
        start_bare_thread(target, ())
    else:
        threading.Thread(target=target, name=f"genswap-{name}", daemon=True).start()


def idle_until_next(inbox: SimpleQueue[T]) -> T:
    """Take the next item. Any greenlets that the plugin left on this thread run meanwhile."""
    return _cooperatively(inbox.get) if threads_are_green() and inbox.empty() else inbox.get()


def wake_gevent() -> None:
    """gevent imports much at its first use, and deadlocks if two threads do so at once."""
    if threads_are_green():
        _cooperatively(int)


def _cooperatively(wait: Callable[[], T]) -> T:
    gevent = sys.modules.get("gevent")
    result: T = gevent.get_hub().threadpool.apply(wait) if gevent else wait()
    return result
