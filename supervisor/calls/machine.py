"""The call machine: takes a call from `queued` to exactly one end.

    queued ─▶ running ─▶ completed | failed | cancelled | declined
      ▲         │ ▲
      └ retrying  └ waiting

`advance` moves a call toward a worker, `lost` applies a verdict when an attempt gives no result,
and every end passes through `finish`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from ...protocol.errors import GenswapError
from ...protocol.outcomes import Outcome, Reason, State, completed, failed
from ...protocol.results import CallEvent
from ...protocol.values import Packed
from ..model import grants
from ..model.call import Call, Plan
from ..model.ports import Launcher, Log
from ..model.routing import Generation, Phase, Routing, Seat, Target
from ..tasks.promises import Promise, begin
from ..tasks.timers import Timers
from . import admission, hooks, verdicts
from .dispatch import Dispatcher


class Calls:
    def __init__(
        self,
        routing: Routing,
        timers: Timers,
        launcher: Launcher,
        log: Log,
        random: Callable[[], float],
    ) -> None:
        self._routing = routing
        self._timers = timers
        self._log = log
        self._random = random
        self._serials = itertools.count(1)
        self._unrouted: dict[Call, None] = {}  # They came before any generation was live.
        self.dispatcher = Dispatcher(timers, launcher, self)
        self.open: dict[str, Call] = {}  # The top-level calls, by ID.
        self.observers: list[Callable[[Call, Outcome], None]] = []

    def submit(self, call: Call, delay: float = 0) -> None:
        """Take a top-level call. Its `on_end` is called exactly once, perhaps before we return."""
        self.open[call.id], call.began = call, self._timers.now()
        if call.deadline != math.inf:
            call.expiry = self._timers.at(call.deadline, self._expire, call)
        self.proceed(call, delay)

    def own(self, name: str, value: bytes, plan: Plan) -> tuple[Call, Promise[Outcome]]:
        """A call, not yet submitted, that runs hooks on the supervisor's own behalf."""
        ended: Promise[Outcome] = Promise()
        call = Call(f"{name}-{next(self._serials)}", name, value, _keeper(ended))
        call.plan, call.is_own = plan, True
        return call, ended

    def child(
        self, parent: Call, name: str, payload: Packed, on_end: Callable[[Call], None]
    ) -> Call:
        """A call below `parent`, for the caller to `advance`."""
        child = Call(f"{parent.root.id}/{next(self._serials)}", name, payload, on_end)
        child.parent, child.generation, child.began = parent, parent.generation, self._timers.now()
        child.session, child.deadline = parent.session, parent.deadline
        child.skips_hooks, child.path = parent.skips_hooks, f"{grants.next_position(parent)}/"
        if parent.target is not None and parent.parent is not None:
            parent.parent.hooks_called_out = True
        if parent.children is None:
            parent.children = {}
        parent.children[child] = None
        return child

    def proceed(self, call: Call, delay: float = 0) -> None:
        """Go on toward the next attempt, if nothing stands in its way."""
        if call.ending or call.attempt or call.backoff or call.asks or call.children:
            return
        if call.unwinding:
            call.awaits_unwinding = True
        elif delay:
            call.backoff = self._timers.after(delay, self._end_backoff, call)
        else:
            self.advance(call)

    def advance(self, call: Call) -> None:
        call.state = State.QUEUED
        stopping = self._routing.stopping
        is_past_gate = call.gated is not None and call.job is None and not call.attempts
        if stopping and call.parent is None and not is_past_gate:
            if call.job is None:
                self.interrupt(call, stopping)
            return
        try:
            generation = self._generation_for(call)
            if generation is None:
                self._unrouted[call] = None
            elif call.plan is not None:
                self._follow(call, call.plan, self.end)
            else:
                self._route(call, generation)
        except GenswapError as error:
            self.end(call, failed(error))

    def returned(self, call: Call, payload: Packed) -> None:
        assert call.generation is not None
        if call.generation.hooks and hooks.applying("after_call", call):
            call.has_run = True
            self._follow(call, hooks.after_call(payload), self.end)
        else:
            self.end(call, completed(payload))

    def lost(
        self, call: Call, reason: Reason, error: GenswapError, retry_after: float | None = None
    ) -> None:
        if call.ending:
            return
        call = verdicts.bearer(call, reason)
        verdict = verdicts.decide(call, reason, error, retry_after, self._random)
        if isinstance(verdict, Outcome):
            self.end(call, verdict)
            return
        if isinstance(verdict, verdicts.Resume) and call.asks:
            call.asks = call.asks[:1]
            call.asks[0].resume = None  # The question stays open for a later attempt.
        self._let_go(call, reason)
        if call.job is not None:
            call.has_run = False
            self._unbind(call)
        if isinstance(verdict, verdicts.Retry):
            self._schedule_retry(call, reason, error, verdict.delay)
        elif call.job is not None:
            call.state = State.WAITING if call.asks else State.QUEUED
            call.job.store_pause(call, None, 0)
            self.proceed(call)

    def interrupt(self, call: Call, reason: Reason) -> None:
        self.lost(call, reason, verdicts.interruption(call, reason))

    def end(self, call: Call, outcome: Outcome) -> None:
        """End the call, unless something else has. A job's end is stored first."""
        if call.ending:
            return
        if call.job is None:
            self.finish(call, outcome)
        else:
            self.freeze(call, outcome.reason)
            outcome = verdicts.after_run(outcome) if call.has_run else outcome
            call.job.store_end(call, outcome).then(lambda _: self.finish(call, outcome))

    def freeze(self, call: Call, reason: Reason) -> None:
        """Stop all that the call is doing, for good. `finish` must follow."""
        call.ending = True
        if call.asks:
            call.asks = ()
        if call.expiry is not None:
            self._timers.cancel(call.expiry)
        self._let_go(call, reason)

    def finish(self, call: Call, outcome: Outcome) -> None:
        if call.outcome is not None:
            return
        if call.has_run:
            outcome = verdicts.after_run(outcome)
        call.outcome, call.state = outcome, outcome.state
        self.freeze(call, outcome.reason)
        if call.parent is None:
            del self.open[call.id]
        elif call.parent.children:
            call.parent.children.pop(call, None)
        if call.attempts and call.target is None and verdicts.speaks_for_tool(outcome):
            self._routing.worked[call.name] = outcome.error is None
        if call.on_end is not None:
            call.on_end(call)
            call.on_end = None
        for observe in self.observers:
            observe(call, outcome)
        if call.parent is None:
            self._unbind(call)

    def abandon(self, child: Call, reason: Reason = Reason.CALLER) -> None:
        """End a child without telling whoever waited for it. Its handler is given `reason`."""
        child.on_end = None
        self.freeze(child, reason)
        self.finish(child, verdicts.cancelled(Reason.CALLER))

    def reroute(self, calls: list[Call], to_live: bool = False) -> None:
        """Route waiting calls again. With `to_live`, those not begun change generation."""
        for call in calls:
            if call.seat is not None:
                call.seat.backlog.remove(call)
        for call in calls:
            if not call.ending:
                if to_live and call.parent is None and not call.attempts:
                    self._unbind(call)
                self.proceed(call)

    def went_live(self, previous: Generation | None) -> None:
        waiting, self._unrouted = list(self._unrouted), {}
        if previous is not None:
            # Each attempt of a job runs on the live generation.
            for call in [each for each in previous.calls if each.job and not each.has_run]:
                below = list(call.family())
                is_queued = any(each.seat and each in each.seat.backlog.waiting for each in below)
                if is_queued and not any(each.attempt for each in below):
                    self._let_go(call, Reason.SWAP)
                    waiting.append(call)
        self.reroute(waiting)

    def seat_is_down(self, seat: Seat) -> None:
        """A restart failed or is delayed. Only jobs wait that out."""
        for call in list(seat.backlog.waiting):
            if call.root.job is None and not (call.attempts and seat.quick_deaths <= call.crashes):
                self.end(call, admission.given_up(call, seat))

    def _generation_for(self, call: Call) -> Generation | None:
        generation, live = call.generation, self._routing.live
        if generation is None or (call.job is not None and generation is not live):
            self._unbind(call)
            if live is None:
                return None
            if call.pinned is not None:
                self._routing.check(call.pinned)
            generation = call.generation = live
        if call.parent is None:
            generation.calls[call] = None
        return generation

    def _route(self, call: Call, generation: Generation) -> None:
        if call.target is not None:
            seat, handler = hooks.locate(generation, call.target)
        else:
            seat, handler = generation.find(call.name)
            if call.gated is not None and not hooks.still_holds(call.gated[0], generation, call):
                call.gated = None  # It has moved to a generation with another gate.
            if generation.hooks and call.gated is None and hooks.applying("before_call", call):
                call.handler, call.position = handler, ("gate", 0)
                self._follow(call, hooks.before_call, self._pass_gate)
                return
        if seat.worker is None and (stopping := self._routing.stopping):
            self.interrupt(call.root if call.root.job else call, stopping)
            return
        if seat.worker is None or seat.backlog.waiting or call.parent is not None:
            admission.check(call, seat)
        self.dispatcher.enqueue(call, seat, handler)

    def _pass_gate(self, call: Call, outcome: Outcome) -> None:
        if outcome.error is not None:
            self.end(call, outcome)
            return
        assert call.generation is not None
        call.gated = (hooks.policy(call.generation, call), outcome.value)
        call.position = ("run", 0)
        self.advance(call)

    def _follow(self, call: Call, plan: Plan, then: Callable[[Call, Outcome], None]) -> None:
        """Run a plan, whose hooks become children of `call`. `_let_go` leaves it unresumed."""
        generation = call.generation
        assert generation is not None

        def run_hook(target: Target, value: Packed) -> Promise[Outcome]:
            ended: Promise[Outcome] = Promise()
            if not call.ending:
                child = self.child(call, f"{target[0]}.{target[1].name}", value, _keeper(ended))
                child.target = target
                child.skips_hooks |= call.plan is None
                self.advance(child)
            return ended

        async def follow() -> None:
            try:
                outcome = await plan(generation, call, run_hook)
            except GenswapError as error:
                outcome = failed(error)
            then(call, outcome)

        call.state = State.RUNNING
        begin(follow())

    def _schedule_retry(
        self, call: Call, reason: Reason, error: GenswapError, delay: float
    ) -> None:
        call.retries += 1
        call.state, call.last_error = State.RETRYING, error
        call.backoff = self._timers.after(delay, self._end_backoff, call)
        call.retry = CallEvent(
            "retry", attempt=call.attempts + 1, delay=delay, reason=reason, message=error.message
        )
        if call.job is not None:
            call.job.store_pause(call, reason, delay)
        self._log(
            "warning",
            "call_retrying",
            plugin=call.name.partition(".")[0],
            name=call.name,
            call_id=call.id,
            attempt=call.attempts + 1,
            delay=round(delay, 3),
            reason=reason.value,
            error=error.message,
        )
        call.announce(call.retry)

    def _end_backoff(self, call: Call) -> None:
        call.backoff = None
        self.proceed(call)

    def _expire(self, call: Call) -> None:
        error = verdicts.timed_out(call, "its caller's time-out")
        self.end(call, failed(error, Reason.TIMEOUT))

    def _let_go(self, call: Call, reason: Reason) -> None:
        """Drop the call's place in any queue, its attempt, and the calls below it."""
        if call.backoff is not None:
            self._timers.cancel(call.backoff)
            call.backoff = None
        if call.seat is not None and call.seat.backlog.waiting:
            call.seat.backlog.remove(call)
        if self._unrouted:
            self._unrouted.pop(call, None)
        if call.children:
            for child in list(call.children):
                self.abandon(child, reason)
        if call.attempt is not None:
            self.dispatcher.halt(call.attempt, reason)

    def _unbind(self, call: Call) -> None:
        generation = call.generation
        if generation is None:
            return
        if not call.ending:
            call.generation = None
        generation.calls.pop(call, None)
        if generation.phase is Phase.DRAINING and not generation.calls:
            generation.emptied.keep(None)


def _keeper(promise: Promise[Outcome]) -> Callable[[Call], None]:
    def keep(call: Call) -> None:
        assert call.outcome is not None
        promise.keep(call.outcome)

    return keep
