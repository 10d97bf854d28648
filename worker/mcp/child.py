"""Greets an MCP server in either era of the protocol, and tells it what its client has said.

The handshake era is told once and remembers. The stateless era is told with each request.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from . import jsonrpc
from .chores import beside
from .jsonrpc import META, Json, Peer, RpcError, meta_of
from .running import Running, rank

LISTS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}
CLIENT_FILE = "client.json"  # The front keeps a `ClientState` here, in the plugin's data folder.
_VERSION, _LEVEL = META + "protocolVersion", META + "logLevel"
_ENVELOPE = (_VERSION, META + "clientInfo", META + "clientCapabilities", _LEVEL)
_USUAL_LEVEL = "info"  # For a client of the handshake era that has set none, if one must be named.
_MOST_PAGES = 1000
_ROOTS_PATIENCE = 2
PROBE_PATIENCE = 3  # Some servers never answer a method that they do not know.
_Requester = Callable[[str, Json], Awaitable[Json]]


class ClientState(Struct):
    """What a client has told the server so far. Each generation is told it again."""

    version: str = jsonrpc.HANDSHAKE_VERSIONS[-1]
    info: Json = {}
    capabilities: Json = {}
    roots: list[Any] | None = None  # Until the client has been asked, after its handshake.
    log_level: str | None = None
    subscriptions: list[str] = []


async def read_list(request: _Requester, method: str) -> list[Any]:
    """All pages of one of `LISTS`, or of `tasks/list`."""
    pages, cursors = [await request(method, {})], set()
    while (cursor := pages[-1].get("nextCursor")) is not None and len(pages) < _MOST_PAGES:
        if str(cursor) in cursors:
            break
        cursors.add(str(cursor))
        if (page := await page_at(cursor, request, method, pages[0])) is None:
            break
        pages.append(page)
    return [item for page in pages for item in page.get(LISTS.get(method, "tasks")) or []]


async def page_at(cursor: object, request: _Requester, method: str, first: Json) -> Json | None:
    """An empty cursor is a cursor. But a server that means "no more" by it must still work.

    It then refuses the cursor or gives its `first` page again, and the result is None.
    """
    try:
        page = await request(method, {"cursor": cursor})
    except RpcError:
        if cursor != "":
            raise
        return None
    return None if page == first else page


class Child:
    def __init__(self, peer: Peer, client: ClientState, running: Running) -> None:
        self.hello: Json = {}  # The result of `initialize` or `server/discover`.
        self._peer = peer
        self._client = client
        self._running = running
        self._is_stateless = False
        self._replaying = asyncio.Lock()
        self._has_roots = asyncio.Event()
        self._level: str | None = None  # What a server of the handshake era was told last.
        self._listening: asyncio.Future[Json] | None = None

    async def shake_hands(self, patience: float = PROBE_PATIENCE) -> bool:
        """In the client's own era if the server knows it, since then nothing is translated.

        Returns whether the server has ignored `server/discover`.
        """
        has_ignored = False
        if self._client.version == jsonrpc.STATELESS_VERSION:
            has_ignored = await self._probe(patience)
        else:
            try:
                await self._initialize()
            except RpcError:
                self.hello, self._is_stateless = await self._discover(), True
        await self._tell(self._client, ClientState(roots=self._client.roots))
        return has_ignored

    async def _probe(self, patience: float) -> bool:
        probe = beside(self._discover())
        await asyncio.wait([probe], timeout=patience)
        if not probe.done() or probe.exception():
            # The probe stays open. A server that was only slow to start may take it for the choice
            # of an era, and then refuses `initialize`.
            try:
                await self._initialize()
                has_ignored = not probe.done()
                probe.cancel()
                return has_ignored
            except RpcError:
                await asyncio.wait([probe], timeout=PROBE_PATIENCE)
                if not probe.done() or probe.exception():
                    raise
        self.hello, self._is_stateless = probe.result(), True
        return False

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
        if now.roots is not None:
            self._has_roots.set()
        if self._is_stateless:
            is_open = self._listening is not None and not self._listening.done()
            if not is_open or now.subscriptions != before.subscriptions:
                self._listen()
            return {"result": {}}
        may_subscribe = bool((self._offered("resources") or {}).get("subscribe"))
        responses = [
            await self._set(f"resources/{verb}", {"uri": uri}, may_subscribe)
            for verb, these, those in (("subscribe", now, before), ("unsubscribe", before, now))
            for uri in these.subscriptions
            if uri not in those.subscriptions
        ]
        if now.log_level not in (None, before.log_level):
            responses.append(await self._set_level(self._lowest_level()))
        if now.roots != before.roots:
            self._peer.notify("notifications/roots/list_changed")
        refusals = [each for each in responses if "error" in each]
        return (refusals or responses or [{"result": {}}])[0]

    async def _set(self, method: str, params: Json, is_offered: bool) -> Json:
        """The response. A refusal does not stop a start: an edit may have dropped the feature."""
        try:
            async with asyncio.timeout(None if is_offered else PROBE_PATIENCE):
                return {"result": await self._peer.request(method, params)}
        except RpcError as error:
            return {"error": error.body}
        except TimeoutError:
            problem = f"The server does not offer {method}."
            return {"error": RpcError(jsonrpc.METHOD_NOT_FOUND, problem).body}

    async def _set_level(self, level: str | None) -> Json:
        self._level, is_offered = level, self._offered("logging") is not None
        return await self._set("logging/setLevel", {"level": level}, is_offered)

    def _lowest_level(self) -> str | None:
        """The handshake era has one level for all requests, so it must suit each of them."""
        wanted = {each.level for each in self._running.requests.values()}
        if self._client.version != jsonrpc.STATELESS_VERSION:
            wanted.add(self._client.log_level or _USUAL_LEVEL)
        return min(filter(None, wanted), key=rank, default=None)

    def _offered(self, feature: str) -> Json | None:
        offer = (self.hello.get("capabilities") or {}).get(feature)
        return offer if isinstance(offer, dict) else None

    def level_for(self, method: str, params: Json) -> str | None:
        """The lowest level of the log messages that a client's request is to get."""
        if is_stateless(method, params):
            level = meta_of(params).get(_LEVEL)
            return level if isinstance(level, str) else None
        has_own_level = not self._is_stateless and self._level is None
        return self._client.log_level or (None if has_own_level else _USUAL_LEVEL)

    async def suit_level(self) -> None:
        """Tell a server of the handshake era the level that the running requests need."""
        if self._is_stateless or self._offered("logging") is None:
            return
        if (level := self._lowest_level()) != self._level:
            await self._set_level(level)

    def addressed(self, params: Json, token: int, level: str | None) -> Json:
        """The parameters with the `_meta` of the server's era, and a progress token of our own."""
        meta = meta_of(params)
        if not self._is_stateless:
            meta = {key: value for key, value in meta.items() if key not in _ENVELOPE}
        else:
            meta = self._envelope() | meta | ({_LEVEL: level} if level else {})
        if "progressToken" in meta:
            meta["progressToken"] = token
        params = {key: value for key, value in params.items() if key != "_meta"}
        return params | {"_meta": meta} if meta else params

    async def _initialize(self) -> None:
        if (version := self._client.version) == jsonrpc.STATELESS_VERSION:
            version = jsonrpc.HANDSHAKE_VERSIONS[-1]
        params = {
            "protocolVersion": version,
            "capabilities": self._client.capabilities,
            "clientInfo": self._envelope()[META + "clientInfo"],
        }
        self.hello = await self._peer.request("initialize", params)
        self._peer.notify("notifications/initialized")

    async def _discover(self) -> Json:
        hello = await self._peer.request("server/discover", {"_meta": self._envelope()})
        if jsonrpc.STATELESS_VERSION not in (hello.get("supportedVersions") or ()):
            raise RpcError(jsonrpc.UNSUPPORTED_VERSION, "The server knows no version of ours.")
        return hello

    def _envelope(self) -> Json:
        return {
            _VERSION: jsonrpc.STATELESS_VERSION,
            META + "clientInfo": self._client.info or {"name": "genswap", "version": "0"},
            META + "clientCapabilities": self._client.capabilities,
        }

    def _listen(self) -> None:
        if self._listening is not None:
            self._listening.cancel()
        wanted: Json = {f"{kind}ListChanged": True for kind in ("tools", "prompts", "resources")}
        wanted["resourceSubscriptions"] = self._client.subscriptions
        params = {"notifications": wanted, "_meta": self._envelope()}
        self._listening = beside(self._peer.request("subscriptions/listen", params))

    def knows_answer_to(self, method: str) -> bool:
        """The front passes on its client's roots, unless several clients share the server."""
        return method == "roots/list" and "roots" in self._client.capabilities

    async def answer_for_client(self, method: str) -> Json:
        """The answer to a server's question that is not put to any client."""
        if method == "roots/list":
            if self._client.roots is None and self.knows_answer_to(method):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._has_roots.wait(), _ROOTS_PATIENCE)
            return {"roots": self._client.roots or []}
        if method == "elicitation/create":
            return {"action": "decline"}
        raise RpcError(jsonrpc.INVALID_REQUEST, f"{method} can be passed on only during a call.")


def is_stateless(method: str, params: Json) -> bool:
    return method == "server/discover" or (method != "initialize" and _VERSION in meta_of(params))
