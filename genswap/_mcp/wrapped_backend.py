"""Passes each MCP request on to a wrapped server, through the worker whose child it is."""

from __future__ import annotations

import asyncio
import contextlib
from pathlib import Path
from typing import Any

import msgspec

from .._client.asynchronous import AsyncCall, AsyncClient
from ..protocol.messages import HIDDEN
from ..protocol.system.files import replacing
from ..worker.mcp import jsonrpc
from ..worker.mcp.child import CLIENT_FILE, LISTS, ClientState, read_list
from ..worker.mcp.jsonrpc import Json, RpcError
from ..worker.mcp.tasks import MARK
from .backends import Lists, Tell
from .saves.sources import SERVER
from .wrapping.forwarding import forward, result_of
from .wrapping.tasks import TaskCall, Tasks, concerns_tasks


class WrappedBackend:
    def __init__(self, client: AsyncClient, state: str, is_shared: bool = False) -> None:
        self.hello: Json = {}
        self.problems: list[str] = []
        self._client = client
        self._file = Path(state, "data", SERVER, CLIENT_FILE)
        self._remembered = ClientState()
        self._tasks = Tasks(client, is_shared)

    def remember(self, client: ClientState) -> None:
        self._remembered = client
        self.restore()

    def restore(self) -> None:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self._file) as file:
            file.write(jsonrpc.dumps(msgspec.to_builtins(self._remembered)))

    async def replay(self) -> Json:
        response, self.hello = jsonrpc.loads(await self._client.call(f"{SERVER}.{HIDDEN}replay"))
        return result_of(response)

    async def refresh(self) -> Lists:
        async def request(method: str, params: Json) -> Json:
            return await self.result(await forward(self._client, method, params, None))

        async def read(method: str) -> None:
            with contextlib.suppress(RpcError):
                lists[method] = await read_list(request, method)

        with contextlib.suppress(RpcError):
            await self.replay()
        lists: Lists = {}
        offered = self.hello.get("capabilities") or {}
        await asyncio.gather(*(read(each) for each in LISTS if each.partition("/")[0] in offered))
        return lists

    async def start(self, method: str, params: Json, caller: str) -> AsyncCall | Json:
        if concerns_tasks(method, params, self.hello):
            return await self._tasks.start(method, params, caller)
        return await forward(self._client, method, params, caller)

    async def result(self, call: AsyncCall) -> Json:
        if isinstance(call, TaskCall):
            return await asyncio.shield(call.outcome)
        return result_of(jsonrpc.loads(await call.result()))

    def notification(self, value: Any) -> tuple[str, Json]:
        method, params = jsonrpc.loads(value)
        return method, params

    def question(self, question: Any) -> Json:
        method, params = jsonrpc.loads(question)
        return {"method": method, "params": self._tasks.outward(params)}

    def answer(self, response: Json) -> tuple[bool, bytes | None]:
        if "result" in response:
            response = {"result": self._tasks.inward(response["result"])}
        return True, jsonrpc.dumps(response)  # What a decline means is the server's to say.

    def divert(self, method: str, params: Json, tell: Tell) -> bool:
        if is_about_task := MARK in params:
            self._tasks.deliver(method, params, tell)
        return is_about_task

    def is_pinned(self, method: str, params: Json) -> bool:
        return method.startswith("tasks/") and self._tasks.is_held(params.get("taskId"))

    def part(self, caller: str) -> None:
        self._tasks.part(caller)
