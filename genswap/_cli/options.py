"""The options that subcommands share."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import click

from .._client.blocking import Client
from ..protocol import places

HOLD_VARIABLE = "GENSWAP_HOLD"  # `genswap hold` sets this for the calls of its command.

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")

_ADDRESS = (
    click.option(
        "--state", metavar="DIR", help="The supervisor's state folder. [default: .genswap]"
    ),
    click.option(
        "--endpoint", metavar="URL", help="The supervisor's address, in place of --state."
    ),
    click.option("--key", metavar="FILE", help="Your secret key, for a tcp:// endpoint."),
    click.option(
        "--server-key", metavar="FILE", help="The supervisor's public key, if --key lacks it."
    ),
)


def with_client(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options that name a supervisor, and `--json`. The command gets a client first."""

    @functools.wraps(command)
    def connected(
        state: str | None,
        endpoint: str | None,
        key: str | None,
        server_key: str | None,
        pinned: str | None = None,
        **rest: Any,
    ) -> Any:
        if state and endpoint:
            raise click.UsageError("Give --state or --endpoint, not both.")
        if endpoint and "://" not in endpoint:
            raise click.UsageError("--endpoint takes ipc://PATH or tcp://HOST:PORT.")
        with Client(
            endpoint or state or _mcp_state(), generation=pinned, key=key, server_key=server_key
        ) as client:
            return command(client, **rest)

    for option in (as_json, *reversed(_ADDRESS)):
        option(connected)
    return connected


def _mcp_state() -> str | None:
    """The state folder of a `genswap mcp` that runs here, if there is no other supervisor."""
    default = places.DEFAULT_STATE
    if os.environ.keys() & {"GENSWAP_ENDPOINT", "GENSWAP_STATE"} or places.owner(default):
        return None
    names = os.listdir(default) if os.path.isdir(default) else []
    folders = [f"{default}/{name}" for name in sorted(names) if name.startswith(places.MCP_PREFIX)]
    running = [folder for folder in folders if places.owner(folder)]
    if len(running) > 1:
        choices = "".join(f"\n  --state {folder}" for folder in running)
        raise click.UsageError(f"Several MCP servers are running here. Choose one:{choices}")
    return running[0] if running else None
