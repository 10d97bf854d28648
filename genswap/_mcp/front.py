"""Answers an MCP client, in whichever era of the protocol it opens with, over any transport."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Generic, TypeVar

from .._client.asynchronous import AsyncClient
from ..protocol import errors
from ..protocol.errors import GenswapError
from ..worker.mcp import jsonrpc
from ..worker.mcp.child import LISTS, is_stateless, page_at
from ..worker.mcp.chores import beside
from ..worker.mcp.jsonrpc import META, Endpoint, Id, Json, Listener, RpcError, meta_of
from . import admin
from .backends import ADMIN_TOOLS, Backend
from .catalog import Catalog, explain
from .clients import eras
from .clients.audience import Audience
from .clients.caller import Caller
from .clients.conversation import Conversations, Request
from .clients.listening import listen
from .clients.notices import Notices
from .private import PrivateSupervisor
from .wrapping.forwarding import result_of

_START_PATIENCE = 20  # Clients give up on a silent server at about 30 s.
_HELLO_PATIENCE = 5  # After this, a handshake is answered with what the server said last.
_NOTHING_SERVES = (errors.PluginUnavailableError, errors.SupervisorUnavailableError)
_KINDS = ("tools", "prompts", "resources")
_Transport = TypeVar("_Transport", bound=Endpoint)


class Hub:
    """What all clients share. Unless it `is_shared`, there is only ever one."""

    def __init__(
        self,
        client: AsyncClient,
        backend: Backend,
        private: PrivateSupervisor | None,
        admin_tools: bool,
        is_shared: bool,
    ) -> None:
        self.backend = backend
        self.is_shared = is_shared
        self.is_private = private is not None
        self.is_wrapped = private is not None and private.is_wrapped
        self.audience = Audience(backend, self.is_wrapped, is_shared)
        self.catalog = Catalog(client, backend, private, self.audience.announce)
        self.conversations = Conversations(backend, self.is_wrapped and is_shared)
        self.notices = Notices()
        self.admin = admin.Admin(client, self.catalog, private) if admin_tools else None
        self.ready = asyncio.Event()  # The first deploy is over, for good or ill.
        self.closing = asyncio.Event()
        self.advertised = {"tools"}  # The kinds of list that some client has been offered.

    async def wait_for_start(self) -> None:
        """A client keeps the first handshake that it gets, and a wrapped server's is its own."""
        if not self.ready.is_set():
            with contextlib.suppress(TimeoutError):
                patience = None if self.is_wrapped else _START_PATIENCE
                await asyncio.wait_for(self.ready.wait(), patience)
                await asyncio.sleep(0)
            self.ready.set()

    async def capabilities(self, is_stateless: bool) -> Json:
        """Those of the code that was saved last. This brings the backend's `hello` up to date."""
        if self.is_wrapped:
            await self.catalog.catch_up()
            await asyncio.wait([beside(self.backend.replay())], timeout=_HELLO_PATIENCE)
        hello = self.backend.hello
        offered = dict(hello.get("capabilities") or {})
        # While a wrapped server does not start, we cannot know what it will offer.
        unknown = self.is_wrapped and not hello
        for kind in _KINDS:
            if kind == "tools" or kind in offered or unknown:
                self.advertised.add(kind)
                offered[kind] = {**(offered.get(kind) or {}), "listChanged": True}
        if is_stateless and self.is_shared and isinstance(tasks := offered.get("tasks"), dict):
            offered["tasks"] = {key: each for key, each in tasks.items() if key != "list"}
        return offered


