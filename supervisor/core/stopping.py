"""A stop: one drain budget, which each plugin goes through by itself.

    0 ──── running calls ──── ¼ ──── session_end ──── ¾ ──── cleanups ──── 1

The marks are upper bounds: a plugin that is done early moves on at once, unless a running call
has yet to reach it. One with nothing to do at its exit stays for the others' nested calls.
"""

from __future__ import annotations

from collections import defaultdict

from ...protocol import messages, values
from ...protocol.bundle.config import Config
from ...protocol.outcomes import CleanupReason, Reason
from ..calls.hooks import applying, emit, transform
from ..calls.machine import Calls
from ..deploys.deployer import Swaps
from ..model.call import Call
from ..model.ports import Launcher, Log
from ..model.routing import Generation, Routing, Seat, Worker
from ..seats.workers import Workers
from ..services.sessions import Sessions
from ..tasks.promises import Promise, begin, every
from ..tasks.timers import Timers

_WINDOW = 64  # Sessions that one plugin is told of at a time.
_LAST_WORDS = 0.2  # For stacks to arrive and killed processes to go.


class Stop:
    def __init__(
        self,
        routing: Routing,
        swaps: Swaps,
        workers: Workers,
        calls: Calls,
        sessions: Sessions,
        timers: Timers,
        launcher: Launcher,
        log: Log,
    ) -> None:
        self._routing = routing
        self._swaps = swaps
        self._workers = workers
        self._calls = calls
        self._sessions = sessions
        self._timers = timers
        self._launcher = launcher
        self._log = log
        self._began = 0.0
        self.done: Promise[None] = Promise()

    @property
    def budget(self) -> float:
        live = self._routing.live
        return (live.config if live else Config()).drain_budget

    def begin(self, reason: Reason, spent: float = 0) -> None:
        """`spent` is the part of the budget that the host has had already."""
        if not self._routing.stopping:
            self._routing.stopping = reason
            self._began = self._timers.now() - spent
            self._log("info", "stopping", reason=reason.value, budget=self.budget)
            begin(self._run(reason)).then(self.done.follow)

    def at_once(self) -> None:
        self.begin(Reason.SHUTDOWN)
        self._interrupt(list(self._calls.open.values()))
        self.done.keep(None)

    async def _run(self, reason: Reason) -> None:
        self._swaps.stop()
        calls = list(self._calls.open.values())
        self._interrupt([call for call in calls if not _is_under_way(call)])
        for worker in self._workers.alive:
            if worker.active:
                self._launcher.send(worker, messages.Hurry(self._until(1 / 4)))
        needed_by = self._let_run([call for call in calls if _is_under_way(call)])
        sessions = list(self._sessions.open)
        live, workers = self._routing.live, self._workers.alive
        seats = dict.fromkeys(
            [*(each.seat for each in workers), *(live.seats.values() if live else ())]
        )
        done = {
            seat: begin(self._finish_work(seat, needed_by[seat.name], sessions, reason))
            for seat in seats
        }
        all_done = every(done.values())
        drained = every([begin(self._close(seat, done[seat], all_done, reason)) for seat in seats])
        if not await self._timers.within(self._until(1), drained):
            cuts = [begin(self._workers.cut_off(worker)) for worker in list(self._workers.alive)]
            await self._timers.within(_LAST_WORDS, every([*cuts, drained]))
        self._interrupt(list(self._calls.open.values()))
        self._sessions.forget(sessions)
        await self._workers.overruns.report(self.budget)
        await self._timers.within(_LAST_WORDS / 2, self._swaps.turns.emptied())

    def _let_run(self, calls: list[Call]) -> defaultdict[str, list[Promise[None]]]:
        """Give them the first quarter. Returns, by plugin, the ends of those that will need it."""
        ends: dict[Call, Promise[None]] = {call: Promise() for call in calls}
        needed_by = defaultdict(list)
        for call, end in ends.items():
            for plugin in _plugins_ahead(call):
                needed_by[plugin].append(end)

        def ended(call: Call, _: object = None) -> None:
            if call in ends:
                ends[call].keep(None)

        def cut() -> None:
            self._cut_calls(calls)
            for call in calls:  # An interrupted job has no end.
                ended(call)

        self._calls.observers.append(ended)
        self._timers.after(self._until(1 / 4), cut)
        return needed_by

    async def _finish_work(
        self, seat: Seat, needed_by: list[Promise[None]], sessions: list[str], reason: Reason
    ) -> None:
        await every(needed_by)
        idle = every([worker.idle() for worker in self._workers.alive if worker.seat is seat])
        await self._timers.within(self._until(1 / 4), idle)  # Others' hooks may be calling it.
        live = self._routing.live
        if live is not None and live.seats.get(seat.name) is seat:
            await self._end_sessions(live, seat, sessions, reason)

    async def _close(
        self, seat: Seat, done: Promise[None], all_done: Promise[None], reason: Reason
    ) -> None:
        await done
        if seat.worker is not None and not seat.worker.has_cleanups:
            await self._timers.within(self._until(1 / 2), all_done)
        await self._workers.close(seat, CleanupReason(reason.value), self._until(1))

    async def _end_sessions(
        self, live: Generation, seat: Seat, sessions: list[str], reason: Reason
    ) -> None:
        hooks = [hook for hook in seat.hooks if hook.name == "session_end"]
        left = [(id, hook) for id in reversed(sessions) for hook in reversed(hooks)]
        if not left:
            return
        parent, _ = self._calls.own("session_end", b"", emit)
        parent.generation, parent.deadline = live, self._began + self.budget * 3 / 4
        done: Promise[None] = Promise()

        def top_up(_: object = None) -> None:
            while left and seat.worker and len(parent.children or ()) < max(_WINDOW, seat.slots[0]):
                id, hook = left.pop()
                value = values.pack({"session": id, "reason": reason.value})
                call = self._calls.child(parent, f"{seat.name}.session_end", value, top_up)
                call.target, call.session = (seat.name, hook), id
                self._calls.advance(call)
            if not parent.children:
                done.keep(None)

        # The parent only holds the hooks together, so it is open without being submitted.
        self._calls.open[parent.id] = parent
        top_up()
        await self._timers.within(self._until(3 / 4), done)
        if missed := {id for id, _ in left} | {each.session for each in parent.children or ()}:
            what = f"session_end for {len(missed)} of {len(sessions)} sessions"
            if seat.worker is not None:
                self._workers.overruns.note(seat.worker, what)
            else:
                self._workers.overruns.note_absence(seat, live, f"{what}, as its worker was down")
        self._calls.interrupt(parent, reason)

    def _cut_calls(self, calls: list[Call]) -> None:
        running: dict[Worker, dict[str, None]] = {}
        for root in calls:
            for call in root.family():
                if call.attempt is not None and not call.attempt.halted:
                    running.setdefault(call.attempt.worker, {})[call.name] = None
        for worker, names in running.items():
            self._workers.overruns.note(worker, f"running calls of {', '.join(names)}")
        self._interrupt(calls)

    def _interrupt(self, calls: list[Call]) -> None:
        assert self._routing.stopping is not None
        for call in calls:
            # A job that is not under way is stored as it should be, and simply stays.
            if call.job is None or call.attempt or call.children:
                self._calls.interrupt(call, self._routing.stopping)
            elif call.seat is not None:
                call.seat.backlog.remove(call)

    def _until(self, share: float) -> float:
        return max(0.0, self._began + self.budget * share - self._timers.now())


def _is_under_way(call: Call) -> bool:
    return not call.asks and bool(call.children or (call.attempt and not call.attempt.halted))


def _plugins_ahead(root: Call) -> set[str]:
    """Those that a running call is known to have ahead of it: hooks, and tools behind a gate."""
    assert root.generation is not None
    hooked = {
        plugin
        for call in root.family()
        for hook in ("before_call", "after_call")
        for plugin, _ in applying(hook, call)
    }
    if root.plan is transform:
        hooked |= {plugin for plugin, _ in root.generation.hooks.get(root.name, ())}
    return hooked | {call.name.partition(".")[0] for call in root.family() if call.seat is None}
