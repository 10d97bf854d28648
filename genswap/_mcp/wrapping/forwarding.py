"""One request to a wrapped server, as a call of its worker. `worker/mcp/plugin.py` takes it."""

from __future__ import annotations

from typing import Any

from ..._client.asynchronous import AsyncCall, AsyncClient, AsyncTurn
from ...protocol.messages import HIDDEN
from ...worker.mcp import jsonrpc
from ...worker.mcp.jsonrpc import Json, RpcError
from ..saves.sources import SERVER


async def forward(
    through: AsyncClient | AsyncTurn,
    method: str,
    params: Json,
    caller: str | None,
    maker: str | None = None,
) -> AsyncCall:
    """With no `caller` the request is our own, so nothing that is meant for a client joins it.

    `maker` is the process that made the task which the request is about. It is empty if
    the task is unknown to us, and the worker then refuses to take any task of its own for it.
    """
    message: Any = jsonrpc.dumps([method, params, caller, maker])
    return await through.start(f"{SERVER}.{HIDDEN}request", message)


def result_of(response: Json) -> Json:
    if "error" in response:
        raise RpcError.of(response["error"])
    result: Json = response["result"]
    return result
