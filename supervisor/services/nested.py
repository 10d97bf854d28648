"""Serves what a running handler asks for: call, stream, spawn, ask, checkpoint and progress."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import msgspec

from ...protocol import errors, messages, values
from ...protocol.errors import GenswapError
from ...protocol.results import CallEvent
from ..calls.machine import Calls
from ..model.call import Attempt, Call
from ..model.call_parts import request_digest
from ..model.ports import Ports
from ..model.seat import Worker
from ..tasks.promises import Promise
from ..tasks.scopes import Scope
from . import permissions
from .asks import Asker
from .job import grant_note
from .jobs import Jobs
from .nested_stream import NestedStream, closed


class Nested:
    def __init__(self, ports: Ports, scope: Scope, calls: Calls, jobs: Jobs, asker: Asker) -> None:
        self._launcher = ports.launcher
        # This is not the attempt's scope, since a write that has begun must be seen through.
        self._scope = scope
        self._calls = calls
        self._dispatcher = calls.dispatcher
        self._jobs = jobs
        self._asker = asker

    def receive(
        self, worker: Worker, message: messages.Request | messages.Progress | messages.Withdraw
    ) -> None:
        attempt = self._dispatcher.find(worker, message.attempt)
        if attempt is None or attempt.halted:
            return  # The worker has been sent a halt, which wakes the handler.
        self._dispatcher.clocks.heard(attempt.call)
        if isinstance(message, messages.Progress):
            attempt.call.announce(CallEvent("progress", value=msgspec.Raw(message.payload)))
        elif isinstance(message, messages.Request):
            self._serve(attempt, message)
        else:
            self._withdraw(attempt, message.request)

    def _withdraw(self, attempt: Attempt, request: int) -> None:
        if attempt.streams and (stream := attempt.streams.pop(request, None)) is not None:
            stream.close()
        elif (withdraw := self._close(attempt, request)) is not None:
            withdraw()

    def _serve(self, attempt: Attempt, request: messages.Request) -> None:
        call, answer = attempt.call, partial(self._answer, attempt, request.request)
        requests = attempt.requests = attempt.requests or {}
        if request.request in requests or request.request in (attempt.streams or ()):
            return  # Only a confined worker would repeat a number, to lose track of the first.
        requests[request.request] = _nothing
        worker, size = attempt.worker, permissions.size_of(request.payload)

        def store(work: Coroutine[Any, Any, bytes]) -> None:
            worker.storing += size
            self._scope.run(work).then(settled)

        def settled(promise: Promise[bytes]) -> None:
            worker.storing -= size
            go_on, root = partial(answer, promise.value or values.NIL, promise.error), call.root
            # As for any job, a nested call's checkpoint is not stored.
            if root.client_job and not promise.error and (call is root or request.kind == "spawn"):
                root.client_job.when_confirmed(go_on)
                root.send_checkpoint()
            else:
                go_on()

        def ended(child: Call) -> None:
            assert child.outcome is not None
            answer(bytes(child.outcome.value), child.outcome.error)

        def allowed(value: bytes | None) -> None:
            answer(values.pack(value or True), None)

        if refusal := self._judge(attempt, request):
            answer(values.NIL, refusal)
        elif request.kind == "checkpoint":
            store(self._checkpoint(call, request.payload))
        elif request.kind == "spawn":
            store(self._spawn(call, request))
        elif request.kind == "room":
            self._calls.streams.ask_for_room(attempt, lambda room: answer(room, None))
        else:
            attempt.lend_slot()
            if request.kind == "call":
                child = self._calls.child(
                    call, request.name, request.payload, ended, trace=request.trace
                )
                requests[request.request] = partial(self._calls.abandon, child)
                self._calls.advance(child)
            elif request.kind == "stream":
                stream = NestedStream(self._calls, call, request)
                attempt.streams = (attempt.streams or {}) | {request.request: stream}
                stream.pull(answer)
                self._calls.advance(stream.call)
            elif request.kind == "more":
                opened = (attempt.streams or {}).get(values.unpack(request.payload))
                opened.pull(answer) if opened else answer(values.NIL, closed())
            else:
                withdraw = self._asker.ask(call, request.payload, allowed)
                if request.request in requests:  # Otherwise it was answered there and then.
                    requests[request.request] = withdraw
            self._dispatcher.make_use_of(attempt.worker)

    def _judge(self, attempt: Attempt, request: messages.Request) -> GenswapError | None:
        """A confined handler's request may be refused, and counts until it is closed."""
        if (sandbox := attempt.worker.seat.spec.config.sandbox) is None:
            return None
        attempts = self._dispatcher.attempts_in(attempt.worker)
        refusal = permissions.refusal(attempt, request, sandbox, attempts)
        if request.kind in ("call", "ask", "more"):
            sizes = attempt.sizes = attempt.sizes or {}
            sizes[request.request] = permissions.size_of(request.payload)
        return refusal

    async def _checkpoint(self, call: Call, value: bytes) -> bytes:
        items = call.items
        mark = items.mark() if items else None
        if call.job is not None:
            await self._jobs.open[call.id].store_checkpoint(value, items)
        elif call.client_job is not None:
            call.client_job.note_save()
        call.grants.save(value)
        if items and mark:
            items.save(mark)
        return values.NIL

    async def _spawn(self, call: Call, asked: messages.Request) -> bytes:
        name, args, origin = asked.name, asked.payload, call.origin.below(asked.trace)
        grants, request = call.root.grants, request_digest(name, args)
        position = call.grants.next_position()
        id = grants.recall(position, request)
        if id is None:
            assert call.generation is not None
            call.generation.find(name)  # An unknown tool is refused now, and not when it is run.
            grants.note_spawn()
            note = partial(grant_note, position, request)
            id = await self._jobs.start(
                name, args, call.session, origin=origin, parent=call, remember=note
            )
            grants.remember(position, request, id)
        return values.pack(id)

    def _answer(
        self, attempt: Attempt, request: int, payload: bytes, error: GenswapError | None
    ) -> None:
        if self._close(attempt, request) is not None:
            self._dispatcher.clocks.heard(attempt.call)
            remaining = self._dispatcher.clocks.remaining(attempt)
            failure = errors.to_wire(error) if error else None
            answer = messages.Answer(attempt.id, request, payload, failure, remaining)
            self._launcher.send(attempt.worker, answer)

    def _close(self, attempt: Attempt, request: int) -> Callable[[], object] | None:
        """How to withdraw the request, if it was still open."""
        if not attempt.requests or request not in attempt.requests:
            return None
        withdraw = attempt.requests.pop(request)
        if attempt.sizes:
            attempt.sizes.pop(request, None)
        if not attempt.requests:
            attempt.reclaim_slot()
        return withdraw


def _nothing() -> None:
    pass
