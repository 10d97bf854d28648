"""The workers' memory and CPU: measured for `status`, and watched for `max_memory`."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import psutil

from ...protocol.bundle.config import memory_limit
from ..model.seat import Worker
from ..system.side_thread import SideThread
from ..tasks.promises import Promise
from ..tasks.timers import Timers

_WATCH_EVERY = 0.5


class Usage(NamedTuple):
    memory: int  # Resident bytes.
    cpu_percent: float  # The share of one core since the last look.


class Meter:
    def __init__(self, alive: Collection[Worker], thread: SideThread) -> None:
        self._alive = alive
        self._thread = thread
        self._processes: dict[Worker, psutil.Process] = {}  # Only the side thread uses this.

    def measure(self) -> Promise[dict[Worker, Usage]]:
        return self._thread.submit(partial(self._measure, list(self._alive)))

    async def enforce_limits(self, timers: Timers) -> None:
        """Have each worker replaced that grows past its `max_memory`."""
        while True:
            await timers.sleep(_WATCH_EVERY)
            limited = [each for each in self._alive if each.seat.spec.config.max_memory is not None]
            usage = await self._thread.submit(partial(self._measure, limited)) if limited else {}
            for worker, (memory, _) in usage.items():
                limit = memory_limit(worker.seat.spec.config) or 0
                if memory > limit:
                    cause = f"it uses {memory >> 20} MiB; max_memory is {limit >> 20} MiB"
                    worker.unfit.keep(cause)

    def _measure(self, workers: list[Worker]) -> dict[Worker, Usage]:
        self._processes = {w: each for w, each in self._processes.items() if not w.exited.done}
        usage = {}
        for worker in workers:
            if worker.pid is not None and worker.ready.done:
                with contextlib.suppress(psutil.Error):
                    usage[worker] = self._usage_of(worker)
        return usage

    def _usage_of(self, worker: Worker) -> Usage:
        # The same object must be asked each time, since it remembers the CPU time that it last saw.
        if worker not in self._processes:
            self._processes[worker] = psutil.Process(worker.pid)
        process = self._processes[worker]
        # A wrapped server is a child of its worker.
        others = process.children(recursive=True) if worker.seat.spec.config.command else []
        memory = sum(each.memory_info().rss for each in (process, *others))
        return Usage(memory, process.cpu_percent())
