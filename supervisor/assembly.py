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
from ..protocol.system import shortages
from .api.examination import Examination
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
from .processes.freshness import Freshness
from .processes.launcher import Launcher
from .processes.sandbox.sandboxes import Sandboxes
from .processes.usage import Meter
from .storage.journal import Journal
from .storage.overlay_files import OverlayFiles
from .storage.store import Store
from .system.bursts import Bursts
from .system.descriptors import Descriptors
from .system.log import Log
from .system.relay import Relay
from .system.secrets import Secrets
from .system.side_thread import SideThread, post
from .system.state_folder import StateFolder, StateLostError
from .tables import deploy_tables
from .tasks.promises import Promise, first
from .tasks.scopes import Scope
from .tasks.timers import Timers

_LAST_REPLIES_MS = 200
_STATE_EVERY = 1.0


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
        # This fails if the folder is deleted under us. Going on would lose jobs in silence, and
        # would prune the files of whichever supervisor takes that path next.
        self.state_lost: Promise[None] = Promise()
        listeners = 2 if options.listen else 1
        self._descriptors = descriptors = Descriptors(listeners, self._connections_refused)
        self.journal = journal = Journal(state, loop, events)
        state.folder("logs")
        log.also_to(f"{state.path}/{places.LOG}")
        history = History(journal.wait_for(deploy_tables.entries))
        # Deploys have a thread of their own, so that `status` never waits behind a large one.
        deploy_thread, self._chores = SideThread(loop, "deploys"), SideThread(loop, "chores")
        secrets = Secrets()
        overlay_files = OverlayFiles(options.overlay, options.env_file, secrets, deploy_thread)
        self._store = store = Store(state, journal, deploy_thread, overlay_files.paths)

        self._context = context = zmq.Context()
        context.max_sockets = 4096
        self._relays: list[Relay] = []
        self._at_exit.callback(context.term)
        self._bursts = Bursts(loop)
        self.children = children = Children(loop, state.warden_lock, secrets)
        self.environments = environments = Environments(
            state, children, deploy_thread, timers, events, scope.child("environments")
        )
        private = [*overlay_files.paths, *filter(None, [options.keys])]
        sandboxes = Sandboxes(state, deploy_thread, private, options.measuring)
        launcher = Launcher(
            context,
            state,
            children,
            descriptors,
            environments,
            self._bursts,
            timers,
            events,
            options.debug,
            options.measuring,
        )
        self._at_exit.callback(launcher.close)

        freshness = Freshness(launcher.loaded_by, environments, deploy_thread)
        ports = Ports(
            timers=timers,
            events=events,
            launcher=launcher,
            environments=environments,
            sandboxes=sandboxes,
            freshness=freshness,
            journal=journal,
            store=store,
            side_thread=deploy_thread,
            overlay_files=overlay_files,
            random=random.random,
            new_id=lambda: os.urandom(8).hex(),
        )
        self.core = launcher.core = core = Core(ports, scope.child("core"), history)
        bundle = options.bundle
        self.housekeeping = Housekeeping(
            core, store, journal, launcher, environments, sandboxes, bundle
        )
        launcher.on_change = self.housekeeping.soon

        meter = Meter(core.workers.alive, self._chores)
        reporter = StatusReporter(core, meter, self._chores, bundle)
        scope.child("memory watch").start(meter.enforce_limits(timers))
        scope.child("manifest watch").start(reporter.watch_manifest())
        self._examination = Examination(
            core, journal, store, overlay_files, freshness, environments, descriptors, self._chores
        )
        self._operations = Operations(
            core, store, reporter, self._examination, log, state.path, self._chores, stop
        )
        self._open_gateway(context.socket(zmq.ROUTER), state.endpoint, None)
        state.claim(*(it.removeprefix("ipc://") for it in (state.endpoint, state.workers_endpoint)))
        state.publish_endpoint()
        scope.child("state folder watch").start(self._watch_state())

    def attach_adapters(self, stop_asked: Promise[Reason]) -> None:
        """Each is imported only here, so that it costs nothing to those who do not use it."""
        options, core, events, loop = self._options, self.core, self._events, self._loop
        if options.watch and options.bundle is not None:
            from .adapters.auto_deploy import AutoDeploy
            from .adapters.file_changes import Watcher

            scope = self._scope.child("watch")
            watch = AutoDeploy(options.bundle, options.ignore, core, self._store, scope)
            watcher = Watcher(options.bundle, options.state, loop, watch.files_changed)
            self._at_exit.callback(watcher.close)
        if options.listen is not None:
            from .adapters import remote

            keys = remote.Keys(options.keys or "", loop, events)
            self._examination.adapters.append(keys.findings)
            endpoint = remote.listen(
                options.listen, keys, self._context, self._open_gateway, self._at_exit
            )
            events.note("info", "listening", endpoint=endpoint)
            # A revocation must not wait behind other work, so the keys have a thread of their own.
            self._scope.child("keys").start(keys.keep_fresh(self.timers, SideThread(loop, "keys")))
        if options.http is not None:
            from .adapters import probes

            probes.attach(options.http, core, loop, stop_asked)
        # It is taken out of the environment, or a plugin or the host could speak in our name.
        if address := os.environ.pop("NOTIFY_SOCKET", None):
            from .adapters import systemd

            systemd.attach(address, core, stop_asked)
        self._descriptors.take_stock()

    def close(self) -> None:
        """Close the sockets and the adapters, the last opened first."""
        self._at_exit.close()
        for relay in self._relays:
            relay.finish(_LAST_REPLIES_MS / 1000)

    def _open_gateway(
        self, socket: zmq.Socket[bytes], endpoint: str, authorize: Authorize | None
    ) -> str:
        """Returns the endpoint, with any wildcard filled in."""
        scope = self._scope.child("requests")

        def bind(address: str, budget: Descriptors | None) -> str:
            gateway = Gateway(
                socket, address, authorize, budget, self._bursts, scope, self.core, self._operations
            )
            self._at_exit.callback(gateway.socket.close, _LAST_REPLIES_MS)
            return gateway.socket.endpoint

        if not self._descriptors.needs_relay:
            return bind(endpoint, self._descriptors)
        private_path = f"{self.state.sockets}/relay-{len(self._relays)}"
        bind(f"ipc://{private_path}", None)  # The relay counts the connections.
        self.state.claim(private_path)
        self._relays.append(Relay(endpoint, private_path, self._descriptors))
        return self._relays[-1].endpoint

    def _connections_refused(self, limit: int) -> None:
        fields = {"descriptor_limit": limit, "remedy": shortages.DESCRIPTORS.remedy}
        post(self._loop, lambda: self._events.note("warning", "connections_refused", **fields))

    async def _watch_state(self) -> None:
        while True:
            await self.timers.sleep(_STATE_EVERY)
            looked = self._chores.submit(self.state.check)
            await first(looked)
            # A stop removes some of those files itself, and a disk may fail a single look.
            if isinstance(error := looked.error, StateLostError) and not self.core.routing.stopping:
                self._events.note("error", "state_lost", error=error.message, remedy=error.remedy)
                self.state_lost.fail(error)
                return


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
