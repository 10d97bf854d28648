"""Offers the tools of Python plugins as MCP tools."""

from __future__ import annotations

import contextlib
import re
import sys
from collections import Counter
from typing import Any

from .._client.asynchronous import AsyncCall, AsyncClient
from ..protocol import errors, values
from ..protocol.text import printable
from ..worker.mcp import jsonrpc
from ..worker.mcp.child import ClientState
from ..worker.mcp.jsonrpc import Json, RpcError
from .backends import ADMIN_TOOLS, PROGRESS, Lists

_LONG_NAME = 40  # Clients put the server's name in front, and some stop at 64.


class BundleBackend:
    def __init__(self, client: AsyncClient) -> None:
        self.hello: Json = {}
        self.problems: list[str] = []
        self._client = client
        self._names: dict[str, str] = {}
        self._tools: list[Json] = []
        self._warned: set[str] = set()

    def remember(self, client: ClientState) -> None:
        pass

    def restore(self) -> None:
        pass

    async def replay(self) -> Json:
        return {}

    async def refresh(self) -> Lists:
        named = [(_mcp_name(tool.name), tool) for tool in await self._client.tools()]
        counts = Counter([*ADMIN_TOOLS, *(name for name, _ in named)])
        self.problems = [
            f"{tool.name} is not offered, since another tool is named {name} too. Rename one."
            for name, tool in named
            if counts[name] > 1
        ]
        named = [(name, tool) for name, tool in named if counts[name] == 1]
        long = [
            f"{name} is over {_LONG_NAME} characters long."
            for name, _ in named
            if len(name) > _LONG_NAME
        ]
        for warning in {*self.problems, *long} - self._warned:
            print(printable(f"genswap: {warning}"), file=sys.stderr)
        self._warned = {*self.problems, *long}
        self._names = {name: tool.name for name, tool in named}
        self._tools = [
            {"name": name, "description": tool.description, "inputSchema": _json(tool.input_schema)}
            for name, tool in named
        ]
        return {"tools/list": self._tools}

    async def start(self, method: str, params: Json, caller: str) -> AsyncCall | Json:
        name = params.get("name")
        if method == "tools/list":
            with contextlib.suppress(errors.SupervisorUnavailableError):
                await self.refresh()
            return {"tools": list(self._tools)}
        if method != "tools/call":
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, f"There is no method {method}.")
        if name not in self._names:
            await self.refresh()
        if name not in self._names:
            hint = errors.did_you_mean(str(name), self._names)
            raise errors.NotFoundError(f"There is no tool {name!r}.{hint}", "List the tools again.")
        return await self._client.start(self._names[name], params.get("arguments"))

    async def result(self, call: AsyncCall) -> Json:
        return tool_result(await call.result())

    def notification(self, value: Any) -> tuple[str, Json]:
        if isinstance(value, dict) and type(value.get("progress")) in (int, float):
            return PROGRESS, {
                key: _json(value[key]) for key in ("progress", "total", "message") if key in value
            }
        return PROGRESS, {"message": values.as_text(value)}

    def question(self, question: Any) -> Json:
        form = {"type": "object", "properties": {}}
        params = {"message": values.as_text(question), "requestedSchema": form}
        return {"method": "elicitation/create", "params": params}

    def answer(self, response: Json) -> tuple[bool, bytes | None]:
        result = response.get("result")
        return isinstance(result, dict) and result.get("action") == "accept", None


def tool_result(value: object) -> Json:
    structured = _json(value)
    return {
        "content": [{"type": "text", "text": values.as_text(value)}],
        "structuredContent": structured if isinstance(structured, dict) else {"result": structured},
        "isError": False,
    }


def _mcp_name(name: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return safe if safe[0].isalpha() else f"t{safe}"


def _json(value: object) -> Any:
    return jsonrpc.loads(values.for_json(value))
