"""A worker's life from `Load` to its exit: import, setup, calls, cleanup.

The main thread runs the import and the plain setups and cleanups. Another thread is always free to
receive, so a stop gets through whatever the plugin is doing. With `threads = 1` the main thread
runs everything else too; otherwise plain handlers have a pool, and the event loop its own thread.
"""

from __future__ import annotations

import contextlib
import contextvars
import mmap
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Protocol

from ..protocol import messages, values
from ..protocol.outcomes import CleanupReason
from ..protocol.processes import signs
from . import stacks
from .activity import Activity, Home
from .ending import exit_work
from .failures import Failures, summary
from .importer import Importer
from .libraries import bytecode
from .lifetime import Lifetime
from .runner import Runner, examine
from .signatures.binding import Signature
from .signatures.setups import AfterYield, setups_and_cleanups
from .threads.event_loop import EventLoop
from .threads.lanes import Lane, Pool

# The plugin's tasks get this share of what is left of the budget. Exit handlers need the rest.
_FOR_TASKS = 0.8
# After a setup has failed, those before it get this many seconds to undo what they have done.
_FOR_UNDOING = 2.0


class Channel(Protocol):
    """The sending side of a link, or of the rehearsal that stands in for one."""

    def post(self, message: messages.Returned | messages.Yielded | messages.Loaded) -> None: ...

    def flush(self) -> None: ...

    def send(self, message: messages.FromWorker) -> None: ...

    def hear_echo(self) -> None: ...


def set_title(title: str) -> None:
    import setproctitle  # On macOS, a process that has imported this cannot fork safely.

    setproctitle.setproctitle(f"genswap: {title}")


