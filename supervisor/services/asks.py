"""Questions for the user. They belong to the top-level call, which shows one at a time."""

from __future__ import annotations

from collections.abc import Callable

from ...protocol import errors
from ...protocol.results import CallEvent
from ..calls import verdicts
from ..calls.machine import Calls
from ..model.call import Call
from ..model.call_parts import OpenAsk, request_digest
from ..model.ports import Ports
from ..model.states import CallState
from ..tasks.scopes import Scope
from .job import ask_event
from .jobs import Jobs


class Asker:
    def __init__(self, ports: Ports, scope: Scope, calls: Calls, jobs: Jobs) -> None:
        self._new_id = ports.new_id
        self._scope = scope
        self._calls = calls
        self._jobs = jobs

    def ask(
        self, call: Call, question: bytes, resume: Callable[[bytes | None], None]
    ) -> Callable[[], None]:
        """Call `resume` once the user allows. Returns a function that withdraws the question."""
        root = call.root
        position, job = call.grants.next_position(), root.client_job
        id = self._new_id() if job is None else job.ask_id(position, question)
        ask = OpenAsk(id, question, position, resume)
        if root.grants.recall(ask.position, request_digest("", question)) is not None:
            resume(None)
        elif root.is_own:  # Only the hook that asked ends. The other plugins are owed theirs.
            self._calls.end([*call.lineage()][-2], verdicts.declined())
        elif root.on_event is None:
            self._scope.start(self._jobs.stop([root.id], verdicts.declined()))
        else:
            root.asks.add(ask)
            root.enter(CallState.WAITING)
            self._calls.dispatcher.clocks.stop_below(root)
            if len(root.asks.open) == 1:
                self._show(root, ask)
        return lambda: self._withdraw(root, ask)

    async def answer(
        self, id: str, allow: bool, ask_id: str | None, value: bytes | None = None
    ) -> None:
        if id not in self._calls.open:
            await self._jobs.restoring.done()
        root = self._calls.open.get(id)
        ask = root.asks.open[0] if root and root.asks.open else None
        if root is None or ask is None or ask.is_answered:
            info = await self._jobs.info(id)
            raise errors.BadRequestError(
                f"{info.name} ({id}) has no open ask: it is {info.state}.",
                "An ask takes one answer. `genswap jobs show ID` shows what is open.",
            )
        if ask_id not in (None, ask.id):
            raise errors.BadRequestError(
                f"The open ask of {root.name} ({id}) is {ask.id}, not {ask_id}.",
                "Read the question that is open now, and answer that one.",
            )
        ask.is_answered = True  # A second answer is refused even while this one is being stored.
        try:
            if allow:
                await self._allow(root, ask, value)
            else:
                await self._jobs.stop([id], verdicts.declined())
        except errors.StorageFailedError:
            ask.is_answered = False
            raise

    async def _allow(self, root: Call, ask: OpenAsk, value: bytes | None) -> None:
        request = request_digest("", ask.question)
        if root.job is not None:
            await self._jobs.open[root.id].store_approval(ask.position, request)
        root.grants.remember(ask.position, request, "")
        if ask in root.asks.open:
            self._close(root, ask)
            if ask.resume is not None:
                ask.resume(value)
            else:
                self._calls.proceed(root)  # Its next attempt will find the approval.

    def _show(self, root: Call, ask: OpenAsk) -> None:
        def announce(_: object = None) -> None:
            if ask in root.asks.open:
                root.announce(ask_event(ask))

        if root.job is None:
            announce()
        else:
            # It is shown even if it cannot be stored, since a restart then only asks again.
            self._jobs.open[root.id].store_ask(ask).then(announce)

    def _withdraw(self, root: Call, ask: OpenAsk) -> None:
        if ask.resume is not None and ask in root.asks.open:
            if root.job is not None and ask is root.asks.open[0]:
                self._jobs.open[root.id].store_withdrawal()
            elif root.client_job is not None and ask is root.asks.open[0]:
                root.announce(CallEvent("ask_withdrawn", ask_id=ask.id))
            self._close(root, ask)

    def _close(self, root: Call, ask: OpenAsk) -> None:
        was_shown = ask is root.asks.open[0]
        root.asks.remove(ask)
        if not root.asks.open:
            root.enter(CallState.RUNNING if ask.resume else CallState.QUEUED)
            self._calls.dispatcher.clocks.restart_below(root)
        elif was_shown:
            self._show(root, root.asks.open[0])
