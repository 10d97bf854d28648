"""Takes one order at a time from the queue to its answer.

A deploy is prepared, stored, made live and answered, in that order. Until the switch its tasks run
in a scope of its own, so whatever ends it early ends all of it. These are the ways it can end:

    all of it is live already           answered, with `changed` false
    a dry run                           answered once it is prepared, and then rejected
    a step of it fails                  rejected, and taken off the disk, before it is answered
    the supervisor stops                the same
    it is provisional, and in the way   the same
    the switch                          answered at once, or else after its probation
    its probation fails                 rolled back, and then answered as failed
"""

from __future__ import annotations

import contextlib
from datetime import UTC, datetime
from functools import partial

from ...protocol import errors
from ...protocol.errors import GenswapError
from ...protocol.results import LastDeploy, Receipt
from ..calls.machine import Calls
from ..model import warnings
from ..model.events import DeployFailed, DeployWarning, GenerationLive, RolledBack
from ..model.generation import Generation
from ..model.history import History
from ..model.launch import Copy
from ..model.orders import Order
from ..model.ports import Ports
from ..model.routing import Routing, stopping_error
from ..seats.reconciler import Reconciler
from ..seats.workers import Workers
from ..tables import deploy_tables
from ..tasks.promises import first
from ..tasks.scopes import Scope
from .activation import Activation
from .commit import Commit
from .handover import Handover
from .preparation import Prepared, Preparer
from .probation import Probation
from .queue import DeployQueue
from .retirement import Retirement

MOST_WAITING = 1000
_PROVISIONAL = 1.0  # How long a provisional deploy may keep a later one waiting.


