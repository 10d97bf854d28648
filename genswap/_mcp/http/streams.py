"""What is on its way to a client, and the HTTP response that carries it."""

from __future__ import annotations

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from aiohttp import web

from ...worker.mcp import jsonrpc
from ...worker.mcp.jsonrpc import Endpoint, Id, Json, Outlet, RpcError
from ...worker.mcp.running import LOG, PROGRESS

JSON, EVENTS = "application/json", "text/event-stream"
BACKLOG = 4 * 1024 * 1024
STALL = 60  # Seconds in which a client must take the next piece of a body.
_PIECE = 64 * 1024
_HEARTBEAT = 15  # Clients and proxies close a stream that stays silent.
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Outbox:
    """The messages of one stream, until its client reads them.

    Requests and responses are as many as the calls that run, but notifications have no end. Past
    `BACKLOG` of them, progress and log messages are dropped. Past as much of other news the outbox
    closes, since a client must not go on as if it had missed nothing.
    """

    def __init__(self) -> None:
        self.is_closed = False
        self._waiting: collections.deque[tuple[str, bytes]] = collections.deque()
        self._sizes: collections.Counter[str] = collections.Counter()
        self._changed = asyncio.Event()
        self._reader: object = None

    def put(self, message: Json | list[Json]) -> None:
        kind = "call"
        if isinstance(message, dict) and "id" not in message:
            kind = "chatter" if message["method"] in (PROGRESS, LOG) else "news"
        if kind != "call" and self._sizes[kind] > BACKLOG:
            if kind == "news":
                self.close()
        elif not self.is_closed:
            self._waiting.append((kind, data := jsonrpc.dumps(message)))
            self._sizes[kind] += len(data)
            self._changed.set()

    def close(self) -> None:
        """What is waiting can still be read."""
        self.is_closed = True
        self._changed.set()

    async def events(self) -> AsyncIterator[bytes]:
        """As server-sent events, until it is closed and empty.

        A new reader ends the one before, whose connection may be dead and would swallow messages.
        """
        self._reader = reader = object()
        self._changed.set()
        while self._reader is reader and (self._waiting or not self.is_closed):
            if self._waiting:
                kind, data = self._waiting.popleft()
                self._sizes[kind] -= len(data)
                yield b"event: message\ndata: %s\n\n" % data
                continue
            self._changed.clear()
            try:
                async with asyncio.timeout(_HEARTBEAT):
                    await self._changed.wait()
            except TimeoutError:
                yield b":\n\n"


class Reply:
    """The answer to one POST: its response, after whatever else is said about the request.

    What cannot go this way, since the client has hung up or takes no events, goes to `elsewhere`.
    A question does not outlast the hanging up, or its call would wait for a client that has left.
    """

    def __init__(self, request: web.Request, peer: Endpoint, elsewhere: Outlet) -> None:
        self._request = request
        self._peer = peer
        self._elsewhere = elsewhere
        self._questions: list[Id] = []
        self._may_stream = accepts(request, EVENTS)
        self._outbox = Outbox()
        self._first: asyncio.Future[Json | list[Json] | None] = asyncio.Future()

    def put(self, message: Json | list[Json]) -> None:
        if isinstance(message, dict) and "method" in message and "id" in message:
            self._questions.append(message["id"])
            if self._outbox.is_closed:
                return self._end()
        if "method" in message and (self._outbox.is_closed or not self._may_stream):
            return self._elsewhere(message)
        self._outbox.put(message)
        self._begin(message)

    async def send(
        self, work: asyncio.Future[Any] | None, headers: Mapping[str, str]
    ) -> web.StreamResponse:
        """As events if the client takes them, so that it has the headers at once."""
        if work is None:
            return web.Response(status=202)
        with self._until(work):
            if self._may_stream:
                return await send_events(self._request, self._outbox, headers)
            if (response := await self._first) is None:  # It was cancelled.
                return web.Response(status=202)
            return await send_json(self._request, response, 200, headers)

    async def send_with_status(
        self, work: asyncio.Future[Any] | None, statuses: Mapping[object, int]
    ) -> web.StreamResponse:
        """As plain JSON if the response comes first, since only then can its error set a status."""
        assert work is not None
        with self._until(work):
            await asyncio.wait([self._first], timeout=_HEARTBEAT if self._may_stream else None)
            first = self._first.result() if self._first.done() else None
            if isinstance(first, dict) and "method" not in first:
                status = statuses.get(first.get("error", {}).get("code"), 200)
                if status != 200 or accepts(self._request, JSON):
                    return await send_json(self._request, first, status, {})
            return await send_events(self._request, self._outbox, {})

    @contextlib.contextmanager
    def _until(self, work: asyncio.Future[Any]) -> Iterator[None]:
        work.add_done_callback(self._end)
        try:
            yield
        finally:
            self._end()

    def _begin(self, message: Json | list[Json] | None) -> None:
        if not self._first.done():
            self._first.set_result(message)

    def _end(self, work: object = None) -> None:
        self._outbox.close()
        self._begin(None)
        while self._questions:
            gone = RpcError(jsonrpc.INTERNAL_ERROR, "The client has hung up.")
            self._peer.fail(self._questions.pop(), gone)


def accepts(request: web.Request, kind: str) -> bool:
    ranges = ",".join(request.headers.getall("Accept", ["*/*"])).lower().split(",")
    matching = (kind, f"{kind.partition('/')[0]}/*", "*/*")
    return any(each.partition(";")[0].strip() in matching for each in ranges)


async def send_events(
    request: web.Request, outbox: Outbox, headers: Mapping[str, str]
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": EVENTS, **_UNBUFFERED, **headers})
    with _hanging_up_on_failure(request):
        await response.prepare(request)
        async for event in outbox.events():
            await _write(response, event)
    return response


async def send_json(
    request: web.Request, message: object, status: int, headers: Mapping[str, str]
) -> web.StreamResponse:
    response = web.StreamResponse(status=status, headers={"Content-Type": JSON, **headers})
    response.content_length = len(data := jsonrpc.dumps(message))
    with _hanging_up_on_failure(request):
        await response.prepare(request)
        await _write(response, data)
    return response


async def _write(response: web.StreamResponse, data: bytes) -> None:
    for start in range(0, len(data), _PIECE):
        async with asyncio.timeout(STALL):
            await response.write(data[start : start + _PIECE])


@contextlib.contextmanager
def _hanging_up_on_failure(request: web.Request) -> Iterator[None]:
    try:
        yield
    except (TimeoutError, ConnectionError):
        if request.transport is not None:
            request.transport.abort()
