"""Takes each HTTP request to its session, or in the stateless era to a front of its own."""

from __future__ import annotations

import asyncio
import logging
import sys
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ...worker.mcp import jsonrpc
from ...worker.mcp.jsonrpc import HANDSHAKE_VERSIONS, META, Endpoint, Id, Json, RpcError, meta_of
from ..clients import eras
from ..front import Front, Hub
from . import mirrors, sessions, streams
from .door import PATH, TOKEN_VARIABLE, Door
from .sessions import Session
from .streams import EVENTS, JSON, Reply, accepts

MOST_REQUESTS = 1000  # That are open at once, and that one session has running.
_PATIENCE = 300  # For a body to arrive, and for the next request on a connection.
_LAST_ANSWERS = 1
_SESSION = "Mcp-Session-Id"
# In the stateless era these errors show in the status too. The second is a missing capability.
_STATUS: dict[object, int] = {
    jsonrpc.METHOD_NOT_FOUND: 404,
    -32021: 400,
    jsonrpc.UNSUPPORTED_VERSION: 400,
}


class _Refusal(Exception):
    def __init__(self, status: int, error: RpcError | str, id: Id | None = None) -> None:
        self.status = status
        error = RpcError(jsonrpc.INVALID_REQUEST, error) if isinstance(error, str) else error
        self.message = jsonrpc.failure(id, error)


async def serve_http(hub: Hub, door: Door) -> None:
    server = _Server(hub, door)
    # The complaint about a malformed request would quote it, perhaps with its token.
    logging.getLogger("aiohttp.server").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
    )
    app = web.Application(client_max_size=jsonrpc.LONGEST_LINE + 1)
    app.router.add_route("*", "/{path:.*}", server.handle)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        access_log=None,
        auto_decompress=False,
        keepalive_timeout=_PATIENCE,
        shutdown_timeout=_LAST_ANSWERS,
    )
    await runner.setup()
    try:
        await web.SockSite(runner, door.socket).start()
        print(f"genswap: serving MCP at {door.url}", file=sys.stderr)
        await hub.closing.wait()
        for session in server.sessions.values():
            session.news.close()
    finally:
        await runner.cleanup()


