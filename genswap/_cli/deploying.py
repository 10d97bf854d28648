"""The commands that change what is served: `deploy`, `promote`, `discard`, `rollback`, `stop`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import click

from .._client.blocking import Client
from ..protocol.results import Receipt
from . import output
from .fleet import report as fleet
from .fleet import rollout
from .fleet.machines import Machine
from .options import with_client, with_fleet

_expect = click.option("--expect", metavar="ID", help="Refuse unless this generation is live.")
_expect_candidate = click.option(
    "--expect", metavar="ID", help="Refuse unless this generation is the candidate."
)
_SHARE = click.FloatRange(0, 1)


@click.command()
@click.argument("bundle")
@_expect
@click.option("--dry-run", is_flag=True, help="Import and check, and show what would change.")
@click.option("--force", is_flag=True, help="Start every plugin and its libraries anew.")
@click.option(
    "--probation",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="Undo it if it fails within this time. A candidate that lasts is promoted.",
)
@click.option(
    "--canary",
    type=_SHARE,
    metavar="SHARE",
    help="Make it the candidate, with this share of the calls, such as 0.1.",
)
@click.option(
    "--allow-breaking/--no-allow-breaking",
    " /--no-breaking",
    default=True,
    help="Whether tools may be removed or changed incompatibly. [default: allowed]",
)
@with_fleet
def deploy(
    clients: list[Client],
    bundle: str,
    expect: str | None,
    dry_run: bool,
    force: bool,
    probation: float | None,
    canary: float | None,
    allow_breaking: bool,
    as_json: bool,
) -> int:
    """Make the folder BUNDLE the live generation.

    If any plugin fails to start, nothing changes. With several --endpoint, the bundle is prepared
    on each machine, and goes live only once all are ready.
    """

    def to(client: Client, canary: float | None, report: Callable[[str], None]) -> Receipt:
        return client.deploy(
            bundle,
            expect=expect,
            dry_run=dry_run,
            force=force,
            probation=probation,
            canary=canary,
            allow_breaking=allow_breaking,
            on_progress=report,
        )

    if len(clients) == 1:
        with output.progress() as report:
            receipt = to(clients[0], canary, report)
        _show(receipt, as_json, dry_run)
        return 0
    if probation:
        raise click.UsageError(
            "With --probation each machine would decide alone. For a fleet, deploy with --canary, "
            "look at `genswap status`, and then promote or discard."
        )

    def roll_out(machines: Sequence[Machine]) -> None:
        with output.progress() as report:

            def to_each(client: Client, share: float | None) -> Receipt:
                return to(client, share, lambda step: report(f"{client._address.name}: {step}"))

            (rollout.check if dry_run else rollout.deploy)(machines, to_each, canary)

    return fleet.change(clients, roll_out, as_json)


@click.command()
@_expect_candidate
@click.option(
    "--canary",
    type=_SHARE,
    metavar="SHARE",
    help="Keep it the candidate, with this share of the calls.",
)
@with_fleet
def promote(clients: list[Client], expect: str | None, canary: float | None, as_json: bool) -> int:
    """Make the candidate the live generation.

    `genswap deploy --canary` makes a candidate, and `genswap status` shows how it is doing.
    """
    if len(clients) > 1:
        return fleet.change(clients, partial(rollout.promote, expect=expect, share=canary), as_json)
    receipt = clients[0].promote(canary=canary, expect=expect)
    if canary is None or as_json:
        _show(receipt, as_json)
    else:
        output.say(f"The candidate {receipt.generation} gets {output.share(canary)} of the calls.")
    return 0


@click.command()
@_expect_candidate
@with_fleet
def discard(clients: list[Client], expect: str | None, as_json: bool) -> int:
    """End the candidate. The calls that it has may finish."""
    if len(clients) > 1:
        return fleet.change(clients, partial(rollout.discard, expect=expect), as_json)
    ended = clients[0].discard(expect=expect)
    said = f"Discarded {ended.generation}. Of its {ended.calls:,} calls, {ended.failures:,} failed."
    output.json(ended) if as_json else output.say(said)
    return 0


@click.command()
@click.argument("generation", required=False)
@_expect
@with_fleet
def rollback(
    clients: list[Client], generation: str | None, expect: str | None, as_json: bool
) -> int:
    """Go back one generation, or to GENERATION."""
    if len(clients) > 1:
        go_back = partial(rollout.rollback, generation=generation, expect=expect)
        return fleet.change(clients, go_back, as_json)
    with output.progress() as report:
        receipt = clients[0].rollback(generation, expect=expect, on_progress=report)
    _show(receipt, as_json)
    return 0


@click.command()
@click.option(
    "--reason",
    type=click.Choice(["shutdown", "restart"]),
    default="shutdown",
    show_default=True,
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
    if receipt.canary is not None:
        role = f"the candidate beside {receipt.previous}, with {output.share(receipt.canary)}"
        verb = "would be" if dry_run else "is"
        output.say(f"Generation {receipt.generation} {verb} {role} of the calls.")
    elif dry_run:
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
