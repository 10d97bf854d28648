"""Keeps processes ready in each pool that is in use, so that a swap starts nothing.

A spare is forked from its pool's template. Where forking is unsafe or fails, it is a fresh
interpreter instead, and nothing else changes.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from functools import partial

import msgspec

from ...protocol import messages
from ...protocol.processes import births, families, signs
from ..model.events import Events
from ..model.launch import Launch
from ..model.seat import Seat
from ..system.descriptors import Descriptors
from ..system.state_folder import StateFolder
from .booting import boot_command, check_version, programs_beside
from .children import Children
from .output import Output
from .pool_choice import Pools
from .pools import Pool, Process
from .sandbox import starting
from .sandbox.channel import Channel

# Each pool has one spare. A pool that several plugins or replicas share has more, since one edit
# may change them all. This limits those further spares, for all pools together.
_MOST_MORE_SPARES = 11


class Spares:
    def __init__(
        self,
        children: Children,
        descriptors: Descriptors,
        state: StateFolder,
        events: Events,
        open_channel: Callable[[Process], Channel],
        on_exit: Callable[[Process, int], None],
        measuring: births.Measuring | None,
    ) -> None:
        self._children = children
        self._measuring = measuring
        self._descriptors = descriptors
        self._endpoint = state.workers_endpoint
        self._copies = f"{state.path}/generations"
        self._open_channel = open_channel
        self._events = events
        self._on_exit = on_exit
        self._began_ns = time.time_ns()
        self._tokens = map(str, children.tokens[1:])
        self.pools = Pools(children.forks)
        self.processes: dict[str, Process] = {}
        children.on_suspended = self._suspended

    def take(self, seat: Seat, load: messages.Load, refusals: int) -> Process:
        # A command's worker imports more of genswap than its spare has, so that must be unchanged.
        # If a run of uv holds its environment, the resolver has just checked this.
        if seat.spec.config.command and not seat.launch.held:
            check_version()
        pool = self.pools.choose(seat, load, refusals)
        self._catch_up(pool)
        pool.taken_at = time.monotonic()
        return pool.spares.pop(0) if pool.spares else self._make(pool)

    def hold_back(self, process: Process, finding: messages.TooEarly) -> None:
        """Leave an import to each worker of this process's pool."""
        pool, library = process.pool, finding.library
        if library not in pool.held_back:
            self._events.note("info", "loaded_cold", library=library, cause=finding.cause)
        if finding.lasts or library not in pool.held_back:
            pool.held_back[library] = finding
        if pool.unlearn(library):
            self._empty(pool)

    def refill(self, seats: list[Seat], now: float, linger: float) -> bool:
        """Give these seats' pools their spares, and close the rest. True if one still lingers."""
        used, more = self.pools.settle(seats), _MOST_MORE_SPARES
        for pool, count in used.most_common():
            pool.unused_since = None
            self._catch_up(pool)
            # A fresh interpreter shares no memory, so one of those must do.
            wanted = 1 + (min(count - 1, more) if pool.uses_template else 0)
            more -= wanted - 1
            self._drop_spares(pool, keep=wanted)
            with contextlib.suppress(OSError):  # The deploy that needs it will report this.
                while len(pool.spares) < (1 if self._descriptors.is_tight() else wanted):
                    pool.spares.append(spare := self._make(pool))
                    if pool.bytecode:
                        spare.unsent.append(messages.ReadAhead(pool.bytecode))
        for pool in [pool for pool in self.pools.open if pool not in used]:
            pool.unused_since = pool.unused_since or now
            if now - pool.unused_since >= linger:
                self.close(pool)
        return len(self.pools.open) > len(used)

    def discard(self, launch: Launch) -> None:
        for pool in [pool for pool in self.pools.open if pool.launch == launch]:
            self.close(pool)

    def close(self, pool: Pool) -> None:
        self.pools.remove(pool)
        self._empty(pool)

    def greeted(self, process: Process, pid: int) -> None:
        if process.pid is None:
            process.pid = pid
            if not self._children.adopt(pid, process.token, partial(self._exited, process)):
                self._exited(process, -9)
        if process.unwanted:
            self.kill(process)

    def disown(self, pid: int) -> None:
        """End a fork that came after we had stopped waiting for it."""
        if self._children.adopts and self._children.adopt(pid, "", lambda code: None):
            self._children.kill(pid)

    def kill(self, process: Process) -> None:
        process.unwanted = True
        if process.pid is not None:
            self._children.kill(process.pid)
        elif process.worker is not None:
            # Its fork has not said hello, and is given up. If that comes later, it is ended then.
            self._children.loop.call_soon(self._exited, process, -9)
            if time.monotonic() - process.ordered_at >= process.worker.start_timeout:
                self.close(process.pool)  # Its template is stuck, and would fail the next too.

    def forget(self, process: Process) -> None:
        """Let go of all that a process had, once it has exited."""
        self.processes.pop(process.token, None)
        process.close()
        self._descriptors.give_back_process(process)

    def _suspended(self, pid: int) -> None:
        """A template or a spare holds nothing of value, so one that has been stopped is ended."""
        for pool in self.pools.open:
            if pool.template is not None and pool.template[0] == pid:
                self._children.kill(pid)
            elif any(spare.pid == pid for spare in pool.spares):
                self._drop_spares(pool)
        # A fork's pid is not known before its hello. Its death then leads to `_never_forked`.
        process = self.processes.get(families.token_of(pid) or "")
        if process is not None and process.pid is None:
            os.kill(pid, signal.SIGKILL)

    def _catch_up(self, pool: Pool) -> None:
        """Have a template load what its pool has learned. The spares lack that, and so must go."""
        if pool.has_learned:
            pool.has_learned = False
            self._drop_spares(pool)
            try:
                with open(pool.ahead(), "rb") as ahead:
                    is_told = self._tell_template(pool, births.Learn(), [ahead.fileno()])
            except OSError:
                is_told = False
            if not is_told:
                self._empty(pool)

    def _empty(self, pool: Pool) -> None:
        self._drop_spares(pool)
        template, pool.template = pool.template, None
        if template is not None:
            self._children.kill(template[0])

    def _drop_spares(self, pool: Pool, keep: int = 0) -> None:
        while len(pool.spares) > keep:
            self.kill(pool.spares.pop())

    def _make(self, pool: Pool) -> Process:
        process = Process(next(self._tokens), pool, self._capture())
        try:
            self._descriptors.take_for_process(process)
            if pool.uses_template and pool.template is None:
                self._start_template(pool)
            if not (pool.template and self._fork(process)):
                self._start_fresh(process)
        except OSError:
            self.forget(process)
            raise
        self.processes[process.token] = process
        return process

    def _fork(self, process: Process) -> bool:
        with self._confined_fds(process) as confined:
            fds = [process.output.writer, process.black_box, *confined]
            if not self._tell_template(process.pool, births.Fork(process.token), fds):
                return False
        process.output.handed_over()
        process.output.on_end = lambda: self._never_forked(process)
        return True

    @contextlib.contextmanager
    def _confined_fds(self, process: Process) -> Iterator[tuple[int, ...]]:
        """Its `Birth.confined`. Each try gets new ones, since a lost fork may have the last."""
        if (confinement := process.pool.launch.confinement) is None:
            yield ()
            return
        if process.channel is not None:
            process.channel.close()
        process.channel = channel = self._open_channel(process)
        with starting.own_ruleset(confinement, self._copies) as ruleset:
            yield channel.theirs.fileno(), *ruleset
        channel.handed_over()

    def _never_forked(self, process: Process) -> None:
        """The pipe closed before any hello, so the template exited or the fork died."""
        if process.pid is not None:
            return
        try:
            if not process.unwanted:
                old, new = process.output, self._capture()
                new.on_line, new.on_record, process.output = old.on_line, old.on_record, new
                # It needs a new token, since the hello of a dead fork may still be on its way.
                del self.processes[process.token]
                process.token = next(self._tokens)
                self.processes[process.token] = process
                self._start_fresh(process)
                return
        except OSError as error:
            process.start_error = error
        self._exited(process, -9)

    def _start_fresh(self, process: Process) -> None:
        process.steps = process.pool.steps
        with self._confined_fds(process) as confined:
            process.pid = self._boot(
                process.pool,
                process.token,
                (process.black_box, *confined),
                process.output,
                partial(self._exited, process),
            )

    def _start_template(self, pool: Pool) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.setblocking(False)
        output = self._capture()

        def exited(code: int) -> None:
            ours.close()
            output.close()
            self._descriptors.give_back_process(ours)
            if pool.template is None or pool.template[1] is not ours:
                return  # We have ended it, and the pool may have another by now.
            pool.template = None
            if code in (signs.UNFORKABLE, signs.UNSHAREABLE):
                pool.uses_template, pool.survives_fork = False, code == signs.UNSHAREABLE
                self._events.note("info", "forking_unsafe", libraries=pool.libraries)

        with theirs:
            try:
                self._descriptors.take_for_process(ours)
                pool.template = (self._boot(pool, None, (theirs.fileno(),), output, exited), ours)
            except OSError:
                exited(0)
                raise

    def _tell_template(
        self, pool: Pool, request: births.Fork | births.Learn, fds: list[int]
    ) -> bool:
        if pool.template is None:
            return False
        try:
            socket.send_fds(pool.template[1], [messages.encode(request)], fds)
        except OSError:
            return False
        return True

    def _boot(
        self,
        pool: Pool,
        token: str | None,
        fds: tuple[int, ...],
        output: Output,
        on_exit: Callable[[int], None],
    ) -> int:
        """Start a fresh interpreter: a worker's process or, with no `token`, a template.

        `fds` are its `Birth.channel`, and then its `Birth.confined`.
        """
        launch, first_token = pool.launch, self._children.tokens[0]
        confinement = launch.confinement
        family = token or str(first_token)
        environment = launch.environment(os.environ, programs_beside(launch.python))
        # Other processes can read only the variables that a process was started with.
        environment[families.VARIABLE] = family
        with contextlib.ExitStack() as opened:
            opened.callback(os.close, ahead := pool.ahead())
            birth = births.Birth(
                os.getpid(),
                self._began_ns,
                time.time_ns(),
                self._endpoint,
                ahead,
                fds[0],
                family,
                token is None,
                self._measuring,
                fds[1:],
                confinement is not None and starting.narrows_at_load(confinement),
            )
            command = boot_command(
                launch.interpreter, msgspec.json.encode(birth).decode(), launch.loans
            )
            start = starting.Start(command, environment, (ahead, *fds))
            if confinement is not None:
                confined = starting.confined(start, confinement, self._copies, first_token)
                start = opened.enter_context(confined)
            return self._children.spawn(
                start.command,
                start.variables,
                output,
                on_exit,
                token or "",
                start.fds,
                launch.folder,
            )

    def _capture(self) -> Output:
        output = Output(self._children.loop, self._children.secrets)
        output.log_to(self._events)
        return output

    def _exited(self, process: Process, code: int) -> None:
        if process in process.pool.spares:
            process.pool.spares.remove(process)
        if not process.has_exited:
            process.has_exited = True
            self._on_exit(process, code)
