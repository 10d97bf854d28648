"""Takes a candidate the rest of its way, when a user asks or its probation has run out.

A promotion is the second half of a deploy. It waits in the same queue, and is stored before its
switch. If it fails, the candidate stays what it was.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from ...protocol import errors
from ...protocol.errors import GenswapError
from ...protocol.results import Receipt
from ..calls.machine import Calls
from ..model.orders import Order, unheard
from ..model.ports import Ports
from ..model.routing import Routing
from ..tasks.promises import Promise, first
from ..tasks.scopes import Scope
from .answers import Answers
from .canary import Canary, Trial
from .preparation import Prepared
from .probation import Probation
from .queue import DeployQueue
from .succession import Succession


class Promoter:
    def __init__(
        self,
        ports: Ports,
        scope: Scope,
        routing: Routing,
        calls: Calls,
        queue: DeployQueue,
        answers: Answers,
        canary: Canary,
        succession: Succession,
    ) -> None:
        self._ports = ports
        self._scope = scope
        self._routing = routing
        self._calls = calls
        self._queue = queue
        self._answers = answers
        self._canary = canary
        self._succession = succession

    async def promote(self, expect: str | None, report: Callable[[str], None] = unheard) -> Receipt:
        """The candidate is the one of this moment, and never one that a waiting deploy makes."""
        return await self._queue.admit(partial(self._promote, self._canary.find(expect)), report)

    def put_on_trial(
        self, prepared: Prepared, order: Order, receipt: Receipt, share: float
    ) -> Trial | None:
        """Make it the candidate. Returns its trial if a probation is going to end that."""
        trial = self._canary.begin(prepared, receipt, share, order.force)
        self._answers.note_success(receipt.generation)
        if not order.probation:
            return None
        # The live generation serves on, so the candidate is compared with what that does by now.
        live, worked = self._routing.live, self._calls.worked
        probation = Probation(self._ports, prepared, live, worked, order.probation)
        trial.ended.then(lambda _: probation.verdict.keep(None))
        self._scope.start(self._follow_verdict(trial, probation.verdict))
        return trial

    async def _follow_verdict(self, trial: Trial, verdict: Promise[None]) -> None:
        await first(verdict)
        error = verdict.error
        if error is None and not trial.ended.done:
            await first(promoted := self._queue.run(partial(self._promote, trial)))
            error = promoted.error
        await first(trial.promotion)  # One that a user has asked for overrules the probation.
        if error is not None and not trial.ended.done:
            is_untold = error is verdict.error  # A promotion logs its own failure.
            failure = self._answers.failure(error, trial.receipt.generation, record=is_untold)
            self._canary.discard(f"it failed its probation: {error.message.rstrip('.')}", failure)

    async def _promote(self, trial: Trial) -> Receipt:
        began, prepared, id = self._ports.timers.now(), trial.prepared, trial.receipt.generation
        if self._canary.find(id) is not trial:
            raise errors.NotFoundError(
                "A later deploy has replaced the candidate.", "Promote that."
            )
        order = Order(prepared.generation.source, force=trial.is_forced)
        activation = self._succession.activation(order, prepared.generation, is_step_back=False)
        trial.promotion = Promise()
        try:
            with self._queue.scope() as scope:
                trial.check_alive(self._routing.live)
                await scope.run(activation.make_way(prepared, order))
                trial.check_alive(self._routing.live)  # It may have died during the commit.
        except GenswapError as error:
            await activation.commit.take_back()
            raise self._answers.failure(error, id, record=True) from None
        else:
            swap_ms = self._answers.milliseconds_since(began)
            receipt = replace(trial.receipt, swap_ms=swap_ms, canary=None)
            self._succession.go_live(activation, prepared, order, receipt)
            trial.ended.keep(receipt)
            return receipt
        finally:
            trial.promotion.keep(None)
