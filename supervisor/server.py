"""The supervisor process: gives the core its real ports, and runs it from start to exit."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import math
import os
import random
import resource
import signal
import socket
import sys
import time
import traceback
from typing import Any

import msgspec
import zmq

from ..protocol import allocator, errors, places
from ..protocol.errors import GenswapError
from ..protocol.outcomes import Reason
from .adapters.attach import Parts, attach_edges
from .api.gateway import Gateway
from .api.operations import Control
from .api.status import StatusReporter
from .core.core import Core
from .housekeeping import Housekeeping
from .model.history import History
from .model.orders import Order
from .options import Options
from .processes.children import Children
from .processes.environments import Environments
from .processes.host import Host
from .processes.launcher import Launcher
from .storage.journal import Journal
from .storage.store import Store
from .system.bursts import Bursts
from .system.log import Log
from .system.side_thread import Sidecar
from .system.state_folder import StateFolder, storage_error
from .tables import deploy_tables, migrations
from .tasks.promises import Promise, begin, first
from .tasks.timers import Timers

# How long we wait for the warden's last sweep, which a busy machine can make slow. It may use what
# is left of the budget, and part of the half second that follows.
_SHORTEST_SWEEP, _LONGEST_SWEEP, _OVERTIME = 0.1, 2.0, 0.35


def serve(options: Options) -> int:
    """Run until stopped, and return the exit code. Raises if nothing could be served."""
    owner = None if options.owner_fd is None else socket.socket(fileno=options.owner_fd)
    _prepare_process()
    loop = asyncio.new_event_loop()
    log = Log(loop)
    try:
        try:
            server = _Server(options, loop, log, owner)
        except (OSError, zmq.ZMQError) as error:
            raise storage_error(error) from None
        return server.run()
    except GenswapError as error:
        _tell(owner, error)
        raise
    finally:
        log.close()


class _Server:
    def __init__(
        self,
        options: Options,
        loop: asyncio.AbstractEventLoop,
        log: Log,
        owner: socket.socket | None,
    ) -> None:
        self._options, self._loop, self._log, self._owner = options, loop, log, owner
        self._host: Host | None = None
        self._asked: Promise[Reason] = Promise()
        self._released: Promise[None] = Promise()
        self._signals = 0
        loop.set_exception_handler(self._report_bug)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_signal)
        loop.add_signal_handler(signal.SIGHUP, self._on_hangup)

        self._state = state = StateFolder(options.state)
        db = migrations.connect(f"{state.path}/journal.sqlite")
        state.folder("logs")
        log.also_to(f"{state.path}/{places.LOG}")
        history = History(deploy_tables.entries(db))
        self._journal = journal = Journal(db, loop, log)
        self._timers = timers = _timers_on(loop)
        self._context = context = zmq.Context()
        context.max_sockets = 4096
        self._children = children = Children(loop, state.warden_lock)
        store = Store(state, journal, Environments(state, children, timers), loop)
        bursts = Bursts(loop)
        self._launcher = launcher = Launcher(context, state, children, bursts, timers, log)
        self._core = launcher.core = core = Core(
            history, timers, launcher, store, journal, log, random.random, _new_id
        )
        housekeeping = Housekeeping(core, store, launcher.spares, journal, options.bundle)
        launcher.on_change, core.swaps.turns.on_over = housekeeping.soon, housekeeping.turn_over
        core.swaps.on_retired = housekeeping.soon
        chores = Sidecar(loop, "chores")
        reporter = StatusReporter(core, chores, options.bundle)
        control = Control(core, store, state, log, reporter, chores, self._stop)
        gateway = Gateway(context.socket(zmq.ROUTER), state.endpoint, bursts, core, control)
        self._parts = Parts(
            options,
            loop,
            bursts,
            context,
            core,
            store,
            control,
            log,
            chores,
            [gateway],
            self._asked,
        )
        state.publish_endpoint()
        if owner is not None:
            owner.set_inheritable(False)
            loop.add_reader(owner, self._on_owner_gone, owner)

    def run(self) -> int:
        result = begin(self._live())
        result.then(lambda _: self._loop.call_soon(self._loop.stop))
        self._loop.run_forever()
        for gateway in self._parts.gateways:
            gateway.router.close(linger_ms=200)
        self._launcher.close()
        for close in self._parts.closers:
            close()
        self._context.term()
        if result.error is not None:
            raise result.error
        return result.value

    async def _live(self) -> int:
        try:
            attach_edges(self._parts)
            await self._start()
            await self._asked
        finally:
            self._asked.keep(Reason.SHUTDOWN)
            await self._wind_down(self._asked.value)
        return self._host.exit_code() if self._host else 0

    async def _start(self) -> None:
        core, options = self._core, self._options
        self._log("info", "starting", pid=os.getpid(), endpoint=self._state.endpoint)
        core.start(options.bundle, options.builtins, exactly=self._owner is not None)
        await first(core.started, self._asked)
        if self._asked.done:
            return
        await core.started
        gc.collect()
        gc.freeze()  # Keeps later collections, which pause every call, short.
        _tell(self._owner, core.started.value)
        if options.host:
            generation = core.routing.live.id if core.routing.live else ""
            self._host = Host(options.host, self._children, self._state.endpoint, generation)
            self._host.exited.then(lambda _: self._asked.keep(Reason.SHUTDOWN))

    async def _wind_down(self, reason: Reason) -> None:
        stop, host, timers = self._core.stop, self._host, self._timers
        began = timers.now()
        if host is not None and not host.exited.done:
            # It may need its plugins to shut down, so they serve on through the first quarter.
            host.signal(signal.SIGTERM)
            await timers.within(stop.budget / 4, first(host.exited, stop.done))
        stop.begin(reason, spent=timers.now() - began)
        await first(stop.done)
        if host is not None:
            left = began + stop.budget - timers.now() if self._signals < 2 else 0
            if not await timers.within(left, host.exited):
                host.signal(signal.SIGKILL)
        left = began + stop.budget + _OVERTIME - timers.now()
        await timers.within(min(max(left, _SHORTEST_SWEEP), _LONGEST_SWEEP), self._children.close())
        last_writes = self._journal.read(lambda db: None)
        await timers.within(0.1, last_writes)
        self._log("info", "stopped", reason=reason.value)
        self._journal.close()
        self._log.flush_file()
        self._state.release()
        self._released.keep(None)

    def _stop(self, reason: Reason) -> Promise[None]:
        """Kept once another supervisor could start here."""
        self._asked.keep(reason)
        return self._released

    def _on_signal(self) -> None:
        self._signals += 1
        self._asked.keep(Reason.SHUTDOWN)
        if self._signals > 1:
            self._core.stop.at_once()

    def _on_hangup(self) -> None:
        if self._options.bundle is not None:
            begin(self._core.swaps.deploy(Order(self._options.bundle)))

    def _on_owner_gone(self, owner: socket.socket) -> None:
        self._loop.remove_reader(owner)
        with contextlib.suppress(OSError):
            if owner.recv(16) == b"restart":
                self._asked.keep(Reason.RESTART)
        self._asked.keep(Reason.SHUTDOWN)

    def _report_bug(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        text = "".join(traceback.format_exception(error)) if error else context.get("message")
        self._log("error", "internal_error", traceback=text)


def _timers_on(loop: asyncio.AbstractEventLoop) -> Timers:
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


def _prepare_process() -> None:
    # The loop must not wait 5 ms for the GIL while another thread hashes or compiles.
    sys.setswitchinterval(0.0005)
    allocator.keep_freed_pages()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 8192:  # A worker takes four descriptors, and macOS begins at 256.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (8192 if hard < 0 else min(8192, hard), hard)
            )


def _tell(owner: socket.socket | None, error: GenswapError | None) -> None:
    if owner is not None:
        with contextlib.suppress(OSError):
            owner.sendall(msgspec.json.encode(error and errors.to_wire(error)) + b"\n")


def _new_id() -> str:
    return os.urandom(8).hex()


def main(options: str) -> int:
    """For `genswap.Supervisor`, which gets the error through its socket."""
    try:
        return serve(msgspec.json.decode(options, type=Options))
    except GenswapError:
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
