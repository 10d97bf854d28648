"""The front's own two tools."""

from __future__ import annotations

import asyncio
import contextlib

import msgspec

from .._client.asynchronous import AsyncClient
from ..protocol.errors import BadRequestError
from ..worker.mcp.jsonrpc import Json
from .backends import ADMIN_TOOLS
from .bundle_backend import tool_result
from .catalog import Catalog
from .private import PrivateSupervisor

_NO_ARGUMENTS = {"type": "object", "properties": {}}
_DESCRIPTIONS = (
    "Show which generation of this server's code is live, and why the last edit was rejected.",
    "Load this server's code from disk again. Returns what changed, or the traceback.",
)
TOOLS = [
    {"name": name, "description": text, "inputSchema": _NO_ARGUMENTS}
    for name, text in zip(ADMIN_TOOLS, _DESCRIPTIONS, strict=True)
]
# OpenCode plans its next step as soon as it has our result, with the list that it has by then.
_LIST_PATIENCE, _AFTER_LIST = 2.0, 0.25


class Admin:
    def __init__(
        self, client: AsyncClient, catalog: Catalog, private: PrivateSupervisor | None
    ) -> None:
        self._client = client
        self._catalog = catalog
        self._private = private

    async def call(self, name: str, arguments: object, listed: asyncio.Event) -> Json:
        """`listed` is set while the client that calls has the present list of tools."""
        return tool_result(
            await (self._client.status() if name == "genswap_status" else self._reload(listed))
        )

    async def _reload(self, listed: asyncio.Event) -> object:
        before = self._tools()
        if self._private is not None:
            receipt = await self._private.deploy(force=True)
        elif source := (await self._client.status()).source:
            receipt = await self._client.deploy(source)
        else:
            raise BadRequestError("Nothing has been deployed yet.", "Run `genswap deploy BUNDLE`.")
        assert receipt is not None
        await self._catalog.refresh()
        after = self._tools()
        if after != before or not listed.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(listed.wait(), _LIST_PATIENCE)
                await asyncio.sleep(_AFTER_LIST)
        return {
            **msgspec.structs.asdict(receipt),
            "changed": receipt.changed or bool(receipt.started),  # Files may not be watched.
            "tools_added": [name for name in after if name not in before],
            "tools_changed": [
                name for name in after if before.get(name, after[name]) != after[name]
            ],
            "tools_removed": [name for name in before if name not in after],
        }

    def _tools(self) -> Json:
        return {tool["name"]: tool for tool in self._catalog.lists.get("tools/list", ())}
