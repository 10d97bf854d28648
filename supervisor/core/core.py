"""Joins the deciding packages. Given fake ports and a fake clock, it runs with no I/O at all."""

from __future__ import annotations

from functools import partial

from ...protocol import messages
from ...protocol.errors import GenswapError
from ..calls.machine import Calls
from ..deploys.deployer import Deployer
from ..model.events import McpNotified, Note
from ..model.history import History
from ..model.ports import Ports
from ..model.routing import Routing
from ..model.seat import Worker
from ..seats.breakpoints import Breakpoints
from ..seats.reconciler import Reconciler
from ..seats.workers import Workers
from ..services.asks import Asker
from ..services.jobs import Jobs
from ..services.nested import Nested
from ..services.schedule import Schedule
from ..services.sessions import Sessions
from ..tasks.promises import Promise
from ..tasks.scopes import Scope
from .startup import start_up
from .stopping import Stop


class Core:
    def __init__(self, ports: Ports, scope: Scope, history: History) -> None:
        """Every task of the core runs in `scope`, or below it."""
        self._ports = ports
        self.timers = ports.timers
        self.events = ports.events
        self.history = history
        # This is settled when the start is over. `start_up` says what its value means.
        self.started: Promise[GenswapError | None] = Promise()
        self.routing = routing = Routing(history.was_live)
        self.calls = calls = Calls(ports, scope.child("calls"), routing)
        self.workers = workers = Workers(ports, scope.child("workers"), routing)
        self.reconciler = reconciler = Reconciler(ports, routing, workers, calls)
        self.deployer = deployer = Deployer(
            ports, scope.child("deploys"), routing, history, reconciler, workers, calls
        )
        self.jobs = jobs = Jobs(ports, scope.child("jobs"), routing, calls, self.started)
        self.asks = Asker(ports, scope.child("asks"), calls, jobs)
        self.sessions = sessions = Sessions(
            ports, scope.child("sessions"), routing, calls, jobs, self.started
        )
        self.stop = Stop(
            ports, scope.child("stop"), routing, deployer, reconciler, workers, calls, sessions
        )
        self._nested = Nested(ports, scope.child("nested requests"), calls, jobs, self.asks)
        self._breakpoints = Breakpoints(ports.events, workers, calls.dispatcher)
        self._schedule = Schedule(ports, routing, calls)

    def start(self, bundle: str | None, builtins: str | None, exactly: bool = False) -> None:
        self.jobs.taking_stock.begin()
        self.started.then(self._recover)
        start = partial(
            start_up, bundle, builtins, exactly, self._ports, self.deployer, self.history
        )
        self.deployer.queue.run(start).then(self.started.follow)

    def receive(self, worker: Worker, message: messages.FromWorker) -> None:
        match message:
            case messages.Returned() | messages.Exhausted() | messages.Raised():
                self.calls.dispatcher.finished(worker, message)
            case messages.Yielded():
                self.calls.streams.yielded(worker, message)
            case messages.Request() | messages.Progress() | messages.Withdraw():
                self._nested.receive(worker, message)
            case messages.Loaded():
                self.workers.loaded(worker, message)
            case messages.Ready():
                self.workers.ready(worker, message.has_cleanups)
            case messages.StartFailed():
                self.workers.start_failed(worker, message)
            case messages.Cleaned():
                self.workers.cleaned(worker)
            case messages.Log():
                fields = worker.origin() | message.fields
                self.events.publish(Note(message.level, message.event, fields))
            case messages.Paused():
                self._breakpoints.paused(worker, message)
            case messages.Resumed():
                self._breakpoints.resumed(worker, message.id)
            case messages.McpNotification():
                self.events.publish(McpNotified(message.payload))

    def _recover(self, started: Promise[GenswapError | None]) -> None:
        """Take up what the last supervisor left. If nothing is served, this one exits instead."""
        if started.error is None:
            self.jobs.restoring.begin()
            self.sessions.recovering.begin()
