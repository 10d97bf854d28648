"""`status`, and the watch for a generation that was built but never deployed."""

from __future__ import annotations

import contextlib
import itertools
import os
from functools import partial

import msgspec

from ...protocol.bundle import manifest
from ...protocol.errors import GenswapError
from ...protocol.results import Draining, PluginStatus, Retrying, SandboxStatus, Status
from ..core.core import Core
from ..model.generation import Generation
from ..model.seat import Seat, Worker
from ..model.states import CallState
from ..processes.usage import Meter, Usage
from ..system.side_thread import SideThread

_MANIFEST_EVERY = 2.0
_MOST_RETRYING = 1000


class StatusReporter:
    def __init__(self, core: Core, meter: Meter, thread: SideThread, bundle: str | None) -> None:
        self._core = core
        self._meter = meter
        self._thread = thread
        self._bundle = bundle
        self._warned: str | None = None

    async def status(self) -> Status:
        core, routing = self._core, self._core.routing
        undeployed = await self._undeployed()
        usage = await self._meter.measure()
        live = routing.live
        seats = live.seats if live else {}
        retrying = (
            Retrying(call.id, call.name, retry.attempt or 0, retry.delay or 0, retry.reason or "")
            for call in core.calls.retried
            if call.state is CallState.RETRYING and (retry := call.retries.latest)
        )
        return Status(
            generation=routing.live_id,
            pid=os.getpid(),
            plugins={name: self._plugin(seat, usage) for name, seat in seats.items()},
            draining=[self._draining(it) for it in routing.draining if it.leases],
            last_deploy=core.deployer.answers.last_deploy,
            undeployed=None if self._is_known(undeployed) else undeployed,
            source=live.source if live else None,
            retrying=list(itertools.islice(retrying, _MOST_RETRYING)),
            jobs=len(core.jobs.open),
            sessions=len(core.sessions.open),
            candidate=routing.candidate.status() if routing.candidate else None,
            warm=core.deployer.retirement.warm(),
            holds=len(routing.holds),
            streams=core.calls.streams.open,
            breakpoints=[each for it in core.workers.alive for each in it.breakpoints.values()],
        )

    async def watch_manifest(self) -> None:
        """The log is to warn of an undeployed generation even if nobody asks for the status."""
        while True:
            await self._core.timers.sleep(_MANIFEST_EVERY)
            await self._undeployed()

    def _draining(self, generation: Generation) -> Draining:
        holds = len(self._core.routing.holds_on(generation))
        return Draining(generation.id, len(generation.leases) - holds, holds)

    def _plugin(self, seat: Seat, usage: dict[Worker, Usage]) -> PluginStatus:
        pids = [worker.pid for worker in seat.serving if worker.pid]
        used = [usage[worker] for worker in seat.serving if worker in usage]
        shelved = self._core.jobs.shelf.count(seat.name)
        return PluginStatus(
            state=seat.state.value,
            pid=pids[0] if pids else None,
            revision=seat.spec.revision,
            restarts=seat.restarts,
            in_flight=sum(each.active for each in seat.serving),
            queued=len(self._core.calls.dispatcher.waiting_for(seat)) + shelved,
            builtin=seat.builtin,
            memory=max(each.memory for each in used) if used else None,
            cpu_percent=sum(each.cpu_percent for each in used) if used else None,
            pids=pids,
            replicas=len(seat.replicas),
            sandbox=_sandbox_of(seat),
        )

    def _is_known(self, generation: str | None) -> bool:
        routing = self._core.routing
        return generation in routing.was_live or generation == routing.candidate_id

    async def _undeployed(self) -> str | None:
        """The generation that a manifest at the source names, if it was never deployed."""
        routing = self._core.routing
        if routing.live is None:
            return None
        sources = [
            each for each in {routing.live.source, self._bundle} if each and os.path.isabs(each)
        ]
        for source, stated in await self._thread.submit(partial(_manifests, sources)):
            if not self._is_known(stated):
                if stated != self._warned and not self._core.deployer.queue:
                    self._warned = stated
                    remedy = f"Run `genswap deploy {source}`."
                    self._core.events.note(
                        "warning", "undeployed", generation=stated, remedy=remedy
                    )
                return stated
        return None


def _sandbox_of(seat: Seat) -> SandboxStatus | None:
    if (it := seat.launch.confinement) is None:
        return None
    table, from_overlay = msgspec.to_builtins(it.table), bool(seat.spec.sandbox_from)
    return SandboxStatus(table, from_overlay, it.landlock_abi, [*it.missing, *it.left_open])


def _manifests(sources: list[str]) -> list[tuple[str, str]]:
    found = []
    for source in sources:
        with contextlib.suppress(GenswapError):
            found.append((source, manifest.read_generation(source)))
    return found
