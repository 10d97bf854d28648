"""Puts a supervisor together: the core, its real ports, the gateway, and the adapters asked for."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import random
import time
from collections.abc import Callable

import zmq

from ..protocol import places
from ..protocol.outcomes import Reason
from .api.gateway import Authorize, Gateway
from .api.operations import Operations
from .api.status import StatusReporter
from .core.core import Core
from .housekeeping import Housekeeping
from .model.events import Events
from .model.history import History
from .model.ports import Ports
from .options import Options
from .processes.children import Children
from .processes.environments import Environments
from .processes.launcher import Launcher
from .processes.usage import Meter
from .storage import database
from .storage.journal import Journal
from .storage.store import Store
from .system.bursts import Bursts
from .system.log import Log
from .system.side_thread import SideThread
from .system.state_folder import StateFolder
from .tables import deploy_tables
from .tasks.promises import Promise
from .tasks.scopes import Scope
from .tasks.timers import Timers

_LAST_REPLIES_MS = 200


class Assembly:
    """Making this takes the state folder and binds the sockets. Nothing is deployed yet."""

    def __init__(
        self,
        options: Options,
        loop: asyncio.AbstractEventLoop,
        scope: Scope,
        events: Events,
        log: Log,
        stop: Callable[[Reason], Promise[None]],
    ) -> None:
        self._options, self._loop, self._scope, self._events = options, loop, scope, events
        self._at_exit = contextlib.ExitStack()
        self.timers = timers = _timers_on(loop)

        self.state = state = StateFolder(options.state)
        db = database.connect(f"{state.path}/journal.sqlite")
        state.folder("logs")
        log.also_to(f"{state.path}/{places.LOG}")
        history = History(deploy_tables.entries(db))
        self.journal = journal = Journal(db, loop, events)
        # Deploys have a thread of their own, so that `status` never waits behind a large one.
        deploy_thread, self._chores = SideThread(loop, "deploys"), SideThread(loop, "chores")
        self._store = store = Store(state, journal, deploy_thread)

        self._context = context = zmq.Context()
        context.max_sockets = 4096
        self._at_exit.callback(context.term)
        self._bursts = Bursts(loop)
        self.children = children = Children(loop, state.warden_lock)
        environments = Environments(state, children, timers, scope.child("environments"))
        launcher = Launcher(context, state, children, self._bursts, timers, events)
        self._at_exit.callback(launcher.close)

        ports = Ports(
            timers=timers,
            events=events,
            launcher=launcher,
            environments=environments,
            journal=journal,
            store=store,
            side_thread=deploy_thread,
            random=random.random,
            new_id=lambda: os.urandom(8).hex(),
        )
        self.core = launcher.core = core = Core(ports, scope.child("core"), history)
        bundle = options.bundle
        housekeeping = Housekeeping(core, store, journal, launcher.spares, environments, bundle)
        launcher.on_change = housekeeping.soon

        meter = Meter(core.workers.alive, self._chores)
        reporter = StatusReporter(core, meter, self._chores, bundle)
        scope.child("memory watch").start(meter.enforce_limits(timers))
        scope.child("manifest watch").start(reporter.watch_manifest())
        self._operations = Operations(core, store, reporter, log, state.path, self._chores, stop)
        self._open_gateway(context.socket(zmq.ROUTER), state.endpoint, None)
        state.publish_endpoint()

    def attach_adapters(self, stop_asked: Promise[Reason]) -> None:
        """Each is imported only here, so that it costs nothing to those who do not use it."""
        options, core, events, loop = self._options, self.core, self._events, self._loop
        if options.watch and options.bundle is not None:
            from .adapters.auto_deploy import AutoDeploy
            from .adapters.file_changes import Watcher

            watch = AutoDeploy(options.bundle, core, self._store, self._scope.child("watch"))
            watcher = Watcher([options.bundle], options.state, loop, watch.files_changed)
            self._at_exit.callback(watcher.close)
        if options.listen is not None:
            from .adapters import remote

            keys = remote.Keys(options.keys or "", loop, events)
            gateway = remote.listen(
                options.listen, keys, self._context, self._open_gateway, self._at_exit
            )
            events.note("info", "listening", endpoint=gateway.socket.endpoint)
            self._scope.child("keys").start(keys.keep_fresh(self.timers, self._chores))
        if options.http is not None:
            from .adapters import probes

            probes.attach(options.http, core, loop, stop_asked)
        # It is taken out of the environment, or a plugin or the host could speak in our name.
        if address := os.environ.pop("NOTIFY_SOCKET", None):
            from .adapters import systemd

            systemd.attach(address, core, stop_asked)

    def close(self) -> None:
        """Close the sockets and the adapters, the last opened first."""
        self._at_exit.close()

    def _open_gateway(
        self, socket: zmq.Socket[bytes], endpoint: str, authorize: Authorize | None
    ) -> Gateway:
        scope = self._scope.child("requests")
        gateway = Gateway(
            socket, endpoint, authorize, self._bursts, scope, self.core, self._operations
        )
        self._at_exit.callback(gateway.socket.close, _LAST_REPLIES_MS)
        return gateway


def _timers_on(loop: asyncio.AbstractEventLoop) -> Timers:
    """Timers that one handle of the loop fires, however many of them there are."""
    timers = Timers(time.monotonic, time.time)
    handle: asyncio.Handle | None = None

    def fire() -> None:
        try:
            timers.fire()
        finally:
            arm()

    def arm() -> None:
        nonlocal handle
        if handle is not None:
            handle.cancel()
        handle = loop.call_at(timers.due, fire) if timers.due != math.inf else None

    timers.on_sooner = arm
    return timers
