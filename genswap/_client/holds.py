"""A hold: calls that stay in one generation, whatever is deployed meanwhile."""

from __future__ import annotations

import asyncio
import contextlib

from msgspec.msgpack import decode

from ..protocol import wire
from ..protocol.errors import GenswapError
from .asynchronous import AsyncCall, AsyncClient
from .calling import Calling
from .steps import Awaited, control, send


class AsyncHold(Calling[AsyncCall], Awaited):
    _call_type = AsyncCall

    def __init__(self, client: AsyncClient, id: str) -> None:
        self._driver = client._driver
        self._generation = client._generation
        self._id = id

    @classmethod
    async def take(cls, client: AsyncClient) -> AsyncHold:
        """Hold the live generation, until `release` or until the client is closed."""

        async def ask() -> AsyncHold:
            reply = await client._driver.run(control(client._driver, "hold"))
            return cls(client, decode(reply)["id"])

        def release_unwanted(asked: asyncio.Task[AsyncHold]) -> None:
            if not (asked.cancelled() or asked.exception()):
                asked.result().release()

        asking = asyncio.ensure_future(ask())
        try:
            return await asyncio.shield(asking)
        except asyncio.CancelledError:
            asking.add_done_callback(release_unwanted)
            raise

    def release(self) -> None:
        with contextlib.suppress(GenswapError):  # A supervisor that has gone holds nothing.
            self._driver.forget(send(self._driver, "release", {"id": self._id}))

    def _request(self, op: str, name: str, timeout: float | None) -> wire.Request:
        request = super()._request(op, name, timeout)
        request.hold = self._id
        return request
