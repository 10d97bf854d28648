"""Brings one generation to the point where it can go live, or undoes the try.

Nothing here is visible to callers, apart from the handover of exclusive plugins.
"""

from __future__ import annotations

import math
from typing import Any, TypeVar

from ...protocol import errors, values
from ...protocol.errors import GenswapError
from ...protocol.outcomes import CleanupReason
from ..calls import hooks
from ..calls.dispatch import describe_exit
from ..calls.machine import Calls
from ..model.orders import Order
from ..model.ports import Store
from ..model.routing import Generation, Phase, Routing, Seat, SeatState, Worker
from ..seats.workers import Workers
from ..tasks.promises import Promise, every, first
from ..tasks.timers import Timers
from . import compatibility
from .handover import Handover

T = TypeVar("T")


class Staging:
    def __init__(
        self,
        generation: Generation,
        order: Order,
        routing: Routing,
        workers: Workers,
        calls: Calls,
        timers: Timers,
    ) -> None:
        self.generation = generation
        self._order = order
        self._routing = routing
        self._workers = workers
        self._calls = calls
        self._timers = timers
        self._abandoned: Promise[None] = Promise()
        self._handover = Handover(routing, workers, calls, timers)
        self.fresh: list[Seat] = []
        self.started: list[Worker] = []
        self.breaking: list[str] = []

    def abandon(self, error: GenswapError) -> None:
        """Make whichever step is waiting raise `error`."""
        self._abandoned.fail(error)

    def take_seats(self) -> None:
        """Keep each seat whose revision is unchanged, be it live or still draining."""
        generation, routing = self.generation, self._routing
        bundle = generation.copy.bundle
        donors = [routing.live, *reversed(routing.draining)] if routing.live else []
        for name, spec in bundle.plugins.items():
            for donor in () if self._order.force else donors:
                seat = donor.seats.get(name)
                if seat and seat.spec.revision == spec.revision:
                    break
            else:
                seat = Seat(spec, generation.copy, builtin=self._order.kind == "builtins")
                self.fresh.append(seat)
            generation.seat(seat)
        settings: dict[str, Any] = {}
        for seat in routing.builtins.values():
            generation.seat(seat)
            settings = seat.copy.bundle.config.settings
        generation.set_settings(values.pack(_merged(settings, bundle.config.settings)))

    async def get_ready(self, store: Store) -> None:
        # A rejected worker of the same plugin may still hold a port or a lock.
        names = {seat.name for seat in self.fresh}
        rejected = [w for w in self._workers.alive if w.seat.is_rejected and w.seat.name in names]
        await self.wait(every(worker.exited for worker in rejected))
        for seat in self.fresh:
            seat.python = await self.wait(store.environment(seat, self._order.report))

    def launch(self) -> None:
        order = self._order
        for seat in self.fresh:
            at_once = order.allow_breaking and not (order.dry_run or seat.spec.config.exclusive)
            self.started.append(self._workers.start(seat, self.generation, set_up=at_once))
        if self.fresh:
            order.report(f"starting {', '.join(seat.name for seat in self.fresh)}")

    async def check(self) -> None:
        """Wait for the imports, and compare the tools with the live ones."""
        await self.wait(every(worker.loaded for worker in self.started))
        self._compare_tools()

    def _compare_tools(self) -> None:
        live = self._routing.live
        found = compatibility.breaks(live, self.generation, self.started) if live else []
        self.breaking = [text for _, text in found]
        if found and not self._order.allow_breaking:
            raise errors.DeployFailedError(
                f"The new generation would break callers: {'; '.join(self.breaking)}.",
                "Keep the tools compatible, or deploy with breaking changes allowed.",
                {"plugin": found[0][0], "phase": "compatibility", "breaking": self.breaking},
            )

    async def set_up(self, stored: Promise[None]) -> None:
        exclusive = [worker for worker in self.started if worker.seat.spec.config.exclusive]
        await self._set_up([worker for worker in self.started if worker not in exclusive])
        await self.wait(stored)  # Before any old worker is touched.
        if exclusive:
            self._order.report("handing over " + ", ".join(each.seat.name for each in exclusive))
            seats = [worker.seat for worker in exclusive]
            await self._handover.clear(seats, self.generation, self._order.force, self.wait)
            await self._set_up(exclusive)
        self._check_alive()
        if any(seat.spec.config.command for seat in self.fresh):
            self._compare_tools()
        for worker in self.started:
            self._workers.seat(worker)
        self.generation.index_hooks()
        if "settings" in self.generation.hooks and self._order.kind != "builtins":
            await self._work_out_settings()
            self._check_alive()
        await self.wait(stored)

    def went_live(self) -> None:
        for seat in self.generation.seats.values():
            seat.served = (self.generation.id, self.generation.settings)
        self._handover.complete(self.generation)

    async def undo(self) -> None:
        generation = self.generation
        generation.enter(Phase.REJECTED)
        for seat in self.fresh:
            seat.is_rejected = True
        for call in list(generation.calls):
            self._calls.abandon(call)
        self._workers.release(generation, CleanupReason.REJECTED)
        await self._handover.revert(self.started)

    async def wait(self, promise: Promise[T]) -> T:
        await first(promise, self._abandoned)
        if self._abandoned.error is not None:
            raise self._abandoned.error
        return await promise

    async def _set_up(self, workers: list[Worker]) -> None:
        for worker in workers:
            if not worker.setting_up and not worker.ready.done:
                self._workers.set_up(worker, self.generation)
        await self.wait(every(worker.ready for worker in workers))

    async def _work_out_settings(self) -> None:
        generation = self.generation
        call, ended = self._calls.own("settings", generation.settings, hooks.transform)
        call.generation = generation
        self._calls.submit(call)
        # Time in a queue counts too: a plugin's only thread may be waiting for a user.
        limit = sum(hook.timeout or math.inf for _, hook in generation.hooks["settings"]) + 1
        if not await self.wait(self._timers.within(limit, ended)):
            plugin = next(each.target[0] for each in call.family() if each.target)
            raise _settings_failure("It stayed too busy to run its hook.", {"plugin": plugin})
        if (error := ended.value.error) is not None:
            raise _settings_failure(error.message, error.details)
        generation.set_settings(bytes(ended.value.value))

    def _check_alive(self) -> None:
        for worker in self.started:
            seat = worker.seat
            if worker.exited.done or seat.state not in (SeatState.STARTING, SeatState.READY):
                how = describe_exit(worker.exited.value) if worker.exited.done else "died"
                raise errors.DeployFailedError(
                    f"{seat.name} failed in setup: its process {how} just after it was set up.",
                    details={"plugin": seat.name, "phase": "setup"},
                )


def _settings_failure(cause: str, details: dict[str, Any]) -> GenswapError:
    message = f"{details.get('plugin')} failed in settings: {cause}"
    return errors.DeployFailedError(message, details={**details, "phase": "settings"})


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = {**base, **over}
    for key in base.keys() & over.keys():
        if isinstance(base[key], dict) and isinstance(over[key], dict):
            merged[key] = _merged(base[key], over[key])
    return merged