class Front(Generic[_Transport]):
    """The front as one client sees it. `connect` makes the endpoint that carries its messages."""

    def __init__(self, hub: Hub, connect: Callable[[Listener], _Transport]) -> None:
        self.peer = connect(self)
        self.caller = Caller(self.peer)
        self._hub = hub
        self._has_met = False

    def leave(self) -> None:
        """The client is gone, so its calls are cancelled and its subscriptions end."""
        for task in self.peer.serving.values():
            task.cancel()
        self._hub.audience.part(self.caller)

    async def requested(self, method: str, params: Json, id: Id) -> Json:
        request = Request(self.caller, id, method, params, is_stateless(method, params))
        if not request.is_stateless:
            return await self._serve(request)
        eras.check_version(params, *jsonrpc.HANDSHAKE_VERSIONS)
        meta = meta_of(params)
        capabilities = eras.capabilities_in(params)
        if not self._has_met or capabilities != self.caller.said.capabilities:
            self._meet(jsonrpc.STATELESS_VERSION, meta.get(META + "clientInfo"), capabilities)
        try:
            result = await self._serve(request)
        except RpcError as error:
            raise eras.stateless_error(error) from None
        return eras.stateless_result(method, result, self._hub.backend.hello)

    def notified(self, method: str, params: Json) -> None:
        if method in ("notifications/initialized", "notifications/roots/list_changed"):
            self.caller.is_initialized = True
            self._hub.audience.fetch_roots(self.caller)

    def unreadable(self, problem: str, line: bytes, id: Id | None) -> None:
        code = jsonrpc.PARSE_ERROR if problem == "is not JSON" else jsonrpc.INVALID_REQUEST
        error = RpcError(code, f"The message {problem}.")
        if b'"method"' in line or not self.peer.fail(id, error):
            self.peer.send(jsonrpc.failure(id, error))

    async def _serve(self, request: Request) -> Json:
        hub, method, params = self._hub, request.method, request.params
        if method == "ping":
            return {}
        if method == "initialize" or not self._has_met:
            known, asked = jsonrpc.HANDSHAKE_VERSIONS, params.get("protocolVersion")
            version = str(asked) if asked in known else known[-1]
            self._meet(version, params.get("clientInfo"), params.get("capabilities"))
        await hub.wait_for_start()
        if method in ("initialize", "server/discover"):
            version = (
                jsonrpc.STATELESS_VERSION if request.is_stateless else self.caller.said.version
            )
            offered = await hub.capabilities(request.is_stateless)
            return eras.greeting(hub.backend.hello, offered, version)
        if method == "subscriptions/listen":
            offered = await hub.capabilities(request.is_stateless)
            return await listen(request, hub.audience, offered, hub.closing)
        if method == "tools/call" and params.get("name") == admin.RELOAD and hub.admin:
            result, _ = await self._call_tool(request)  # It makes a swap, and tells of that one.
            await self.caller.tools.catch_up()
            return result
        return await self._answer_freshly(request)

    async def _answer_freshly(self, request: Request) -> Json:
        """The answer comes from the code that was saved last, or says that it does not."""
        hub, method, params = self._hub, request.method, request.params
        setback = None if hub.backend.is_pinned(method, params) else await hub.catalog.catch_up()
        try:
            result, generation = await self._answer(request)
        except (GenswapError, RpcError) as error:
            # A tool that the rejected edit was to add is unknown, and the agent must learn why.
            body = {"code": jsonrpc.INTERNAL_ERROR, "message": str(error)}
            body |= error.body if isinstance(error, RpcError) else {}
            response, generation = {"error": body}, None
        else:
            response = {"result": result}
        notice = hub.catalog.notice(generation, setback)
        return result_of(hub.notices.attach(notice, method, params, response))

    async def _answer(self, request: Request) -> tuple[Json, str | None]:
        """The result, and the generation that gave it."""
        method, params = request.method, request.params
        if method == "tools/call":
            await self.caller.tools.catch_up()
            return await self._call_tool(request)
        if method == "logging/setLevel":
            return await self._hub.audience.set_level(self.caller, params.get("level")), None
        if method in ("resources/subscribe", "resources/unsubscribe"):
            return await self._change_subscription(method, params.get("uri")), None
        return await self._pass_on(request)

    async def _pass_on(self, request: Request) -> tuple[Json, str | None]:
        hub, method, generation = self._hub, request.method, None
        try:
            result, generation = await hub.conversations.attend(request)
        except (GenswapError, RpcError) as error:
            # A client that is refused a list which we advertised drops the server, and us with it.
            is_lack = (
                not isinstance(error, RpcError) or error.body["code"] == jsonrpc.METHOD_NOT_FOUND
            )
            if not (method in LISTS and is_lack and method.partition("/")[0] in hub.advertised):
                raise
            result = {LISTS[method]: hub.catalog.lists.get(method, [])}
        if method == "tools/list":
            if result.get("nextCursor") == "" and await self._ends_at_empty_cursor(request):
                del result["nextCursor"]
            is_last_page = result.get("nextCursor") is None
            if is_last_page:
                self.caller.tools.listed()
            if hub.admin is not None:
                tools = [it for it in result.get("tools") or [] if it["name"] not in ADMIN_TOOLS]
                result["tools"] = tools + admin.TOOLS if is_last_page else tools
        return result, generation

    async def _ends_at_empty_cursor(self, request: Request) -> bool:
        """Whether the server means "no more" by it. Our own tools belong on the last page."""

        async def read(method: str, page: Json) -> Json:
            params = {"_meta": meta_of(request.params), **page}
            result, _ = await self._hub.conversations.attend(request._replace(params=params))
            return result

        if request.params.get("cursor") == "":
            return True
        return await page_at("", read, request.method, await read(request.method, {})) is None

    async def _call_tool(self, request: Request) -> tuple[Json, str | None]:
        hub, name = self._hub, request.params.get("name")
        if not isinstance(name, str):
            raise RpcError(jsonrpc.INVALID_PARAMS, "tools/call needs the tool's `name`.")
        try:
            if hub.admin is not None and name in ADMIN_TOOLS:
                return await hub.admin.call(name, request.params.get("arguments")), None
            return await hub.conversations.attend(request)
        except GenswapError as error:
            if hub.is_private and isinstance(error, _NOTHING_SERVES):
                error.remedy = "Mend the last edit if it was rejected, and call again."
            text = explain(errors.to_wire(error))
            return {"content": [{"type": "text", "text": text}], "isError": True}, None

    async def _change_subscription(self, method: str, uri: object) -> Json:
        if not isinstance(uri, str):
            raise RpcError(jsonrpc.INVALID_PARAMS, f"{method} needs the resource's `uri`.")
        audience, uris = self._hub.audience, self.caller.said.subscriptions
        if method == "resources/unsubscribe":
            return await audience.end_subscription(self.caller, uri)
        return {} if uri in uris else await audience.subscribe(self.caller, uri)

    def _meet(self, version: str, info: object, capabilities: object) -> None:
        said, self._has_met = self.caller.said, True
        said.version = version
        said.info = info if isinstance(info, dict) else {}
        said.capabilities = capabilities if isinstance(capabilities, dict) else {}
        self._hub.audience.meet(self.caller)