class Worker:
    # These come with `Load`, which is always the first message.
    load: messages.Load
    _home: Home
    starting: Activity  # What a breakpoint outside any call belongs to. It ends with the setups.
    _failures: Failures
    _event_loop: EventLoop
    # This comes with the import.
    _lifetime: Lifetime

    def __init__(self, link: Channel, pool: Pool, black_box: mmap.mmap, importer: Importer) -> None:
        self._link = link
        self._pool = pool
        self._black_box = black_box
        self._importer = importer
        self._own_exit_work = exit_work()
        self._main = Lane()
        self._runner: Runner | None = None
        self._setups: list[Signature] = []
        self._cleanups: list[Signature] = []
        self._is_told_to_set_up = False
        self._is_set_up = False
        self._is_stopping = False
        self._will_flush = False
        self._runs_taken = 0

    def serve(self) -> None:
        """Run on the main thread until the worker should exit."""
        self._main.serve()

    def hear(self, batch: list[messages.ToWorker]) -> None:
        """Batches must come in order, and never two at once."""
        for message in batch:
            runner = self._runner
            if type(message) is messages.Run and runner:
                self._runs_taken += 1
                signs.RUNS_TAKEN.pack_into(self._black_box, 0, self._runs_taken)
                runner.start(message)
            else:
                self._obey(message, runner)

    def _reply(self, reply: messages.Ending | messages.Yielded) -> None:
        """If more handlers are about to start, a result is held back to travel with theirs."""
        if type(reply) is not messages.Returned and type(reply) is not messages.Yielded:
            self._link.send(reply)
        elif self._pool.has_backlog():
            self._send_soon(reply)
        else:
            self._link.post(reply)
            self._link.flush()

    def _send_soon(self, result: messages.Returned | messages.Yielded) -> None:
        self._link.post(result)
        if not self._will_flush:
            self._will_flush = True
            self._pool.submit_or_run(self._flush)

    def _flush(self) -> None:
        self._will_flush = False
        self._link.flush()

    def _obey(self, message: messages.ToWorker, runner: Runner | None) -> None:
        match message:
            case messages.ReadAhead():
                self._main.submit(lambda: bytecode.read_ahead(message.bytecode))
            case messages.Check():
                self._main.submit(self._importer.get_ready)
            case messages.Load():
                self._begin(message)
            case messages.SetUp():
                self._is_told_to_set_up = True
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
                text = stacks.describe(self.load.folder, self._event_loop.tasks())
                self._link.send(messages.Stacks(self._failures.relocate(text)))
            case messages.Stop():
                deadline = time.monotonic() + message.budget
                self._pool.submit_or_run(lambda: self._stop(message, deadline))

    def _begin(self, load: messages.Load) -> None:
        self.load = load
        self._home = Home(
            plugin=load.plugin,
            config=values.unpack(load.config),
            data_dir=load.data_dir,
            send=self._link.send,
            replica=load.replica,
            is_debugged=bool(load.debug_folder),
        )
        self.starting = Activity(self._home, load.generation, values.EMPTY_MAP, None)
        self._failures = Failures(load)
        self._event_loop = EventLoop(self._main, has_own_thread=load.threads > 1)
        self._main.submit(self._import)

    def _import(self) -> None:
        load = self.load
        self._importer.check(load)
        if load.generation:  # A rehearsal has none.
            set_title(f"worker {load.plugin} {load.generation}")
        try:
            plugin = self._importer.load_plugin(load)
            handlers, signatures = examine(plugin)
            self._setups, self._cleanups = setups_and_cleanups(plugin._lifetime)
        except BaseException as error:
            self._link.send(self._failures.of_start("import", error))
            return
        self._lifetime = Lifetime(self._main, self._event_loop, self._report_failed_task)
        self._runner = Runner(
            self._home,
            load.revision,
            signatures,
            self._failures,
            submit=self._main.submit if load.threads == 1 else self._pool.submit,
            spawn=self._event_loop.spawn,
            reply=self._reply,
            send_soon=self._send_soon,
            has_one_thread=load.threads == 1,
        )
        signs.RUNS_TAKEN.pack_into(self._black_box, 0, 0)
        self._link.post(messages.Loaded(handlers, self._importer.slow_import))
        if self._setups or not self._is_told_to_set_up:  # Otherwise it travels with `Ready`.
            self._link.flush()

    def _set_up(self, order: messages.SetUp) -> None:
        if (runner := self._runner) is None:
            return
        activity = Activity(self._home, self.load.generation, order.settings, order.timeout)
        remaining = iter(self._setups)

        def step(error: BaseException | None) -> None:
            if error is not None:
                self._fail_setup(self._failures.of_start("setup", error), order)
            elif (setup := next(remaining, None)) is not None:
                self._lifetime.run(setup, activity, step)
            else:
                self._become_ready(runner)

        step(None)

    def _fail_setup(self, failure: messages.StartFailed, order: messages.SetUp) -> None:
        """Let generators leave their `with` blocks first: the report gets this process killed."""
        owed: list[Signature] = [
            it for it in self._cleanups if isinstance(it, AfterYield) and it.is_owed
        ]
        activity = Activity(self._home, self.load.generation, order.settings, _FOR_UNDOING)
        activity.reason = CleanupReason.REJECTED.value
        undone: SimpleQueue[None] = SimpleQueue()

        def report() -> None:
            with contextlib.suppress(Empty):
                undone.get(timeout=_FOR_UNDOING)
            self._link.send(failure)

        self._clean_up(owed, activity, lambda: undone.put(None))
        self._pool.submit_or_run(report)

    def _become_ready(self, runner: Runner) -> None:
        self._is_set_up = True
        self.starting.end()
        runner.context = self._lifetime.context
        if not any(each.coroutine for each in self._cleanups):
            self._lifetime.end_task()
        if (command := self._importer.command) is not None:
            # A server's tools are known only now that it is running.
            self._link.send(messages.Loaded(runner.offer(command.plugin)))
        has_cleanups = bool(self._cleanups) or exit_work() > self._own_exit_work
        self._link.send(self._importer.ready(has_cleanups))
        if runner.has_coroutines():
            self._event_loop.resume_plugins_own()

    def _stop(self, order: messages.Stop, deadline: float) -> None:
        self._is_stopping = True
        if self._runner is not None:
            self._runner.settle(order.budget / 10)
        awaits = any(each.coroutine for each in self._cleanups)
        if awaits:
            self._leave_loop_if_blocked(order.budget)
        activity = Activity(
            self._home, order.generation, order.settings, deadline - time.monotonic()
        )
        activity.reason = order.reason.value

        def finish() -> None:
            self._link.send(messages.Cleaned())
            if not awaits:
                self._leave_loop_if_blocked(order.budget)
            if self._event_loop.is_started:
                self._event_loop.spawn(self._unwind(deadline), contextvars.Context())
            else:
                self._main.submit(None)

        self._clean_up(self._cleanups if self._is_set_up else [], activity, finish)

    def _clean_up(
        self, cleanups: list[Signature], activity: Activity, then: Callable[[], None]
    ) -> None:
        remaining = reversed(cleanups)

        def step(done: Signature | None = None, error: BaseException | None = None) -> None:
            if done is not None and error is not None:
                fields = {
                    "cleanup": done.name,
                    "error": self._failures.relocate(summary(error)),
                    "remedy": self._failures.remedy(error, "cleanup"),
                    "traceback": self._failures.traceback(error),
                }
                self._link.send(messages.Log("error", "cleanup_failed", fields))
            if (cleanup := next(remaining, None)) is not None:
                self._lifetime.run(cleanup, activity, lambda error: step(cleanup, error))
            else:
                then()

        step()

    def _leave_loop_if_blocked(self, budget: float) -> None:
        """Go on with a new loop, if the old one does not turn.

        A handler that is still running has probably blocked it for good, so then the wait is short.
        """
        runner = self._runner
        if runner and self._event_loop.is_blocked(budget / (10 if runner.running else 3)):
            self._event_loop = EventLoop(self._main, has_own_thread=True)
            self._lifetime.move_to(self._event_loop)

    async def _unwind(self, deadline: float) -> None:
        try:
            if left := await self._event_loop.unwind((deadline - time.monotonic()) * _FOR_TASKS):
                stack = self._failures.relocate(stacks.describe(self.load.folder, left))
                self._link.send(messages.Log("warning", "task_abandoned", {"stack": stack}))
        finally:
            self._main.submit(None)

    def _report_failed_task(self) -> None:
        if self._is_stopping:
            return  # A cleanup may well cancel every task.
        fields = {
            "error": "The task of the async setups was cancelled, as by a task group's failure.",
            "remedy": "`cleanup_failed` will have the cause, once a cleanup closes that group.",
        }
        self._link.send(messages.Log("error", "setup_cancelled", fields))
