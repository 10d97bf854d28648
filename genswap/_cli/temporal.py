"""`genswap temporal`: makes this process a bridge."""

from __future__ import annotations

import asyncio
import importlib.util
import sys

import click

from ..protocol.errors import BadRequestError
from .options import STATE_HELP


@click.command()
@click.option("--state", metavar="DIR", help=STATE_HELP)
@click.option(
    "--address",
    metavar="HOST:PORT",
    help="Temporal's server. [default: $TEMPORAL_ADDRESS, or localhost:7233]",
)
@click.option("--queue", metavar="NAME", required=True, help="The task queue of the whole fleet.")
@click.option(
    "--slots",
    type=click.IntRange(1, 10_000),
    default=100,
    show_default=True,
    metavar="N",
    help="Run at most this many calls at once.",
)
def temporal(state: str | None, address: str | None, queue: str, slots: int) -> None:
    """Run a fleet's calls on this machine's supervisor, until stopped.

    This is the bridge, one for each machine. The namespace, TLS and the API key come from
    Temporal's own variables and profiles, such as $TEMPORAL_NAMESPACE.
    """
    if importlib.util.find_spec("temporalio") is None:
        raise BadRequestError(
            "The bridge needs temporalio, which is not installed.",
            f"Run `{sys.executable} -m pip install temporalio`; the extra `temporal` has it.",
        )
    from .._client.asynchronous import AsyncClient
    from .._temporal import contract
    from .._temporal.bridge.process import Bridge, settings

    contract.check_queue(queue)
    asyncio.run(Bridge(AsyncClient(state), settings(address), queue, slots).run())
