"""The life of workers: start, restart with backoff, replace, dismiss.

    starting ─▶ ready ─▶ restarting ⇄ backoff        any ─▶ stopping
                  ▲──────────┘

These are the states of a seat. A seat is refilled for as long as it is open, and never given up.
"""

from __future__ import annotations

from ...protocol import errors, messages
from ...protocol.errors import GenswapError
from ...protocol.outcomes import CleanupReason
from ..calls.dispatch import describe_exit
from ..calls.machine import Calls
from ..model.ports import Launcher, Log, Store
from ..model.routing import Generation, Phase, Routing, Seat, SeatState, Worker
from ..tasks.promises import Promise, begin, first
from ..tasks.timers import Timers
from .overruns import Overruns

FIRST_DELAY = 0.1
LONGEST_DELAY = 10.0
STEADY_AFTER = 10.0  # A worker that lived this long is restarted at once again.


class Workers:
    def __init__(
        self,
        routing: Routing,
        calls: Calls,
        timers: Timers,
        launcher: Launcher,
        store: Store,
        log: Log,
    ) -> None:
        self._routing = routing
        self._calls = calls
        self._timers = timers
        self._launcher = launcher
        self._store = store
        self._log = log
        self.overruns = Overruns(launcher, log)
        self.alive: dict[Worker, None] = {}

    def start(self, seat: Seat, generation: Generation, set_up: bool = True) -> Worker:
        """`loaded` and `ready` fail with `DEPLOY_FAILED`, and the worker is then killed."""
        worker = Worker(seat, generation)
        self.alive[worker] = None
        if not seat.served[0]:
            seat.served = (generation.id, generation.settings)
        self._launcher.launch(worker)
        if set_up:
            self.set_up(worker, generation)
        else:
            self._limit(worker, worker.loaded, generation)
        return worker

    def set_up(self, worker: Worker, generation: Generation) -> None:
        worker.setting_up = True
        self._launcher.send(worker, messages.SetUp(generation.settings, worker.start_time_left))
        self._limit(worker, worker.ready, generation)

    def seat(self, worker: Worker) -> None:
        """Let a ready worker take its seat's calls."""
        seat = worker.seat
        seat.worker, seat.state, seat.vacancy = worker, SeatState.READY, None
        seat.tools = {each.key: each for each in worker.handlers if not each.hook}
        seat.hooks = [each for each in worker.handlers if each.hook]
        worker.unfit.then(lambda unfit: begin(self._replace(worker, unfit.value)))
        self._calls.dispatcher.pump(seat)

    def vacate(self, seat: Seat, reason: CleanupReason, budget: float) -> Promise[None]:
        """Dismiss a seat's workers and call off any restart. Its calls wait."""
        seat.worker, seat.state, seat.vacancy = None, SeatState.RESTARTING, None
        return begin(self._dismiss_all(seat, reason, budget))

    def close(self, seat: Seat, reason: CleanupReason, budget: float) -> Promise[None]:
        gone = self.vacate(seat, reason, budget)
        seat.state = SeatState.CLOSED
        self._calls.reroute(seat.backlog.take_all())
        return gone

    def release(self, generation: Generation, reason: CleanupReason | None = None) -> None:
        """Close the seats that no other generation has."""
        live = self._routing.live
        for seat in generation.seats.values():
            seat.generations.remove(generation)
            if not seat.generations:
                stays = live is not None and seat.name in live.seats
                usual = CleanupReason.SWAP if stays else CleanupReason.REMOVED
                why = reason if reason and seat.copy is generation.copy else usual
                self.close(seat, why, generation.config.drain_budget)

    def loaded(self, worker: Worker, handlers: list[messages.Handler]) -> None:
        worker.handlers = handlers
        worker.loaded.keep(None)

    def ready(self, worker: Worker, has_cleanups: bool) -> None:
        worker.has_cleanups = has_cleanups
        worker.ready_at = self._timers.now()
        worker.ready.keep(None)

    def start_failed(self, worker: Worker, failure: messages.StartFailed) -> None:
        if worker.ready.done:
            return
        error = errors.DeployFailedError(
            f"{worker.seat.name} failed in {failure.phase}: {failure.message}.",
            failure.remedy,
            {"plugin": worker.seat.name, "phase": failure.phase, "traceback": failure.traceback},
        )
        worker.dismissed = True
        self._launcher.kill(worker)
        worker.loaded.fail(error)
        worker.ready.fail(error)

    def dying(self, worker: Worker) -> None:
        """The process is gone, though replies of its may still be on their way."""
        seat = worker.seat
        if seat.worker is worker:
            seat.worker, seat.state = None, SeatState.RESTARTING
            seat.vacancy = worker

    def exited(self, worker: Worker, code: int, runs_taken: int, last_words: str) -> None:
        self.dying(worker)
        del self.alive[worker]
        seat = worker.seat
        origin = {"plugin": seat.name, "generation": worker.generation, "pid": worker.pid}
        if not worker.ready.done:
            phase = "setup" if worker.setting_up and runs_taken >= 0 else "import"
            cause = f"its process {describe_exit(code)}"
            if code == messages.UNUSABLE and last_words and not worker.loaded.done:
                phase, cause = "environment", last_words.splitlines()[-1]
            self.start_failed(worker, messages.StartFailed(phase, cause, last_words))
        elif not worker.dismissed or worker.active:
            self._log("error", "worker_crashed", **origin, exit_code=code, output=last_words)
        elif worker.cleaning_up and not worker.cut_off:
            cause = f"the process {describe_exit(code)} before its cleanups were done"
            self._log("error", "cleanup_failed", **origin, error=cause, output=last_words)
        if seat.vacancy is worker:
            if self._timers.now() - worker.ready_at > STEADY_AFTER:
                seat.quick_deaths = 0
            seat.quick_deaths += 1
            self.refill(seat)
        self._calls.dispatcher.worker_died(worker, code, runs_taken)
        worker.exited.keep(code)

    def refill(self, seat: Seat) -> Promise[None]:
        """Start workers until one is ready. Kept after the first try, whatever came of it."""
        seat.vacancy = vacancy = object()
        tried: Promise[None] = Promise()
        begin(self._refill(seat, vacancy, tried)).then(tried.follow)
        return tried

    async def dismiss(self, worker: Worker, reason: CleanupReason, budget: float) -> None:
        """Let its calls finish, run its cleanups, and kill it if they take longer than `budget`."""
        if not worker.dismissed:
            worker.dismissed = True
            if worker.setting_up and not worker.ready.done:
                # A setup that finishes is owed its cleanups.
                await self._timers.within(budget / 2, worker.ready)
                budget /= 2
            await worker.idle()
            if worker.ready.done and not worker.ready.error and not worker.exited.done:
                await self._clean_up(worker, reason, budget)
            else:
                if worker.setting_up and not worker.ready.done and self._routing.stopping:
                    await self.overruns.note(worker, "setup")
                self._launcher.kill(worker)
        await worker.exited

    async def _clean_up(self, worker: Worker, reason: CleanupReason, budget: float) -> None:
        worker.cleaning_up = True
        self._launcher.send(worker, messages.Stop(reason, budget, *worker.seat.served))
        if not await self._timers.within(budget, worker.exited):
            await self.cut_off(worker)
            if not self._routing.stopping:  # A stop reports each plugin once, at its end.
                begin(self.overruns.report(budget))

    async def cut_off(self, worker: Worker) -> None:
        """Kill a worker that is past its budget, once we know where it stands."""
        if not worker.cut_off:
            what = "cleanup" if worker.cleaning_up else "the exit of its process"
            worker.dismissed, worker.cut_off = True, True
            await self.overruns.note(worker, what)
            self._launcher.kill(worker)

    async def _dismiss_all(self, seat: Seat, reason: CleanupReason, budget: float) -> None:
        workers = [worker for worker in self.alive if worker.seat is seat]
        for gone in [begin(self.dismiss(worker, reason, budget)) for worker in workers]:
            await gone

    def _limit(self, worker: Worker, stage: Promise[None], generation: Generation) -> None:
        """Import and setup share one `start_timeout`, whatever lies between them."""

        async def limit() -> None:
            began = self._timers.now()
            if await self._timers.within(worker.start_time_left, stage):
                worker.start_time_left -= self._timers.now() - began
                return
            stack = await self._launcher.trace(worker)
            limit = f"start_timeout ({generation.config.start_timeout:g} s)"
            cause = f"it took longer than {limit}"
            remedy = "The traceback shows where it stood. Make it faster, or raise `start_timeout`."
            if worker.seat.spec.config.command:
                cause, stack = f"its command did not answer the MCP handshake within {limit}", ""
                remedy = "Check that it is a stdio MCP server, or raise the time-out."
            phase = "setup" if worker.loaded.done else "import"
            failure = messages.StartFailed(phase, cause, stack, remedy)
            self.start_failed(worker, failure)

        begin(limit())

    async def _refill(self, seat: Seat, vacancy: object, tried: Promise[None]) -> None:
        while seat.vacancy is vacancy and seat.generations and not self._routing.stopping:
            if seat.quick_deaths > 1:
                delay = min(FIRST_DELAY * 2 ** min(seat.quick_deaths - 2, 16), LONGEST_DELAY)
                seat.state = SeatState.BACKOFF
                self._log("warning", "worker_backoff", plugin=seat.name, delay=delay)
                self._calls.seat_is_down(seat)
                await self._timers.sleep(delay)
            if seat.vacancy is vacancy:
                seat.state = SeatState.RESTARTING
                if not await self._start_successor(seat, vacancy):
                    seat.quick_deaths += 1
                tried.keep(None)

    async def _start_successor(self, seat: Seat, vacancy: object) -> bool:
        def wanted() -> bool:
            return seat.vacancy is vacancy and not self._routing.stopping

        try:
            await self._store.repair(seat.copy)
            if not (wanted() and seat.generations):
                return False
            settled = [each for each in seat.generations if each.phase is not Phase.STAGING]
            seat.restarts += 1
            generation = (settled or seat.generations)[-1]
            worker = self.start(seat, generation)
            await first(worker.ready)
            if worker.ready.error is not None:
                await worker.exited  # It may hold what the next one needs.
                raise worker.ready.error
        except GenswapError as error:
            if wanted():
                fields = {"error": error.message, "traceback": error.details.get("traceback")}
                self._log("error", "restart_failed", plugin=seat.name, **fields)
            return False
        if wanted():
            self._log("info", "worker_restarted", plugin=seat.name, pid=worker.pid)
            self.seat(worker)
        elif not self._routing.stopping:  # Another restart took over while this one was starting.
            begin(self.dismiss(worker, CleanupReason.REPLACED, generation.config.drain_budget))
        return True

    async def _replace(self, worker: Worker, cause: str) -> None:
        seat = worker.seat
        if seat.worker is not worker or not seat.generations or self._routing.stopping:
            return
        self._log("warning", "worker_replaced", plugin=seat.name, pid=worker.pid, reason=cause)
        budget = seat.generations[-1].config.drain_budget
        seat.vacancy = vacancy = object()
        if seat.spec.config.exclusive:
            seat.holds += 1
            await worker.idle()
            seat.holds -= 1
        else:
            await self._start_successor(seat, vacancy)
        if seat.worker is worker and seat.vacancy is vacancy:
            # No successor can start while this one lives.
            seat.worker, seat.state = None, SeatState.RESTARTING
            await self.dismiss(worker, CleanupReason.REPLACED, budget)
            if seat.vacancy is vacancy:
                self.refill(seat)
        elif seat.worker is not worker and not self._routing.stopping:
            await self.dismiss(worker, CleanupReason.REPLACED, budget)
