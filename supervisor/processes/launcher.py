"""Gives each worker a process, and carries messages between the two."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from functools import partial

import zmq
from msgspec.structs import replace

from ...protocol import messages, places, values
from ...protocol.bundle.reader import PluginSpec
from ...protocol.processes import births, signs
from ...protocol.sandbox.records import Breach
from ...protocol.system.files import Marks
from ..core.core import Core
from ..model.events import Events, LibrariesChanged
from ..model.launch import Launch
from ..model.seat import Seat, Worker
from ..model.states import SeatState
from ..system.bursts import Bursts
from ..system.descriptors import Descriptors
from ..system.router_socket import Peer, RouterSocket
from ..system.state_folder import StateFolder
from ..tasks.promises import Promise
from ..tasks.timers import Timers
from . import failures
from .children import Children
from .environments import Environments
from .pools import Process
from .sandbox.channel import Channel
from .spares import Spares

_LAST_REPLIES = 0.25  # If a fork of a dead worker holds its socket open, we stop waiting.
_TRACE_PATIENCE = 0.05


class Launcher:
    core: Core  # This is set afterwards, since making the core takes a launcher.

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        state: StateFolder,
        children: Children,
        descriptors: Descriptors,
        environments: Environments,
        bursts: Bursts,
        timers: Timers,
        events: Events,
        debug: bool,
        measuring: births.Measuring | None,
    ) -> None:
        self._timers = timers
        self._events = events
        self._environments = environments
        self._bursts = bursts
        self._secrets = children.secrets
        self._deploy_began = 0.0
        self._debug_folder = state.sockets if debug else None
        self._due: dict[Process, None] = {}
        self._data = state.folder("data")
        self._bytecode = state.folder("bytecode")
        self._processes: dict[Worker, Process] = {}
        self._traces: dict[Worker, list[Promise[str]]] = {}
        self._farewells: dict[bytes, Promise[None]] = {}
        self.spares = Spares(
            children, descriptors, state, events, self._open_channel, self._exited, measuring
        )
        self.on_change: Callable[[], None] = lambda: None
        socket = context.socket(zmq.ROUTER)
        socket.sndhwm = 0  # The workers' slots bound what we send.
        # This must exceed what can be in flight, or a dead worker's last replies are lost.
        socket.rcvhwm = 20_000
        socket.backlog = 1024
        self._router = RouterSocket(
            socket, state.workers_endpoint, bursts, self._receive, self._gone
        )

    def launch(self, worker: Worker) -> None:
        seat, now = worker.seat, time.monotonic()
        spec, bundle = seat.spec, seat.copy.bundle
        load = messages.Load(
            plugin=seat.name,
            revision=spec.revision,
            generation=worker.generation,
            folder=seat.copy.folder,
            source=bundle.root,
            entry=spec.entry,
            code=spec.code,
            plugins=bundle.reserved,
            helpers=bundle.helpers,
            imports=spec.imports,
            command=list(seat.launch.forked_command) or spec.config.command,
            config=values.pack(spec.config.config),
            threads=spec.config.threads,
            data_dir=f"{self._data}/{seat.name}",
            bytecode_dir=self._bytecode,
            check_since=self._deploy_began if seat.state is SeatState.STARTING else now,
            launched_at=now,
            has_uses=spec.config.uses is not None,
            working_directory=seat.launch.folder,
            replica=worker.replica.index,
            replicas=len(seat.replicas),
            debug_folder=self._debug_folder,
        )
        if (confinement := seat.launch.confinement) is not None:
            # A debugger would have to listen.
            load.bytecode_dir, load.debug_folder = confinement.bytecode, None
            load.sandbox = spec.sandbox_place
        self._give_process(worker, load, [])

    def expect_deploy(self, seats: list[Seat]) -> None:
        """While the bundle is read, the likeliest spare can look at its libraries' files."""
        self._deploy_began = time.monotonic()
        pools = [pool for pool in self.spares.pools.settle(seats) if pool.steps and pool.spares]
        if pools:
            spare = max(pools, key=lambda pool: pool.taken_at).spares[0]
            spare.unsent.append(messages.Check())
            self._flush_soon(spare)
            self._flush()

    def discard_spares(self, launch: Launch) -> None:
        self.spares.discard(launch)

    def send(self, worker: Worker, message: messages.ToWorker) -> None:
        process = self._processes.get(worker)
        if process is None:
            return
        process.unsent.append(message)
        self._flush_soon(process)
        if type(message) is messages.SetUp:
            process.set_up = message
            self._flush()  # A swap waits for this, and other threads are about to want the GIL.

    def kill(self, worker: Worker) -> None:
        if (process := self._processes.get(worker)) is not None:
            self.spares.kill(process)

    def trace(self, worker: Worker) -> Promise[str]:
        promise: Promise[str] = Promise()
        process = self._processes.get(worker)
        if process is None or not process.has_greeted:
            promise.keep("")
            return promise
        self._traces.setdefault(worker, []).append(promise)
        self.send(worker, messages.Trace())
        # A worker that holds the GIL cannot answer, but faulthandler needs none.
        self._timers.after(_TRACE_PATIENCE, self._trace_by_signal, worker, process, promise)
        return promise

    def loaded_by(self, worker: Worker) -> Marks:
        return self._processes[worker].libraries if worker in self._processes else {}

    def close(self) -> None:
        self._due.clear()
        self._router.close()

    def _give_process(self, worker: Worker, load: messages.Load, refusals: list[str]) -> None:
        seat = worker.seat
        try:
            process = self.spares.take(seat, load, len(refusals))
        except OSError as error:
            self._timers.after(
                0, self._never_started, worker, failures.not_started(seat.spec, error)
            )
            return
        process.worker, worker.pid = worker, process.pid
        process.load, process.refusals = load, refusals
        self._processes[worker] = process
        process.output.log_to(self._events, **worker.origin())
        may_fork = process.pool.survives_fork and bool(seat.launch.forked_command)
        self.send(worker, replace(load, may_fork=may_fork))

    def _flush_soon(self, process: Process) -> None:
        self._due[process] = None
        self._bursts.after(self._flush)

    def _flush(self) -> None:
        due, self._due = self._due, {}
        for process in due:
            if process.has_greeted and process.unsent:
                batch, process.unsent = process.unsent, []
                if process.peer is not None:
                    for frames in messages.to_frames(batch):
                        self._router.send(process.peer, frames)
                elif process.channel is not None:
                    process.channel.send(batch)
        self._router.flush()

    def _trace_by_signal(self, worker: Worker, process: Process, promise: Promise[str]) -> None:
        def read(is_last_chance: bool) -> None:
            if promise.done:
                return
            if is_last_chance or process.read_black_box()[1]:
                self._traced(worker, process)
            else:
                self._timers.after(_TRACE_PATIENCE, read, True)

        if not promise.done and not process.has_exited and process.pid is not None:
            with contextlib.suppress(OSError):
                os.kill(process.pid, signal.SIGUSR2)
            self._timers.after(_TRACE_PATIENCE, read, False)

    def _traced(self, worker: Worker, process: Process, answer: str = "") -> None:
        """The signal may wake a blocked call, and then only its dump shows where that stood."""
        text = _relocated(worker, process.read_black_box()[1]) + answer
        for promise in self._traces.pop(worker, ()):
            promise.keep(text)

    def _receive(self, peer: Peer, frames: list[values.Packed]) -> None:
        # This goes first, so that the workers have their next calls while clients are answered.
        self._bursts.after(self._flush)
        for message in messages.from_worker(frames):
            if peer.data is not None:
                self._handle(peer.data, message)
            elif isinstance(message, messages.Hello):
                self._meet(peer, message.pid)

    def _open_channel(self, process: Process) -> Channel:
        def receive(message: messages.FromWorker) -> None:
            if type(message) is messages.Hello:
                self._greet(process, message.pid)
            # A wrapped server's notifications go to its agent, and no other plugin has that right.
            elif type(message) is not messages.McpNotification or _is_wrapped(process.worker):
                self._handle(process, message)

        return Channel(self._bursts, self._flush, receive, partial(self._expel, process))

    def _expel(self, process: Process, breach: Breach) -> None:
        """Its calls fail as after any crash. If it was still starting, so does its deploy."""
        worker, was_wanted = process.worker, not process.unwanted
        self.spares.kill(process)
        if was_wanted:
            origin = worker.origin() if worker else {}
            self._events.note("error", "sandbox_breach", **origin, cause=str(breach))
        if was_wanted and worker is not None:
            cause = f"its worker was ended, since {breach}"
            self.core.workers.start_failed(worker, messages.StartFailed("sandbox", cause, ""))

    def _handle(self, process: Process, message: messages.FromWorker) -> None:
        if type(message) is messages.LibrariesLoaded:
            process.libraries |= message.marks
            self._environments.note_loaded(process.pool.launch, message.marks)
        elif type(message) is messages.TooEarly:
            self.spares.hold_back(process, message)
            self.on_change()
        elif (worker := process.worker) is None:
            pass
        elif type(message) is messages.Returned:
            self.core.calls.dispatcher.finished(worker, message)
        elif type(message) is messages.Yielded:
            self.core.calls.streams.yielded(worker, message)
        elif isinstance(message, messages.Stacks):
            self._traced(worker, process, message.text)
        elif isinstance(message, messages.Echo):
            self.send(worker, message)
        elif isinstance(message, messages.Outdated):
            self._start_over(worker, process, message)
        else:
            if isinstance(message, messages.Ready):
                self.spares.pools.note(worker.seat, process, message)
                self.on_change()
            elif isinstance(message, messages.Loaded) and (slow := message.slow_import):
                slow.cause = slow.cause or self.spares.pools.why_not_ready(worker.seat, process)
            elif isinstance(message, messages.StartFailed):
                self._environments.doubt(worker.seat)
            if self._secrets:
                self._secrets.hide_in(message)
            self.core.receive(worker, message)

    def _meet(self, peer: Peer, pid: int) -> None:
        token = peer.route.removesuffix(messages.OUTBOUND).decode()
        process = peer.data = self.spares.processes.get(token)
        if peer.route.endswith(messages.OUTBOUND):
            self._router.send(peer, [b""])  # From this, the worker learns its descriptor.
            return
        if process is None:
            self.spares.disown(pid)
            return
        process.peer = peer
        self._greet(process, pid)

    def _greet(self, process: Process, pid: int) -> None:
        process.has_greeted = True
        self.spares.greeted(process, pid)
        if process.worker is not None:
            process.worker.pid = process.pid
        self._flush_soon(process)

    def _start_over(self, worker: Worker, process: Process, refusal: messages.Outdated) -> None:
        """The spare's libraries are not as a cold start would have them, so find another."""
        if refusal.has_changed_file:
            self._events.publish(LibrariesChanged(worker.seat.name, refusal.cause))
        if process.unwanted or (load := process.load) is None:
            return
        self._traced(worker, process)  # Nobody may be left waiting for this process's stacks.
        process.worker = None
        del self._processes[worker]
        self.spares.kill(process)
        if refusal.has_changed_file:
            self.spares.close(process.pool)
            # A command's very interpreter may have been replaced, for its other pools too.
            if load.command:
                self.spares.discard(process.pool.launch)
            # An import may itself change a file that it reads, so one change is all that we heed.
            load = replace(load, check_since=None)
        self._give_process(worker, load, [*process.refusals, refusal.cause])
        if process.set_up is not None:
            self.send(worker, process.set_up)

    def _gone(self, peer: Peer) -> None:
        if (farewell := self._farewells.get(peer.route)) is not None:
            farewell.keep(None)

    def _exited(self, process: Process, code: int) -> None:
        if process.worker is not None:
            self.core.reconciler.worker_dying(process.worker)
        (process.channel or self._router).drain()
        route = process.token.encode() + messages.OUTBOUND
        if process.worker is None or route not in self._router.peers:
            self._bury(process, code)
        else:
            # What it sent before it died counts, and has all arrived once its socket has closed.
            farewell: Promise[None] = Promise()
            self._farewells[route] = farewell
            self._timers.within(_LAST_REPLIES, farewell).then(lambda _: self._bury(process, code))

    def _bury(self, process: Process, code: int) -> None:
        self._farewells.pop(process.token.encode() + messages.OUTBOUND, None)
        runs_taken, stacks = process.read_black_box()
        worker, process.worker = process.worker, None
        if worker is not None:
            del self._processes[worker]
            self._traced(worker, process)
            for id in worker.breakpoints:
                with contextlib.suppress(OSError):
                    os.unlink(f"{self._debug_folder}/{places.DEBUGGER_PREFIX}{id}")
        self.spares.forget(process)
        if worker is not None:
            last_words = _relocated(worker, f"{process.output.last_words()}\n{stacks}".strip())
            if failure := _why_never_started(process, worker.seat.spec, code, last_words):
                self._never_started(worker, failure)
            else:
                self.core.reconciler.worker_exited(worker, code, runs_taken, last_words)
        # A spare that died before its hello is not replaced now, since the next might do the same.
        if worker is not None or process.has_greeted:
            self.on_change()

    def _never_started(self, worker: Worker, failure: messages.StartFailed) -> None:
        self.core.workers.start_failed(worker, failure)
        self.core.reconciler.worker_exited(worker, signs.UNUSABLE, -1, "")


def _why_never_started(
    process: Process, spec: PluginSpec, code: int, last_words: str
) -> messages.StartFailed | None:
    if process.start_error is not None:
        return failures.not_started(spec, process.start_error)
    return None if process.has_greeted else failures.exited_before_hello(spec, code, last_words)


def _is_wrapped(worker: Worker | None) -> bool:
    """Any bundle can say that it is, so under an overlay's sandbox that does not count."""
    return worker is not None and worker.seat.is_wrapped and not worker.seat.spec.sandbox_from


def _relocated(worker: Worker, text: str) -> str:
    return text.replace(worker.seat.copy.folder, worker.seat.copy.bundle.root)
