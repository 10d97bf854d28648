"""What an MCP request means: a call of a bundle's tool, or the same request to a wrapped server."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from .._client.asynchronous import AsyncCall
from ..worker.mcp.child import ClientState
from ..worker.mcp.jsonrpc import Json

ADMIN_TOOLS = ("genswap_status", "genswap_reload", "genswap_logs")
Lists = dict[str, list[Any]]  # By the method that gives each.
# Sends one caller a method and its parameters. A client that is alone gets what is nobody's too.
Tell = Callable[[str | None, str, Json], None]


class Backend(Protocol):
    hello: Json
    problems: list[str]

    def remember(self, client: ClientState) -> None: ...

    def restore(self) -> None:
        """Write what was remembered last again, since the state folder may have been deleted."""

    async def refresh(self) -> Lists: ...

    async def replay(self) -> Json:
        """Pass on what was remembered last. Returns the result, or raises `RpcError`."""

    async def start(self, method: str, params: Json, caller: str) -> AsyncCall | Json:
        """A call, or the result if none is needed. `caller` tells one client from another."""

    async def result(self, call: AsyncCall) -> Json: ...

    def notification(self, value: Any) -> tuple[str, Json]:
        """The method and the parameters by which a call's progress reaches its client."""

    def question(self, question: Any) -> Json:
        """The request that puts an ask to the client."""

    def answer(self, response: Json) -> tuple[bool, bytes | None]:
        """From the client's response: whether the call goes on, and what it is told."""

    def divert(self, method: str, params: Json, tell: Tell) -> bool:
        """Whether a notification from outside any call is not for all. It then goes by `tell`."""

    def is_pinned(self, method: str, params: Json) -> bool:
        """Whether a request goes to a process that is kept for it, whatever is swapped in."""

    def part(self, caller: str) -> None:
        """That client has left."""
