"""Runs the front until it is told to stop. Nothing that a plugin or the supervisor does ends it."""

from __future__ import annotations

import asyncio
import os
import signal

from .._client.asynchronous import AsyncClient
from ..worker.mcp.jsonrpc import Peer
from .bundle_backend import BundleBackend
from .front import Front, Hub
from .http.door import Door
from .keeper import keep_connected
from .private import PrivateSupervisor
from .wrapped_backend import WrappedBackend

_LAST_ANSWERS = 0.2  # Seconds that running requests get once the client's input has ended.


async def serve(
    client: AsyncClient, private: PrivateSupervisor | None, admin_tools: bool, door: Door | None
) -> None:
    """With no `private` supervisor, attach to the supervisor that `client` names."""
    is_shared = door is not None
    backend = (
        WrappedBackend(client, private.state, is_shared)
        if private and private.is_wrapped
        else BundleBackend(client)
    )
    hub = Hub(client, backend, private, admin_tools, is_shared)
    keeper = asyncio.ensure_future(keep_connected(hub, private))
    try:
        await (_over_stdio(hub) if door is None else _over_http(hub, door))
    finally:
        keeper.cancel()
        await asyncio.wait([keeper])
        await client.close()
        if private is not None:
            private.stop()


async def _over_stdio(hub: Hub) -> None:
    protocol = os.dup(1)
    os.dup2(2, 1)  # Whatever else is printed, by anybody, stays out of the protocol.
    peer = Front(hub, Peer).peer
    _end_at_signals(peer.ended)
    await peer.open(0, protocol)
    await peer.ended.wait()
    hub.closing.set()
    if peer.serving:
        await asyncio.wait(peer.serving.values(), timeout=_LAST_ANSWERS)


async def _over_http(hub: Hub, door: Door) -> None:
    from .http.server import serve_http  # It needs the extra.

    _end_at_signals(hub.closing)
    await serve_http(hub, door)


def _end_at_signals(ended: asyncio.Event) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # For `nohup`.
            asyncio.get_running_loop().add_signal_handler(number, ended.set)
