"""Offers the tools of Python plugins as MCP tools."""

from __future__ import annotations

import asyncio
import contextlib
import re
import sys
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

from .._client.asynchronous import AsyncCall, AsyncClient
from ..protocol import errors, values
from ..protocol.results import Tool
from ..protocol.text import printable
from ..worker.mcp import jsonrpc
from ..worker.mcp.child import ClientState, is_stateless
from ..worker.mcp.jsonrpc import Json, RpcError
from ..worker.mcp.running import PROGRESS
from .backends import ADMIN_TOOLS, Lists, Tell
from .output_schemas import OutputSchema

_LONG_NAME = 40  # Clients put the server's name in front, and some stop at 64.
_STATELESS = ""  # All such clients as one caller, since over HTTP each request is a new one.
_QUICK = 4096  # A result with more characters is checked beside the loop, as that may take long.
_Schemas = dict[str, OutputSchema]  # By the tool's MCP name.


class BundleBackend:
    def __init__(self, client: AsyncClient) -> None:
        self.hello: Json = {}
        self.problems: list[str] = []
        self._client = client
        self._names: dict[str, str] = {}
        self._tools: list[Json] = []
        self._warned: set[str] = set()
        self._schemas: _Schemas = {}
        self._shown: dict[str, _Schemas] = {}  # What each caller last listed, and holds results to.
        self._calls: WeakKeyDictionary[AsyncCall, tuple[str, str]] = WeakKeyDictionary()

    def remember(self, client: ClientState) -> None:
        pass

    def restore(self) -> None:
        pass

    def divert(self, method: str, params: Json, tell: Tell) -> bool:
        return False

    def is_pinned(self, method: str, params: Json) -> bool:
        return False

    def part(self, caller: str) -> None:
        self._shown.pop(caller, None)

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
        schemas = {name: self._schema(name, tool) for name, tool in named}
        if schemas != self._schemas:  # Otherwise all callers go on sharing one map.
            self._schemas = schemas
        self._tools = [_describe(name, tool, schemas[name]) for name, tool in named]
        return {"tools/list": self._tools}

    async def start(self, method: str, params: Json, caller: str) -> AsyncCall | Json:
        name = params.get("name")
        if is_stateless(method, params):
            caller = _STATELESS
        if method == "tools/list":
            with contextlib.suppress(errors.SupervisorUnavailableError):
                await self.refresh()
            self._shown[caller] = self._schemas
            return {"tools": list(self._tools)}
        if method != "tools/call":
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, f"There is no method {method}.")
        if name not in self._names:
            await self.refresh()
        if name not in self._names:
            hint = errors.did_you_mean(str(name), self._names)
            raise errors.NotFoundError(f"There is no tool {name!r}.{hint}", "List the tools again.")
        call = await self._client.start(self._names[name], params.get("arguments"))
        self._calls[call] = caller, name
        return call

    async def result(self, call: AsyncCall) -> Json:
        """A client throws away a result that does not fit the tool's schema, and tells the agent
        nothing of it. So such a result is given as an error, which needs no structured content.
        """
        value, (caller, name) = await call.result(), self._calls[call]
        result = tool_result(value)
        if isinstance(fitted := await _fit(result, value, self._held(caller, name)), dict):
            return fitted
        with contextlib.suppress(errors.GenswapError):
            await self.refresh()  # Somebody else's deploy may have changed the schema just now.
        held = self._held(caller, name)
        if isinstance(fitted := await _fit(result, value, held), dict):
            return fitted
        if held is not self._schemas.get(name):
            remedy = "The tool has changed since you listed it. List the tools again."
        else:
            remedy = (
                "Unless a swap changed it during the call, correct the tool's return annotation, "
                "or make that `Any` to have no schema."
            )
        text = (
            f"genswap: {name} ran, and its result is above. That does not fit the tool's "
            f"outputSchema: {fitted}. {remedy}"
        )
        return {"content": [*result["content"], {"type": "text", "text": text}], "isError": True}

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

    def _schema(self, name: str, tool: Tool) -> OutputSchema:
        """The same object as long as the schema is the same."""
        returns = None if tool.has_after_call else _json(tool.output_schema)
        known = self._schemas.get(name)
        return known if known and known.returns == returns else OutputSchema(returns)

    def _held(self, caller: str, name: str) -> OutputSchema | None:
        """The schema that a caller has for a tool. One that has none looks it up afterwards."""
        return self._shown.get(caller, {}).get(name) or self._schemas.get(name)


def tool_result(value: object) -> Json:
    """Images get no structured content, in which they would be sent twice."""
    items = value if isinstance(value, list) else [value]
    if any(map(values.as_image, items)):
        return {"content": [_block(item) for item in items], "isError": False}
    return {"content": [_block(value)], "structuredContent": _structured(value), "isError": False}


def _block(value: object) -> Json:
    if image := values.as_image(value):
        return {"type": "image", "data": _json(image.data), "mimeType": image.mime_type}
    return {"type": "text", "text": values.as_text(value)}


def _structured(value: object) -> Json:
    structured = _json(value)
    return structured if isinstance(structured, dict) else {"result": structured}


async def _fit(result: Json, value: object, schema: OutputSchema | None) -> Json | str:
    """The result with structured content that fits, even if it has images, or what is wrong."""
    if schema is None or schema.json is None:
        return result
    structured = result.get("structuredContent") or _structured(value)
    if len(result["content"]) == 1 and len(result["content"][0].get("text", "")) < _QUICK:
        fitted = schema.fit(structured)
    else:
        fitted = await asyncio.to_thread(schema.fit, structured)
    return fitted if isinstance(fitted, str) else {**result, "structuredContent": fitted}


def _describe(name: str, tool: Tool, output: OutputSchema) -> Json:
    extras = {
        "title": tool.title,
        "annotations": _json(tool.annotations),
        "outputSchema": output.json,
    }
    return {
        "name": name,
        "description": tool.description,
        "inputSchema": _json(tool.input_schema),
        **{key: each for key, each in extras.items() if each},
    }


def _mcp_name(name: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return safe if safe[0].isalpha() else f"t{safe}"


def _json(value: object) -> Any:
    return jsonrpc.loads(values.for_json(value))
