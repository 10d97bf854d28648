"""Gets ready for the next swap and prunes after the last, while none is under way."""

from __future__ import annotations

from functools import partial

from .core.core import Core
from .model import warnings
from .model.events import DeployBegan, DeployEnded, DeployWarning, GenerationRetired
from .model.seat import Seat
from .processes.environments import Environments
from .processes.launcher import Launcher
from .processes.sandbox.sandboxes import Sandboxes
from .storage.journal import Journal
from .storage.store import Store
from .tables import deploy_tables
from .tables.retry import write_if_possible
from .tasks.promises import Promise
from .tasks.timers import Timer

_QUIET = 0.02  # It waits this long after a swap or an exit, to stay out of the first calls' way.
_LINGER = 5.0  # An unused template waits this long for a corrected deploy or a rollback.
_MOST_SKIPPED = 8  # Deploys that follow each other without a pause still get pruned this often.


class Housekeeping:
    def __init__(
        self,
        core: Core,
        store: Store,
        journal: Journal,
        launcher: Launcher,
        environments: Environments,
        sandboxes: Sandboxes,
        bundle: str | None,
    ) -> None:
        self._core = core
        self._store = store
        self._journal = journal
        self._spares = launcher.spares
        self._environments = environments
        self._sandboxes = sandboxes
        self._bundle = bundle
        self._timer: Timer | None = None
        self._skipped = 0
        core.events.subscribe(DeployBegan, lambda _: launcher.expect_deploy(self._live_seats()))
        core.events.subscribe(DeployEnded, self._deploy_ended)
        core.events.subscribe(GenerationRetired, lambda _: self.soon())

    def soon(self, delay: float = _QUIET) -> None:
        timers = self._core.timers
        if self._timer is None or self._timer[0] > timers.now() + delay:
            timers.cancel(self._timer)
            self._timer = timers.after(delay, self._run)

    def _deploy_ended(self, _: DeployEnded) -> None:
        self._skipped += 1
        if self._skipped >= _MOST_SKIPPED and not self._core.routing.stopping:
            self._tidy()
        self.soon()

    def _run(self) -> None:
        self._timer = None
        core = self._core
        if core.deployer.queue or core.routing.stopping:
            return  # The end of the deploy calls us again.
        if self._spares.refill(self._live_seats(), core.timers.now(), _LINGER):
            self.soon(_LINGER)
        self._tidy()

    def _live_seats(self) -> list[Seat]:
        live = self._core.routing.live
        return [seat for seat in live.seats.values() if not seat.builtin] if live else []

    def _tidy(self) -> None:
        self._skipped = 0
        core, routing = self._core, self._core.routing
        used = core.deployer.copies_in_use()
        if dropped := core.history.trim(self._bundle):
            write_if_possible(self._journal, partial(deploy_tables.erase, serials=dropped))
        live = routing.live.copy if routing.live else None
        launches = {seat.launch for each in routing.generations for seat in each.seats.values()}
        launches |= {worker.seat.launch for worker in core.workers.alive}

        def prune_others(environment_keys: set[str]) -> None:
            self._environments.prune(launches, environment_keys)
            self._sandboxes.prune(launches)

        tidied = self._store.tidy(core.history.kept(), used, live, prune_others)
        tidied.then(self._report)

    def finish(self) -> Promise[list[str]]:
        """The next start makes new copies, so tell of what plugins have written in these."""
        written = self._store.written_and_untold()
        written.then(self._report)
        return written

    def _report(self, tidied: Promise[list[str]]) -> None:
        if tidied.error is not None:
            self._core.events.note("warning", "prune_failed", error=tidied.error.message)
        for warning in warnings.written(tidied.value or []):
            self._core.events.publish(DeployWarning(self._core.routing.live_id, warning))
