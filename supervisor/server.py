"""The supervisor process, from its start to its exit: its signals, its owner and its host."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import math
import os
import signal
import socket
import sys
import time
import traceback
from typing import Any

import msgspec
import zmq

from ..protocol import errors
from ..protocol.errors import GenswapError
from ..protocol.outcomes import Reason
from ..protocol.system import allocator, shortages
from ..protocol.system.threads import can_start_threads
from .assembly import Assembly
from .model.events import Events, Report
from .model.orders import Order
from .options import Options
from .processes.host import Host
from .system import descriptors
from .system.log import Log
from .system.state_folder import storage_error
from .tasks.promises import Promise, first
from .tasks.scopes import Scope

# How long we wait for the warden's last sweep, which a busy machine can make slow. It may use what
# is left of the budget, and part of the half second that follows.
_SHORTEST_SWEEP, _LONGEST_SWEEP, _OVERTIME = 0.1, 2.0, 0.35
_FEWEST_DESCRIPTORS, _FEWEST_THREADS = 64, 14


def serve(options: Options) -> int:
    """Run until stopped, and return the exit code. Raises if nothing could be served."""
    owner = None if options.owner_fd is None else socket.socket(fileno=options.owner_fd)
    try:
        _prepare_process()
        loop = asyncio.new_event_loop()
        with contextlib.closing(Log(loop)) as log:
            try:
                server = _Server(options, loop, log, owner)
            except (OSError, zmq.ZMQError) as error:
                raise storage_error(error) from None
            return server.run()
    except GenswapError as error:
        _tell(owner, error)
        raise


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
        self._asked: Promise[Reason] = Promise()  # Somebody has asked for a stop.
        self._released: Promise[None] = Promise()  # The state folder is free again.
        self._signals = 0
        self._scope = Scope("supervisor", self._task_failed)
        self._events = Events(time.time)
        self._events.subscribe(Report, log.write)
        loop.set_exception_handler(self._callback_failed)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_signal)
        loop.add_signal_handler(signal.SIGHUP, self._on_hangup)
        self._parts = Assembly(options, loop, self._scope, self._events, log, self._stop)
        self._core = self._parts.core
        self._parts.state_lost.then(lambda _: self._asked.keep(Reason.SHUTDOWN))
        if owner is not None:
            owner.set_inheritable(False)
            loop.add_reader(owner, self._on_owner_gone, owner)

    def run(self) -> int:
        result = self._scope.run(self._live())
        result.then(lambda _: self._loop.call_soon(self._loop.stop))
        self._loop.run_forever()
        # Each request that is still waiting is answered, while there is a socket to do it with.
        self._scope.cancel(
            errors.SupervisorUnavailableError(
                "The supervisor stopped before it had answered.",
                "Start it again, and see whether the request had its effect.",
                {"sent": True},
            )
        )
        self._parts.close()
        gc.freeze()  # Or the interpreter's exit would take each queued job apart, for seconds.
        if result.error is not None:
            raise result.error
        return result.value

    async def _live(self) -> int:
        try:
            self._parts.attach_adapters(self._asked)
            await self._start()
            await self._asked
        finally:
            self._asked.keep(Reason.SHUTDOWN)
            await self._wind_down(self._asked.value)
        if self._parts.state_lost.error is not None:
            raise self._parts.state_lost.error
        return self._host.exit_code() if self._host else 0

    async def _start(self) -> None:
        core, options, endpoint = self._core, self._options, self._parts.state.endpoint
        self._events.note("info", "starting", pid=os.getpid(), endpoint=endpoint)
        core.start(options.bundle, options.builtins, exactly=self._owner is not None)
        await first(core.started, self._asked)
        if self._asked.done:
            return
        await core.started
        gc.collect()
        gc.freeze()  # This keeps later collections short, and each of them pauses every call.
        _tell(self._owner, core.started.value)
        if options.host:
            generation = core.routing.live_id or ""
            self._host = Host(options.host, self._parts.children, endpoint, generation)
            self._host.exited.then(lambda _: self._asked.keep(Reason.SHUTDOWN))

    async def _wind_down(self, reason: Reason) -> None:
        parts, stop, host, timers = self._parts, self._core.stop, self._host, self._parts.timers
        began = timers.now()

        def left(least: float = 0, most: float = math.inf, overtime: float = 0) -> float:
            """What remains of the drain budget, within these bounds."""
            return min(max(began + stop.budget + overtime - timers.now(), least), most)

        if host is not None and not host.exited.done:
            # It may need its plugins to shut down, so they serve on through the first quarter.
            host.signal(signal.SIGTERM)
            await timers.within(stop.budget / 4, first(host.exited, stop.done))
        stop.begin(reason, spent=timers.now() - began)
        await first(stop.done)
        if host is not None:
            await timers.within(left() if self._signals < 2 else 0, host.exited)
            host.signal(signal.SIGKILL)
        await timers.within(left(most=1), parts.environments.close())
        sweep = left(least=_SHORTEST_SWEEP, most=_LONGEST_SWEEP, overtime=_OVERTIME)
        await timers.within(sweep, parts.children.close())
        await timers.within(left(least=0.05, most=1), first(parts.housekeeping.finish()))
        # The journal works in order, so an empty read is answered after the last write.
        await timers.within(0.1, parts.journal.read(lambda db: None))
        self._events.note("info", "stopped", reason=reason.value)
        parts.journal.close()
        self._log.flush_file()
        parts.state.release()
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
            self._core.deployer.deploy_unattended(Order(self._options.bundle))

    def _on_owner_gone(self, owner: socket.socket) -> None:
        self._loop.remove_reader(owner)
        with contextlib.suppress(OSError):
            if owner.recv(16) == b"restart":
                self._asked.keep(Reason.RESTART)
        self._asked.keep(Reason.SHUTDOWN)

    def _task_failed(self, scope: str, error: Exception) -> None:
        if isinstance(error, GenswapError):
            fields = {"code": error.code, "error": error.message, "remedy": error.remedy}
            self._events.note("error", "task_failed", scope=scope, **fields)
        else:
            text = "".join(traceback.format_exception(error))
            self._events.note("error", "internal_error", scope=scope, traceback=text)

    def _callback_failed(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        text = "".join(traceback.format_exception(error)) if error else context.get("message")
        self._events.note("error", "internal_error", traceback=text)


def _prepare_process() -> None:
    # The loop must not wait 5 ms for the GIL while another thread hashes or compiles.
    sys.setswitchinterval(0.0005)
    allocator.keep_freed_pages()
    # ZeroMQ aborts if it cannot have its descriptors or its threads, so we look for them first.
    if descriptors.raise_limit() < _FEWEST_DESCRIPTORS:
        raise _cannot_start(shortages.DESCRIPTORS)
    if not can_start_threads(_FEWEST_THREADS):
        raise _cannot_start(shortages.PROCESSES)


def _cannot_start(shortage: shortages.Shortage) -> GenswapError:
    return errors.OverloadedError(
        f"The supervisor cannot start: {shortage.cause}.", shortage.remedy
    )


def _tell(owner: socket.socket | None, error: GenswapError | None) -> None:
    if owner is not None:
        with contextlib.suppress(OSError):
            owner.sendall(msgspec.json.encode(error and errors.to_wire(error)) + b"\n")


def main(options: str) -> int:
    """For `genswap.Supervisor`, which gets the error through its socket."""
    try:
        return serve(msgspec.json.decode(options, type=Options))
    except GenswapError:
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
