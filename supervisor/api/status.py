"""`status`, and the two things that are watched for it: the workers' memory, and the manifest."""

from __future__ import annotations

import contextlib
import os
from functools import partial

import psutil

from ...protocol.bundle import manifest
from ...protocol.bundle.config import memory_limit
from ...protocol.errors import GenswapError
from ...protocol.outcomes import State
from ...protocol.results import Draining, PluginStatus, Retrying, Status
from ..core.core import Core
from ..model.routing import Seat, Worker
from ..system.side_thread import Sidecar
from ..tasks.promises import begin

_MEMORY_EVERY = 0.5
_MANIFEST_EVERY = 2.0
Usage = tuple[int, float]  # Resident bytes, and percent of a core since the last look.


class StatusReporter:
    def __init__(self, core: Core, chores: Sidecar, bundle: str | None) -> None:
        self._core = core
        self._chores = chores
        self._bundle = bundle
        self._warned: str | None = None
        self._processes: dict[Worker, psutil.Process] = {}  # Only the chores' thread uses it.
        begin(self._watch_memory())
        begin(self._watch_manifest())

    async def status(self) -> Status:
        core, routing = self._core, self._core.routing
        undeployed = await self._undeployed()
        usage = await self._chores.submit(partial(self._measure, list(core.workers.alive)))
        live, calls = routing.live, core.calls.open.values()
        return Status(
            generation=live.id if live else None,
            pid=os.getpid(),
            plugins={name: _plugin(seat, usage) for name, seat in live.seats.items()}
            if live
            else {},
            draining=[
                Draining(each.id, len(each.calls)) for each in routing.draining if each.calls
            ],
            last_deploy=core.swaps.last_deploy,
            undeployed=None if undeployed in routing.was_live else undeployed,
            source=live.source if live else None,
            retrying=[
                Retrying(
                    call.id, call.name, retry.attempt or 0, retry.delay or 0, retry.reason or ""
                )
                for root in calls
                if root.children or root.state is State.RETRYING
                for call in root.family()
                if call.state is State.RETRYING and (retry := call.retry)
            ][:1000],
            jobs=sum(call.job is not None for call in calls),
            sessions=len(core.sessions.open),
        )

    async def _undeployed(self) -> str | None:
        """The generation that a manifest at the source names, if it was never deployed."""
        routing = self._core.routing
        if routing.live is None:
            return None
        sources = [
            each for each in {routing.live.source, self._bundle} if each and os.path.isabs(each)
        ]
        for source, stated in await self._chores.submit(partial(_manifests, sources)):
            if stated not in routing.was_live:
                if stated != self._warned and not self._core.swaps.turns:
                    self._warned = stated
                    remedy = f"Run `genswap deploy {source}`."
                    self._core.log("warning", "undeployed", generation=stated, remedy=remedy)
                return stated
        return None

    async def _watch_manifest(self) -> None:
        while True:
            await self._core.timers.sleep(_MANIFEST_EVERY)
            await self._undeployed()

    async def _watch_memory(self) -> None:
        workers = self._core.workers.alive
        while True:
            await self._core.timers.sleep(_MEMORY_EVERY)
            limited = [each for each in workers if each.seat.spec.config.max_memory is not None]
            usage = await self._chores.submit(partial(self._measure, limited)) if limited else {}
            for worker, (memory, _) in usage.items():
                limit = memory_limit(worker.seat.spec.config) or 0
                if memory > limit:
                    worker.unfit.keep(
                        f"it uses {memory >> 20} MiB; max_memory is {limit >> 20} MiB"
                    )

    def _measure(self, workers: list[Worker]) -> dict[Worker, Usage]:
        self._processes = {w: each for w, each in self._processes.items() if not w.exited.done}
        usage = {}
        for worker in workers:
            with contextlib.suppress(psutil.Error):
                if worker.pid is not None and worker.ready.done:
                    if worker not in self._processes:
                        self._processes[worker] = psutil.Process(worker.pid)
                    process = self._processes[worker]
                    # A wrapped server is a child of its worker.
                    others = (
                        process.children(recursive=True) if worker.seat.spec.config.command else []
                    )
                    memory = sum(each.memory_info().rss for each in (process, *others))
                    usage[worker] = (memory, process.cpu_percent())
        return usage


def _plugin(seat: Seat, usage: dict[Worker, Usage]) -> PluginStatus:
    worker = seat.worker
    memory, cpu = usage.get(worker, (None, None)) if worker else (None, None)
    return PluginStatus(
        state=seat.state.value,
        pid=worker.pid if worker else None,
        revision=seat.spec.revision,
        restarts=seat.restarts,
        in_flight=worker.active if worker else 0,
        queued=len(seat.backlog.waiting),
        builtin=seat.builtin,
        memory=memory,
        cpu_percent=cpu,
    )


def _manifests(sources: list[str]) -> list[tuple[str, str]]:
    found = []
    for source in sources:
        with contextlib.suppress(GenswapError):
            found.append((source, manifest.read_generation(source)))
    return found
