"""Finds out whether the limit on processes leaves room for more threads. Only a try can tell."""

from __future__ import annotations

import contextlib
import threading


def can_start_threads(count: int = 1) -> bool:
    counted = threading.Event()
    threads: list[threading.Thread] = []
    with contextlib.suppress(RuntimeError):
        while len(threads) < count:
            (thread := threading.Thread(target=counted.wait, daemon=True)).start()
            threads.append(thread)
    counted.set()
    for thread in threads:
        thread.join()
    return len(threads) == count
