"""The stateless era repeats parts of a request in its headers, for proxies. The two must agree."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator
from typing import Any

from aiohttp import web

from ...worker.mcp.jsonrpc import META, Json, RpcError, meta_of

VERSION = "MCP-Protocol-Version"
MISMATCH = -32020
_NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_ENCODED = re.compile(r"=\?base64\?(.*)\?=")


def check_request(request: web.Request, method: str, params: Json) -> None:
    _check(request, VERSION, meta_of(params)[META + "protocolVersion"])
    _check(request, "Mcp-Method", method)
    if (name := params.get(_NAMED_BY.get(method, ""))) is not None:
        _check(request, "Mcp-Name", name)


def check_arguments(request: web.Request, params: Json, tools: list[Json]) -> None:
    """A tool's schema may mark an argument with `x-mcp-header`."""
    for tool in tools:
        if tool.get("name") == params.get("name"):
            for name, value in _marked(tool.get("inputSchema"), params.get("arguments")):
                _check(request, f"Mcp-Param-{name}", value)


def _marked(schema: Any, value: Any) -> Iterator[tuple[str, object]]:
    if not isinstance(schema, dict):
        return
    if isinstance(name := schema.get("x-mcp-header"), str):
        yield name, None if isinstance(value, dict | list) else value
    if isinstance(properties := schema.get("properties"), dict):
        for key, part in properties.items():
            yield from _marked(part, value.get(key) if isinstance(value, dict) else None)


def _check(request: web.Request, header: str, value: object) -> None:
    given = request.headers.getall(header, [])
    if value is None and not given:
        return
    if len(given) != 1 or not _says(given[0], value):
        problem = "does not match the body" if given else "is missing"
        raise RpcError(MISMATCH, f"The header {header} {problem}.")


def _says(text: str, value: object) -> bool:
    if not text.isascii():
        return False
    try:
        if encoded := _ENCODED.fullmatch(text):
            text = base64.b64decode(encoded[1], validate=True).decode()
        if isinstance(value, bool):
            return text == str(value).lower()
        if isinstance(value, int | float):
            return text == str(value) or float(text) == value
    except ValueError:
        return False
    return text == value
