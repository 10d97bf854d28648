"""A prepared generation on trial: it serves its share until it is promoted or discarded.

This decides who the candidate is. `model/routing.py` sends it its calls, and `promotion.py` makes
it live through the same activation as any other generation.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from ...protocol import errors
from ...protocol.errors import GenswapError
from ...protocol.results import CandidateStatus, Receipt
from ..calls.verdicts import speaks_for_tool
from ..model.call import Call
from ..model.candidate import Candidate
from ..model.events import (
    CallEnded,
    CandidateDiscarded,
    CandidatePromoted,
    CandidateReady,
    CandidateShare,
    Events,
)
from ..model.generation import Generation
from ..model.launch import Copy
from ..model.routing import Routing
from ..model.seat import Seat, Served
from ..model.states import Phase
from ..tasks.promises import Promise, first, kept
from .preparation import Prepared
from .retirement import Retirement


class Trial(Struct, eq=False):
    candidate: Candidate
    prepared: Prepared
    receipt: Receipt  # That of the deploy which made it the candidate.
    is_forced: bool  # That deploy had `force`, so its promotion keeps nothing warm.
    stop_counting: Callable[[], None]
    ended: Promise[Receipt]  # Kept at its promotion. It fails at a discard or a stop.
    promotion: Promise[None]  # This is unsettled while a promotion is being stored.

    def check_alive(self, live: Generation | None) -> None:
        """A promotion must not put a seat that has no worker in the place of a live one."""
        for seat in self.prepared.generation.seats.values():
            if not (seat.serving or (live and live.keeps(seat))):
                what = "keeps dying" if seat.quick_deaths > 1 else "is being restarted"
                raise errors.DeployFailedError(
                    f"{seat.name} failed as a candidate: its worker {what}.",
                    "`genswap logs` shows why. Discard it, or promote it once it serves again.",
                    {"plugin": seat.name, "phase": "setup"},
                )


class Canary:
    def __init__(self, events: Events, routing: Routing, retirement: Retirement) -> None:
        self._events = events
        self._routing = routing
        self._retirement = retirement
        self.trial: Trial | None = None

    def check(self, copy: Copy, reused: Mapping[str, Seat]) -> None:
        """Refuse a generation that cannot serve beside the live one."""
        if (live := self._routing.live) is None:
            raise errors.BadRequestError(
                "Nothing is live, so a candidate would have nothing to stand beside.",
                "Deploy the first generation without `canary`.",
            )
        for name, spec in copy.bundle.plugins.items():
            old = live.seats.get(name)
            is_exclusive = spec.config.exclusive or (old and old.spec.config.exclusive)
            if is_exclusive and (old is None or reused.get(name) is not old):
                raise errors.BadRequestError(
                    f"{name} is exclusive, so a candidate cannot have a worker of its own for it.",
                    "Deploy that change without `canary`. `probation` still rolls back a bad one.",
                    {"plugin": name},
                )

    def begin(self, prepared: Prepared, receipt: Receipt, share: float, force: bool) -> Trial:
        self.discard("a later candidate took its place")
        generation = prepared.generation
        for seat in prepared.fresh:
            seat.served = Served(generation.id, generation.settings)
        generation.enter(Phase.CANDIDATE)
        candidate = self._routing.candidate = Candidate(generation, share)
        stop_counting = self._events.subscribe(CallEnded, self._count)
        # A worker that crashes during the trial is replaced, and must not fail the promotion. So
        # the first workers are forgotten, and `Trial.check_alive` looks at the seats instead.
        prepared = replace(prepared, workers=[])
        self.trial = Trial(
            candidate, prepared, receipt, force, stop_counting, Promise(), kept(None)
        )
        self._events.publish(
            CandidateReady(generation.id, receipt.previous, share, receipt.started)
        )
        return self.trial

    def find(self, expect: str | None) -> Trial:
        self._routing.check_running()
        if self.trial is None:
            raise errors.NotFoundError(
                "There is no candidate.",
                "`genswap deploy --canary SHARE` makes one. Any other deploy or a restart ends it.",
            )
        if expect not in (None, id := self.trial.receipt.generation):
            self._routing.refusals += 1
            raise errors.PluginBundleStaleError(
                f"The request is for the candidate {expect}, but the candidate is {id}.",
                "`genswap status` shows the candidate.",
                {"loaded": expect, "deployed": id},
            )
        return self.trial

    def set_share(self, expect: str | None, share: float) -> Receipt:
        trial = self.find(expect)
        trial.candidate.share = share
        self._events.publish(CandidateShare(trial.receipt.generation, share))
        return replace(trial.receipt, canary=share, changed=False, swap_ms=0.0, warnings=[])

    async def discard_for_user(self, expect: str | None) -> CandidateStatus:
        """This waits for no deploy, only for a promotion that is already being stored."""
        while not (trial := self.find(expect)).promotion.done:
            await first(trial.promotion)
        self.discard("it was asked for")
        return trial.candidate.status()

    def discard(self, reason: str, error: GenswapError | None = None) -> None:
        """From here on it gets no new call or hold. Those that it has drain as after a swap."""
        if (trial := self._end()) is None:
            return
        candidate, generation = trial.candidate, trial.candidate.generation
        generation.enter(Phase.DRAINING)
        self._routing.discarded.append(generation.id)
        self._events.publish(
            CandidateDiscarded(generation.id, reason, candidate.calls, candidate.failures)
        )
        self._retirement.drain(generation)
        message = f"The candidate {generation.id} was discarded in its probation, since {reason}."
        trial.ended.fail(error or errors.CallCancelledError(message, "Deploy it again to retry."))

    def give_way_to(self, prepared: Prepared) -> None:
        """A generation is about to go live, so the candidate is either promoted or discarded."""
        if self.trial is None or self.trial.prepared.generation is not prepared.generation:
            self.discard("another generation went live")
        else:
            status = self.trial.candidate.status()
            self._end()
            self._events.publish(
                CandidatePromoted(status.generation, status.calls, status.failures)
            )

    def _end(self) -> Trial | None:
        trial, self.trial, self._routing.candidate = self.trial, None, None
        if trial is not None:
            trial.stop_counting()
        return trial

    def _count(self, ended: CallEnded) -> None:
        call, outcome, candidate = ended.call, ended.outcome, self._routing.candidate
        is_from_a_user = call.parent is None and not call.is_own
        if candidate and call.generation is candidate.generation and is_from_a_user:
            candidate.calls += 1
            has_failed = outcome.error is not None and speaks_for_tool(outcome)
            candidate.failures += has_failed and not self._is_misspelt(call)

    def _is_misspelt(self, call: Call) -> bool:
        """Whether it names a tool that neither side has, which is its caller's fault."""
        sides = (call.generation, self._routing.live)
        return call.plan is None and not any(it and it.has_tool(call.name) for it in sides)
