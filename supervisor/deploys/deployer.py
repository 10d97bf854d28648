"""The swap machine: one deploy at a time, stored, then live, then answered.

    staging ─▶ live ─▶ draining ─▶ retired
       └─▶ rejected

`_switch` is the only place where routing changes, and it cannot fail. All that can fail comes
before it, and all that old code does comes after it.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from ...protocol import errors
from ...protocol.errors import GenswapError
from ...protocol.outcomes import Reason
from ...protocol.results import LastDeploy, Receipt
from ..calls.machine import Calls
from ..model.history import Entry, History
from ..model.orders import Order
from ..model.ports import Copy, Journal, Log, Store
from ..model.routing import Generation, Phase, Routing, stopping_error
from ..seats.workers import Workers
from ..tables import deploy_tables
from ..tables.retry import insist
from ..tasks.promises import Promise, begin, first, kept
from ..tasks.timers import Timers
from .preparation import Staging
from .probation import Probation
from .queue import Turns

MOST_WAITING = 1000
# Old workers clean up this long after the switch at the earliest, so that their exit does not
# compete with the new generation's first calls.
SETTLE = 0.01
_PROVISIONAL = 1.0  # How long a provisional deploy may keep a later one waiting.


class Swaps:
    def __init__(
        self,
        routing: Routing,
        history: History,
        workers: Workers,
        calls: Calls,
        timers: Timers,
        store: Store,
        journal: Journal,
        log: Log,
    ) -> None:
        self._routing = routing
        self._history = history
        self._workers = workers
        self._calls = calls
        self._timers = timers
        self._store = store
        self._journal = journal
        self._log = log
        self.turns = Turns(timers)
        self._probation: Probation | None = None
        self._stopped: Promise[None] = Promise()  # The present deploy's; kept at a stop.
        self.staging: Staging | None = None
        self.last_deploy: LastDeploy | None = None
        self.on_retired: Callable[[], None] = lambda: None

    async def deploy(self, order: Order) -> Receipt:
        if len(self.turns) >= MOST_WAITING:
            raise errors.OverloadedError(f"{MOST_WAITING} deploys are waiting already.")
        if self.turns:
            order.report("waiting for an earlier deploy")
        receipt, probation = await self.turns.take(partial(self.perform, order))
        if probation is not None:
            order.report(f"live, on probation for {order.probation:g} s")
            await first(probation.verdict)
            if probation.verdict.error is not None:
                raise await self._take_back(receipt, probation.verdict.error)
        return receipt

    async def perform(self, order: Order) -> tuple[Receipt, Probation | None]:
        """Carry out an order. The caller has the turn."""
        began = self._timers.now()
        self._stopped = Promise()
        self._routing.check_running()
        self._routing.check(order.expect)
        back = order.kind == "rollback" and order.generation is None
        if order.kind == "rollback":
            order.generation = self._rollback_target(order.generation)
            order.source = self._history.latest(order.generation).source
        copy = None
        try:
            prepared = self._store.prepare(order, self._routing.live)
            await first(prepared, self._stopped)
            self._routing.check_running()
            copy = await prepared
            return await self._swap(order, copy, back, began)
        except GenswapError as error:
            generation = copy.bundle.generation if copy else order.generation
            raise self._failure(error, generation, record=not order.dry_run) from None

    def stop(self) -> None:
        """Fail the deploy that is under way. Those that wait fail when their turn comes."""
        self._pass_probation()
        if self.staging is not None:
            self.staging.abandon(stopping_error())
        self._stopped.keep(None)

    async def _swap(
        self, order: Order, copy: Copy, back: bool, began: float
    ) -> tuple[Receipt, Probation | None]:
        previous, id = self._routing.live, copy.bundle.generation
        self._check_plugins(copy)
        if previous is not None and previous.id == id and not order.force:
            await self._note_source(order, previous)
            return self._receipt(previous, previous, None, began), None
        generation = Generation(copy, order.source)
        staging = Staging(
            generation, order, self._routing, self._workers, self._calls, self._timers
        )
        entry: Entry | None = None
        stored = kept(None)
        self.staging = staging
        if order.provisional:
            self._timers.after(_PROVISIONAL, self._give_way, staging)
        try:
            staging.take_seats()
            await staging.get_ready(self._store)
            if order.kind in ("deploy", "rollback") and not order.dry_run:
                # The commit overlaps the workers' start. If they fail, it is taken back.
                entry = self._history.draft(id, order.kind, order.source, self._timers.wall(), back)
                stored = self._store.record(entry, copy)
            staging.launch()
            await staging.check()
            if not order.dry_run:
                await staging.set_up(stored)
        except GenswapError:
            erased = begin(self._erase(entry, stored))
            await staging.undo()
            await erased
            raise
        finally:
            self.staging = None
        if order.dry_run:
            await staging.undo()
        elif order.kind == "builtins":
            self._routing.builtins = generation.seats
        else:
            return self._switch(order, staging, entry, began)
        return self._receipt(generation, previous, staging, began), None

    def _switch(
        self, order: Order, staging: Staging, entry: Entry | None, began: float
    ) -> tuple[Receipt, Probation | None]:
        routing, generation = self._routing, staging.generation
        previous, routing.live = routing.live, generation
        generation.enter(Phase.LIVE)
        receipt = self._receipt(generation, previous, staging, began)
        if entry is not None:
            self._history.add(entry)
        if previous is not None:
            previous.enter(Phase.DRAINING)
            routing.draining.append(previous)
        if order.kind != "resume" or self.last_deploy is None:
            self.last_deploy = LastDeploy(True, generation.id, self._now())
        earlier, self._probation = self._probation, None
        if order.probation:
            self._probation = Probation(
                staging, previous, routing.worked, order.probation, self._calls, self._timers
            )
        staging.went_live()
        self._calls.went_live(previous)
        fields = {"generation": generation.id, "previous": receipt.previous}
        self._log(
            "info",
            "generation_live",
            **fields,
            files=generation.copy.changed,
            started=receipt.started,
            removed=receipt.removed,
            swap_ms=receipt.swap_ms,
        )
        if order.kind == "rollback":
            self._log("warning", "rolled_back", **fields)
        if previous is not None:
            begin(self._drain(previous))
        if earlier is not None:
            earlier.verdict.keep(None)
        return receipt, self._probation

    def _give_way(self, staging: Staging) -> None:
        """An edit that hangs must not hold up the edit that mends it."""
        if self.staging is staging and len(self.turns) > 1:
            cause = "The deploy was still starting when a later one came."
            staging.abandon(errors.CallCancelledError(cause, "The later one takes its place."))
        elif self.staging is staging:
            self._timers.after(_PROVISIONAL / 10, self._give_way, staging)

    async def _drain(self, generation: Generation) -> None:
        if not generation.calls:
            generation.emptied.keep(None)
        if not await self._timers.within(generation.config.retire_after, generation.emptied):
            for call in list(generation.calls):
                self._calls.interrupt(call, Reason.SWAP)
        await self._timers.sleep(SETTLE)
        generation.enter(Phase.RETIRED)
        self._routing.draining.remove(generation)
        self._workers.release(generation)
        self.on_retired()

    async def _erase(self, entry: Entry | None, stored: Promise[None]) -> None:
        """A deploy that is answered as failed must not be live after a restart."""
        await first(stored)
        if entry is not None and stored.error is None:
            erase = partial(deploy_tables.erase, serials=[entry.serial])
            await insist(self._journal, self._timers, erase)

    async def _note_source(self, order: Order, live: Generation) -> None:
        if order.dry_run:
            return
        if order.kind == "deploy" and self._history.last_from(order.source) != live.id:
            now = self._timers.wall()
            entry = self._history.draft(live.id, "unchanged", order.source, now, back=False)
            await self._journal.write(partial(deploy_tables.add, entry=entry))
            self._history.add(entry)
            live.source = order.source
        self.last_deploy = LastDeploy(True, live.id, self._now())
        self._pass_probation()

    def _pass_probation(self) -> None:
        if self._probation is not None:
            self._probation.verdict.keep(None)

    async def _take_back(self, receipt: Receipt, error: GenswapError) -> GenswapError:
        if receipt.previous not in (None, receipt.generation):
            order = Order(kind="rollback", expect=receipt.generation)
            # If a later deploy is live by now, or the old code no longer starts, `serving` tells.
            await first(self.turns.take(partial(self.perform, order)))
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
        self, new: Generation, old: Generation | None, staging: Staging | None, began: float
    ) -> Receipt:
        names = new.copy.bundle.plugins
        before = old.copy.bundle.plugins if old else {}
        started = [seat.name for seat in staging.fresh] if staging else []
        return Receipt(
            generation=new.id,
            previous=old.id if old else None,
            changed=old is None or new.id != old.id,
            started=started,
            kept=[name for name in names if name not in started],
            removed=[name for name in before if name not in names],
            added=[name for name in names if name not in before],
            breaking=staging.breaking if staging else [],
            swap_ms=round((self._timers.now() - began) * 1000, 3),
        )

    def _failure(self, error: GenswapError, generation: str | None, record: bool) -> GenswapError:
        serving = self._routing.live.id if self._routing.live else None
        if isinstance(error, errors.DeployFailedError):
            traceback = error.details.get("traceback", "")
            error = errors.amended(error, serving=serving, traceback=traceback)
        if record and not (self._routing.stopping or isinstance(error, errors.CallCancelledError)):
            self.last_deploy = LastDeploy(False, generation, self._now(), errors.to_wire(error))
            shown = {
                k: v for k, v in error.details.items() if k in ("plugin", "phase", "traceback")
            }
            self._log(
                "error",
                "deploy_failed",
                generation=generation,
                serving=serving,
                code=error.code,
                error=error.message,
                remedy=error.remedy,
                **shown,
            )
        return error

    def _now(self) -> datetime:
        return datetime.fromtimestamp(self._timers.wall(), UTC)
