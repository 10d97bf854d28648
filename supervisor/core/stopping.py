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
from ..calls.gates import applying
from ..calls.hooks import emit, transform
from ..calls.machine import Calls
from ..deploys.deployer import Deployer
from ..model.call import Call
from ..model.events import CallEnded, Stopping
from ..model.generation import Generation
from ..model.ports import Ports
from ..model.routing import Routing
from ..model.seat import Seat, Worker
from ..seats.reconciler import Dismissal, Reconciler
from ..seats.workers import Workers
from ..services.sessions import Sessions
from ..tasks.promises import Promise, every
from ..tasks.scopes import Scope

_Ends = dict[str, str]  # Sessions, each with the reason for its end.
_Sides = dict[Generation, _Ends]  # Those of the live generation, and the candidate's.
_WINDOW = 64  # One plugin is told of the ends of so many sessions at a time.
_LAST_WORDS = 0.2  # This is the time for stacks to arrive, and for killed processes to go.


class Stop:
    def __init__(
        self,
        ports: Ports,
        scope: Scope,
        routing: Routing,
        deployer: Deployer,
        reconciler: Reconciler,
        workers: Workers,
        calls: Calls,
        sessions: Sessions,
    ) -> None:
        self._ports = ports
        self._timers = ports.timers
        self._scope = scope
        self._routing = routing
        self._deployer = deployer
        self._reconciler = reconciler
        self._workers = workers
        self._calls = calls
        self._sessions = sessions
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
            self._ports.events.publish(Stopping(reason.value, self.budget))
            self._scope.run(self._run(reason)).then(self.done.follow)

    def at_once(self) -> None:
        """For a second signal: answer every call, and wait for no plugin."""
        self.begin(Reason.SHUTDOWN)
        self._interrupt(list(self._calls.open.values()))
        self.done.keep(None)

    async def _run(self, reason: Reason) -> None:
        self._deployer.stop()
        calls = list(self._calls.open.values())
        self._interrupt([call for call in calls if not _is_under_way(call)])
        for worker in self._workers.alive:
            if worker.active:
                self._ports.launcher.send(worker, messages.Hurry(self._until(1 / 4)))
        needed_by = self._let_run([call for call in calls if _is_under_way(call)])
        sessions = self._sessions.owed_an_end(reason)
        sides = self._sides_of(sessions)
        seats = dict.fromkeys(worker.seat for worker in self._workers.alive)
        seats |= {seat: None for each in self._routing.generations for seat in each.seats.values()}
        with self._scope.child("drain") as scope:
            done = {
                seat: scope.run(self._finish_work(seat, needed_by[seat.name], sides, reason))
                for seat in seats
            }
            all_done = every(done.values())
            drained = every(
                [scope.run(self._close(it, done[it], all_done, reason)) for it in seats]
            )
            if not await self._timers.within(self._until(1), drained):
                cuts = [scope.run(self._workers.cut_off(it)) for it in list(self._workers.alive)]
                await self._timers.within(_LAST_WORDS, every([*cuts, drained]))
        self._interrupt(list(self._calls.open.values()))
        self._sessions.forget(list(sessions))
        await self._workers.overruns.report(self.budget)
        await self._timers.within(_LAST_WORDS / 2, self._deployer.queue.emptied())

    def _let_run(self, calls: list[Call]) -> defaultdict[str, list[Promise[None]]]:
        """Give them the first quarter. Returns, by plugin, the ends of those that will need it."""
        ends: dict[Call, Promise[None]] = {call: Promise() for call in calls}
        needed_by = defaultdict(list)
        for call, end in ends.items():
            for plugin in _plugins_ahead(call):
                needed_by[plugin].append(end)

        def ended(event: CallEnded) -> None:
            if event.call in ends:
                ends[event.call].keep(None)

        def cut() -> None:
            self._cut_calls(calls)
            for end in ends.values():  # An interrupted job has no end to wait for.
                end.keep(None)

        if calls:
            self._ports.events.subscribe(CallEnded, ended)
            self._timers.after(self._until(1 / 4), cut)
        return needed_by

    async def _finish_work(
        self, seat: Seat, needed_by: list[Promise[None]], sides: _Sides, reason: Reason
    ) -> None:
        await every(needed_by)
        # The wait is bounded, since other plugins' hooks may keep calling this one.
        await self._timers.within(self._until(1 / 4), every([it.idle() for it in seat.workers]))
        for side, sessions in sides.items():
            if side.seats.get(seat.name) is seat:
                await self._end_sessions(side, seat, sessions, reason)

    def _sides_of(self, sessions: _Ends) -> _Sides:
        sides: _Sides = {}
        for session in sessions if self._routing.live else ():
            sides.setdefault(self._routing.side(None, session), {})[session] = sessions[session]
        return sides

    async def _close(
        self, seat: Seat, done: Promise[None], all_done: Promise[None], reason: Reason
    ) -> None:
        await done
        if seat.serving and not any(worker.has_cleanups for worker in seat.serving):
            await self._timers.within(self._until(1 / 2), all_done)
        self._reconciler.close(seat, Dismissal(CleanupReason(reason.value), self._until(1)))
        await seat.emptied()

    async def _end_sessions(
        self, side: Generation, seat: Seat, sessions: _Ends, reason: Reason
    ) -> None:
        """Run one plugin's `session_end` hooks, for as many sessions as there is time for."""
        hooks = [hook for hook in seat.hooks if hook.name == "session_end"]
        left = [(id, hook) for id in reversed(sessions) for hook in reversed(hooks)]
        if not left:
            return
        # The parent only holds the hooks together, so it is registered but never submitted.
        parent, _ = self._calls.own("session_end", b"", emit, side)
        self._calls.register(parent)
        name, deadline = f"{seat.name}.session_end", self._began + self.budget * 3 / 4
        window = max(_WINDOW, seat.slots[0])
        done: Promise[None] = Promise()

        def top_up() -> None:
            while left and seat.serving and len(parent.children or ()) < window:
                id, hook = left.pop()
                value = values.pack({"session": id, "reason": sessions[id]})
                target = (seat.name, hook)
                call = self._calls.child(parent, name, value, ended, target, id, deadline)
                self._calls.advance(call)
            if not parent.children:
                done.keep(None)

        def ended(call: Call) -> None:
            assert call.target is not None and call.outcome is not None
            self._sessions.report(call.target, call.session, call.outcome)
            top_up()

        top_up()
        await self._timers.within(self._until(3 / 4), done)
        if missed := {id for id, _ in left} | {each.session for each in parent.children or ()}:
            what = f"session_end for {len(missed)} of {len(sessions)} sessions"
            overruns = self._workers.overruns
            if not seat.serving:
                overruns.note_absence(seat.name, side.id, f"{what}, as its worker was down")
            for worker in seat.serving:
                _ = overruns.note(worker, what)
        self._calls.interrupt(parent, reason)

    def _cut_calls(self, calls: list[Call]) -> None:
        running: dict[Worker, dict[str, None]] = {}
        for root in calls:
            for call in root.family():
                if call.attempt is not None and not call.attempt.halted:
                    running.setdefault(call.attempt.worker, {})[call.name] = None
        for worker, names in running.items():
            _ = self._workers.overruns.note(worker, f"running calls of {', '.join(names)}")
        self._interrupt(calls)

    def _interrupt(self, calls: list[Call]) -> None:
        assert self._routing.stopping is not None
        for call in calls:
            # A job that is not under way is stored as it should be, and simply stays.
            if call.job is None or call.attempt or call.children:
                self._calls.interrupt(call, self._routing.stopping)
            else:
                self._calls.dispatcher.dequeue(call)

    def _until(self, share: float) -> float:
        """The seconds that are left until this share of the budget is spent."""
        return max(0.0, self._began + self.budget * share - self._timers.now())


def _is_under_way(call: Call) -> bool:
    return not call.asks.open and bool(call.children or (call.attempt and not call.attempt.halted))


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
