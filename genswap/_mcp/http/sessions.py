"""The sessions of the handshake era. Many clients never end theirs, so the front must."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Iterator

from ...worker.mcp.jsonrpc import Endpoint, Json
from ..front import Front, Hub
from .streams import Outbox

MOST_SESSIONS = 256
IDLE = 3600  # Seconds that a session lasts with no request and no open stream.


class Session:
    def __init__(self, hub: Hub, table: dict[str, Session]) -> None:
        self.id = secrets.token_hex(16)
        self.news = Outbox()  # What belongs to no request. It waits for the client's GET.
        self.front = Front(hub, lambda listener: Endpoint(listener, self.tell))
        self.visits = 0
        self.expiry = asyncio.get_running_loop().call_later(IDLE, self.end)
        self._table = table
        table[self.id] = self

    def tell(self, message: Json | list[Json]) -> None:
        self.news.put(message)
        if self.news.is_closed:  # It has missed too much. A 404 makes it start afresh.
            asyncio.get_running_loop().call_soon(self.end)

    @contextlib.contextmanager
    def visited(self) -> Iterator[None]:
        self.visits += 1
        self.expiry.cancel()
        try:
            yield
        finally:
            self.visits -= 1
            if not self.visits and self.id in self._table:
                self.expiry = asyncio.get_running_loop().call_later(IDLE, self.end)

    def end(self) -> None:
        if self._table.pop(self.id, None):
            self.expiry.cancel()
            self.news.close()
            self.front.leave()


def make_room(table: dict[str, Session]) -> bool:
    """End an idle session if need be: one that never finished its handshake, or else the idlest."""
    idle = [each for each in table.values() if not each.visits]
    if len(table) >= MOST_SESSIONS and idle:
        min(idle, key=lambda each: (each.front.caller.is_initialized, each.expiry.when())).end()
    return len(table) < MOST_SESSIONS
