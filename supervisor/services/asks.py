"""Questions for the user. They belong to the top-level call, which shows one at a time."""

from __future__ import annotations

from collections.abc import Callable

import msgspec

from ...protocol import errors
from ...protocol.results import CallEvent
from ..calls import verdicts
from ..calls.machine import Calls
from ..model import grants
from ..model.call import Call, OpenAsk
from ..tasks.promises import begin
from .job import ask_note
from .jobs import Jobs


class Asks:
    def __init__(self, calls: Calls, jobs: Jobs, new_id: Callable[[], str]) -> None:
        self._calls = calls
        self._jobs = jobs
        self._new_id = new_id

    def ask(
        self, call: Call, question: bytes, resume: Callable[[bytes | None], None]
    ) -> Callable[[], None]:
        """Call `resume` once the user allows. Returns a function that withdraws the question."""
        root, ask = call.root, OpenAsk(self._new_id(), question, grants.next_position(call))
        if grants.recall(root, ask.position, grants.digest("", question)) is not None:
            resume(None)
        elif root.is_own:  # Only the hook that asked ends. The other plugins are owed theirs.
            self._calls.end([*call.lineage()][-2], verdicts.declined())
        elif root.on_event is None:
            begin(self._jobs.stop([root.id], verdicts.declined()))
        else:
            ask.resume = resume
            root.asks += (ask,)
            self._calls.dispatcher.pause(root)
            if len(root.asks) == 1:
                self._show(root, ask)
        return lambda: self._withdraw(root, ask)

    async def answer(
        self, id: str, allow: bool, ask_id: str | None, value: bytes | None = None
    ) -> None:
        if id not in self._calls.open:
            await self._jobs.restored
        root = self._calls.open.get(id)
        ask = root.asks[0] if root and root.asks else None
        if root is None or ask is None or ask.answered:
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
        ask.answered = True
        try:
            if allow:
                await self._allow(root, ask, value)
            else:
                await self._jobs.stop([id], verdicts.declined())
        except errors.StorageFailedError:
            ask.answered = False
            raise

    async def _allow(self, root: Call, ask: OpenAsk, value: bytes | None) -> None:
        request = grants.digest("", ask.question)
        if root.job is not None:
            await root.job.store_notes({**grants.note(ask.position, request, ""), "ask": None})
        grants.remember(root, ask.position, request, "")
        if ask in root.asks:
            self._close(root, ask)
            if ask.resume is not None:
                ask.resume(value)
            else:
                self._calls.proceed(root)

    def _show(self, root: Call, ask: OpenAsk) -> None:
        def announce(_: object = None) -> None:
            if ask in root.asks:
                root.announce(CallEvent("ask", question=msgspec.Raw(ask.question), ask_id=ask.id))

        if root.job is None:
            announce()
        else:
            # Shown even if it cannot be stored: a restart then only asks again.
            root.job.store_notes({"ask": ask_note(ask)}).then(announce)

    def _withdraw(self, root: Call, ask: OpenAsk) -> None:
        if ask.resume is not None and ask in root.asks:
            if root.job is not None and ask is root.asks[0]:
                root.job.store_notes({"ask": None})
            self._close(root, ask)

    def _close(self, root: Call, ask: OpenAsk) -> None:
        was_shown = ask is root.asks[0]
        root.asks = tuple(each for each in root.asks if each is not ask)
        if not root.asks:
            self._calls.dispatcher.unpause(root)
        elif was_shown:
            self._show(root, root.asks[0])