class _Server:
    def __init__(self, hub: Hub, door: Door) -> None:
        self.sessions: dict[str, Session] = {}
        self._hub = hub
        self._door = door
        self._open = 0

    async def handle(self, request: web.Request) -> web.StreamResponse:
        self._open += 1
        try:
            self._admit(request)
            if request.method == "POST":
                return await self._post(request)
            if request.method not in ("GET", "DELETE") or _SESSION not in request.headers:
                raise _Refusal(405, f"Send messages by POST. GET and DELETE need {_SESSION}.")
            if request.method == "GET":
                return await self._get(request)
            self._session_of(request).end()
            return web.Response()
        except _Refusal as refusal:
            headers = {401: {"WWW-Authenticate": "Bearer"}, 405: {"Allow": "GET, POST, DELETE"}}
            status = refusal.status
            return await streams.send_json(
                request, refusal.message, status, headers.get(status, {})
            )
        finally:
            self._open -= 1

    def _admit(self, request: web.Request) -> None:
        door, headers = self._door, request.headers
        if not all(map(door.knows_origin, headers.getall("Origin", ()))):
            raise _Refusal(403, "This Origin is foreign. Pages of other sites may not call.")
        if not door.knows_host(headers.get("Host", "")):
            raise _Refusal(403, "This Host is foreign. Use the one that was given to --http.")
        if not door.accepts(headers.get("Authorization", "")):
            raise _Refusal(401, f"Send `Authorization: Bearer` and the value of ${TOKEN_VARIABLE}.")
        if request.path.removesuffix("/") != PATH:
            raise _Refusal(404, f"MCP is served at {PATH}.")
        if self._open > MOST_REQUESTS:
            raise _Refusal(503, f"{MOST_REQUESTS} requests are open already. Try again later.")

    async def _post(self, request: web.Request) -> web.StreamResponse:
        if request.content_type != JSON:
            raise _Refusal(415, f"Send `Content-Type: {JSON}`.")
        if not (accepts(request, JSON) or accepts(request, EVENTS)):
            raise _Refusal(406, f"Send `Accept: {JSON}, {EVENTS}`.")
        message = await _read(request)
        single = message if isinstance(message, dict) else {}
        method, params = single.get("method") or "", single.get("params") or {}
        has_envelope = META + "protocolVersion" in meta_of(params)
        if method == "initialize" and single.get("id") is not None and not has_envelope:
            return await self._initialize(request, message)
        if has_envelope or request.headers.get(mirrors.VERSION) == jsonrpc.STATELESS_VERSION:
            return await self._post_stateless(request, single)
        session = self._session_of(request)
        with session.visited():
            return await self._post_to(session, request, message)

    async def _initialize(self, request: web.Request, message: Json) -> web.StreamResponse:
        if not sessions.make_room(self.sessions):
            most = sessions.MOST_SESSIONS
            raise _Refusal(503, f"{most} sessions are in use. End one first.", message["id"])
        session = Session(self._hub, self.sessions)
        with session.visited():
            return await self._post_to(session, request, message)

    async def _post_to(
        self, session: Session, request: web.Request, message: Any
    ) -> web.StreamResponse:
        """In this era a client that hangs up has not cancelled, so its call runs on."""
        peer = session.front.peer
        is_request = isinstance(message, list) or ("id" in message and "method" in message)
        if is_request and len(peer.serving) >= MOST_REQUESTS:
            raise _Refusal(429, f"This session has {MOST_REQUESTS} requests running. Cancel some.")
        reply = Reply(request, peer, session.tell)
        return await reply.send(peer.take(message, reply.put), {_SESSION: session.id})

    async def _post_stateless(self, request: web.Request, message: Json) -> web.StreamResponse:
        """In this era hanging up is the way to cancel."""
        id, method, params = message.get("id"), message.get("method"), message.get("params") or {}
        if method is None:
            raise _Refusal(400, "A stateless client sends one request or notification at a time.")
        if id is None:
            return web.Response(status=202)  # It has no session for a notification to bear on.
        try:
            await self._check_stateless(request, method, params)
        except RpcError as error:
            raise _Refusal(_STATUS.get(error.body["code"], 400), error, id) from None
        front = Front(self._hub, lambda listener: Endpoint(listener, _nowhere))
        reply = Reply(request, front.peer, _nowhere)
        try:
            return await reply.send_with_status(front.peer.take(message, reply.put), _STATUS)
        finally:
            front.leave()

    async def _check_stateless(self, request: web.Request, method: str, params: Json) -> None:
        if META + "protocolVersion" in meta_of(params):
            mirrors.check_request(request, method, params)
        eras.check_strictly(method, params)
        if method == "tools/call":
            catalog = self._hub.catalog
            await self._hub.wait_for_start()
            try:
                mirrors.check_arguments(request, params, catalog.lists.get("tools/list", []))
            except RpcError:  # A save may have changed the schema.
                await catalog.catch_up()
                mirrors.check_arguments(request, params, catalog.lists.get("tools/list", []))

    async def _get(self, request: web.Request) -> web.StreamResponse:
        session = self._session_of(request)
        if not accepts(request, EVENTS):
            raise _Refusal(406, f"Send `Accept: {EVENTS}`.")
        with session.visited():
            return await streams.send_events(request, session.news, {_SESSION: session.id})

    def _session_of(self, request: web.Request) -> Session:
        version = request.headers.get(mirrors.VERSION)
        if version is not None and version not in HANDSHAKE_VERSIONS:
            raise _Refusal(400, eras.unsupported(version, *HANDSHAKE_VERSIONS))
        if _SESSION not in request.headers:
            raise _Refusal(400, f"Send the {_SESSION} that came with the answer to `initialize`.")
        if (session := self.sessions.get(request.headers[_SESSION])) is None:
            raise _Refusal(404, "There is no such session, or it has ended. Send `initialize`.")
        return session


def _nowhere(message: object) -> None:
    """A stateless client can be reached only through the reply to its request."""


async def _read(request: web.Request) -> Any:
    """The message or the batch in the body."""
    too_large = _Refusal(413, f"The message is larger than {jsonrpc.LONGEST_LINE >> 20} MiB.")
    if (request.content_length or 0) > jsonrpc.LONGEST_LINE:
        raise too_large
    try:
        async with asyncio.timeout(_PATIENCE):
            body = await request.read()
        message = jsonrpc.loads(body)
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except TimeoutError:
        raise _Refusal(408, f"The body did not arrive within {_PATIENCE} s.") from None
    except (ValueError, RecursionError):
        raise _Refusal(400, RpcError(jsonrpc.PARSE_ERROR, "The message is not JSON.")) from None
    if flaw := jsonrpc.flaw_of(message):
        raise _Refusal(400, f"The message {flaw}.")
    return message
