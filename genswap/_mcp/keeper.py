"""Keeps the front connected to its supervisor, through that one's deaths and restarts."""

from __future__ import annotations

import asyncio
import contextlib
import sys

from ..protocol.errors import GenswapError
from ..protocol.text import printable
from .catalog import Catalog
from .private import PrivateSupervisor

_RECONNECT = 0.2


async def keep_connected(
    catalog: Catalog,
    private: PrivateSupervisor | None,
    may_start: asyncio.Event,
    ready: asyncio.Event,
) -> None:
    """The first deploy waits for `may_start`. `ready` is set once it is over, for good or ill."""
    complaint = None
    while True:
        try:
            await _session(catalog, private, may_start, ready)
        except (GenswapError, OSError) as error:
            if str(error) != complaint:
                complaint = str(error)
                print(printable(f"genswap: {complaint}"), file=sys.stderr)
        ready.set()
        await asyncio.sleep(_RECONNECT if private is None else 5 * _RECONNECT)


async def _session(
    catalog: Catalog,
    private: PrivateSupervisor | None,
    may_start: asyncio.Event,
    ready: asyncio.Event,
) -> None:
    """One life of the supervisor."""
    if private is not None:
        await private.start()
        await may_start.wait()
        with contextlib.suppress(GenswapError):  # The catalog finds it in the status.
            await private.deploy()
    watching = asyncio.ensure_future(private.watch() if private else asyncio.sleep(0))
    try:
        await catalog.refresh()
        ready.set()
        await catalog.follow()
    finally:
        watching.cancel()
        await asyncio.wait([watching])
