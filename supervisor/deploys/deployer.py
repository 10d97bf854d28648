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
    it becomes the candidate            answered at once, or else once its probation is over
"""

from __future__ import annotations

import contextlib
from functools import partial

from ...protocol import errors
from ...protocol.errors import GenswapError
from ...protocol.results import Receipt
from ..calls.machine import Calls
from ..model.events import LibrariesChanged
from ..model.generation import Generation
from ..model.history import History
from ..model.launch import Copy
from ..model.orders import Order
from ..model.overlay import Overlay
from ..model.ports import Ports
from ..model.routing import Routing, stopping_error
from ..seats.reconciler import Reconciler
from ..seats.workers import Workers
from ..tables import deploy_tables
from ..tasks.promises import first
from ..tasks.scopes import Scope
from .activation import Activation
from .answers import Answers
from .canary import Canary, Trial
from .handover import Handover
from .preparation import Preparer, Reusable
from .probation import Probation
from .promotion import Promoter
from .queue import DeployQueue
from .retirement import Retirement
from .succession import Succession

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
        self._preparer = Preparer(ports, scope, routing, reconciler, workers, calls)
        self.retirement = Retirement(ports, scope, routing, reconciler, calls)
        self.canary = Canary(ports.events, routing, self.retirement)
        self.answers = Answers(ports, routing)
        self.queue = DeployQueue(ports, scope)
        begin_handover = partial(
            Handover,
            routing=routing,
            reconciler=reconciler,
            workers=workers,
            calls=calls,
            timers=ports.timers,
        )
        activate = partial(
            Activation,
            routing=routing,
            history=history,
            preparer=self._preparer,
            calls=calls,
            begin_handover=begin_handover,
        )
        self._succession = succession = Succession(
            ports, routing, history, calls, activate, self.answers, self.canary, self.retirement
        )
        self.promoter = Promoter(
            ports, scope, routing, calls, self.queue, self.answers, self.canary, succession
        )

    async def deploy(self, order: Order) -> Receipt:
        receipt, probation = await self.queue.admit(partial(self.perform, order), order.report)
        if probation is None:
            return receipt
        if isinstance(probation, Trial):
            order.report(f"the candidate, on probation for {order.probation:g} s")
            return await probation.ended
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

    async def perform(self, order: Order) -> tuple[Receipt, Probation | Trial | None]:
        """Carry out an order. The caller must be at the front of the queue."""
        began, live = self._timers.now(), self._routing.live
        self._routing.check_running()
        self._routing.check(order.expect)
        is_step_back = order.kind == "rollback" and order.generation is None
        if order.kind == "rollback":
            order.generation = self._rollback_target(order.generation)
            order.source = self._history.latest(order.generation).source
        id = order.generation
        with self.queue.scope() as scope:
            try:
                if self._ports.overlay_files.paths:
                    order.overlay = await scope.run(self._read_overlay())
                if id is not None and (running := await scope.run(self._still_running(order))):
                    copy, (seats, outdated) = running
                else:
                    copy = await scope.run(self._read(order))
                    id = copy.bundle.generation
                    self._check_plugins(copy)
                    seats, outdated = await scope.run(self._preparer.reusable_seats(copy, order))
                for plugin, cause in outdated.items():
                    self._ports.events.publish(LibrariesChanged(plugin, cause))
                if order.canary is not None:
                    self.canary.check(copy, seats)
                if live is not None and live.id == id and not order.force:
                    if all(seats.get(name) is live.seats[name] for name in copy.bundle.plugins):
                        return await self._confirm(order, live, began), None
                    # The old workers may have written in their copy, so fresh ones get another.
                    again = Order(order.source, id, force=True)
                    copy = await scope.run(self._read(again))
                generation = self._preparer.draft(copy, order, seats)
                return await self._swap(scope, order, generation, is_step_back, began)
            except GenswapError as error:
                raise self.answers.failure(error, id, record=not order.dry_run) from None

    def stop(self) -> None:
        """Fail the deploy that is under way. Those that wait fail when they reach the front."""
        self._succession.pass_probation()
        if self.queue.under_way is not None:
            self.queue.under_way.cancel(stopping_error())
        if self.canary.trial is not None:  # It serves on, for its calls and its sessions' ends.
            self.canary.trial.ended.fail(stopping_error())

    def copies_in_use(self) -> set[Copy]:
        generations = self._routing.generations
        used = {each.copy for each in generations}
        used |= {seat.copy for each in generations for seat in each.seats.values()}
        return used | {worker.seat.copy for worker in self._workers.alive}

    async def _still_running(self, order: Order) -> tuple[Copy, Reusable] | None:
        """A rollback that needs no new worker needs no new copy either, and can take the old."""
        live = self._routing.live
        older = (each for each in self._routing.settled if each.id == order.generation)
        if live is None or (old := next(older, live)) is live:
            return None
        found = await self._preparer.reusable_seats(old.copy, order)
        if sum(seat.is_whole for seat in found.seats.values()) < len(old.copy.bundle.plugins):
            return None
        old.copy.come_after(live.copy)
        return old.copy, found

    async def _read_overlay(self) -> Overlay:
        overlay = await self._ports.overlay_files.read()
        for seat in self._routing.builtins.values():
            overlay.is_in(seat)  # If this can raise, it must do so before anything has changed.
        return overlay

    async def _read(self, order: Order) -> Copy:
        live = self._routing.live
        if live is None:
            return await self._ports.store.copy(order, None, {}, self.copies_in_use())
        plugins = live.copy.bundle.plugins
        homes = {spec.revision: live.seats[name].copy for name, spec in plugins.items()}
        return await self._ports.store.copy(order, live.copy, homes, self.copies_in_use())

    async def _swap(
        self, scope: Scope, order: Order, generation: Generation, is_step_back: bool, began: float
    ) -> tuple[Receipt, Probation | Trial | None]:
        activation = self._succession.activation(order, generation, is_step_back)
        commit = activation.commit
        if order.provisional:
            scope.start(self._give_way())
        try:
            if order.canary is not None and not order.dry_run:
                await scope.run(self._store_candidacy(generation))
            prepared = await scope.run(self._preparer.prepare(generation, order, commit.write))
            if not order.dry_run:
                prepared = await scope.run(activation.make_way(prepared, order))
        except GenswapError:
            scope.cancel()
            taken_back = self._scope.run(commit.take_back())
            self.retirement.reject(generation)
            await activation.undo()
            await taken_back
            raise
        receipt = self.answers.receipt(order, generation, prepared, began)
        if order.dry_run:
            self.retirement.reject(generation)
        elif order.kind == "builtins":
            # This generation never goes live. It only keeps their seats open, for all others.
            self._routing.builtins = generation.seats
        elif order.canary is not None:
            return receipt, self.promoter.put_on_trial(prepared, order, receipt, order.canary)
        else:
            return receipt, self._succession.go_live(activation, prepared, order, receipt)
        return receipt, None

    async def _store_candidacy(self, generation: Generation) -> None:
        """Note it as a candidate, so that a restart does not serve it if it is still in BUNDLE."""
        if generation.id != self._routing.live_id:
            note = partial(
                deploy_tables.add_candidate, generation=generation.id, serial=self._history.serial
            )
            await self._ports.journal.write(note)

    async def _give_way(self) -> None:
        """An edit that hangs must not hold up the edit that mends it. Raising ends the deploy."""
        await self._timers.sleep(_PROVISIONAL)
        while len(self.queue) == 1:
            await self._timers.sleep(_PROVISIONAL / 10)
        raise errors.CallCancelledError(
            "The deploy was still starting when a later one came.", "The later one takes its place."
        )

    async def _confirm(self, order: Order, live: Generation, began: float) -> Receipt:
        """The content is live already. Only its source may be new, which a restart must know."""
        if order.dry_run:
            return self.answers.receipt(order, live, None, began)
        if order.kind == "deploy" and self._history.last_from(order.source) != live.id:
            now = self._timers.wall()
            entry = self._history.draft(live.id, "unchanged", order.source, now, back=False)
            await self._ports.journal.write(partial(deploy_tables.add, entry=entry))
            self._history.add(entry)
            live.source = order.source
        receipt = self.answers.receipt(order, live, None, began)
        self.answers.note_success(live.id)
        self.canary.discard("the live generation was deployed again")
        self._succession.pass_probation()
        return receipt

    async def _roll_back(self, receipt: Receipt, error: GenswapError) -> GenswapError:
        if receipt.previous not in (None, receipt.generation):
            order = Order(kind="rollback", expect=receipt.generation)
            # If a later deploy is live by now, or the old code no longer starts, `serving` tells.
            await first(self.queue.run(partial(self.perform, order)))
        return self.answers.failure(error, receipt.generation, record=True)

    def _rollback_target(self, generation: str | None) -> str:
        if generation is not None:
            if generation == self._routing.candidate_id and generation not in self._history.kept():
                raise errors.NotFoundError(
                    f"Generation {generation} is the candidate, which no rollback leads to.",
                    "`genswap promote` makes it live.",
                )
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
