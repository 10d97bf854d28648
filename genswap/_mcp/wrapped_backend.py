"""Passes each MCP request on to a wrapped server, through the worker whose child it is."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import msgspec

from .._client.asynchronous import AsyncCall, AsyncClient
from ..protocol.files import replacing
from ..protocol.messages import HIDDEN
from ..worker.mcp import jsonrpc
from ..worker.mcp.child import LISTS, ClientState, read_list
from ..worker.mcp.jsonrpc import Json, RpcError
from ..worker.mcp.plugin import CLIENT_FILE
from .backends import Lists
from .saves.sources import SERVER


class WrappedBackend:
    def __init__(self, client: AsyncClient, state: str) -> None:
        self.hello: Json = {}
        self.problems: list[str] = []
        self._client = client
        self._file = Path(state, "data", SERVER, CLIENT_FILE)
        self._remembered = ClientState()

    def remember(self, client: ClientState) -> None:
        self._remembered = client
        self.restore()

    def restore(self) -> None:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self._file) as file:
            file.write(jsonrpc.dumps(msgspec.to_builtins(self._remembered)))

    async def replay(self) -> Json:
        response, self.hello = jsonrpc.loads(await self._client.call(f"{SERVER}.{HIDDEN}replay"))
        return _result_of(response)

    async def refresh(self) -> Lists:
        async def request(method: str, params: Json) -> Json:
            return await self.result(await self.start(method, params, None))

        with contextlib.suppress(RpcError):
            await self.replay()
        lists: Lists = {}
        for method in LISTS:
            if method.partition("/")[0] in (self.hello.get("capabilities") or {}):
                with contextlib.suppress(RpcError):
                    lists[method] = await read_list(request, method)
        return lists

    async def start(self, method: str, params: Json, caller: str | None) -> AsyncCall:
        """With no `caller` the request is our own, so nothing meant for a client may join it."""
        message: Any = jsonrpc.dumps([method, params, caller])
        return await self._client.start(f"{SERVER}.{HIDDEN}request", message)

    async def result(self, call: AsyncCall) -> Json:
        return _result_of(jsonrpc.loads(await call.result()))

    def notification(self, value: Any) -> tuple[str, Json]:
        method, params = jsonrpc.loads(value)
        return method, params

    def question(self, question: Any) -> Json:
        return dict(jsonrpc.loads(question))

    def answer(self, response: Json) -> tuple[bool, bytes | None]:
        return True, jsonrpc.dumps(response)  # What a decline means is the server's to say.


def _result_of(response: Json) -> Json:
    if "error" in response:
        raise RpcError.of(response["error"])
    result: Json = response["result"]
    return result
