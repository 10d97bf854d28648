"""Answers an MCP client, in whichever era of the protocol it opens with."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.metadata

from .._client.asynchronous import AsyncClient
from ..protocol import errors
from ..protocol.errors import GenswapError
from ..worker.mcp import jsonrpc
from ..worker.mcp.child import LISTS, ClientState
from ..worker.mcp.jsonrpc import META, Json, Peer, RpcError, meta_of
from . import admin
from .backends import ADMIN_TOOLS, Backend
from .catalog import Catalog, explain
from .conversation import Conversations
from .private import PrivateSupervisor
from .wrapped_backend import WrappedBackend

_START_PATIENCE = 20  # Clients give up on a silent server at about 30 s.
_CACHEABLE = (*LISTS, "resources/read", "server/discover")
_NOTHING_SERVES = (errors.PluginUnavailableError, errors.SupervisorUnavailableError)
_KINDS = ("tools", "prompts", "resources")
_REPLAYED = ("logging/setLevel", "resources/subscribe", "resources/unsubscribe")


class Front:
    def __init__(
        self,
        client: AsyncClient,
        backend: Backend,
        private: PrivateSupervisor | None,
        admin_tools: bool,
    ) -> None:
        self.peer = Peer(self)
        self.catalog = Catalog(client, backend, self._announce)
        self.greeted = asyncio.Event()  # The client has said who it is.
        self.ready = asyncio.Event()  # The first deploy is over, for good or ill.
        self._backend = backend
        self._is_private = private is not None
        self._conversations = Conversations(self.peer, backend)
        self._admin = admin.Admin(client, self.catalog, private) if admin_tools else None
        self._listed = asyncio.Event()  # Set while the client has the present list of tools.
        self._client = ClientState()
        self._changing = asyncio.Lock()
        self._may_announce = False
        self._advertised = {"tools"}
        self._listens: dict[str | int, Json] = {}
        self._chores: set[asyncio.Task[None]] = set()

    async def requested(self, method: str, params: Json, id: str | int) -> Json:
        meta = meta_of(params)
        is_stateless = META + "protocolVersion" in meta and method != "initialize"
        if is_stateless:
            self._meet_stateless(meta)
        result = await self._serve(method, params, id, is_stateless)
        if is_stateless:
            result.setdefault("resultType", "complete")
            if method in _CACHEABLE and result["resultType"] == "complete":
                # A swap may come at any time.
                result = {"cacheScope": "private", **result, "ttlMs": 0}
        return result

    def notified(self, method: str, params: Json) -> None:
        if method in ("notifications/initialized", "notifications/roots/list_changed"):
            self._may_announce = True
            if "roots" in self._client.capabilities and isinstance(self._backend, WrappedBackend):
                self._chores.add(task := asyncio.ensure_future(self._fetch_roots()))
                task.add_done_callback(self._chores.discard)

    def unreadable(self, problem: str, line: bytes, id: str | int | None) -> None:
        code = jsonrpc.PARSE_ERROR if problem == "is not JSON" else jsonrpc.INVALID_REQUEST
        error = RpcError(code, f"The message {problem}.")
        if b'"method"' in line or not self.peer.fail(id, error):
            self.peer.send({"id": id, "error": error.body})

    async def _serve(self, method: str, params: Json, id: str | int, is_stateless: bool) -> Json:
        if method == "ping":
            return {}
        if method == "initialize":
            self._meet(
                params.get("protocolVersion"), params.get("clientInfo"), params.get("capabilities")
            )
        elif method == "server/discover" and not is_stateless:
            raise RpcError(jsonrpc.INVALID_PARAMS, "server/discover needs the protocol's `_meta`.")
        elif not self.greeted.is_set():
            self._meet(None, None, None)
        if not self.ready.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.ready.wait(), _START_PATIENCE)
                await asyncio.sleep(0)
            self.ready.set()
        if method in ("initialize", "server/discover"):
            return self._hello(is_stateless)
        if method == "subscriptions/listen":
            return await self._listen(params, id)
        if method in _REPLAYED:
            async with self._changing:  # One at a time, so that each gets its own answer.
                return await self._change(method, params)
        if method == "tools/call":
            return await self._call_tool(params, is_stateless)
        await self.catalog.catch_up()
        try:
            return await self._pass_on(method, params, is_stateless)
        except GenswapError as error:
            raise RpcError(jsonrpc.INTERNAL_ERROR, str(error)) from None

    async def _pass_on(self, method: str, params: Json, is_stateless: bool) -> Json:
        try:
            result, _ = await self._conversations.attend(
                method, params, self._client.capabilities, is_stateless
            )
        except (GenswapError, RpcError) as error:
            # A client that is refused a list which we advertised drops the server, and us with it.
            is_lack = (
                not isinstance(error, RpcError) or error.body["code"] == jsonrpc.METHOD_NOT_FOUND
            )
            if not (method in LISTS and is_lack and method.partition("/")[0] in self._advertised):
                raise
            result = {LISTS[method]: self.catalog.lists.get(method, [])}
        if method == "tools/list" and self._admin is not None and not result.get("nextCursor"):
            theirs = [each for each in result.get("tools") or [] if each["name"] not in ADMIN_TOOLS]
            result["tools"] = theirs + admin.TOOLS
            self._listed.set()
        return result

    async def _call_tool(self, params: Json, is_stateless: bool) -> Json:
        name, generation = params.get("name"), None
        if not isinstance(name, str):
            raise RpcError(jsonrpc.INVALID_PARAMS, "tools/call needs the tool's `name`.")
        is_current = await self.catalog.catch_up()
        try:
            if self._admin is not None and name in ADMIN_TOOLS:
                result = await self._admin.call(name, params.get("arguments"), self._listed)
            else:
                capabilities = self._client.capabilities
                result, generation = await self._conversations.attend(
                    "tools/call", params, capabilities, is_stateless
                )
        except GenswapError as error:
            if self._is_private and isinstance(error, _NOTHING_SERVES):
                error.remedy = "Mend the last edit if it was rejected, and call again."
            text = explain(errors.to_wire(error))
            result = {"content": [{"type": "text", "text": text}], "isError": True}
        if isinstance(result.get("content"), list) and name != "genswap_reload":
            notices = await self.catalog.notices(generation, is_current)
            result["content"] += [{"type": "text", "text": "\n".join(notices)}] if notices else []
        return result

    def _meet(self, version: object, info: object, capabilities: object) -> None:
        known = (*jsonrpc.HANDSHAKE_VERSIONS, jsonrpc.STATELESS_VERSION)
        self._client.version = str(version) if version in known else jsonrpc.HANDSHAKE_VERSIONS[-1]
        self._client.info = info if isinstance(info, dict) else {}
        self._client.capabilities = capabilities if isinstance(capabilities, dict) else {}
        self._backend.remember(self._client)
        self.greeted.set()

    def _meet_stateless(self, meta: Json) -> None:
        version, capabilities = (
            meta[META + "protocolVersion"],
            meta.get(META + "clientCapabilities"),
        )
        if version != jsonrpc.STATELESS_VERSION:
            data = {
                "supported": [*jsonrpc.HANDSHAKE_VERSIONS, jsonrpc.STATELESS_VERSION],
                "requested": version,
            }
            raise RpcError(jsonrpc.UNSUPPORTED_VERSION, "Unsupported protocol version.", data=data)
        if not self.greeted.is_set() or (capabilities or {}) != self._client.capabilities:
            self._meet(version, meta.get(META + "clientInfo"), capabilities)

    def _hello(self, is_stateless: bool) -> Json:
        hello = dict(self._backend.hello)
        capabilities = dict(hello.get("capabilities") or {})
        # While a wrapped server does not start, we cannot know what it will offer.
        unknown = isinstance(self._backend, WrappedBackend) and not hello
        for kind in _KINDS:
            if kind == "tools" or kind in capabilities or unknown:
                self._advertised.add(kind)
                capabilities[kind] = {**(capabilities.get(kind) or {}), "listChanged": True}
        ours = {"name": "genswap", "version": importlib.metadata.version("genswap")}
        info = hello.pop("serverInfo", None) or meta_of(hello).get(META + "serverInfo") or ours
        agreed = hello.pop("protocolVersion", self._client.version)
        hello["capabilities"] = capabilities
        if is_stateless:
            meta = {**meta_of(hello), META + "serverInfo": info}
            return {**hello, "supportedVersions": [jsonrpc.STATELESS_VERSION], "_meta": meta}
        for key in ("supportedVersions", "resultType", "ttlMs", "cacheScope"):
            hello.pop(key, None)
        version = agreed if agreed in jsonrpc.HANDSHAKE_VERSIONS else jsonrpc.HANDSHAKE_VERSIONS[-1]
        return {**hello, "protocolVersion": version, "serverInfo": info}

    async def _listen(self, params: Json, id: str | int) -> Json:
        """It stays open here, and so holds no generation."""
        wanted = self._listens[id] = dict(params.get("notifications") or {})
        try:
            await self._subscribe()
            acknowledged = {"notifications": wanted, "_meta": {META + "subscriptionId": id}}
            self.peer.notify("notifications/subscriptions/acknowledged", acknowledged)
            return await asyncio.Future()
        finally:
            del self._listens[id]

    async def _subscribe(self) -> None:
        uris = {
            uri
            for each in self._listens.values()
            for uri in each.get("resourceSubscriptions") or ()
        }
        self._client.subscriptions = sorted(uris)
        with contextlib.suppress(RpcError):  # A listen is for more than these.
            await self._replay()

    async def _change(self, method: str, params: Json) -> Json:
        client, value = self._client, params.get("level" if method == "logging/setLevel" else "uri")
        if not isinstance(value, str):
            raise RpcError(jsonrpc.INVALID_PARAMS, f"{method} lacks its parameter.")
        before = client.log_level, client.subscriptions
        if method == "logging/setLevel":
            client.log_level = value
        else:
            client.subscriptions = [each for each in client.subscriptions if each != value]
            client.subscriptions += [value] if method == "resources/subscribe" else []
        try:
            return await self._replay()
        except RpcError:  # The server has refused it, so the next one is not told.
            client.log_level, client.subscriptions = before
            self._backend.remember(client)
            raise

    async def _fetch_roots(self) -> None:
        with contextlib.suppress(RpcError, TypeError):
            self._client.roots = list((await self.peer.request("roots/list", {})).get("roots", ()))
            await self._replay()

    async def _replay(self) -> Json:
        self._backend.remember(self._client)
        with contextlib.suppress(GenswapError):  # The next generation reads it when it starts.
            return await self._backend.replay()
        return {}

    def _announce(self, method: str, params: Json) -> None:
        kind = method.split("/")[-2] if "/" in method else ""
        if method == "notifications/tools/list_changed" and self._admin is not None:
            self._listed.clear()
        if self._client.version != jsonrpc.STATELESS_VERSION:
            if self._may_announce:
                self.peer.notify(method, params)
        elif method == "notifications/message":
            self.peer.notify(method, params)
        for id, wanted in self._listens.items():
            is_wanted = (
                wanted.get(f"{kind}ListChanged")
                if method.endswith("/list_changed")
                else (params.get("uri") in (wanted.get("resourceSubscriptions") or ()))
            )
            if is_wanted:
                self.peer.notify(
                    method, {**params, "_meta": {**meta_of(params), META + "subscriptionId": id}}
                )
