"""Sees one call through: passes on its progress, and puts its asks to the client.

In the handshake era an ask is a request to the client. In the stateless era it ends the client's
request with `input_required`, and the call waits here, in its own generation, for the next one.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from typing import NamedTuple

from ..._client.asynchronous import AsyncCall
from ..._client.steps import control
from ...protocol.errors import GenswapError
from ...protocol.results import CallEvent
from ...worker.mcp import jsonrpc
from ...worker.mcp.chores import beside
from ...worker.mcp.jsonrpc import META, Id, Json, RpcError, meta_of
from ...worker.mcp.running import ASKABLE, LEVELS, LOG, PROGRESS, is_loud_enough
from ..backends import Backend
from . import eras
from .caller import Caller

_PATIENCE = 3600  # For a stateless client to come back with its answer.
_SHARED_PATIENCE = 300  # A waiting call keeps a shared server's questions from all other clients.
_MOST_PARKED = 1000
_NEEDS = {"sampling/createMessage": "sampling", "roots/list": "roots"}


class Request(NamedTuple):
    caller: Caller
    id: Id
    method: str
    params: Json
    is_stateless: bool

    @property
    def subject(self) -> tuple[object, ...]:
        return self.method, *(self.params.get(key) or None for key in ("name", "uri", "arguments"))

    def allows(self, question: Json) -> bool:
        """Whether its client can be asked this now."""
        offers = self.caller.said.capabilities
        if self.is_stateless:
            if self.method not in ASKABLE:
                return False
            offers = eras.capabilities_in(self.params)
        need = _NEEDS.get(question["method"], "elicitation")
        if question["method"] != "elicitation/create" or need not in offers:
            return need in offers
        modes = offers[need] if isinstance(offers[need], dict) else {}
        mode = question["params"].get("mode") or "form"
        return mode in modes or (mode == "form" and "url" not in modes)  # To name none means form.

    def hears(self, message: Json) -> bool:
        if self.is_stateless:
            return is_loud_enough(message, meta_of(self.params).get(META + "logLevel"))
        return is_loud_enough(message, self.caller.said.log_level or LEVELS[0])


class _Parked(NamedTuple):
    subject: tuple[object, ...]
    call: AsyncCall
    events: AsyncIterator[CallEvent]
    ask: CallEvent
    expiry: asyncio.TimerHandle


class Conversations:
    """All clients share this, since over HTTP an answer comes in a request of its own."""

    def __init__(self, backend: Backend, shares_server: bool) -> None:
        self._backend = backend
        self._patience = _SHARED_PATIENCE if shares_server else _PATIENCE
        self._parked: dict[str, _Parked] = {}

    async def attend(self, request: Request) -> tuple[Json, str | None]:
        """The result, and the generation that gave it."""
        caller, id, method, params, is_stateless = request
        if is_stateless and "requestState" in params:
            _, call, events, answered, _ = self._unpark(request)
        else:
            started = await self._backend.start(method, params, caller.id)
            if isinstance(started, dict):
                return started, None
            call, events, answered = started, started.events(), None
        token, asking = meta_of(params).get("progressToken"), []
        reached: float = 0  # The number must rise, also where a plugin gives none.
        try:
            if answered is not None:
                await self._answer(call, answered, {"result": _input_in(params)})
            async for event in events:
                if event.kind == "progress":
                    kind, said = self._backend.notification(event.value)
                    if kind == PROGRESS and token is not None:
                        progress = {"progress": reached + 1, **said, "progressToken": token}
                        if isinstance(progress["progress"], int | float):
                            reached = progress["progress"]
                        caller.peer.notify(kind, progress, id)
                    elif kind != PROGRESS and (kind != LOG or request.hears(said)):
                        caller.peer.notify(kind, said, id)
                elif event.kind == "ask":
                    question = self._backend.question(event.question)
                    if not request.allows(question):
                        await self._answer(call, event, _refusal(question["method"]))
                    elif is_stateless:
                        return self._park(request, call, events, event, question), None
                    else:  # Beside this loop, which must see it if the call ends meanwhile.
                        asking.append(beside(self._ask(request, call, event, question)))
        except asyncio.CancelledError:
            _ = beside(_cancel(call))
            raise
        finally:
            for task in asking:
                task.cancel()
        return await self._backend.result(call), call._generation()

    async def _ask(self, request: Request, call: AsyncCall, ask: CallEvent, question: Json) -> None:
        peer = request.caller.peer
        try:
            result = await peer.request(question["method"], question["params"], request.id)
            response = {"result": result}
        except RpcError as error:
            response = {"error": error.body}
        await self._answer(call, ask, response)

    async def _answer(self, call: AsyncCall, ask: CallEvent, response: Json) -> None:
        allow, value = self._backend.answer(response)
        arguments = {"id": call.id, "ask_id": ask.ask_id, "allow": allow, "value": value}
        with contextlib.suppress(GenswapError):  # The call has ended, and its result says how.
            await call._driver.run(control(call._driver, "answer", arguments))

    def _park(
        self,
        request: Request,
        call: AsyncCall,
        events: AsyncIterator[CallEvent],
        ask: CallEvent,
        question: Json,
    ) -> Json:
        if len(self._parked) >= _MOST_PARKED:
            self._give_up(next(iter(self._parked)))
        state = os.urandom(16).hex()  # Only the client that was asked can know it.
        expiry = asyncio.get_running_loop().call_later(self._patience, self._give_up, state)
        self._parked[state] = _Parked(request.subject, call, events, ask, expiry)
        return {
            "resultType": "input_required",
            "inputRequests": {"ask": question},
            "requestState": state,
        }

    def _give_up(self, state: str) -> None:
        parked = self._parked.pop(state)
        parked.expiry.cancel()
        _ = beside(_cancel(parked.call))

    def _unpark(self, request: Request) -> _Parked:
        state = str(request.params["requestState"])
        if state not in self._parked:
            raise RpcError(jsonrpc.INVALID_PARAMS, "This requestState is used up. Call again.")
        if self._parked[state].subject != request.subject:
            raise RpcError(jsonrpc.INVALID_PARAMS, "This requestState is another request's.")
        parked = self._parked.pop(state)
        parked.expiry.cancel()
        return parked


def _input_in(params: Json) -> Json:
    responses = params.get("inputResponses")
    given = responses.get("ask") if isinstance(responses, dict) else None
    return given if isinstance(given, dict) else {"action": "decline"}


def _refusal(method: str) -> Json:
    if method == "elicitation/create":
        return {"result": {"action": "decline"}}
    return {
        "error": RpcError(jsonrpc.METHOD_NOT_FOUND, f"The client does not offer {method}.").body
    }


async def _cancel(call: AsyncCall) -> None:
    with contextlib.suppress(GenswapError):
        await call.cancel()
