"""The commands that only look: `status`, `history` and `tools`."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any

import click

from .._client.blocking import Client
from ..protocol.results import PluginStatus, SandboxStatus, Status, Tool
from . import output
from .fleet import report as fleet
from .options import HOLD_VARIABLE, with_client, with_fleet

_MOST_PIDS = 4


@click.command()
@click.option("--watch", is_flag=True, help="Show it again every second, until Ctrl-C.")
@with_fleet
def status(clients: list[Client], watch: bool, as_json: bool) -> int:
    """Show the live generation and each plugin's workers.

    With several --endpoint, show whether the machines agree, and exit 1 if they do not.
    """

    def look() -> int:
        now = clients[0].status() if len(clients) == 1 else fleet.look(clients)
        if watch and not as_json:
            click.clear()
        if isinstance(now, Status):
            output.json(now) if as_json else _show(now)
            return 0
        fleet.show_status(now, as_json)
        return 0 if fleet.agree(now) else 1

    if not watch:
        return look()
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            look()
            time.sleep(1)
    return 0


@click.command()
@with_client
def history(client: Client, as_json: bool) -> None:
    """List the generations that went live, newest first."""
    entries = client.history()
    if as_json:
        output.json(entries)
        return
    rows = [
        (
            each.generation,
            output.moment(each.at),
            each.kind,
            "live" if each.live else "kept" if each.available else "pruned",
            each.source,
        )
        for each in entries
    ]
    output.table(("GENERATION", "WHEN", "HOW", "NOW", "FROM"), rows)


@click.command()
@with_client
def tools(client: Client, as_json: bool) -> None:
    """List the live tools and their parameters."""
    client._hold = os.environ.get(HOLD_VARIABLE) or None
    found = client.tools()
    if as_json:
        output.json(found)
        return
    rows = [(each.name, _parameters(each), each.description.partition("\n")[0]) for each in found]
    output.table(("TOOL", "PARAMETERS", "DESCRIPTION"), rows)


def _show(status: Status) -> None:
    source = f" from {status.source}" if status.source else ""
    serving = f"Generation {status.generation}{source}" if status.generation else "Nothing"
    output.say(f"{serving} is live. The supervisor has pid {status.pid}.")
    rows = [
        (
            name + (" (built-in)" if each.builtin else ""),
            each.state,
            _pids(each),
            each.revision,
            each.restarts,
            each.in_flight,
            each.queued,
            None if each.memory is None else f"{each.memory / 2**20:.0f} MiB",
            None if each.cpu_percent is None else f"{each.cpu_percent:.0f}%",
        )
        for name, each in status.plugins.items()
    ]
    if rows:
        headings = "PLUGIN STATE PID REVISION RESTARTS RUNNING QUEUED MEMORY CPU"
        output.table(headings.split(), rows)
    for name, each in status.plugins.items():
        if each.sandbox is not None:
            _show_sandbox(name, each.sandbox)
    if status.jobs or status.sessions:
        output.say(f"Unfinished jobs: {status.jobs}. Open sessions: {status.sessions}.")
    if status.streams or status.holds:
        output.say(f"Open streams: {status.streams}. Held turns: {status.holds}.")
    if new := status.candidate:
        role = f"Generation {new.generation} is the candidate, with {output.share(new.share)}"
        output.say(f"{role} of the calls. Of its {new.calls:,} so far, {new.failures:,} failed.")
    for kept in status.warm:
        output.say(f"Generation {kept.generation} is kept warm for {kept.seconds_left:.0f} s more.")
    for old in status.draining:
        holds = f"; holds: {old.holds}" if old.holds else ""
        output.say(f"Generation {old.generation} is draining; calls left: {old.in_flight}{holds}.")
    for call in status.retrying:
        when = f"attempt {call.attempt} after {call.delay:.1f} s"
        output.say(f"{call.name} ({call.id}) is retrying: {when}, because of {call.reason}.")
    for paused in status.breakpoints:
        where = f"{paused.plugin} is paused at {paused.place}."
        output.say(f"{where} Run `genswap debug {paused.id}`.", color="yellow")
    if (last := status.last_deploy) and last.error:
        failed = f"The last deploy failed at {output.moment(last.at)}: {last.error['message']}"
        output.say(failed, color="red")
    if status.undeployed:
        waiting = f"Generation {status.undeployed} is built but undeployed. Run `genswap deploy`."
        output.say(waiting, color="yellow")


def _show_sandbox(name: str, sandbox: SandboxStatus) -> None:
    grants = [
        f"{key} {', '.join(map(str, values))}"
        for key, values in sandbox.table.items()
        if key != "best_effort"
    ]
    whose = "the overlay's" if sandbox.from_overlay else "its own"
    allowed = "; ".join(grants) or "only the defaults"
    output.say(
        f"{name} is in {whose} sandbox (Landlock ABI {sandbox.landlock_abi}), with {allowed}."
    )
    if sandbox.not_enforced:
        output.say(f"It does not restrict {'; '.join(sandbox.not_enforced)}.", color="yellow")


def _pids(plugin: PluginStatus) -> str | int | None:
    if plugin.replicas == 1:
        return plugin.pid
    shown = ",".join(map(str, plugin.pids[:_MOST_PIDS])) + ",…" * (len(plugin.pids) > _MOST_PIDS)
    return f"{shown} ({len(plugin.pids)} of {plugin.replicas})".lstrip()


def _parameters(tool: Tool) -> str:
    required = tool.input_schema.get("required", ())
    try:
        return ", ".join(
            f"{name}{'' if name in required else '?'}: {_type(schema)}"
            for name, schema in tool.input_schema.get("properties", {}).items()
        )
    except (AttributeError, TypeError):  # A stranger's schema must not hide the other tools.
        return "(no valid schema)"


def _type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "any"
    if "anyOf" in schema:
        return "|".join(map(_type, schema["anyOf"]))
    return str(schema.get("type") or schema.get("$ref", "any").rpartition("/")[2])
