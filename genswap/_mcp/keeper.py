"""Keeps the front connected to its supervisor, through that one's deaths and restarts."""

from __future__ import annotations

import asyncio
import contextlib
import sys

from ..protocol.errors import GenswapError
from ..protocol.text import printable
from .catalog import Catalog
from .private import PrivateSupervisor

_RECONNECT, _RETRY = 0.2, 1.0


async def keep_connected(
    catalog: Catalog,
    private: PrivateSupervisor | None,
    may_start: asyncio.Event,
    ready: asyncio.Event,
) -> None:
    """The first deploy waits for `may_start`. `ready` is set once it is over, for good or ill."""
    async with asyncio.TaskGroup() as tasks:
        if private is not None:
            with contextlib.suppress(GenswapError, OSError):  # The first swap tries again.
                await private.start()
            await may_start.wait()
            _ = tasks.create_task(private.swaps.run())
        complaint = None
        while True:
            pause = _RECONNECT
            try:
                if private is not None:
                    await private.swaps.catch_up(None)  # This also starts one that is lost.
                await catalog.refresh()
                ready.set()
                await catalog.follow()
            except (GenswapError, OSError) as error:
                pause = _RETRY if private else _RECONNECT
                if str(error) != complaint:
                    complaint = str(error)
                    print(printable(f"genswap: {complaint}"), file=sys.stderr)
            ready.set()
            await asyncio.sleep(pause)
