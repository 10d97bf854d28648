"""deploy, rollback and stop."""

from __future__ import annotations

from typing import Literal

import click

from .._client.blocking import Client
from ..protocol.results import Receipt
from . import output
from .options import with_client

_expect = click.option("--expect", metavar="ID", help="Refuse unless this generation is live.")


@click.command()
@click.argument("bundle")
@_expect
@click.option("--dry-run", is_flag=True, help="Import and check, and show what would change.")
@click.option("--force", is_flag=True, help="Start every plugin and its libraries anew.")
@click.option(
    "--probation",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="Roll back if the new generation fails within this time.",
)
@click.option(
    "--allow-breaking/--no-allow-breaking",
    " /--no-breaking",
    default=True,
    help="Whether tools may be removed or changed incompatibly. [default: allowed]",
)
@with_client
def deploy(
    client: Client,
    bundle: str,
    expect: str | None,
    dry_run: bool,
    force: bool,
    probation: float | None,
    allow_breaking: bool,
    as_json: bool,
) -> None:
    """Make the folder BUNDLE the live generation.

    If any plugin fails to start, nothing changes.
    """
    with output.progress() as report:
        receipt = client.deploy(
            bundle,
            expect=expect,
            dry_run=dry_run,
            force=force,
            probation=probation,
            allow_breaking=allow_breaking,
            on_progress=report,
        )
    _show(receipt, as_json, dry_run)


@click.command()
@click.argument("generation", required=False)
@_expect
@with_client
def rollback(client: Client, generation: str | None, expect: str | None, as_json: bool) -> None:
    """Go back one generation, or to GENERATION."""
    with output.progress() as report:
        receipt = client.rollback(generation, expect=expect, on_progress=report)
    _show(receipt, as_json)


@click.command()
@click.option(
    "--reason",
    type=click.Choice(["shutdown", "restart"]),
    default="shutdown",
    help="What plugins are told. Nothing is restarted.",
)
@with_client
def stop(client: Client, reason: Literal["shutdown", "restart"], as_json: bool) -> None:
    """Stop the supervisor, within its drain budget."""
    client.stop(reason)
    output.json({"reason": reason}) if as_json else output.say("Stopped.")


def _show(receipt: Receipt, as_json: bool, dry_run: bool = False) -> None:
    if as_json:
        output.json(receipt)
        return
    if receipt.changed or receipt.started:
        _show_changes(receipt, dry_run)
    else:
        output.say(f"Generation {receipt.generation} is live already; nothing changed.")
    for warning in receipt.warnings:
        output.say(f"  warning  {warning}", color="yellow")


def _show_changes(receipt: Receipt, dry_run: bool) -> None:
    if dry_run:
        output.say(
            f"Generation {receipt.generation} would replace {receipt.previous or 'nothing'}."
        )
    else:
        was = f", in place of {receipt.previous}" if receipt.previous and receipt.changed else ""
        live = f"Generation {receipt.generation} is live{was} ({receipt.swap_ms:.1f} ms)."
        output.say(live, color="green")
    groups = {
        "added": receipt.added,
        "changed": [name for name in receipt.started if name not in receipt.added],
        "removed": receipt.removed,
        "kept": receipt.kept,
    }
    for label, names in groups.items():
        if names:
            output.say(f"  {label:<9}{', '.join(names)}")
    for change in receipt.breaking:
        output.say(f"  breaking {change}", color="yellow")
