"""mcp."""

from __future__ import annotations

import asyncio
import os

import click

from .running import TakesCommand


class _Command(TakesCommand):
    """`--watch` takes a path before a wrapped command, and none with a bundle."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" not in args:
            args = ["--watch=." if word == "--watch" else word for word in args]
        return super().parse_args(ctx, args)


@click.command(cls=_Command)
@click.argument("bundle", required=False)
@click.option(
    "--watch",
    multiple=True,
    metavar="[PATH]",
    is_flag=False,
    flag_value=".",
    help="Swap when BUNDLE changes or, for a COMMAND, when PATH does. May be repeated.",
)
@click.option("--state", metavar="DIR", help="Alone: attach to the supervisor that runs there.")
@click.option("--exclusive", is_flag=True, help="End the old COMMAND before the new one starts.")
@click.option(
    "--start-timeout",
    type=click.FloatRange(0, 1e9, min_open=True),
    default=30,
    show_default=True,
    metavar="SECONDS",
    help="How long COMMAND may take to answer its handshake.",
)
@click.option("--no-admin-tools", is_flag=True, help="Hide genswap_status and genswap_reload.")
def mcp(
    bundle: str | None,
    watch: tuple[str, ...],
    state: str | None,
    exclusive: bool,
    start_timeout: float,
    no_admin_tools: bool,
    command: list[str],
) -> None:
    """Be a stdio MCP server whose code can be swapped under a running agent.

    It offers the tools of BUNDLE, or wraps COMMAND, an MCP server in any language, or attaches to
    a supervisor that is running already.
    """
    from .._client.asynchronous import AsyncClient
    from .._mcp.private import PrivateSupervisor, claim_state
    from .._mcp.serve import serve
    from .._mcp.sources import BundleSource, CommandSource, Source

    source: Source | None = None
    if bundle and command:
        raise click.UsageError("Give BUNDLE or a COMMAND, not both. Each PATH needs its --watch.")
    if command:
        for path in watch:
            if not os.path.exists(path):
                click.echo(f"genswap: {path!r} does not exist yet. It is watched for.", err=True)
        source = CommandSource(command, list(watch), exclusive, start_timeout)
    elif exclusive:
        raise click.UsageError("--exclusive is for a COMMAND. In a bundle, use genswap.toml.")
    elif bundle:
        source = BundleSource(bundle, bool(watch))
    elif watch:
        raise click.UsageError("--watch needs a BUNDLE or a COMMAND.")
    if source is not None:
        identity = repr(command or os.path.abspath(bundle or ""))
        state = os.path.abspath(state) if state else claim_state(identity)
    client = AsyncClient(state)
    private = PrivateSupervisor(source, state, client) if source and state else None
    asyncio.run(serve(client, private, not no_admin_tools))
