"""What is on offer, and whether that is the code which was saved last. Events keep it current."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from .._client.asynchronous import AsyncClient, AsyncEvents
from .._client.replies import LogEvent
from ..protocol.errors import DeployFailedError, GenswapError, OverloadedError, from_wire, to_wire
from ..protocol.outcomes import advice
from ..protocol.text import excerpt
from ..worker.mcp import jsonrpc
from ..worker.mcp.jsonrpc import Json
from .backends import Backend, Lists
from .private import PrivateSupervisor

_CHANGES = ("generation_live", "worker_restarted", "deploy_failed")
_FOLLOWED = [*_CHANGES, "restart_failed", "mcp_notification"]
_LISTS_PATIENCE = 1.0
_REJECTED = "the last edit was rejected"


class Setback(NamedTuple):
    """Why an answer does not come from the code that was saved last."""

    summary: str
    detail: str


def explain(error: dict[str, Any]) -> str:
    """An error of the wire's, with the part of its traceback that has the file and the line."""
    remedy = advice(from_wire(error))
    if remedy == DeployFailedError._remedy:  # An agent has no plugin that it deploys.
        remedy = "Mend the code, and save it again."
    said = f"{error['code']}: {error['message']} {remedy}"
    return _with_traceback(said, error["details"].get("traceback"))


def _with_traceback(said: str, traceback: str | None) -> str:
    return f"{said}\n{excerpt(str(traceback or ''))}".rstrip()


class Catalog:
    def __init__(
        self,
        client: AsyncClient,
        backend: Backend,
        private: PrivateSupervisor | None,
        notify: Callable[[str, Json], None],
    ) -> None:
        if private is not None:
            private.on_start = backend.restore
        self._swaps = private.swaps if private else None
        self._client = client
        self._backend = backend
        self._notify = notify
        self._turn = asyncio.Lock()
        self._stale = asyncio.Event()
        self._has_new_lists = asyncio.Event()  # This is clear from a swap until they are read.
        self._has_new_lists.set()
        self._down: dict[str, str] = {}  # Why a plugin's worker does not start again.
        self._has_restarted = False  # Since the live generation went live.
        self._runs_in_place = private is not None and private.is_wrapped
        self._rejection: str | None = None
        self.lists: Lists = {}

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
            self._has_new_lists.set()

    def _take(self, event: LogEvent) -> None:
        if event.event == "mcp_notification":
            # A confined server may have taken over its worker, and so may send anything.
            with contextlib.suppress(ValueError, RecursionError):
                match jsonrpc.loads(event["json"]):
                    case [str(method), _] if method.endswith("/list_changed"):
                        self._stale.set()
                    case [str(method), dict(params)]:
                        self._notify(method, params)
        elif event.event == "restart_failed":
            self._down[event["plugin"]] = _with_traceback(event["error"], event.get("traceback"))
        else:
            if event.event == "generation_live":
                self._has_new_lists.clear()
            if event.event != "deploy_failed":
                self._has_restarted = event.event == "worker_restarted"
            self._down.clear()  # A plugin that is still down says so again at its next try.
            self._stale.set()

    async def refresh(self) -> None:
        """Announces each list that really changed."""
        async with self._turn:
            with contextlib.suppress(GenswapError, TimeoutError):
                await self._check_last_deploy()
                async with asyncio.timeout(30):
                    before, self.lists = self.lists, await self._backend.refresh()
                methods = [
                    each
                    for each in {*before, *self.lists}
                    if before.get(each, []) != self.lists.get(each, [])
                ]
                for kind in sorted({method.partition("/")[0] for method in methods}):
                    self._notify(f"notifications/{kind}/list_changed", {})

    async def catch_up(self) -> Setback | None:
        """Wait for the swap of any save so far. Give the result to `notice`."""
        swaps, has_failed = self._swaps, False
        if swaps is not None:
            if not await swaps.catch_up(swaps.wait):
                return Setback(
                    f"the last save was still being swapped in after {swaps.wait:g} s (--wait)",
                    "The swap goes on. Call again for its result.",
                )
            if error := swaps.error_before_deploy:
                return Setback(_REJECTED, explain(to_wire(error)))
            has_failed = swaps.has_failed
        if not self._has_new_lists.is_set():  # A change of tools is announced before the answer.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_new_lists.wait(), _LISTS_PATIENCE)
            self._has_new_lists.set()
        rejection = self._rejection
        if has_failed or rejection is not None:
            with contextlib.suppress(GenswapError):
                rejection = await self._check_last_deploy()  # An undo clears it, with no event.
        return Setback(_REJECTED, rejection) if rejection else None

    def notice(self, generation: str | None, setback: Setback | None) -> str:
        """What the agent must know beside the answer that this generation gave, if anything."""
        found = [*self._backend.problems, *(self._swaps.problems() if self._swaps else ())]
        if setback is None:
            found += [f"after a crash, {why}" for why in self._down.values()]
        else:
            who = f" Generation {generation}, the old code, answered." if generation else ""
            if generation and self._has_restarted and self._runs_in_place:
                who = " The server that answered was started again, from what was on disk then."
            found.append(f"{setback.summary}.{who}\n{setback.detail}")
        return "\n".join(f"genswap: {each}" for each in found)

    async def _check_last_deploy(self) -> str | None:
        last = (await self._client.status()).last_deploy
        self._rejection = explain(last.error) if last and last.error else None
        return self._rejection

    async def _keep_fresh(self) -> None:
        while await self._stale.wait():
            self._stale.clear()
            await self.refresh()
            if not self._stale.is_set():
                self._has_new_lists.set()
