"""The options that subcommands share."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import click

from .._client.blocking import Client
from ..protocol import places
from . import output

HOLD_VARIABLE = "GENSWAP_HOLD"  # `genswap hold` sets this for the calls of its command.

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")
STATE_HELP = "The supervisor's state folder. [default: .genswap]"

Command = Callable[..., Any]


def with_client(command: Command) -> Command:
    """Adds the options that name a supervisor, and `--json`. The command gets a client first."""
    return _connected(command, takes_fleet=False)


def with_fleet(command: Command) -> Command:
    """As `with_client`, but the command gets a list of clients, one for each `--endpoint`."""
    return _connected(command, takes_fleet=True)


def _connected(command: Command, takes_fleet: bool) -> Command:
    @functools.wraps(command)
    def connected(
        state: tuple[str, ...],
        endpoint: tuple[str, ...],
        key: tuple[str, ...],
        server_key: tuple[str, ...],
        pinned: str | None = None,
        **rest: Any,
    ) -> Any:
        # A script's unset variable gives an empty value, which counts as none.
        states, endpoints = [*filter(None, state)], [*filter(None, endpoint)]
        if states and endpoints:
            raise click.UsageError("Give --state or --endpoint, not both.")
        if not all("://" in each for each in endpoints):
            raise click.UsageError("--endpoint takes ipc://PATH or tcp://HOST:PORT.")
        addresses: Sequence[str | None] = [*endpoints, *states] or [_mcp_state()]
        if len(set(addresses)) > 1 and not (takes_fleet and endpoints):
            output.say(f"Only the last of those supervisors is used: {addresses[-1]}.", err=True)
            addresses = addresses[-1:]
        keys = _for_each(addresses, key, "--key")
        server_keys = _for_each(addresses, server_key, "--server-key")
        with contextlib.ExitStack() as stack:
            clients = [
                stack.enter_context(
                    Client(each, generation=pinned, key=keys[each], server_key=server_keys[each])
                )
                for each in dict.fromkeys(addresses)
            ]
            return command(clients if takes_fleet else clients[0], **rest)

    several = " Repeat it for a fleet." if takes_fleet else ""
    as_json(connected)
    for name, metavar, help in (
        ("--server-key", "FILE", "The supervisor's public key, if --key lacks it."),
        ("--key", "FILE", "Your secret key, for a tcp:// endpoint."),
        ("--endpoint", "URL", f"The supervisor's address, in place of --state.{several}"),
        ("--state", "DIR", STATE_HELP),
    ):
        click.option(name, metavar=metavar, multiple=True, help=help)(connected)
    return connected


def _for_each(
    addresses: Sequence[str | None], given: Sequence[str], option: str
) -> dict[str | None, str | None]:
    """A key is given once for all machines, or once for each."""
    if len(given) == len(addresses):
        return dict(zip(addresses, given, strict=True))
    if len(given) > 1 and len(set(addresses)) > 1:
        raise click.UsageError(f"Give {option} once, or once for each --endpoint.")
    return dict.fromkeys(addresses, given[-1] if given else None)


def _mcp_state() -> str | None:
    """The state folder of a `genswap mcp` that runs here, if there is no other supervisor."""
    default = places.DEFAULT_STATE
    if os.environ.keys() & {"GENSWAP_ENDPOINT", "GENSWAP_STATE"} or places.owner(default):
        return None
    folders = [
        f"{parent}/{name}"
        for parent in filter(os.path.isdir, (default, places.beyond_project()))
        for name in sorted(os.listdir(parent))
        if name.startswith(places.MCP_PREFIX)
    ]
    running = [folder for folder in folders if places.owner(folder)]
    if len(running) > 1:
        choices = "".join(f"\n  --state {folder}" for folder in running)
        raise click.UsageError(f"Several MCP servers are running here. Choose one:{choices}")
    return running[0] if running else None
