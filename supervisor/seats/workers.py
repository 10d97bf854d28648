"""The life of one worker: its launch, its setup, its dismissal and its exit.

When each of these happens is for `reconciler.py` to say. `model/states.py` has the table of moves.
"""

from __future__ import annotations

from ...protocol import errors, messages
from ...protocol.bundle.reader import PluginSpec
from ...protocol.outcomes import CleanupReason
from ...protocol.processes import signs
from ...protocol.system import shortages
from ..calls.verdicts import describe_exit
from ..model.events import CleanupDied, WorkerCrashed
from ..model.generation import Generation
from ..model.ports import Ports
from ..model.routing import Routing
from ..model.seat import Replica, Worker
from ..model.states import WorkerState
from ..tasks.promises import first
from ..tasks.scopes import Scope
from .overruns import Overruns

_STARTING = (WorkerState.IMPORTING, WorkerState.SETTING_UP)
_SET_UP = (WorkerState.READY, WorkerState.SERVING, WorkerState.UNFIT)
_LEAVING = (WorkerState.DISMISSED, WorkerState.CLEANING, WorkerState.CLEANED)
_AFTER_SIGKILL = f"The kernel sends that signal when memory runs out. {shortages.MEMORY.remedy}"


class Workers:
    def __init__(self, ports: Ports, scope: Scope, routing: Routing) -> None:
        self._timers = ports.timers
        self._events = ports.events
        self._launcher = ports.launcher
        self._scope = scope
        self._routing = routing
        self.overruns = Overruns(ports.launcher, ports.events)
        self.alive: dict[Worker, None] = {}

    # Starting.

    def launch(self, replica: Replica, generation: Generation) -> Worker:
        """Start a worker, which imports its plugin and then waits for `set_up`."""
        worker = Worker(replica, generation.id, generation.config.start_timeout)
        worker.launched_at = self._timers.now()
        replica.workers.append(worker)
        replica.seat.workers.append(worker)
        self.alive[worker] = None
        self._launcher.launch(worker)
        self._run_start_clock(worker)
        return worker

    def set_up(self, worker: Worker, generation: Generation) -> None:
        """This need not wait for the import, and does nothing if the worker is past that."""
        if worker.state is WorkerState.IMPORTING:
            worker.enter(WorkerState.SETTING_UP)
            self._launcher.send(worker, messages.SetUp(generation.settings, worker.start_time_left))
            self._run_start_clock(worker)

    def loaded(self, worker: Worker, message: messages.Loaded) -> None:
        if failure := _unlisted_hook(worker.seat.spec, message.handlers):
            self.start_failed(worker, failure)
            return
        worker.handlers, worker.slow_import = message.handlers, message.slow_import
        if worker.state is WorkerState.IMPORTING:
            # The import and the setup share one `start_timeout`, whatever lies between them.
            worker.start_time_left -= self._timers.now() - worker.launched_at
            self._stop_start_clock(worker)
        worker.loaded.keep(None)

    def ready(self, worker: Worker, has_cleanups: bool) -> None:
        worker.has_cleanups, worker.ready_at = has_cleanups, self._timers.now()
        self._stop_start_clock(worker)
        if worker.state is WorkerState.SETTING_UP:
            worker.enter(WorkerState.READY)
        worker.ready.keep(None)

    def start_failed(self, worker: Worker, failure: messages.StartFailed) -> None:
        if worker.ready.done:
            return
        name, phase = worker.seat.name, failure.phase
        what = f"There is no worker for {name}" if phase == "start" else f"{name} failed in {phase}"
        details: dict[str, object] = {
            "plugin": name,
            "phase": phase,
            "traceback": failure.traceback,
        }
        if worker.seat.has_replicas:
            details["replica"] = worker.replica.index
            what += f", in replica {worker.replica.index}"
        error = errors.DeployFailedError(f"{what}: {failure.message}.", failure.remedy, details)
        self._stop_start_clock(worker)
        worker.enter(WorkerState.FAILED if worker.state in _STARTING else WorkerState.KILLED)
        self._launcher.kill(worker)
        worker.loaded.fail(error)
        worker.ready.fail(error)

    def heed_breakpoints(self, worker: Worker) -> None:
        """An import or a setup has no time-out at a breakpoint, and a whole one after it."""
        self._stop_start_clock(worker)
        is_importing = worker.state is WorkerState.IMPORTING and not worker.loaded.done
        if is_importing or worker.state is WorkerState.SETTING_UP:
            worker.launched_at = self._timers.now()
            self._run_start_clock(worker)

    def _run_start_clock(self, worker: Worker) -> None:
        if worker.start_timer is None and not worker.breakpoints:
            worker.start_timer = self._timers.after(
                worker.start_time_left, lambda: worker.seat.scope.start(self._time_out(worker))
            )

    def _stop_start_clock(self, worker: Worker) -> None:
        self._timers.cancel(worker.start_timer)
        worker.start_timer = None

    async def _time_out(self, worker: Worker) -> None:
        stack = self._launcher.trace(worker)
        await first(stack)
        limit = f"start_timeout ({worker.start_timeout:g} s)"
        cause, traceback = f"it took longer than {limit}", stack.value or ""
        remedy = "The traceback shows where it stood. Make it faster, or raise `start_timeout`."
        if not worker.seat.spec.config.exclusive:
            remedy += " If it waits for a lock that the old worker holds, set `exclusive = true`."
        if worker.seat.spec.config.command:
            cause, traceback = f"its command did not answer the MCP handshake within {limit}", ""
            remedy = "Check that it is a stdio MCP server, or raise the time-out."
        phase = "setup" if worker.loaded.done else "import"
        self.start_failed(worker, messages.StartFailed(phase, cause, traceback, remedy))

    # Leaving.

    def dismiss(self, worker: Worker, reason: CleanupReason, budget: float) -> None:
        """Let its calls finish, run its cleanups, and kill it if they take longer than `budget`."""
        is_setting_up = worker.state is WorkerState.SETTING_UP
        worker.enter(WorkerState.DISMISSED)
        worker.seat.scope.start(self._see_off(worker, is_setting_up, reason, budget))

    def cleaned(self, worker: Worker) -> None:
        if worker.state is WorkerState.CLEANING:
            worker.enter(WorkerState.CLEANED)

    async def cut_off(self, worker: Worker) -> None:
        """Kill a worker that is past its budget, once we know where its code stands."""
        if worker.state in (WorkerState.KILLED, WorkerState.EXITED):
            return
        what = "cleanup" if worker.state is WorkerState.CLEANING else "the exit of its process"
        if worker.state in (*_STARTING, *_SET_UP):
            worker.enter(WorkerState.DISMISSED)
        if worker.state in _LEAVING:
            worker.enter(WorkerState.KILLED)
        await self.overruns.note(worker, what)
        self._launcher.kill(worker)

    async def _see_off(
        self, worker: Worker, is_setting_up: bool, reason: CleanupReason, budget: float
    ) -> None:
        if is_setting_up:
            # A setup that finishes is owed its cleanups, so the two share the budget.
            budget /= 2
            await self._timers.within(budget, worker.ready)
        await worker.idle()
        if worker.state is not WorkerState.DISMISSED:
            return  # It has exited or been killed meanwhile.
        if worker.ready.done:
            await self._clean_up(worker, reason, budget)
            return
        worker.enter(WorkerState.KILLED)
        if is_setting_up and self._routing.stopping:
            await self.overruns.note(worker, "setup")
        self._launcher.kill(worker)

    async def _clean_up(self, worker: Worker, reason: CleanupReason, budget: float) -> None:
        worker.enter(WorkerState.CLEANING)
        self._launcher.send(worker, messages.Stop(reason, budget, *worker.seat.served))
        if not await self._timers.within(budget, worker.exited):
            await self.cut_off(worker)
            if not self._routing.stopping:  # A stop reports each plugin once, at its end.
                self._scope.start(self.overruns.report(budget))

    # Exiting.

    def dying(self, worker: Worker) -> None:
        """The process is gone, though replies of its may still be on their way."""
        if worker.state in _SET_UP:
            worker.enter(WorkerState.CRASHED)

    def exited(self, worker: Worker, code: int, runs_taken: int, last_words: str) -> None:
        """`runs_taken` is -1 if the plugin was never imported."""
        self.dying(worker)
        origin = (worker.seat.name, worker.generation, worker.pid)
        how = describe_exit(code)
        if not worker.ready.done:
            is_setup = worker.state is WorkerState.SETTING_UP and runs_taken >= 0
            phase, cause = "setup" if is_setup else "import", f"its process {how}"
            if code == signs.UNUSABLE and last_words and not worker.loaded.done:
                phase, cause = "environment", last_words.splitlines()[-1]
            remedy = _AFTER_SIGKILL if code == -9 else None
            if worker.seat.spec.config.sandbox is not None and remedy is None:
                remedy = (
                    "Its output says why. If the sandbox is the cause, `read`, `write`, `run`, "
                    f"`connect` or `env` lifts it, in {worker.seat.spec.sandbox_place}."
                )
            self.start_failed(worker, messages.StartFailed(phase, cause, last_words, remedy))
        elif worker.state is WorkerState.CRASHED or worker.active:
            self._events.publish(WorkerCrashed(*origin, code, last_words, worker.replica.index))
        elif worker.state is WorkerState.CLEANING:
            cause = f"the process {how} before its cleanups were done"
            self._events.publish(CleanupDied(*origin, cause, last_words))
        if worker.state not in (WorkerState.CRASHED, WorkerState.FAILED):
            worker.enter(WorkerState.EXITED)
        worker.replica.workers.remove(worker)
        worker.seat.workers.remove(worker)
        del self.alive[worker]


def _unlisted_hook(
    spec: PluginSpec, handlers: list[messages.Handler]
) -> messages.StartFailed | None:
    """A hook sees other people's data, so a confined plugin has only those that it was given."""
    if (sandbox := spec.config.sandbox) is None:
        return None
    for name in (each.name for each in handlers if each.hook and each.name not in sandbox.hooks):
        remedy = "If it may see and change what passes there, add that to `hooks` in"
        cause = f"it has the hook {name!r}, which its sandbox does not list"
        return messages.StartFailed("sandbox", cause, "", f"{remedy} {spec.sandbox_place}.")
    return None
