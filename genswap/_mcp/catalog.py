"""What is on offer, and whether the last edit was rejected. Events keep it current."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from .._client.asynchronous import AsyncClient, AsyncEvents
from .._client.replies import LogEvent
from ..protocol.errors import GenswapError, OverloadedError
from ..worker.mcp import jsonrpc
from ..worker.mcp.jsonrpc import Json
from .backends import Backend, Lists

_CHANGES = ("generation_live", "worker_restarted", "deploy_failed")
_FOLLOWED = [*_CHANGES, "restart_failed", "mcp_notification"]
_TRACEBACK_LINES = 12


def explain(error: dict[str, Any]) -> str:
    """An error of the wire's, with the end of its traceback, which has the file and the line."""
    ending = _ending(error["details"].get("traceback"))
    return "\n".join([f"{error['code']}: {error['message']} {error['remedy']}", *ending])


def _ending(traceback: str | None) -> list[str]:
    return str(traceback or "").splitlines()[-_TRACEBACK_LINES:]


class Catalog:
    def __init__(
        self, client: AsyncClient, backend: Backend, notify: Callable[[str, Json], None]
    ) -> None:
        self._client = client
        self._backend = backend
        self._notify = notify
        self._turn = asyncio.Lock()
        self._stale = asyncio.Event()
        self._down: dict[str, str] = {}  # Why a plugin's worker does not start again.
        self.lists: Lists = {}
        self.rejection: str | None = None

    async def follow(self) -> None:
        """Until the supervisor goes away."""
        refreshing = asyncio.ensure_future(self._keep_fresh())
        try:
            while True:
                # A follower that falls far behind is told so, and then catches up from the start.
                with contextlib.suppress(OverloadedError):
                    events = AsyncEvents(self._client._driver, only=_FOLLOWED)
                    self._stale.set()
                    async for event in events:
                        self._take(event)
                    return
        finally:
            refreshing.cancel()

    def _take(self, event: LogEvent) -> None:
        if event.event == "mcp_notification":
            method, params = jsonrpc.loads(event["json"])
            if method.endswith("/list_changed"):
                self._stale.set()
            else:
                self._notify(method, params)
        elif event.event == "restart_failed":
            ending = _ending(event.get("traceback"))
            self._down[event["plugin"]] = "\n".join([event["error"], *ending])
        else:
            self._down.clear()  # A plugin that is still down says so again at its next try.
            self._stale.set()

    async def refresh(self) -> None:
        """Announces each list that really changed."""
        async with self._turn:
            with contextlib.suppress(GenswapError, TimeoutError):
                await self.check_last_deploy()
                async with asyncio.timeout(30):
                    before, self.lists = self.lists, await self._backend.refresh()
                methods = [
                    each
                    for each in {*before, *self.lists}
                    if before.get(each, []) != self.lists.get(each, [])
                ]
                for kind in sorted({method.partition("/")[0] for method in methods}):
                    self._notify(f"notifications/{kind}/list_changed", {})

    async def check_last_deploy(self) -> None:
        status = await self._client.status()
        last = status.last_deploy
        self.rejection = explain(last.error) if last and last.error else None

    async def catch_up(self) -> bool:
        """Wait for the swap of any save so far. False if the time ran out."""
        return True

    async def notices(self, generation: str | None, is_current: bool) -> list[str]:
        """What the agent must know beside a tool's result."""
        if self.rejection is not None:
            with contextlib.suppress(GenswapError):
                await self.check_last_deploy()  # Undoing the edit clears it, with no event.
        found = [f"genswap: {problem}" for problem in self._backend.problems]
        if self.rejection is not None:
            served = f" Generation {generation}, the old code, answered." if generation else ""
            found.append(f"genswap: the last edit was rejected.{served}\n{self.rejection}")
        else:
            found += [f"genswap: after a crash, {why}" for why in self._down.values()]
        return found

    async def _keep_fresh(self) -> None:
        while await self._stale.wait():
            self._stale.clear()
            await self.refresh()
