"""The front's own tools."""

from __future__ import annotations

from datetime import UTC, datetime

import msgspec

from .._client.asynchronous import AsyncClient
from ..protocol.errors import BadRequestError, to_wire
from ..protocol.results import LastDeploy, Status
from ..worker.mcp.jsonrpc import Json
from . import logs
from .backends import ADMIN_TOOLS
from .bundle_backend import tool_result
from .catalog import Catalog
from .private import PrivateSupervisor

STATUS, RELOAD, LOGS = ADMIN_TOOLS
_LINES = {"type": "integer", "minimum": 1, "maximum": logs.MOST_LINES, "default": logs.USUAL_LINES}


def _tool(name: str, description: str, **arguments: Json) -> Json:
    schema = {"type": "object", "properties": arguments}
    return {"name": name, "description": description, "inputSchema": schema}


TOOLS = [
    _tool(
        STATUS,
        "Show which generation of this server's code is live, and why the last edit was rejected.",
    ),
    _tool(
        RELOAD, "Load this server's code from disk again. Returns what changed, or the traceback."
    ),
    _tool(
        LOGS,
        "Show the last lines that this server printed to stderr, and the deploys and builds "
        "between.",
        lines=_LINES,
    ),
]


class Admin:
    def __init__(
        self, client: AsyncClient, catalog: Catalog, private: PrivateSupervisor | None
    ) -> None:
        self._client = client
        self._catalog = catalog
        self._private = private

    async def call(self, name: str, arguments: object) -> Json:
        if name == LOGS:
            return {"content": [{"type": "text", "text": await self._logs(arguments)}]}
        return tool_result(await (self._status() if name == STATUS else self._reload()))

    async def _status(self) -> Status:
        status = await self._client.status()
        if self._private and (error := self._private.swaps.error_before_deploy):
            failed = LastDeploy(False, None, datetime.now(UTC), to_wire(error))
            return msgspec.structs.replace(status, last_deploy=failed)
        return status

    async def _logs(self, arguments: object) -> str:
        given = arguments if isinstance(arguments, dict) else {}
        count = given.get("lines") or logs.USUAL_LINES
        if type(count) is not int or not 0 < count <= logs.MOST_LINES:
            raise BadRequestError(
                f"`lines` is {count!r}.", f"Give a whole number from 1 to {logs.MOST_LINES}."
            )
        build = self._private.swaps.build if self._private else None
        return await logs.recent_lines(self._client, build.log if build else (), count)

    async def _reload(self) -> object:
        before = self._tools()
        if self._private is not None:
            receipt = await self._private.swaps.reload()
        elif source := (await self._client.status()).source:
            receipt = await self._client.deploy(source)
        else:
            raise BadRequestError("Nothing has been deployed yet.", "Run `genswap deploy BUNDLE`.")
        await self._catalog.refresh()
        after = self._tools()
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
