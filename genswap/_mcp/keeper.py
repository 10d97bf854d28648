"""Keeps the front connected to its supervisor, through that one's deaths and restarts."""

from __future__ import annotations

import asyncio
import contextlib
import sys

from ..protocol.errors import GenswapError
from ..protocol.text import printable
from .front import Hub
from .private import PrivateSupervisor

_RECONNECT, _RETRY = 0.2, 1.0


async def keep_connected(hub: Hub, private: PrivateSupervisor | None) -> None:
    """Sets `hub.ready` once the first deploy is over, for good or ill."""
    async with asyncio.TaskGroup() as tasks:
        if private is not None:
            with contextlib.suppress(GenswapError, OSError):  # The first swap tries again.
                await private.start()
            if private.is_wrapped:  # Its handshake needs the client's capabilities.
                await hub.audience.greeted.wait()
            _ = tasks.create_task(private.swaps.run())
        complaint = None
        while True:
            pause = _RECONNECT
            try:
                if private is not None:
                    await private.swaps.catch_up(None)  # This also starts one that is lost.
                await hub.catalog.refresh()
                hub.ready.set()
                await hub.catalog.follow()
            except (GenswapError, OSError) as error:
                pause = _RETRY if private else _RECONNECT
                if str(error) != complaint:
                    complaint = str(error)
                    print(printable(f"genswap: {complaint}"), file=sys.stderr)
            hub.ready.set()
            await asyncio.sleep(pause)
