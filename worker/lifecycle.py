"""A worker's life from `Load` to its exit: import, setup, calls, cleanup.

The main thread runs the import and the plain setups and cleanups. A second thread receives, so a
stop gets through whatever the plugin is doing. With `threads = 1` the main thread runs everything
else too; otherwise plain handlers have a pool, and coroutines a thread of their own.
"""

from __future__ import annotations

import errno
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Protocol

from ..protocol import messages, shortages, values
from ..protocol.threads import can_start_threads
from . import stacks
from .activity import Activity, Home
from .ending import exit_work
from .failures import Failures, summary
from .lanes import Lane, Pool, start_thread
from .libraries import LazyImports, Libraries
from .loader import load_plugin
from .runner import Runner, examine
from .signatures.binding import Signature

if TYPE_CHECKING:
    from .mcp.plugin import CommandPlugin

Then = Callable[[BaseException | None], None]


class Channel(Protocol):
    def receive(self) -> list[messages.ToWorker]: ...

    def post(self, message: messages.Returned) -> None: ...

    def flush(self) -> None: ...

    def send(self, message: messages.FromWorker) -> None: ...

    def hear_echo(self) -> None: ...


def set_title(title: str) -> None:
    import setproctitle  # On macOS, a process that has imported this cannot fork safely.

    setproctitle.setproctitle(f"genswap: {title}")


