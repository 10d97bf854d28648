"""The first step of a deploy: set a generation up beside the live one.

No caller can tell that this is going on, and no worker of another generation is disturbed. The
result is a value, which `activation.py` makes live or `retirement.py` rejects.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ...protocol import errors, values
from ...protocol.bundle.config import merged
from ...protocol.bundle.reader import PluginSpec
from ...protocol.errors import GenswapError
from ..calls import hooks
from ..calls.machine import Calls
from ..calls.verdicts import describe_exit
from ..model.generation import Generation
from ..model.launch import Copy, Launch, launch_of
from ..model.orders import Order
from ..model.ports import Ports
from ..model.routing import Routing
from ..model.seat import Seat, Served, Worker
from ..model.states import SeatState, WorkerState
from ..seats.reconciler import Reconciler
from ..seats.workers import Workers
from ..tasks.promises import every
from ..tasks.scopes import Scope
from . import compatibility


class Reusable(NamedTuple):
    """What a deploy finds among the open seats of its revisions. Both are by plugin."""

    seats: dict[str, Seat]
    outdated: dict[str, str]  # Why a seat was passed over, if its libraries have changed.


class Prepared(Struct, frozen=True):
    """A generation that is as ready as it can be while the live one is left alone."""

    generation: Generation
    fresh: list[Seat]  # The seats that were made for it. It shares the others.
    workers: list[Worker]  # Those that it started.
    breaking: list[str]
    # These exclusive plugins are only imported. After their handover, `complete` does the rest.
    exclusive: list[Seat]

    def check_alive(self) -> None:
        for worker in self.workers:
            if worker.state is WorkerState.CRASHED:
                name = worker.seat.name
                how = describe_exit(worker.exited.value) if worker.exited.done else "died"
                raise errors.DeployFailedError(
                    f"{name} failed in setup: its process {how} just after it was set up.",
                    details={"plugin": name, "phase": "setup"},
                )


class Preparer:
    def __init__(
        self,
        ports: Ports,
        seats_scope: Scope,
        routing: Routing,
        reconciler: Reconciler,
        workers: Workers,
        calls: Calls,
    ) -> None:
        self._ports = ports
        self._seats_scope = seats_scope
        self._routing = routing
        self._reconciler = reconciler
        self._workers = workers
        self._calls = calls

    async def reusable_seats(self, copy: Copy, order: Order) -> Reusable:
        """Each open seat of any generation whose revision, overlay and libraries are unchanged."""
        seats = [] if order.force else list(filter(order.overlay.is_in, self._seats_like(copy)))
        outdated = await self._ports.freshness.outdated(seats)
        return Reusable(
            {seat.name: seat for seat in reversed(seats) if seat not in outdated},
            {seat.name: cause for seat, cause in reversed(outdated.items())},
        )

    def draft(self, copy: Copy, order: Order, reusable: dict[str, Seat]) -> Generation:
        routing, generation = self._routing, Generation(copy, order.source)
        # An older generation may have retired since its seats were looked at.
        generation.seats = {
            name: seat for name, seat in reusable.items() if seat.state is not SeatState.CLOSED
        }
        settings: dict[str, Any] = {}
        for name, seat in routing.builtins.items():
            generation.seats[name] = seat
            settings = seat.copy.bundle.config.settings
        generation.set_settings(values.pack(merged(settings, generation.config.settings)))
        routing.generations.append(generation)
        return generation

    async def prepare(
        self, generation: Generation, order: Order, on_launch: Callable[[], object]
    ) -> Prepared:
        """Give a draft the rest of its seats. `on_launch` runs just before the workers start."""
        specs = {
            name: order.overlay.over(spec)
            for name, spec in generation.copy.bundle.plugins.items()
            if name not in generation.seats
        }
        launches = await self._work_out_launches(generation, specs, order)
        fresh = self._add_seats(generation, specs, launches, builtin=order.kind == "builtins")
        exclusive = [seat for seat in fresh if seat.spec.config.exclusive]
        shared = [seat for seat in fresh if not seat.spec.config.exclusive]
        if order.force:  # This is the remedy for any change that we cannot see.
            for launch in launches.values():
                self._ports.launcher.discard_spares(launch)
        on_launch()
        for seat in fresh:
            self._reconciler.fill(seat)
            # Unless the tools are to be checked first, the setup follows the import at once.
            if order.allow_breaking and not (order.dry_run or seat.spec.config.exclusive):
                self._begin_setups(generation, seat)
        if fresh:
            order.report(f"starting {', '.join(seat.name for seat in fresh)}")
        workers = [worker for seat in fresh for worker in seat.workers]
        await every(worker.loaded for worker in workers)
        breaking = await self._compare_tools(generation, workers, order)
        prepared = Prepared(generation, fresh, workers, breaking, exclusive)
        if order.dry_run:
            return prepared
        if not exclusive:
            return await self.complete(prepared, order)
        await self._set_up(prepared, shared)
        return prepared

    async def complete(self, prepared: Prepared, order: Order) -> Prepared:
        """Set up what is not set up yet, open the new seats, and work out the settings."""
        generation, breaking = prepared.generation, prepared.breaking
        await self._set_up(prepared, prepared.fresh)
        if any(seat.spec.config.command for seat in prepared.fresh):
            # A command's tools are known only now that it is running.
            breaking = await self._compare_tools(generation, prepared.workers, order)
        prepared.check_alive()
        for seat in prepared.fresh:
            self._reconciler.open(seat)
        generation.index_hooks()
        if "settings" in generation.hooks and order.kind != "builtins":
            await self._work_out_settings(generation)
        return replace(prepared, breaking=breaking, exclusive=[])

    def _seats_like(self, copy: Copy) -> list[Seat]:
        """Those of the live generation come first, and then those of the newest."""
        seats = (
            seat
            for donor in self._routing.settled
            for name, spec in copy.bundle.plugins.items()
            if (seat := donor.seats.get(name)) and seat.spec.revision == spec.revision
            if donor is self._routing.live or seat.may_come_back
        )
        return list(dict.fromkeys(seats))

    async def _work_out_launches(
        self, generation: Generation, specs: dict[str, PluginSpec], order: Order
    ) -> dict[str, Launch]:
        """For each plugin that has no seat yet. This is where environments are built."""
        bundle, launches = generation.copy.bundle, {}
        # A rejected worker of the same plugin may still hold a port or a lock.
        rejected = [w for w in self._workers.alive if w.seat.is_rejected and w.seat.name in specs]
        await every(worker.exited for worker in rejected)
        if parts := [generation.copy.part_for(name) for name in bundle.parts if name in specs]:
            await every(map(self._ports.store.repair, parts))
        for name, spec in specs.items():
            copy = _copy_for(name, generation)
            python = await self._ports.environments.interpreter(spec, copy, order.report)
            launches[name] = launch_of(spec, bundle, python)
            if spec.config.sandbox is not None:
                tables = (it.sandbox for it in bundle.config.plugins.values())
                others = [*filter(None, tables), *order.overlay.sandboxes]
                confined = self._ports.sandboxes.confine(launches[name], spec, copy, others)
                launches[name] = await confined
        return launches

    def _add_seats(
        self,
        generation: Generation,
        specs: dict[str, PluginSpec],
        launches: dict[str, Launch],
        builtin: bool,
    ) -> list[Seat]:
        plugins, fresh = generation.copy.bundle.plugins, {}
        for name, launch in launches.items():
            scope = self._seats_scope.child(f"seat of {name}")
            copy = _copy_for(name, generation)
            seat = fresh[name] = Seat(specs[name], copy, launch, builtin, scope)
            seat.served = Served(generation.id, generation.settings)
        seats = generation.seats | fresh
        # The bundle's plugins keep their order, and the built-in ones follow.
        generation.seats = {name: seats[name] for name in plugins} | seats
        return list(fresh.values())

    def _begin_setups(self, generation: Generation, seat: Seat) -> None:
        for worker in seat.workers:
            self._workers.set_up(worker, generation)

    async def _set_up(self, prepared: Prepared, seats: list[Seat]) -> None:
        for seat in seats:
            self._begin_setups(prepared.generation, seat)
        wanted = set(seats)
        await every(worker.ready for worker in prepared.workers if worker.seat in wanted)

    async def _compare_tools(
        self, generation: Generation, workers: list[Worker], order: Order
    ) -> list[str]:
        """The changes that would break callers. Raises if the order allows none."""
        live = self._routing.live
        changes = compatibility.changed_tools(live, generation, workers) if live else []
        if not changes:
            return []
        found = await self._ports.side_thread.submit(partial(compatibility.breaks, changes))
        breaking = [text for _, text in found]
        if found and not order.allow_breaking:
            raise errors.DeployFailedError(
                f"The new generation would break callers: {'; '.join(breaking)}.",
                "Keep the tools compatible, or deploy with breaking changes allowed.",
                {"plugin": found[0][0], "phase": "compatibility", "breaking": breaking},
            )
        return breaking

    async def _work_out_settings(self, generation: Generation) -> None:
        call, ended = self._calls.own("settings", generation.settings, hooks.transform, generation)
        self._calls.submit(call)
        # Time in a queue counts too, since a plugin's only thread may be waiting for a user.
        limit = sum(hook.timeout or math.inf for _, hook in generation.hooks["settings"]) + 1
        if not await self._ports.timers.within(limit, ended):
            plugin = next(each.target[0] for each in call.family() if each.target)
            raise _settings_failure("It stayed too busy to run its hook.", {"plugin": plugin})
        if (error := ended.value.error) is not None:
            raise _settings_failure(error.message, error.details)
        generation.set_settings(bytes(ended.value.value))


def _copy_for(plugin: str, generation: Generation) -> Copy:
    whole = generation.copy
    return whole.part_for(plugin) if plugin in whole.bundle.parts else whole


def _settings_failure(cause: str, details: dict[str, Any]) -> GenswapError:
    message = f"{details.get('plugin')} failed in settings: {cause}"
    return errors.DeployFailedError(message, details={**details, "phase": "settings"})
