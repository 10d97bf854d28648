"""All the clients, and the one client that a wrapped server takes them for.

A client on stdio is alone, so the server is told just what it said. Over HTTP one process serves
clients that come and go, and its handshake cannot wait for them. It is told that it may ask, and
the front refuses for a client that cannot be asked. It gets every client's subscriptions and the
most verbose log level, and the front hands each client its share. It is offered no roots, since a
server that keeps them would apply one client's to all. If it asks all the same, that is a question
like any other, for the client whose call is running.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ...protocol.errors import GenswapError
from ...worker.mcp import jsonrpc
from ...worker.mcp.child import ClientState
from ...worker.mcp.chores import beside
from ...worker.mcp.jsonrpc import Json, RpcError
from ...worker.mcp.running import LEVELS
from ..backends import Backend
from .caller import Caller
from .eras import checked_level

MOST_SUBSCRIPTIONS = 1000  # Of one client.
_MAY_ASK: Json = {"elicitation": {"form": {}, "url": {}}, "sampling": {}}


class Audience:
    def __init__(self, backend: Backend, is_wrapped: bool, is_shared: bool) -> None:
        self.greeted = asyncio.Event()  # It is known what to tell a wrapped server at its start.
        self._backend = backend
        self._is_wrapped = is_wrapped
        self._is_shared = is_shared
        self._callers: dict[str, Caller] = {}
        self._told = ClientState()
        self._stuck: set[str] = set()  # Subscriptions that the server refuses to end.
        self._turn = asyncio.Lock()  # One change at a time, so that each gets its own answer.
        self._has_warned = False
        if is_shared:
            self._remember()

    def meet(self, caller: Caller) -> None:
        """Take note of a new client, or of one that says anew who it is."""
        self._callers[caller.id] = caller
        if not self._is_shared:
            self._remember()
        elif not caller.is_stateless:
            self._settle_soon()

    def part(self, caller: Caller) -> None:
        self._callers.pop(caller.id, None)
        self._backend.part(caller.id)
        if caller.said.subscriptions or not caller.is_stateless:
            self._settle_soon()

    def announce(self, method: str, params: Json) -> None:
        if not self._backend.divert(method, params, self._tell_one):
            for caller in self._callers.values():
                caller.tell(method, params, not self._is_shared)

    def _tell_one(self, id: str | None, method: str, params: Json) -> None:
        for caller in self._callers.values():
            if caller.id == id or not self._is_shared:
                caller.tell(method, params, is_alone=True)

    async def set_level(self, caller: Caller, level: object) -> Json:
        """Only levels that must be compared need be the protocol's. A server may know others."""
        if self._is_shared or not isinstance(level, str):
            level = checked_level(level)
        async with self._turn:
            before, caller.said.log_level = caller.said.log_level, level
            return await self._replay(undo=lambda: setattr(caller.said, "log_level", before))

    async def subscribe(self, caller: Caller, uri: str) -> Json:
        """Two listens may name one URI, so it counts as often as it is subscribed to."""
        async with self._turn:
            uris = caller.said.subscriptions
            if len(uris) >= MOST_SUBSCRIPTIONS:
                problem = f"A client may have {MOST_SUBSCRIPTIONS} subscriptions. End one first."
                raise RpcError(jsonrpc.INVALID_PARAMS, problem)
            uris.append(uri)
            try:
                return await self._replay(undo=lambda: uris.remove(uri))
            except asyncio.CancelledError:
                _ = self.unsubscribe(caller, [uri])
                raise

    async def end_subscription(self, caller: Caller, uri: str) -> Json:
        """A client that is alone gets the server's own answer, which may be a refusal."""
        uris = caller.said.subscriptions
        if self._is_shared:
            await asyncio.shield(self.unsubscribe(caller, [uri] * uris.count(uri)))
            return {}
        async with self._turn:
            ended = [uri] * uris.count(uri)
            uris[:] = [each for each in uris if each != uri]
            return await self._replay(undo=lambda: uris.extend(ended))

    def unsubscribe(self, caller: Caller, uris: list[str]) -> asyncio.Task[None]:
        """It holds for the client at once. The task ends when the server has been told."""
        for uri in uris:
            with contextlib.suppress(ValueError):
                caller.said.subscriptions.remove(uri)
        return beside(self._settle())

    def fetch_roots(self, caller: Caller) -> None:
        if not (self._is_wrapped and "roots" in caller.said.capabilities):
            return
        if not self._is_shared:
            _ = beside(self._fetch_roots(caller))
        elif not self._has_warned:
            self._has_warned = True
            said = "clients share the server under --http, so it is not told of a client's roots"
            print(f"genswap: {said}. Give it its folders as arguments.", file=sys.stderr)

    async def _fetch_roots(self, caller: Caller) -> None:
        with contextlib.suppress(RpcError, TypeError):
            roots: Any = (await caller.peer.request("roots/list", {})).get("roots", ())
            caller.said.roots = list(roots)
            await self._settle()

    def _settle_soon(self) -> None:
        if self._merge() != self._told:
            _ = beside(self._settle())

    async def _settle(self) -> None:
        """Tell the server of a change that it cannot refuse, such as a client's leaving."""
        async with self._turn:
            ended = set(self._told.subscriptions) - set(self._merge().subscriptions)
            with contextlib.suppress(RpcError):
                # A subscription that the server refuses to end is kept. Otherwise the server would
                # be asked again at the next change, and another client would get the refusal.
                await self._replay(undo=lambda: self._stuck.update(ended))

    async def _replay(self, undo: Callable[[], object]) -> Json:
        self._remember()
        try:
            return await self._backend.replay()
        except GenswapError:  # The next generation reads it when it starts.
            return {}
        except RpcError:  # The server has refused it, so the next one is not told.
            undo()
            self._remember()
            raise

    def _remember(self) -> None:
        self._told = self._merge()
        self._backend.remember(self._told)
        self.greeted.set()

    def _merge(self) -> ClientState:
        callers = self._callers.values()
        uris = sorted(self._stuck.union(*(each.said.subscriptions for each in callers)))
        if not self._is_shared:
            return replace(next(iter(callers)).said, subscriptions=uris)
        levels = [each.said.log_level for each in callers if not each.is_stateless]
        level = None
        if any(levels) or self._told.log_level:
            # A level cannot be taken back, and a client that set none must not lose messages.
            level = min((each or LEVELS[0] for each in levels), key=LEVELS.index, default=LEVELS[0])
        return ClientState(capabilities=_MAY_ASK, log_level=level, subscriptions=uris)