class Worker:
    # These come with `Load`, which is always the first message.
    _load: messages.Load
    _home: Home
    _failures: Failures
    _lazy_imports: LazyImports

    def __init__(
        self, link: Channel, pool: Pool, black_box: mmap.mmap, libraries: Libraries
    ) -> None:
        self._link = link
        self._pool = pool
        self._black_box = black_box
        self._libraries = libraries
        self._environment = dict(os.environb)
        self._own_exit_work = exit_work()
        self._main = Lane()
        self._coroutines: Lane | None = None
        self._lock = threading.Lock()
        self._runner: Runner | None = None
        self._setups: list[Signature] = []
        self._cleanups: list[Signature] = []
        self._is_set_up = False
        self._command: CommandPlugin | None = None
        self._will_flush = False

    @property
    def folder(self) -> str:
        return self._load.folder

    def serve(self) -> None:
        """Run on the main thread until the worker should exit."""
        self._main.serve()

    def listen(self) -> None:
        """Run on the receiving thread."""
        taken = 0
        while batch := self._link.receive():
            for message in batch:
                runner = self._runner
                if type(message) is messages.Run and runner:
                    taken += 1
                    messages.RUNS_TAKEN.pack_into(self._black_box, 0, taken)
                    runner.start(message)
                else:
                    self._obey(message, runner)

    def _reply(self, reply: messages.Returned | messages.Raised) -> None:
        """While more handlers are about to start, a result waits for theirs."""
        if type(reply) is not messages.Returned:
            self._link.send(reply)
            return
        self._link.post(reply)
        if not self._pool.has_backlog():
            self._link.flush()
        elif not self._will_flush:
            self._will_flush = True
            self._pool.submit_or_run(self._flush)

    def _flush(self) -> None:
        self._will_flush = False
        self._link.flush()

    def _obey(self, message: messages.ToWorker, runner: Runner | None) -> None:
        match message:
            case messages.Load():
                self._load = load = message
                self._home = Home(
                    load.plugin, values.unpack(load.config), load.data_dir, self._link.send
                )
                self._failures = Failures(load.plugin, load.folder, load.source)
                self._coroutines = self._main if load.threads == 1 else None
                self._main.submit(self._import)
            case messages.SetUp():
                self._main.submit(lambda: self._set_up(message))
            case messages.Admit() if runner:
                runner.admit(message)
            case messages.Halt() if runner and (activity := runner.running.get(message.attempt)):
                activity.halt(message.reason.value)
            case messages.Answer() if runner and (activity := runner.running.get(message.attempt)):
                activity.answer(message)
            case messages.Hurry() if runner:
                deadline = time.monotonic() + message.seconds
                for activity in list(runner.running.values()):
                    activity.deadline = min(activity.deadline or deadline, deadline)
            case messages.Echo():
                self._link.hear_echo()
            case messages.Trace():
                tasks = self._coroutines.tasks() if self._coroutines else []
                text = stacks.describe(self._load.folder, tasks)
                self._link.send(messages.Stacks(self._failures.relocate(text)))
            case messages.Stop():
                deadline = time.monotonic() + message.budget
                self._pool.submit_or_run(lambda: self._stop(message, deadline))

    def _import(self) -> None:
        load = self._load
        if load.check_libraries and self._libraries.files.have_changed():
            self._link.send(messages.Outdated())
            return
        set_title(f"worker {load.plugin} {load.generation}" if load.generation else "spare")
        try:
            self._libraries.preload(load.imports)
            self._lazy_imports = LazyImports(load.folder)
            if load.command is not None:
                from .mcp.plugin import CommandPlugin  # Other plugins' workers never need it.

                self._command = CommandPlugin(load, self._libraries, self._link.send)
            plugin = self._command.plugin if self._command else load_plugin(load)
            handlers, signatures = examine(plugin)
            self._setups = [Signature(function) for function in plugin._setups]
            self._cleanups = [Signature(function) for function in plugin._cleanups]
        except BaseException as error:
            self._report_failed_start("import", error)
            return
        submit = self._main.submit if load.threads == 1 else self._pool.submit
        self._runner = Runner(
            self._home, load.revision, signatures, self._failures, submit, self._spawn, self._reply
        )
        messages.RUNS_TAKEN.pack_into(self._black_box, 0, 0)
        self._link.send(messages.Loaded(handlers))

    def _set_up(self, order: messages.SetUp) -> None:
        if self._runner is None:
            return
        activity = Activity(self._home, self._load.generation, order.settings, order.timeout)
        remaining = iter(self._setups)

        def step(error: BaseException | None) -> None:
            if error is not None:
                self._report_failed_start("setup", error)
            elif (setup := next(remaining, None)) is not None:
                self._run(setup, activity, step)
            else:
                self._is_set_up = True
                lazy = self._lazy_imports.finish(self._load.imports, self._environment)
                if self._command is not None and self._runner is not None:
                    # A server's tools are known only now that it is running.
                    self._link.send(messages.Loaded(self._runner.offer(self._command.plugin)))
                    lazy = self._command.imports
                has_cleanups = bool(self._cleanups) or exit_work() > self._own_exit_work
                self._link.send(messages.Ready(lazy, has_cleanups))

        step(None)

    def _stop(self, order: messages.Stop, deadline: float) -> None:
        if self._runner is not None:
            self._runner.settle(order.budget / 10)
        if self._coroutines not in (None, self._main) and any(
            each.coroutine for each in self._cleanups
        ):
            self._replace_blocked_loop(order.budget / 10)
        activity = Activity(
            self._home, order.generation, order.settings, deadline - time.monotonic()
        )
        activity.reason = order.reason.value
        remaining = reversed(self._cleanups if self._is_set_up else [])

        def step(done: Signature | None = None, error: BaseException | None = None) -> None:
            if done is not None and error is not None:
                fields = {
                    "cleanup": done.name,
                    "error": self._failures.relocate(summary(error)),
                    "traceback": self._failures.traceback(error),
                }
                self._link.send(messages.Log("error", "cleanup_failed", fields))
            if (cleanup := next(remaining, None)) is not None:
                self._run(cleanup, activity, lambda error: step(cleanup, error))
            else:
                self._link.send(messages.Cleaned())
                self._main.submit(None)

        step()

    def _replace_blocked_loop(self, patience: float) -> None:
        turned = threading.Event()

        async def probe() -> None:
            turned.set()

        self._spawn(probe())
        if not turned.wait(patience):
            self._coroutines = None

    def _run(self, signature: Signature, activity: Activity, then: Then) -> None:
        """Run a setup or a cleanup on its lane, and tell `then` what it raised."""

        def plain() -> None:
            try:
                signature.function(**signature.bind(activity, None))
            except BaseException as error:
                then(error)
            else:
                then(None)

        async def coroutine() -> None:
            try:
                await signature.function(**signature.bind(activity, None))
            except BaseException as error:
                then(error)
            else:
                then(None)

        if not signature.coroutine:
            self._main.submit(plain)
            return
        try:
            self._spawn(coroutine())
        except RuntimeError as error:
            then(error)

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Raises `RuntimeError` if the thread for coroutines cannot be started."""
        with self._lock:
            if self._coroutines is None:
                lane = Lane()
                try:
                    start_thread(lane.serve, "coroutines")
                except RuntimeError:
                    coroutine.close()
                    raise
                self._coroutines = lane
        self._coroutines.spawn(coroutine)

    def _report_failed_start(self, phase: str, error: BaseException) -> None:
        failures = self._failures
        message = failures.relocate(summary(error)).removesuffix(".") + failures.place(error)
        remedy, shortage = _remedy(error), shortages.shortage_in(summary(error))
        # A held lock gives the same error as a fork that is refused, so only a try can tell.
        is_unclear = shortage is shortages.PROCESSES and "new thread" not in message
        if is_unclear and can_start_threads():
            shortage = None
        if shortage is not None and shortage is not shortages.PROCESSES:
            remedy = shortage.remedy  # The plugin may have used it all up itself.
        elif shortage is not None:
            phase, message, remedy = "start", f"{shortage.cause} ({message})", shortage.remedy
        self._link.send(messages.StartFailed(phase, message, failures.traceback(error), remedy))


def _remedy(error: BaseException) -> str | None:
    held = isinstance(error, OSError) and error.errno in (errno.EADDRINUSE, errno.EAGAIN)
    if held or "database is locked" in summary(error):
        return (
            "If the old worker holds that port or lock, set `exclusive = true` in the plugin's "
            "table in genswap.toml, so that it lets go first."
        )
    if isinstance(error, ModuleNotFoundError) and error.name:
        return (
            f"Install the package that provides {error.name!r} for {sys.executable}, or list it "
            "under `requires` in the plugin's table in genswap.toml."
        )
    return None
