"""Carries requests to an MCP server of either era, and its messages back, and hides which era.

Callers see the handshake era's shape: a request, perhaps some questions back, and a result.
"""

from __future__ import annotations

import asyncio
import itertools
import os
from collections.abc import Callable

from . import jsonrpc
from .child import Child, ClientState, is_stateless
from .jsonrpc import META, Json, Peer, RpcError, meta_of
from .running import LOG, PROGRESS, Origin, Request, Running
from .tasks import MadeTasks, made_task, related_task

# These name a token or a request of ours, so they mean nothing to a client.
_ONLY_OURS = (PROGRESS, "notifications/subscriptions/acknowledged")


class Relay:
    def __init__(
        self,
        client: ClientState,
        on_notification: Callable[[str, Json], None],
        on_noise: Callable[[str], None],
    ) -> None:
        """`on_notification` gets those that belong to no running request."""
        self._on_notification = on_notification
        self._on_noise = on_noise
        self._tokens = itertools.count(1)
        self._running = Running(on_noise)
        self.peer = Peer(self)
        self.child = Child(self.peer, client, self._running)
        self.tasks = MadeTasks()

    async def request(self, method: str, params: Json, origin: Origin | None = None) -> Json:
        """With no `origin` the request is our own, and takes no questions or notifications."""
        token, their_token = next(self._tokens), meta_of(params).get("progressToken")
        if origin is None:
            return await self._exchange(method, self.child.addressed(params, token, None), None)
        level = self.child.level_for(method, params)
        request = Request(method, origin, is_stateless(method, params), level)
        request.fetches = params.get("taskId") if method == "tasks/result" else None
        self._running.begin(token, request)
        try:
            if request.level is not None:
                await self.child.suit_level()
            params = self.child.addressed(params, token, request.level)
            result = await self._exchange(method, params, request)
            if (task := made_task(result)) is not None:
                self.tasks.add(task["taskId"], token, their_token)
            return result
        except asyncio.CancelledError:
            request.is_cancelled = True
            raise
        finally:
            self._running.end(token)

    async def _exchange(self, method: str, params: Json, request: Request | None) -> Json:
        result = await self.peer.request(method, params)
        # Only this process accepts its `requestState`, so the rounds are played out here.
        while result.get("resultType") == "input_required":
            again = {key: result[key] for key in ("requestState",) if key in result}
            if questions := result.get("inputRequests"):
                again["inputResponses"] = {
                    key: await self._input(each["method"], each.get("params") or {}, request)
                    for key, each in questions.items()
                }
            else:
                await asyncio.sleep(0.05)  # It only wants to be asked again.
            result = await self.peer.request(method, params | again)
        return result

    async def _input(self, method: str, params: Json, request: Request | None) -> Json:
        """The answer to a question of the stateless era, whose request is known."""
        if request is None or (self.child.knows_answer_to(method) and not request.is_stateless):
            return await self.child.answer_for_client(method)
        if params.get("mode") == "url" and not request.is_stateless:
            params = {"elicitationId": os.urandom(12).hex(), **params}  # That era requires one.
        return await request.origin.ask(method, params)

    async def requested(self, method: str, params: Json, id: str | int) -> Json:
        if method == "ping":
            return {}
        # We are told the roots of a client of the handshake era, and must ask for any other's.
        requests = self._running.requests.values()
        is_known = self.child.knows_answer_to(method) and not any(
            each.is_stateless for each in requests
        )
        if not is_known and (task := related_task(params)) is not None:
            marked = self.tasks.marked(method, params) or params
            return await self._running.ask_for_task(task, method, marked)
        answer = None if is_known else await self._running.ask(method, params)
        return await self.child.answer_for_client(method) if answer is None else answer

    def notified(self, method: str, params: Json) -> None:
        token = params.get("progressToken") if method == PROGRESS else None
        if type(token) is int and (request := self._running.requests.get(token)):
            request.tell(method, params)
        elif (marked := self.tasks.marked(method, params)) is not None:
            self._on_notification(method, marked)
        elif method not in _ONLY_OURS and not (method == LOG and self._running.log(params)):
            meta_of(params).pop(META + "subscriptionId", None)
            self._on_notification(method, params)

    def unreadable(self, problem: str, line: bytes, id: str | int | None) -> None:
        said = (
            f"The server wrote a line to stdout that {problem}: {line.decode(errors='replace')!r}."
        )
        self._on_noise(f"{said} Only MCP messages belong there; print to stderr.")
        self.peer.fail(id, RpcError(jsonrpc.INTERNAL_ERROR, said))
