"""One end of an MCP stdio connection: JSON-RPC, a message to a line.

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

Json = dict[str, Any]

HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSION = "2026-07-28"
META = "io.modelcontextprotocol/"  # The prefix of the stateless era's `_meta` keys.
PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND = -32700, -32600, -32601
INVALID_PARAMS, INTERNAL_ERROR, UNSUPPORTED_VERSION = -32602, -32603, -32022

LONGEST_LINE = 60 * 1024 * 1024  # Leaves room within the wire's 64 MiB.
_ENDS = 200  # Of a line that cannot be read, this much at each end is searched for its ID.
_ID = re.compile(rb'"id"\s*:\s*(\d{1,18}|"[\w-]{1,64}")')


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
    def requested(self, method: str, params: Json, id: str | int) -> Awaitable[Json]: ...

    def notified(self, method: str, params: Json) -> None: ...

    def unreadable(self, problem: str, line: bytes, id: str | int | None) -> None: ...


def dumps(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def loads(data: bytes) -> Any:
    return json.loads(data, parse_constant=lambda name: None)  # NaN is not JSON.


def meta_of(params: Json) -> Json:
    meta = params.get("_meta")
    return meta if isinstance(meta, dict) else {}


class Peer:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count(1)
        self._pieces: list[bytes] = []
        self._size = 0
        self._awaited: dict[object, asyncio.Future[Json]] = {}
        self.serving: dict[object, asyncio.Task[None]] = {}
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

    def send(self, message: Json) -> None:
        if not self._is_closed():
            self._write(dumps({"jsonrpc": "2.0", **message}) + b"\n")

    def notify(self, method: str, params: Json | None = None) -> None:
        self.send({"method": method, "params": params} if params else {"method": method})

    async def request(self, method: str, params: Json) -> Json:
        """Raises `RpcError`. Cancelling this cancels the request."""
        id = next(self._ids)
        answer: asyncio.Future[Json] = self._loop.create_future()
        self._awaited[id] = answer
        self.send({"id": id, "method": method, "params": params})
        try:
            return await answer
        except asyncio.CancelledError:
            self.notify("notifications/cancelled", {"requestId": id})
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
        for each in message if isinstance(message, list) and message else [message]:
            if not (isinstance(each, dict) and self._dispatch(each)):
                self._reject("is not a JSON-RPC message", line)

    def _parse_after_print(self, line: bytes) -> bool:
        """A print with no line end puts its text in front of the next message."""
        for brace in itertools.islice(re.finditer(rb'\{"', line), 20):
            with contextlib.suppress(ValueError, RecursionError):
                if "jsonrpc" in (message := loads(line[brace.start() :])):
                    self._listener.unreadable("is not JSON", line[: brace.start()][:_ENDS], None)
                    return self._dispatch(message)
        return False

    def _dispatch(self, message: Json) -> bool:
        id, method, params = message.get("id"), message.get("method"), message.get("params") or {}
        if not (isinstance(id, str | int | None) and isinstance(params, dict)):
            return False
        if method is None:
            if "error" in message:
                self.fail(id, RpcError.of(message["error"]))
            elif not isinstance(message.get("result"), dict):
                return False
            elif (answer := self._awaited.get(id)) and not answer.done():
                answer.set_result(message["result"])
        elif not isinstance(method, str):
            return False
        elif id is not None:
            self.serving[id] = self._loop.create_task(self._serve(id, method, params))
        elif method != "notifications/cancelled":
            self._listener.notified(method, params)
        elif isinstance(target := params.get("requestId"), str | int) and target in self.serving:
            self.serving.pop(target).cancel()
        return True

    async def _serve(self, id: str | int, method: str, params: Json) -> None:
        try:
            self.send({"id": id, "result": await self._listener.requested(method, params, id)})
        except RpcError as error:
            self.send({"id": id, "error": error.body})
        except Exception as error:
            problem = f"{method} could not be served: {error!r}"
            self.send({"id": id, "error": RpcError(INTERNAL_ERROR, problem).body})
        finally:
            self.serving.pop(id, None)

    def _reject(self, problem: str, line: bytes) -> None:
        found = _ID.search(line[:_ENDS]) or _ID.search(line[-_ENDS:])
        is_ours = b'"jsonrpc"' in line[:_ENDS] + line[-_ENDS:]
        id = found[1].decode() if found and is_ours else None
        self._listener.unreadable(
            problem, line[:_ENDS], id and (int(id) if id.isdigit() else id.strip('"'))
        )
