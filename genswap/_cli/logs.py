"""`genswap logs`: prints the log so far, and then follows it."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

import click

from .._client.blocking import Client
from ..supervisor.system.log import console
from . import output
from .options import with_client


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Go on printing, until the supervisor stops.")
@click.option(
    "-n",
    "--lines",
    default=100,
    show_default=True,
    type=click.IntRange(0),
    metavar="N",
    help="Show this many of the newest lines.",
)
@click.option("--plugin", metavar="NAME", help="Show only the lines about this plugin.")
@with_client
def logs(client: Client, follow: bool, lines: int, plugin: str | None, as_json: bool) -> None:
    """Show the supervisor's log, with what the plugins printed.

    With --follow and --json, each line is a JSON object.
    """
    render = console(colors=sys.stdout.isatty() and "NO_COLOR" not in os.environ)

    def show(record: dict[str, Any]) -> None:
        output.json(dict(record)) if as_json else click.echo(render(record))

    events = client.events() if follow else ()  # First, so that no line falls between the two.
    past = client._recent_log(lines if plugin is None else 100_000) if lines else []
    shown = [each for each in past if plugin in (None, each.get("plugin"))][-lines:]
    if as_json and not follow:
        output.json(shown)
        return
    for record in shown:
        show(record)
    with contextlib.suppress(KeyboardInterrupt):
        for event in events:
            if plugin in (None, event.plugin) and event not in past[-1000:]:
                show(event)
