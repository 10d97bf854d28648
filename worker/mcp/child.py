"""Speaks to an MCP server in either era of the protocol, and hides which.

Callers see the handshake era's shape: a request, perhaps some questions back, and a result.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from . import jsonrpc
from .jsonrpc import META, Json, Peer, RpcError, meta_of

LISTS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}
_ENVELOPE = [
    META + key for key in ("protocolVersion", "clientInfo", "clientCapabilities", "logLevel")
]
_MOST_PAGES = 1000
_ROOTS_PATIENCE = 2
Relay = Callable[[str, Json], Awaitable[Json]]  # Puts a request of the server's to the client.


class ClientState(Struct):
    """What a client has told the server so far. Each generation is told it again."""

    version: str = jsonrpc.HANDSHAKE_VERSIONS[-1]
    info: Json = {}
    capabilities: Json = {}
    roots: list[Any] | None = None  # Until the client has been asked, after its handshake.
    log_level: str | None = None
    subscriptions: list[str] = []


async def read_list(request: Callable[[str, Json], Awaitable[Json]], method: str) -> list[Any]:
    """All pages of one of `LISTS`."""
    found: list[Any] = []
    params: Json = {}
    for _ in range(_MOST_PAGES):
        page = await request(method, params)
        found += page.get(LISTS[method]) or []
        if not page.get("nextCursor"):
            break
        params = {"cursor": page["nextCursor"]}
    return found


class Child:
    def __init__(
        self,
        client: ClientState,
        on_notification: Callable[[str, Json], None],
        on_noise: Callable[[str], None],
    ) -> None:
        self.peer = Peer(self)
        self.hello: Json = {}  # The result of `initialize` or `server/discover`.
        self._client = client
        self._on_notification = on_notification
        self._on_noise = on_noise
        self._is_stateless = False
        self._replaying = asyncio.Lock()
        self._has_roots = asyncio.Event()
        self._tokens = itertools.count(1)
        self._running: dict[int, tuple[Relay | None, Callable[[Json], object] | None]] = {}
        self._listening: asyncio.Task[Json] | None = None

    async def shake_hands(self) -> None:
        """In the client's own era if the server knows it, since then nothing is translated."""
        ways = [self._initialize, self._discover]
        first, second = ways[::-1] if self._client.version == jsonrpc.STATELESS_VERSION else ways
        try:
            await first()
        except RpcError:
            await second()
        await self._tell(self._client, ClientState(roots=self._client.roots))

    async def replay(self, now: ClientState) -> Json:
        """Tell the server what has changed. Returns its response; what it refuses is not kept."""
        async with self._replaying:
            before, self._client = self._client, now
            response = await self._tell(now, before)
            if "error" in response:
                kept = {"log_level": before.log_level, "subscriptions": before.subscriptions}
                self._client = replace(now, **kept)
            return response

    async def _tell(self, now: ClientState, before: ClientState) -> Json:
        response: Json = {"result": {}}
        if now.roots is not None:
            self._has_roots.set()
        if self._is_stateless:
            if self._listening is None or now.subscriptions != before.subscriptions:
                self._listen()
            return response
        requests = [
            ("resources/subscribe", {"uri": uri})
            for uri in now.subscriptions
            if uri not in before.subscriptions
        ]
        requests += [
            ("resources/unsubscribe", {"uri": uri})
            for uri in before.subscriptions
            if uri not in now.subscriptions
        ]
        if now.log_level != before.log_level:
            requests.append(("logging/setLevel", {"level": now.log_level or ""}))
        for method, params in requests:
            try:
                response = {"result": await self.peer.request(method, params)}
            except RpcError as error:  # A new generation goes on: it may have dropped the feature.
                response = {"error": error.body}
        if now.roots != before.roots:
            self.peer.notify("notifications/roots/list_changed")
        return response

    async def request(
        self,
        method: str,
        params: Json,
        relay: Relay | None = None,
        on_progress: Callable[[Json], object] | None = None,
    ) -> Json:
        token = next(self._tokens)
        meta = {key: value for key, value in meta_of(params).items() if key not in _ENVELOPE}
        if on_progress is not None:
            meta["progressToken"] = token
        if self._is_stateless:
            meta = self._envelope() | meta_of(params) | meta
        params = {key: value for key, value in params.items() if key != "_meta"}
        params |= {"_meta": meta} if meta else {}
        self._running[token] = (relay, on_progress)
        try:
            result = await self.peer.request(method, params)
            # Only this process accepts its `requestState`, so the rounds are played out here.
            while result.get("resultType") == "input_required":
                again = {"inputResponses": await self._gather_input(result, relay)}
                again |= {key: result[key] for key in ("requestState",) if key in result}
                result = await self.peer.request(method, params | again)
            return result
        finally:
            del self._running[token]

    async def requested(self, method: str, params: Json, id: str | int) -> Json:
        # The handshake era does not say which call a request belongs to. The newest is likeliest,
        # and if that one ends first, it was another.
        tried: list[Relay] = []
        while relays := [each for each, _ in self._running.values() if each and each not in tried]:
            tried.append(relays[-1])
            try:
                return await self._answer(method, params, relays[-1])
            except asyncio.CancelledError:
                if (task := asyncio.current_task()) is None or task.cancelling():
                    raise
        return await self._answer(method, params, None)

    def notified(self, method: str, params: Json) -> None:
        if method == "notifications/progress":
            token = params.get("progressToken")
            _, on_progress = self._running.get(token if type(token) is int else 0, (None, None))
            if on_progress is not None:
                with contextlib.suppress(asyncio.CancelledError):  # The call is being stopped.
                    on_progress(params)
        elif method != "notifications/subscriptions/acknowledged":
            meta_of(params).pop(META + "subscriptionId", None)
            self._on_notification(method, params)

    def unreadable(self, problem: str, line: bytes, id: str | int | None) -> None:
        said = (
            f"The server wrote a line to stdout that {problem}: {line.decode(errors='replace')!r}."
        )
        self._on_noise(f"{said} Only MCP messages belong there; print to stderr.")
        self.peer.fail(id, RpcError(jsonrpc.INTERNAL_ERROR, said))

    async def _initialize(self) -> None:
        client = self._client
        version = client.version if client.version != jsonrpc.STATELESS_VERSION else None
        params = {
            "protocolVersion": version or jsonrpc.HANDSHAKE_VERSIONS[-1],
            "capabilities": client.capabilities,
            "clientInfo": self._envelope()[META + "clientInfo"],
        }
        self.hello = await self.peer.request("initialize", params)
        self.peer.notify("notifications/initialized")

    async def _discover(self) -> None:
        hello = await self.peer.request("server/discover", {"_meta": self._envelope()})
        if jsonrpc.STATELESS_VERSION not in hello.get("supportedVersions", ()):
            raise RpcError(jsonrpc.UNSUPPORTED_VERSION, "The server knows no version of ours.")
        self.hello, self._is_stateless = hello, True

    def _envelope(self) -> Json:
        client = self._client
        info = client.info or {"name": "genswap", "version": "0"}
        given = (jsonrpc.STATELESS_VERSION, info, client.capabilities, client.log_level)
        return {
            key: value for key, value in zip(_ENVELOPE, given, strict=True) if value is not None
        }

    def _listen(self) -> None:
        if self._listening is not None:
            self._listening.cancel()
        wanted: Json = {f"{kind}ListChanged": True for kind in ("tools", "prompts", "resources")}
        wanted["resourceSubscriptions"] = self._client.subscriptions
        params = {"notifications": wanted, "_meta": self._envelope()}
        self._listening = asyncio.ensure_future(self.peer.request("subscriptions/listen", params))
        self._listening.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _gather_input(self, result: Json, relay: Relay | None) -> Json:
        requests = result.get("inputRequests") or {}
        if not requests:
            await asyncio.sleep(0.05)  # It only wants to be asked again.
        return {
            key: await self._answer(each["method"], each.get("params") or {}, relay)
            for key, each in requests.items()
        }

    async def _answer(self, method: str, params: Json, relay: Relay | None) -> Json:
        if method == "ping":
            return {}
        is_stateless_client = self._client.version == jsonrpc.STATELESS_VERSION
        if method == "roots/list" and not (relay and is_stateless_client):
            if self._client.roots is None and "roots" in self._client.capabilities:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._has_roots.wait(), _ROOTS_PATIENCE)
            return {"roots": self._client.roots or []}
        if relay is not None:
            return await relay(method, params)
        if method == "elicitation/create":
            return {"action": "decline"}
        raise RpcError(jsonrpc.INVALID_REQUEST, f"{method} can be passed on only during a call.")
