"""One end of an MCP connection: JSON-RPC over any transport, and over stdio a message to a line.

Messages stay plain JSON, since the SDK's models would drop the fields that they do not know. No
line, however odd or long, ends the connection.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import os
import re
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import msgspec

Json = dict[str, Any]
Id = str | int
Outlet = Callable[[Json | list[Json]], None]  # Carries a message, or a batch, to the other end.

HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSION = "2026-07-28"
META = "io.modelcontextprotocol/"  # The prefix of the stateless era's `_meta` keys.
PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND = -32700, -32600, -32601
INVALID_PARAMS, INTERNAL_ERROR, UNSUPPORTED_VERSION = -32602, -32603, -32022

LONGEST_LINE = 60 * 1024 * 1024  # Leaves room within the wire's 64 MiB.
LARGEST_BATCH = 1000
_ENDS = 200  # Of a line that cannot be read, this much at each end is searched for its ID.
_ID = re.compile(rb'"id"\s*:\s*(\d{1,18}|"[\w-]{1,64}")')
_encode = json.JSONEncoder(separators=(",", ":")).encode


class RpcError(Exception):
    def __init__(self, code: int, message: str, **more: Any) -> None:
        super().__init__(message)
        self.body: Json = {"code": code, "message": message, **more}

    @classmethod
    def of(cls, body: object) -> RpcError:
        error = cls(INTERNAL_ERROR, str(body.get("message") if isinstance(body, dict) else body))
        error.body |= body if isinstance(body, dict) else {}
        return error


class Listener(Protocol):
    def requested(self, method: str, params: Json, id: Id) -> Awaitable[Json]: ...

    def notified(self, method: str, params: Json) -> None: ...

    def unreadable(self, problem: str, line: bytes, id: Id | None) -> None: ...


def dumps(value: object) -> bytes:
    """In ASCII, since some readers take U+2028 for the end of a line, or decode by the locale."""
    try:
        if (data := msgspec.json.encode(value)).isascii():
            return data
    except UnicodeEncodeError:  # Only the slower encoder takes half of a surrogate pair.
        pass
    return _encode(value).encode()


def loads(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError):  # The slower decoder is more forgiving.
        return json.loads(data, parse_constant=lambda name: None)  # NaN is not JSON.


def meta_of(params: Json) -> Json:
    meta = params.get("_meta")
    return meta if isinstance(meta, dict) else {}


def is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    id, method, params = value.get("id"), value.get("method"), value.get("params") or {}
    if not ((id is None or type(id) in (str, int)) and isinstance(params, dict)):
        return False
    if method is None:
        return "error" in value or isinstance(value.get("result"), dict)
    return isinstance(method, str)


def flaw_of(value: object) -> str | None:
    """What keeps `value` from being a message or a batch, worded to follow "The message"."""
    if isinstance(value, list) and len(value) > LARGEST_BATCH:
        return f"is a batch of more than {LARGEST_BATCH}"
    is_sound = any(map(is_message, value)) if isinstance(value, list) else is_message(value)
    return None if is_sound else "is not a JSON-RPC message"


def failure(id: Id | None, error: RpcError) -> Json:
    return {"jsonrpc": "2.0", "id": id, "error": error.body}


class Endpoint:
    """Matches responses to requests, in both directions.

    What is sent `about` one of the other end's requests leaves by the outlet that came with that
    request, since over HTTP each request has a stream of its own. The rest leaves by `outlet`.
    """

    def __init__(self, listener: Listener, outlet: Outlet) -> None:
        self._listener = listener
        self._outlet = outlet
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count(1)
        self._awaited: dict[object, asyncio.Future[Json]] = {}
        self._outlets: dict[object, Outlet] = {}
        self.serving: dict[object, asyncio.Task[None]] = {}

    def send(self, message: Json, about: Id | None = None) -> None:
        self._outlets.get(about, self._outlet)({"jsonrpc": "2.0", **message})

    def notify(self, method: str, params: Json | None = None, about: Id | None = None) -> None:
        self.send({"method": method, "params": params} if params else {"method": method}, about)

    async def request(self, method: str, params: Json, about: Id | None = None) -> Json:
        """Raises `RpcError`. Cancelling this cancels the request."""
        id = next(self._ids)
        answer: asyncio.Future[Json] = self._loop.create_future()
        self._awaited[id] = answer
        self.send({"id": id, "method": method, "params": params}, about)
        try:
            return await answer
        except asyncio.CancelledError:
            self.notify("notifications/cancelled", {"requestId": id}, about)
            raise
        finally:
            del self._awaited[id]

    def fail(self, id: object, error: RpcError) -> bool:
        """Give one of our requests an error in place of its answer."""
        answer = self._awaited.get(id)
        if answer is None or answer.done():
            return False
        answer.set_exception(error)
        return True

    def take(self, message: Any, outlet: Outlet) -> asyncio.Future[Any] | None:
        """Act on a message or a batch that has no flaw. Returns the work of answering, if any."""
        if not isinstance(message, list):
            return self._dispatch(message, outlet, outlet)
        invalid = RpcError(INVALID_REQUEST, "This part of the batch is not a JSON-RPC message.")
        responses: list[Any] = [failure(None, invalid) for each in message if not is_message(each)]
        started = [
            self._dispatch(each, outlet, responses.append) for each in filter(is_message, message)
        ]
        if not (responses or any(started)):
            return None
        work = asyncio.gather(*filter(None, started), return_exceptions=True)
        # A request that was cancelled has no response, and an empty array must not be sent.
        work.add_done_callback(lambda _: outlet(responses) if responses else None)
        return work

    def _dispatch(
        self, message: Json, outlet: Outlet, respond: Outlet
    ) -> asyncio.Task[None] | None:
        id, method, params = message.get("id"), message.get("method"), message.get("params") or {}
        if method is None:
            if "error" in message:
                self.fail(id, RpcError.of(message["error"]))
            elif (answer := self._awaited.get(id)) and not answer.done():
                answer.set_result(message["result"])
        elif id is not None:
            task = self._loop.create_task(self._serve(id, method, params, respond))
            self.serving[id], self._outlets[id] = task, outlet
            task.add_done_callback(lambda task: self._forget(id, task))
            return task
        elif method != "notifications/cancelled":
            self._listener.notified(method, params)
        elif isinstance(target := params.get("requestId"), str | int) and target in self.serving:
            self.serving[target].cancel()
        return None

    async def _serve(self, id: Id, method: str, params: Json, respond: Outlet) -> None:
        try:
            result = await self._listener.requested(method, params, id)
            respond({"jsonrpc": "2.0", "id": id, "result": result})
        except RpcError as error:
            respond(failure(id, error))
        except Exception as error:
            problem = f"{method} could not be served: {error!r}"
            respond(failure(id, RpcError(INTERNAL_ERROR, problem)))

    def _forget(self, id: Id, task: asyncio.Task[None]) -> None:
        if self.serving.get(id) is task:  # A newer request may have taken the ID.
            del self.serving[id], self._outlets[id]


class Peer(Endpoint):
    """An endpoint on a pair of pipes."""

    def __init__(self, listener: Listener) -> None:
        super().__init__(listener, self._write_line)
        self._pieces: list[bytes] = []
        self._size = 0
        self.ended = asyncio.Event()

    async def open(self, reader: int, writer: int) -> None:
        self._file = open(writer, "wb", buffering=0)  # noqa: SIM115
        try:
            pipe, _ = await self._loop.connect_write_pipe(asyncio.Protocol, self._file)
            self._is_closed: Callable[[], bool] = pipe.is_closing
            self._write: Callable[[bytes], object] = pipe.write
            self.close_writer: Callable[[], None] = pipe.close
        except (ValueError, OSError):  # A plain file, which never blocks.
            self._write, self.close_writer = self._file.write, self._file.close
            self._is_closed = lambda: self._file.closed
        try:
            self._loop.add_reader(reader, self._read, reader)
        except OSError:
            while not self.ended.is_set():
                self._read(reader)

    def _write_line(self, message: Json | list[Json]) -> None:
        if not self._is_closed():
            self._write(dumps(message) + b"\n")

    def _read(self, fd: int) -> None:
        try:
            data = os.read(fd, 256 * 1024)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            with contextlib.suppress(OSError):
                self._loop.remove_reader(fd)
            self.ended.set()
        *ends, rest = (data or b"\n").split(b"\n")
        for end in ends:
            line, size = b"".join([*self._pieces, end]), self._size + len(end)
            self._pieces, self._size = [], 0
            if size > LONGEST_LINE:
                self._reject(f"is larger than {LONGEST_LINE >> 20} MiB", line)
            elif line.strip():
                self._parse(line)
        self._size += len(rest)
        self._pieces.append(rest)
        if self._size > LONGEST_LINE:
            self._pieces = [b"".join(self._pieces[:2])[:_ENDS], rest[-_ENDS:]]

    def _parse(self, line: bytes) -> None:
        try:
            message = loads(line)
        except (ValueError, RecursionError):
            if not self._parse_after_print(line):
                self._reject("is not JSON", line)
            return
        if flaw := flaw_of(message):
            self._reject(flaw, line)
        else:
            _ = self.take(message, self._outlet)

    def _parse_after_print(self, line: bytes) -> bool:
        """A print with no line end puts its text in front of the next message."""
        for brace in itertools.islice(re.finditer(rb'\{"', line), 20):
            with contextlib.suppress(ValueError, RecursionError):
                if "jsonrpc" in (message := loads(line[brace.start() :])) and is_message(message):
                    self._listener.unreadable("is not JSON", line[: brace.start()][:_ENDS], None)
                    _ = self.take(message, self._outlet)
                    return True
        return False

    def _reject(self, problem: str, line: bytes) -> None:
        found = _ID.search(line[:_ENDS]) or _ID.search(line[-_ENDS:])
        is_ours = b'"jsonrpc"' in line[:_ENDS] + line[-_ENDS:]
        id = found[1].decode() if found and is_ours else None
        self._listener.unreadable(
            problem, line[:_ENDS], id and (int(id) if id.isdigit() else id.strip('"'))
        )
