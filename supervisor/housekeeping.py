"""Gets ready for the next swap and prunes after the last, while none is under way."""

from __future__ import annotations

from functools import partial

from .core.core import Core
from .model.ports import Journal
from .processes.spares import Spares
from .storage.store import Store
from .tables import deploy_tables
from .tasks.promises import Promise
from .tasks.timers import Timer

_QUIET = 0.02  # After a swap or an exit.
_LINGER = 5.0  # An unused template waits this long for a corrected deploy or a rollback.
_MOST_SKIPPED = 8  # Deploys that follow each other without a pause still get pruned.


class Housekeeping:
    def __init__(
        self, core: Core, store: Store, spares: Spares, journal: Journal, bundle: str | None
    ) -> None:
        self._core = core
        self._store = store
        self._spares = spares
        self._journal = journal
        self._bundle = bundle
        self._timer: Timer | None = None
        self._skipped = 0

    def soon(self, delay: float = _QUIET) -> None:
        timers = self._core.timers
        if self._timer is None or self._timer[0] > timers.now() + delay:
            timers.cancel(self._timer)
            self._timer = timers.after(delay, self._run)

    def turn_over(self) -> None:
        self._skipped += 1
        if self._skipped >= _MOST_SKIPPED:
            self._tidy()
        self.soon()

    def _run(self) -> None:
        self._timer = None
        core, routing = self._core, self._core.routing
        if core.swaps.turns or routing.stopping:
            return  # The end of the deploy calls us again.
        seats = (
            [each for each in routing.live.seats.values() if not each.builtin]
            if routing.live
            else []
        )
        if self._spares.refill(seats, core.timers.now(), _LINGER):
            self.soon(_LINGER)
        self._tidy()

    def _tidy(self) -> None:
        self._skipped = 0
        core, routing = self._core, self._core.routing
        generations = [routing.live, *routing.draining] if routing.live else []
        used = {each.copy for each in generations}
        used |= {seat.copy for each in generations for seat in each.seats.values()}
        used |= {seat.copy for seat in routing.builtins.values()}
        used |= {worker.seat.copy for worker in core.workers.alive}
        if dropped := core.history.trim(self._bundle):
            self._journal.write(partial(deploy_tables.erase, serials=dropped))
        live = routing.live.copy if routing.live else None
        self._store.tidy(core.history.kept(), used, live).then(self._report)

    def _report(self, tidied: Promise[None]) -> None:
        if tidied.error is not None:
            self._core.log("warning", "prune_failed", error=tidied.error.message)
