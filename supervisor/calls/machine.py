"""The call machine: takes a call from `queued` to exactly one end.

`advance` moves a call toward a worker, `lost` applies the decision of `retries.py` when an attempt
gives no result, and every end passes through `finish`. `model/states.py` has the table of moves.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from ...protocol.errors import GenswapError
from ...protocol.outcomes import ENDED, Outcome, Reason, completed, failed
from ...protocol.values import Packed
from ..model.call import Call, Plan
from ..model.call_parts import Grants
from ..model.events import CallEnded
from ..model.generation import Generation, Target
from ..model.items import Items
from ..model.ports import Ports
from ..model.routing import Routing
from ..model.states import ENDING, QUEUED, RUNNING, CallState, Phase
from ..tasks.promises import Promise
from ..tasks.scopes import Scope
from . import gates, handed_over, hooks, retries, verdicts
from .dispatch import Dispatcher
from .rerouting import Rerouting
from .streams import Streams

_LAST_STATES = {state: CallState(state) for state in ENDED}


class Calls:
    def __init__(self, ports: Ports, scope: Scope, routing: Routing) -> None:
        self._timers = ports.timers
        self._events = ports.events
        self._random = ports.random
        self._scope = scope
        self._routing = routing
        self._serials = itertools.count(1)
        self.dispatcher = Dispatcher(ports, routing, self)
        self.streams = Streams(ports, self.dispatcher, self)
        self.rerouting = Rerouting(ports, self.dispatcher, self)
        self.open: dict[str, Call] = {}  # The top-level calls, by ID.
        self.retried: dict[Call, None] = {}  # The unfinished calls that have used a retry.
        self.worked: dict[str, bool] = {}  # By tool: whether its last call on live code succeeded.

    # Making calls.

    def submit(self, call: Call, delay: float = 0) -> None:
        """Take a top-level call. Its `on_end` is called exactly once, perhaps before we return."""
        self.register(call)
        if call.deadline != math.inf:
            self.dispatcher.clocks.watch_deadline(call)
        if call.job is not None and self.rerouting.unmoved and not delay:
            # It must not overtake the jobs that are still to be moved.
            self.rerouting.unmoved.append(call)
        else:
            self.proceed(call, delay)

    def register(self, call: Call) -> None:
        """Count a top-level call as open, without setting it going."""
        self.open[call.id], call.began = call, self._timers.now()
        if call.items is not None:
            self.streams.began(call.items)
        if call.session is not None:
            self._routing.join_session(call.session, call)

    def own(
        self,
        name: str,
        value: bytes,
        plan: Plan,
        generation: Generation | None = None,
        session: str | None = None,
    ) -> tuple[Call, Promise[Outcome]]:
        """A call, not yet submitted, that runs hooks on the supervisor's own behalf."""
        ended: Promise[Outcome] = Promise()
        id = f"{name}-{next(self._serials)}"
        call = Call(id, name, value, _keeper(ended), session=session, plan=plan, is_own=True)
        if generation is not None:
            call.lease, call.generation = generation.lease(call), generation
        return call, ended

    def child(
        self,
        parent: Call,
        name: str,
        payload: Packed,
        on_end: Callable[[Call], None],
        target: Target | None = None,
        session: str | None = None,
        deadline: float = math.inf,
        items: Items | None = None,
        trace: bytes | None = None,
    ) -> Call:
        """A call below `parent`, for the caller to `advance`. With `target`, it runs that hook."""
        child = Call(
            f"{parent.root.id}/{next(self._serials)}",
            name,
            payload,
            on_end,
            session=session or parent.session,
            deadline=min(deadline, parent.deadline),
            items=items,
            origin=parent.origin.below(trace),
            parent=parent,
            target=target,
            # What a gate calls must skip the gates, or it would call itself without end.
            skips_hooks=parent.skips_hooks or (target is not None and parent.plan is None),
            grants=Grants(f"{parent.grants.next_position()}/"),
            began=self._timers.now(),
            generation=parent.generation,
        )
        if parent.target is not None and parent.parent is not None:
            parent.parent.gates.note_call_out()
        if parent.children is None:
            parent.children = {}
        parent.children[child] = None
        return child

    def holding(self, generation: Generation) -> list[Call]:
        """The top-level calls that have a lease on a generation."""
        return [lease.holder for lease in generation.leases if isinstance(lease.holder, Call)]

    # Toward an attempt.

    def proceed(self, call: Call, delay: float = 0) -> None:
        """Go on toward the next attempt, if nothing stands in its way."""
        if call.is_ending or call.attempt or call.delay or call.asks.open or call.children:
            return
        if call.unwinding:  # Its next attempt must not run beside what is left of the last.
            self.dispatcher.when_unwound(call, self.proceed)
        elif delay:
            call.delay = self._timers.after(delay, self._end_delay, call)
        else:
            self.advance(call)

    def advance(self, call: Call) -> None:
        if call.state is not QUEUED:
            if call.client_job is not None and call.state is CallState.RETRYING:
                self.end(call, retries.hand_back(call))
                return
            call.enter(QUEUED)
        stopping = self._routing.stopping
        if stopping and call.parent is None and not _has_just_passed_its_gate(call):
            if call.job is None:
                self.interrupt(call, stopping)
            return
        try:
            generation = self._generation_for(call)
            if generation is None:
                self.rerouting.unrouted[call] = None
                return
            if generation.handed_over and call.root.hold is not None:
                handed_over.check_held(call, generation, self._routing)
            if call.plan is not None:
                self._follow(call, generation, call.plan, self.end)
            else:
                self._route(call, generation)
        except GenswapError as error:
            self.end(call, failed(error))

    def _generation_for(self, call: Call) -> Generation | None:
        """A call stays in its generation, but each attempt of a job runs on the live one."""
        generation = call.generation
        if generation is None or (call.job is not None and generation.phase is not Phase.LIVE):
            if generation is not None:
                self.give_up_lease(call)
            lease = call.lease = self._routing.lease(call)
            generation = call.generation = lease.generation if lease else None
        return generation

    def _route(self, call: Call, generation: Generation) -> None:
        if call.target is not None:
            seat, handler = hooks.locate(generation, call.target)
        else:
            seat, handler = generation.find(call.name)
        call.handler = handler
        passed = call.gates.policy
        if passed is not None and not gates.still_holds(passed, generation, call):
            call.gates.turn_back()  # It has moved to a generation with another gate.
        if generation.hooks and call.gates.policy is None and gates.applying("before_call", call):
            call.grants.begin("gate")
            self._follow(call, generation, gates.before_call, self._pass_gate)
        elif not seat.serving and (stopping := self._routing.stopping):
            self.interrupt(call.root if call.root.is_stored else call, stopping)
        else:
            self.dispatcher.enqueue(call, seat, handler)

    def _pass_gate(self, call: Call, outcome: Outcome) -> None:
        if outcome.error is not None:
            self.end(call, outcome)
            return
        assert call.generation is not None
        call.gates.let_in(gates.policy(call.generation, call), outcome.value)
        call.grants.begin("run")
        self.advance(call)

    def _follow(
        self, call: Call, generation: Generation, plan: Plan, then: Callable[[Call, Outcome], None]
    ) -> None:
        """Run a plan, whose hooks become children of `call`, in a scope that `let_go` cancels."""
        scope = call.plan_scope = self._scope.child("plan")

        def run_hook(target: Target, value: Packed) -> Promise[Outcome]:
            ended: Promise[Outcome] = Promise()
            if not scope.is_cancelled:
                name = f"{target[0]}.{target[1].name}"
                self.advance(self.child(call, name, value, _keeper(ended), target))
            return ended

        def plan_ended(result: Promise[Outcome]) -> None:
            if not scope.is_cancelled:
                self._cancel_plan(call)
                then(call, failed(result.error) if result.error else result.value)

        if call.state is QUEUED:
            call.enter(RUNNING)
        scope.run(plan(generation, call, run_hook)).then(plan_ended)

    def _end_delay(self, call: Call) -> None:
        call.delay = None
        self.proceed(call)

    # After an attempt.

    def returned(self, call: Call, payload: Packed) -> None:
        generation = call.generation
        assert generation is not None
        end = self.end if call.items is None else self.streams.end_with
        if (generation.hooks or generation.handed_over) and gates.sees_results(call):
            self.run_after_call(call, payload, end)
        else:
            end(call, completed(payload))

    def exhausted(self, call: Call) -> None:
        self.streams.exhausted(call)

    def run_after_call(
        self, call: Call, result: Packed, then: Callable[[Call, Outcome], None]
    ) -> None:
        assert call.generation is not None
        call.gates.note_run()
        if error := handed_over.lost_gate(call, call.generation, self._routing):
            self.end(call, failed(error))
        else:
            self._follow(call, call.generation, gates.after_call(result), then)

    def lost(
        self, call: Call, reason: Reason, error: GenswapError, retry_after: float | None = None
    ) -> None:
        """An attempt has given no result, so the call ends, is retried, or resumes."""
        if call.is_ending:
            return
        call = retries.bearer(call, reason)
        verdict = retries.decide(call, reason, error, retry_after, self._random)
        if isinstance(verdict, Outcome):
            self.end(call, verdict)
            return
        if isinstance(verdict, retries.Resume):
            call.asks.outlive_attempt()
        self.let_go(call, reason)
        call.gates.forget_run()
        if call.job is not None:
            self.give_up_lease(call)
        if isinstance(verdict, retries.Retry):
            call.enter(CallState.RETRYING)
            delay = verdict.delay if call.client_job is None else 0  # Its client does the waiting.
            call.delay = self._timers.after(delay, self._end_delay, call)
            self.retried[call] = None
            retries.record(call, reason, error, verdict.delay, self._events)
        elif call.job is not None:
            call.enter(CallState.WAITING if call.asks.open else QUEUED)
            call.job.store_pause(call, None, 0)
            self.proceed(call)

    def interrupt(self, call: Call, reason: Reason) -> None:
        self.lost(call, reason, verdicts.interruption(call, reason))

    def evict(self, root: Call) -> None:
        """Cut a call short because it runs in a worker that has to go."""
        error = verdicts.interruption(root, Reason.RESTART, "a worker had to be replaced")
        # A job that is at work uses a retry, since it may be what makes each worker unfit.
        is_working_job = root.is_stored and root.state is RUNNING
        self.lost(root, Reason.ABORT if is_working_job else Reason.RESTART, error)

    # The end.

    def end(self, call: Call, outcome: Outcome) -> None:
        """End the call, unless something else has. A job's end is stored first."""
        if call.is_ending:
            return
        if call.job is None:
            self.finish(call, outcome)
        else:
            self.freeze(call, outcome.reason)
            outcome = verdicts.after_run(outcome) if call.gates.has_run else outcome
            stored = call.job.store_end(outcome)
            # Storing fails only when the supervisor exits, and the job then resumes at the start.
            stored.then(lambda _: None if stored.error else self.finish(call, outcome))

    def freeze(self, call: Call, reason: Reason) -> None:
        """Stop all that the call is doing, for good. `finish` must follow."""
        if call.is_ending:
            return
        call.enter(ENDING)
        if call.asks.open:
            call.asks.clear()
        if call.expiry is not None:
            self._timers.cancel(call.expiry)
        self.let_go(call, reason)

    def finish(self, call: Call, outcome: Outcome) -> None:
        if call.outcome is not None:
            return
        if call.gates.has_run:
            outcome = verdicts.after_run(outcome)
        call.outcome = outcome
        self.freeze(call, outcome.reason)
        call.enter(_LAST_STATES[outcome.state])
        self._unregister(call)
        if call.items is not None:
            self.streams.ended(call, call.items, outcome)
        is_of_live_code = call.attempts and not (call.generation and call.generation.is_on_trial)
        if is_of_live_code and call.target is None and verdicts.speaks_for_tool(outcome):
            self.worked[call.name] = outcome.error is None
        if call.on_end is not None:
            call.on_end(call)
            call.on_end = None
        if CallEnded in self._events.subscribers:
            self._events.publish(CallEnded(call, outcome))
        self.give_up_lease(call)

    def abandon(self, call: Call, reason: Reason = Reason.CALLER) -> None:
        """End a call whose maker no longer waits, and tell nobody. Its handler gets `reason`."""
        call.on_end = None
        self.freeze(call, reason)
        self.finish(call, verdicts.cancelled(Reason.CALLER))

    def _unregister(self, call: Call) -> None:
        if self.retried:
            self.retried.pop(call, None)
        if call.parent is not None:
            if call.parent.children:
                call.parent.children.pop(call, None)
            return
        del self.open[call.id]
        if call.session is not None:
            self._routing.leave_session(call.session, call)

    def let_go(self, call: Call, reason: Reason) -> None:
        """Drop the call's place in any queue, its plan, its attempt, and the calls below it."""
        if call.delay is not None:
            self._timers.cancel(call.delay)
            call.delay = None
        self.dispatcher.dequeue(call)
        if self.rerouting.unrouted:
            self.rerouting.unrouted.pop(call, None)
        if call.plan_scope is not None:
            self._cancel_plan(call)
        if call.children:
            for child in list(call.children):
                self.abandon(child, reason)
        if call.attempt is not None:
            self.dispatcher.halt(call.attempt, reason)

    def _cancel_plan(self, call: Call) -> None:
        scope, call.plan_scope = call.plan_scope, None
        assert scope is not None
        scope.cancel()

    def give_up_lease(self, call: Call) -> None:
        lease = call.lease
        if lease is not None:
            call.lease = None
            if not call.is_ending:  # An ended call keeps its generation, for its reply to name.
                call.generation = None
            lease.release()


def _has_just_passed_its_gate(call: Call) -> bool:
    """Such a plain call was under way when the stop began, and may still reach its tool."""
    return call.gates.policy is not None and call.job is None and not call.attempts


def _keeper(promise: Promise[Outcome]) -> Callable[[Call], None]:
    def keep(call: Call) -> None:
        assert call.outcome is not None
        promise.keep(call.outcome)

    return keep
