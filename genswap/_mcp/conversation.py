"""Sees one call through: passes on its progress, and puts its asks to the client.

In the handshake era an ask is a request to the client. In the stateless era it ends the client's
request with `input_required`, and the call waits here, in its own generation, for the next one.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from .._client.asynchronous import AsyncCall
from .._client.steps import control
from ..protocol.errors import GenswapError
from ..protocol.results import CallEvent
from ..worker.mcp import jsonrpc
from ..worker.mcp.jsonrpc import Json, Peer, RpcError
from .backends import PROGRESS, Backend

_PATIENCE = 3600  # For a stateless client to come back with its answer.
_NEEDS = {
    "elicitation/create": "elicitation",
    "sampling/createMessage": "sampling",
    "roots/list": "roots",
}
_Parked = tuple[AsyncCall, AsyncIterator[CallEvent], CallEvent, asyncio.TimerHandle]


class Conversations:
    def __init__(self, peer: Peer, backend: Backend) -> None:
        self._peer = peer
        self._backend = backend
        self._parked: dict[str, _Parked] = {}
        self._chores: set[asyncio.Task[None]] = set()

    async def attend(
        self, method: str, params: Json, capabilities: Json, is_stateless: bool
    ) -> tuple[Json, str | None]:
        """The result, and the generation that gave it."""
        if is_stateless and "requestState" in params:
            call, events = await self._resume(params)
        else:
            started = await self._backend.start(method, params, "")
            if isinstance(started, dict):
                return started, None
            call, events = started, started.events()
        token, asking = jsonrpc.meta_of(params).get("progressToken"), []
        reached = 0  # The number must rise, also where a plugin gives none.
        try:
            async for event in events:
                if event.kind == "progress":
                    kind, said = self._backend.notification(event.value)
                    if kind != PROGRESS:
                        self._peer.notify(kind, said)
                    elif token is not None:
                        progress = {"progress": reached + 1, **said, "progressToken": token}
                        reached = progress["progress"]
                        self._peer.notify(kind, progress)
                elif event.kind == "ask":
                    request = self._backend.question(event.question)
                    if _NEEDS.get(request["method"], "elicitation") not in capabilities:
                        await self._answer(call, event, _refusal(request["method"]))
                    elif is_stateless:
                        return self._park(call, events, event, request), None
                    else:  # Beside this loop, which must see it if the call ends meanwhile.
                        asking.append(self._beside(self._ask(call, event, request)))
        except asyncio.CancelledError:
            _ = self._beside(_cancel(call))
            raise
        finally:
            for task in asking:
                task.cancel()
        return await self._backend.result(call), call._generation()

    async def _ask(self, call: AsyncCall, ask: CallEvent, request: Json) -> None:
        try:
            response = {"result": await self._peer.request(request["method"], request["params"])}
        except RpcError as error:
            response = {"error": error.body}
        await self._answer(call, ask, response)

    async def _answer(self, call: AsyncCall, ask: CallEvent, response: Json) -> None:
        allow, value = self._backend.answer(response)
        arguments = {"id": call.id, "ask_id": ask.ask_id, "allow": allow, "value": value}
        with contextlib.suppress(GenswapError):  # The call has ended, and its result says how.
            await call._driver.run(control(call._driver, "answer", arguments))

    def _park(
        self, call: AsyncCall, events: AsyncIterator[CallEvent], ask: CallEvent, request: Json
    ) -> Json:
        state = os.urandom(12).hex()
        expiry = asyncio.get_running_loop().call_later(
            _PATIENCE, lambda: self._beside(_cancel(self._parked.pop(state)[0]))
        )
        self._parked[state] = (call, events, ask, expiry)
        return {
            "resultType": "input_required",
            "inputRequests": {"ask": request},
            "requestState": state,
        }

    async def _resume(self, params: Json) -> tuple[AsyncCall, AsyncIterator[CallEvent]]:
        parked = self._parked.pop(str(params["requestState"]), None)
        if parked is None:
            raise RpcError(jsonrpc.INVALID_PARAMS, "This requestState is used up. Call again.")
        call, events, ask, expiry = parked
        expiry.cancel()
        responses = params.get("inputResponses")
        given = responses.get("ask") if isinstance(responses, dict) else None
        await self._answer(
            call, ask, {"result": given if isinstance(given, dict) else {"action": "decline"}}
        )
        return call, events

    def _beside(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.ensure_future(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return task


def _refusal(method: str) -> Json:
    if method == "elicitation/create":
        return {"result": {"action": "decline"}}
    return {
        "error": RpcError(jsonrpc.METHOD_NOT_FOUND, f"The client does not offer {method}.").body
    }


async def _cancel(call: AsyncCall) -> None:
    with contextlib.suppress(GenswapError):
        await call.cancel()
