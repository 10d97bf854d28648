"""Runs the front until its stdin closes. Nothing that a plugin or the supervisor does ends it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys

from .._client.asynchronous import AsyncClient
from ..protocol.errors import GenswapError
from ..protocol.text import printable
from .backends import BundleBackend, WrappedBackend
from .front import Front
from .private import PrivateSupervisor
from .sources import CommandSource, Source

_RECONNECT = 0.2
_LAST_ANSWERS = 0.2


async def serve(client: AsyncClient, source: Source | None, state: str, admin_tools: bool) -> None:
    """With no `source`, attach to the supervisor that `client` names."""
    protocol = os.dup(1)
    os.dup2(2, 1)  # Whatever else is printed, by anybody, stays out of the protocol.
    private = PrivateSupervisor(source, state, client) if source else None
    is_wrapped = isinstance(source, CommandSource)
    backend = WrappedBackend(client, state) if is_wrapped else BundleBackend(client)
    front = Front(client, backend, private, admin_tools)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, front.peer.ended.set)
    await front.peer.open(0, protocol)
    keeper = asyncio.ensure_future(_keep_connected(front, private, is_wrapped))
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


async def _keep_connected(
    front: Front, private: PrivateSupervisor | None, is_wrapped: bool
) -> None:
    complaint = None
    while True:
        try:
            await _session(front, private, is_wrapped)
        except (GenswapError, OSError) as error:
            if str(error) != complaint:
                complaint = str(error)
                print(printable(f"genswap: {complaint}"), file=sys.stderr)
        front.ready.set()
        await asyncio.sleep(_RECONNECT if private is None else 5 * _RECONNECT)


async def _session(front: Front, private: PrivateSupervisor | None, is_wrapped: bool) -> None:
    """One life of the supervisor."""
    if private is not None:
        await private.start()
        if is_wrapped:
            await front.greeted.wait()  # The server must be told the client's capabilities.
        with contextlib.suppress(GenswapError):  # The catalog finds it in the status.
            await private.deploy()
    watching = asyncio.ensure_future(private.watch() if private else asyncio.sleep(0))
    try:
        await front.catalog.refresh()
        front.ready.set()
        await front.catalog.follow()
    finally:
        watching.cancel()
        await asyncio.wait([watching])
