"""Runs the front until its stdin closes. Nothing that a plugin or the supervisor does ends it."""

from __future__ import annotations

import asyncio
import os
import signal

from .._client.asynchronous import AsyncClient
from .bundle_backend import BundleBackend
from .front import Front
from .keeper import keep_connected
from .private import PrivateSupervisor
from .wrapped_backend import WrappedBackend

_LAST_ANSWERS = 0.2


async def serve(client: AsyncClient, private: PrivateSupervisor | None, admin_tools: bool) -> None:
    """With no `private` supervisor, attach to the supervisor that `client` names."""
    protocol = os.dup(1)
    os.dup2(2, 1)  # Whatever else is printed, by anybody, stays out of the protocol.
    is_wrapped = private is not None and private.is_wrapped
    backend = (
        WrappedBackend(client, private.state) if private and is_wrapped else BundleBackend(client)
    )
    front = Front(client, backend, private, admin_tools)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, front.peer.ended.set)
    await front.peer.open(0, protocol)
    if not is_wrapped:  # Only a wrapped server must be told the client's capabilities first.
        (may_start := asyncio.Event()).set()
    else:
        may_start = front.greeted
    keeper = asyncio.ensure_future(keep_connected(front.catalog, private, may_start, front.ready))
    try:
        await front.peer.ended.wait()
        if front.peer.serving:
            await asyncio.wait(front.peer.serving.values(), timeout=_LAST_ANSWERS)
    finally:
        keeper.cancel()
        await asyncio.wait([keeper])
        await client.close()
        if private is not None:
            private.stop()
