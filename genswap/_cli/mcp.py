"""`genswap mcp`: checks its options, and puts together the front that they describe."""

from __future__ import annotations

import asyncio
import os

import click

from .running import TakesCommand, ignore_option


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
@ignore_option
@click.option(
    "--build", metavar='"COMMAND"', help="Run this in the shell before each start, as for `tsc`."
)
@click.option(
    "--wait",
    type=click.FloatRange(0, 1e9),
    default=20,
    show_default=True,
    metavar="SECONDS",
    help="How long a call that follows a save waits for its swap.",
)
@click.option("--state", metavar="DIR", help="Alone: attach to the supervisor that runs there.")
@click.option("--http", metavar="HOST:PORT", help="Serve Streamable HTTP at /mcp, not stdio.")
@click.option("--exclusive", is_flag=True, help="End the old COMMAND before the new one starts.")
@click.option("--sandbox", metavar="FILE", help="Confine COMMAND by the table in this file.")
@click.option(
    "--start-timeout",
    type=click.FloatRange(0, 1e9, min_open=True),
    default=30,
    show_default=True,
    metavar="SECONDS",
    help="How long COMMAND may take to answer its handshake, and a build to end.",
)
@click.option(
    "--no-admin-tools", is_flag=True, help="Hide the tools genswap_status, _reload and _logs."
)
def mcp(
    bundle: str | None,
    watch: tuple[str, ...],
    ignore: list[str],
    build: str | None,
    wait: float,
    state: str | None,
    http: str | None,
    exclusive: bool,
    sandbox: str | None,
    start_timeout: float,
    no_admin_tools: bool,
    command: list[str],
) -> None:
    """Be an MCP server whose code is swapped under a running agent.

    It offers the tools of BUNDLE, or wraps COMMAND, an MCP server in any language, or attaches to
    a supervisor that is running already.
    """
    from .._client.asynchronous import AsyncClient
    from .._mcp.http.door import Door
    from .._mcp.private import PrivateSupervisor
    from .._mcp.saves.build import Build
    from .._mcp.saves.sources import BundleSource, CommandSource, Source
    from .._mcp.serve import serve
    from .._mcp.wrapping.sandbox_file import read_table

    door = None if http is None else Door(http)
    source: Source | None = None
    if bundle and command:
        raise click.UsageError("Give BUNDLE or a COMMAND, not both. Each PATH needs its --watch.")
    if ignore and not watch:
        raise click.UsageError("--ignore needs --watch.")
    if command:
        for path in watch:
            if not os.path.exists(path):
                click.echo(f"genswap: {path!r} does not exist yet. It is watched for.", err=True)
        table = None if sandbox is None else read_table(sandbox, command)
        source = CommandSource(command, list(watch), ignore, exclusive, start_timeout, table)
    elif exclusive or sandbox is not None:
        option = "--exclusive" if exclusive else "--sandbox"
        raise click.UsageError(f"{option} is for a COMMAND. In a bundle, use genswap.toml.")
    elif bundle:
        source = BundleSource(bundle, bool(watch), ignore)
    elif watch or build:
        raise click.UsageError(f"--{'watch' if watch else 'build'} needs a BUNDLE or a COMMAND.")
    private = None
    if source is not None:
        identity = repr(command or os.path.abspath(bundle or ""))
        builds = Build(build, start_timeout) if build else None
        private = PrivateSupervisor(source, identity, state, builds, wait)
    client = private.client if private else AsyncClient(state)
    asyncio.run(serve(client, private, not no_admin_tools, door))
