"""Joins the deciding modules. Given fake ports and a fake clock, it runs with no I/O at all."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ...protocol import messages
from ...protocol.errors import GenswapError
from ..calls.machine import Calls
from ..deploys.deployer import Swaps
from ..model.history import History
from ..model.ports import Journal, Launcher, Log, Store
from ..model.routing import Routing, Worker
from ..seats.workers import Workers
from ..services.asks import Asks
from ..services.jobs import Jobs
from ..services.nested import Nested
from ..services.sessions import Sessions
from ..tasks.promises import Promise, begin
from ..tasks.timers import Timers
from .startup import start_up
from .stopping import Stop


class Core:
    def __init__(
        self,
        history: History,
        timers: Timers,
        launcher: Launcher,
        store: Store,
        journal: Journal,
        log: Log,
        random: Callable[[], float],
        new_id: Callable[[], str],
    ) -> None:
        self.history = history
        self.timers = timers
        self.log = log
        self.new_id = new_id
        self.routing = routing = Routing(history.was_live)
        self.calls = calls = Calls(routing, timers, launcher, log, random)
        self.workers = workers = Workers(routing, calls, timers, launcher, store, log)
        self.swaps = swaps = Swaps(routing, history, workers, calls, timers, store, journal, log)
        self.jobs = jobs = Jobs(calls, journal, timers, log, new_id)
        self.asks = Asks(calls, jobs, new_id)
        self.sessions = sessions = Sessions(routing, calls, jobs, journal, timers, log, new_id)
        self.stop = Stop(routing, swaps, workers, calls, sessions, timers, launcher, log)
        self.started: Promise[GenswapError | None] = Promise()  # See `start_up`.
        self._nested = Nested(calls, jobs, self.asks, launcher)
        self._start_up = partial(
            start_up, swaps=swaps, history=history, store=store, journal=journal, log=log
        )

    def start(self, bundle: str | None, builtins: str | None, exactly: bool = False) -> None:
        begin(self.jobs.restore(self.started))
        begin(self.sessions.recover(self.started))
        start = partial(self._start_up, bundle, builtins, exactly)
        self.swaps.turns.take(start).then(self.started.follow)

    def receive(self, worker: Worker, message: messages.FromWorker) -> None:
        match message:
            case messages.Returned() | messages.Raised():
                self.calls.dispatcher.finished(worker, message)
            case messages.Request() | messages.Progress() | messages.Withdraw():
                self._nested.receive(worker, message)
            case messages.Loaded():
                self.workers.loaded(worker, message.handlers)
            case messages.Ready():
                self.workers.ready(worker, message.has_cleanups)
            case messages.StartFailed():
                self.workers.start_failed(worker, message)
            case messages.Cleaned():
                worker.cleaning_up = False
            case messages.Log():
                origin = {"plugin": worker.seat.name, "generation": worker.generation}
                self.log(message.level, message.event, **{**origin, **message.fields})
