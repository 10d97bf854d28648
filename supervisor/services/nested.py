"""Serves what a running handler wants from its context: call, spawn, ask, checkpoint, progress."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import msgspec

from ...protocol import errors, messages, values
from ...protocol.errors import GenswapError
from ...protocol.results import CallEvent
from ..calls.machine import Calls
from ..model import grants
from ..model.call import Attempt, Call
from ..model.ports import Launcher
from ..model.routing import Worker
from ..tasks.promises import Promise, begin
from .asks import Asks
from .jobs import Jobs


class Nested:
    def __init__(self, calls: Calls, jobs: Jobs, asks: Asks, launcher: Launcher) -> None:
        self._calls = calls
        self._dispatcher = calls.dispatcher
        self._jobs = jobs
        self._asks = asks
        self._launcher = launcher

    def receive(
        self, worker: Worker, message: messages.Request | messages.Progress | messages.Withdraw
    ) -> None:
        attempt = worker.attempts.get(message.attempt)
        if attempt is None or attempt.halted:
            return  # The worker has been sent a halt, which wakes the handler.
        self._dispatcher.heard(attempt.call)
        if isinstance(message, messages.Progress):
            attempt.call.announce(CallEvent("progress", value=msgspec.Raw(message.payload)))
        elif isinstance(message, messages.Request):
            self._serve(attempt, message)
        elif (withdraw := self._close(attempt, message.request)) is not None:
            withdraw()

    def _serve(self, attempt: Attempt, request: messages.Request) -> None:
        call, answer = attempt.call, partial(self._answer, attempt, request.request)
        requests = attempt.requests = attempt.requests or {}
        requests[request.request] = _nothing

        def settled(promise: Promise[bytes]) -> None:
            answer(promise.value or values.NIL, promise.error)

        def ended(child: Call) -> None:
            assert child.outcome is not None
            answer(bytes(child.outcome.value), child.outcome.error)

        if request.kind == "checkpoint":
            begin(self._checkpoint(call, request.payload)).then(settled)
        elif request.kind == "spawn":
            begin(self._spawn(call, request.name, request.payload)).then(settled)
        else:
            self._dispatcher.lend_slot(attempt)
            if request.kind == "call":
                child = self._calls.child(call, request.name, request.payload, ended)
                requests[request.request] = partial(self._calls.abandon, child)
                self._calls.advance(child)
            else:
                withdraw = self._asks.ask(
                    call,
                    request.payload,
                    lambda value: answer(values.pack(value or True), None),
                )
                if request.request in requests:
                    requests[request.request] = withdraw
            self._dispatcher.pump(attempt.worker.seat)

    async def _checkpoint(self, call: Call, value: bytes) -> bytes:
        if call.job is not None:
            await call.job.store_checkpoint(value)
        call.checkpoint = value
        if call.parent is None:
            grants.restart(call)
        return values.NIL

    async def _spawn(self, call: Call, name: str, args: bytes) -> bytes:
        root, request = call.root, grants.digest(name, args)
        position = grants.next_position(call)
        id = grants.recall(root, position, request)
        if id is None:
            assert call.generation is not None
            call.generation.find(name)
            root.has_spawned = True
            note = partial(grants.note, position, request)
            id = await self._jobs.start(name, args, call.session, parent=call, remember=note)
            grants.remember(root, position, request, id)
        return values.pack(id)

    def _answer(
        self, attempt: Attempt, request: int, payload: bytes, error: GenswapError | None
    ) -> None:
        if self._close(attempt, request) is not None:
            self._dispatcher.heard(attempt.call)
            remaining = self._dispatcher.remaining(attempt)
            failure = errors.to_wire(error) if error else None
            answer = messages.Answer(attempt.id, request, payload, failure, remaining)
            self._launcher.send(attempt.worker, answer)

    def _close(self, attempt: Attempt, request: int) -> Callable[[], object] | None:
        """How to withdraw the request, if it was still open."""
        if not attempt.requests or request not in attempt.requests:
            return None
        withdraw = attempt.requests.pop(request)
        if not attempt.requests:
            self._dispatcher.reclaim_slot(attempt)
        return withdraw


def _nothing() -> None:
    pass