class Deployer:
    def __init__(
        self,
        ports: Ports,
        scope: Scope,
        routing: Routing,
        history: History,
        reconciler: Reconciler,
        workers: Workers,
        calls: Calls,
    ) -> None:
        self._ports = ports
        self._timers = ports.timers
        self._scope = scope
        self._routing = routing
        self._history = history
        self._workers = workers
        self._calls = calls
        self._preparer = Preparer(ports, scope, routing, reconciler, workers, calls)
        self._retirement = Retirement(ports, scope, routing, reconciler, calls)
        self._begin_handover = partial(
            Handover,
            routing=routing,
            reconciler=reconciler,
            workers=workers,
            calls=calls,
            timers=ports.timers,
        )
        self._probation: Probation | None = None
        self.queue = DeployQueue(ports, scope)
        self.under_way: Scope | None = None  # The scope of the deploy at the front of the queue.
        self.last_deploy: LastDeploy | None = None

    async def deploy(self, order: Order) -> Receipt:
        if len(self.queue) >= MOST_WAITING:
            raise errors.OverloadedError(f"{MOST_WAITING} deploys are waiting already.")
        if self.queue:
            order.report("waiting for an earlier deploy")
        receipt, probation = await self.queue.run(partial(self.perform, order))
        if probation is not None:
            order.report(f"live, on probation for {order.probation:g} s")
            await first(probation.verdict)
            if probation.verdict.error is not None:
                raise await self._roll_back(receipt, probation.verdict.error)
        return receipt

    def deploy_unattended(self, order: Order) -> None:
        """For a signal or a watch. Nobody waits for the answer, but the log and `status` tell."""

        async def deploy() -> None:
            with contextlib.suppress(GenswapError):
                await self.deploy(order)

        self._scope.start(deploy())

    async def perform(self, order: Order) -> tuple[Receipt, Probation | None]:
        """Carry out an order. The caller must be at the front of the queue."""
        began, live = self._timers.now(), self._routing.live
        self._routing.check_running()
        self._routing.check(order.expect)
        is_step_back = order.kind == "rollback" and order.generation is None
        if order.kind == "rollback":
            order.generation = self._rollback_target(order.generation)
            order.source = self._history.latest(order.generation).source
        id = order.generation
        with self._scope.child("deploy", fails_together=True) as scope:
            self.under_way = scope
            try:
                copy = await scope.run(self._read(order))
                id = copy.bundle.generation
                self._check_plugins(copy)
                seats = await scope.run(self._preparer.reusable_seats(copy, order))
                if live is not None and live.id == id and not order.force:
                    if all(seats.get(name) is live.seats[name] for name in copy.bundle.plugins):
                        await self._confirm(order, live)
                        return self._receipt(order, live, live, None, began), None
                    # The old workers may have written in their copy, so fresh ones get another.
                    again = Order(order.source, id, force=True)
                    copy = await scope.run(self._read(again))
                generation = self._preparer.draft(copy, order, seats)
                return await self._swap(scope, order, generation, is_step_back, began)
            except GenswapError as error:
                raise self._failure(error, id, record=not order.dry_run) from None
            finally:
                self.under_way = None

    def stop(self) -> None:
        """Fail the deploy that is under way. Those that wait fail when they reach the front."""
        self._pass_probation()
        if self.under_way is not None:
            self.under_way.cancel(stopping_error())

    def copies_in_use(self) -> set[Copy]:
        generations = self._routing.generations
        used = {each.copy for each in generations}
        used |= {seat.copy for each in generations for seat in each.seats.values()}
        return used | {worker.seat.copy for worker in self._workers.alive}

    async def _read(self, order: Order) -> Copy:
        live = self._routing.live
        if live is None:
            return await self._ports.store.copy(order, None, {}, self.copies_in_use())
        plugins = live.copy.bundle.plugins
        homes = {spec.revision: live.seats[name].copy for name, spec in plugins.items()}
        return await self._ports.store.copy(order, live.copy, homes, self.copies_in_use())

    async def _swap(
        self, scope: Scope, order: Order, generation: Generation, is_step_back: bool, began: float
    ) -> tuple[Receipt, Probation | None]:
        previous = self._routing.live
        entry = None
        if order.kind in ("deploy", "rollback") and not order.dry_run:
            now = self._timers.wall()
            entry = self._history.draft(generation.id, order.kind, order.source, now, is_step_back)
        commit = Commit(self._ports, entry, generation.copy)
        activation = Activation(
            commit, self._routing, self._history, self._preparer, self._calls, self._begin_handover
        )
        if order.provisional:
            scope.start(self._give_way())
        try:
            prepared = await scope.run(self._preparer.prepare(generation, order, commit.write))
            if not order.dry_run:
                prepared = await scope.run(activation.make_way(prepared, order))
        except GenswapError:
            scope.cancel()
            taken_back = self._scope.run(commit.take_back())
            self._retirement.reject(generation)
            await activation.undo()
            await taken_back
            raise
        receipt = self._receipt(order, generation, previous, prepared, began)
        if order.dry_run:
            self._retirement.reject(generation)
        elif order.kind == "builtins":
            # This generation never goes live. It only keeps their seats open, for all others.
            self._routing.builtins = generation.seats
        else:
            return receipt, self._go_live(activation, prepared, order, receipt)
        return receipt, None

    def _go_live(
        self, activation: Activation, prepared: Prepared, order: Order, receipt: Receipt
    ) -> Probation | None:
        generation, previous, events = prepared.generation, self._routing.live, self._ports.events
        earlier, probation = self._probation, None
        if order.probation:  # It is made first, so that it sees the calls that the switch lets go.
            worked = self._calls.worked
            probation = Probation(self._ports, prepared, previous, worked, order.probation)
        self._probation = probation
        activation.switch(generation)
        if order.kind != "resume" or self.last_deploy is None:
            self.last_deploy = LastDeploy(True, generation.id, self._now())
        events.publish(
            GenerationLive(
                generation.id,
                receipt.previous,
                generation.copy.changed,
                receipt.started,
                receipt.removed,
                receipt.swap_ms,
            )
        )
        if order.kind == "rollback":
            events.publish(RolledBack(generation.id, receipt.previous))
        if previous is not None:
            self._retirement.drain(previous)
        if earlier is not None:
            earlier.verdict.keep(None)
        return probation

    async def _give_way(self) -> None:
        """An edit that hangs must not hold up the edit that mends it. Raising ends the deploy."""
        await self._timers.sleep(_PROVISIONAL)
        while len(self.queue) == 1:
            await self._timers.sleep(_PROVISIONAL / 10)
        raise errors.CallCancelledError(
            "The deploy was still starting when a later one came.", "The later one takes its place."
        )

    async def _confirm(self, order: Order, live: Generation) -> None:
        """The content is live already. Only its source may be new, which a restart must know."""
        if order.dry_run:
            return
        if order.kind == "deploy" and self._history.last_from(order.source) != live.id:
            now = self._timers.wall()
            entry = self._history.draft(live.id, "unchanged", order.source, now, back=False)
            await self._ports.journal.write(partial(deploy_tables.add, entry=entry))
            self._history.add(entry)
            live.source = order.source
        self.last_deploy = LastDeploy(True, live.id, self._now())
        self._pass_probation()

    def _pass_probation(self) -> None:
        if self._probation is not None:
            self._probation.verdict.keep(None)

    async def _roll_back(self, receipt: Receipt, error: GenswapError) -> GenswapError:
        if receipt.previous not in (None, receipt.generation):
            order = Order(kind="rollback", expect=receipt.generation)
            # If a later deploy is live by now, or the old code no longer starts, `serving` tells.
            await first(self.queue.run(partial(self.perform, order)))
        return self._failure(error, receipt.generation, record=True)

    def _rollback_target(self, generation: str | None) -> str:
        if generation is not None:
            return generation
        if not (earlier := self._history.earlier()):
            raise errors.NotFoundError(
                "There is no earlier generation to roll back to.",
                "`genswap history` lists the generations, and `genswap rollback ID` takes any.",
            )
        return earlier[0]

    def _check_plugins(self, copy: Copy) -> None:
        bundle, builtins = copy.bundle, self._routing.builtins
        if not bundle.plugins and not builtins:
            raise errors.BundleInvalidError(
                f"{bundle.root} has no plugin.",
                "Add a NAME.py that has `plugin = Plugin()`; `genswap init` writes one.",
                {"path": bundle.root},
            )
        for name in builtins.keys() & bundle.plugins.keys():
            raise errors.BundleInvalidError(
                f"The plugin {name!r} in {bundle.root} would shadow a built-in plugin.",
                "Give it another name.",
                {"path": f"{bundle.root}/{bundle.plugins[name].entry}"},
            )

    def _receipt(
        self,
        order: Order,
        new: Generation,
        old: Generation | None,
        prepared: Prepared | None,
        began: float,
    ) -> Receipt:
        """Its warnings go to the log too, unless it is a dry run's."""
        dropped = new.copy.dropped if prepared else []
        said = warnings.left_out(order.left_out) + warnings.written(dropped)
        if prepared and order.kind in ("deploy", "rollback") and not order.at_start:
            said += warnings.slow_starts(prepared.workers)
        started = [seat.name for seat in prepared.fresh] if prepared else []
        parts = new.copy.bundle.parts
        said += [it for name in started if name in parts for it in parts[name].warnings(name)]
        for warning in () if order.dry_run else said:
            self._ports.events.publish(DeployWarning(new.id, warning))
        names = new.copy.bundle.plugins
        before = old.copy.bundle.plugins if old else {}
        return Receipt(
            generation=new.id,
            previous=old.id if old else None,
            changed=old is None or new.id != old.id,
            started=started,
            kept=[name for name in names if name not in started],
            removed=[name for name in before if name not in names],
            added=[name for name in names if name not in before],
            breaking=prepared.breaking if prepared else [],
            swap_ms=round((self._timers.now() - began) * 1000, 3),
            warnings=said,
        )

    def _failure(self, error: GenswapError, generation: str | None, record: bool) -> GenswapError:
        """The error as its client is to see it. With `record`, the log and `status` get it too."""
        serving = self._routing.live_id
        if isinstance(error, errors.DeployFailedError):
            traceback = error.details.get("traceback", "")
            error = errors.amended(error, serving=serving, traceback=traceback)
        if record and not (self._routing.stopping or isinstance(error, errors.CallCancelledError)):
            self.last_deploy = LastDeploy(False, generation, self._now(), errors.to_wire(error))
            where = map(error.details.get, ("plugin", "phase", "traceback"))
            self._ports.events.publish(
                DeployFailed(generation, serving, error.code, error.message, error.remedy, *where)
            )
        return error

    def _now(self) -> datetime:
        return datetime.fromtimestamp(self._timers.wall(), UTC)
