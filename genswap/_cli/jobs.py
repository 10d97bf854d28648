"""`genswap jobs`: lists jobs, and shows, cancels or answers one."""

from __future__ import annotations

import click
import msgspec

from .._client.blocking import Call, Client
from ..protocol.errors import BadRequestError
from ..protocol.results import CallInfo
from ..protocol.text import sendable
from . import output
from .options import with_client

_LONGEST_NOTE = 1000  # A table takes long to lay out a long text. `jobs show` has all of it.


@click.command()
@click.argument(
    "action", required=False, type=click.Choice(["show", "cancel", "approve", "decline"])
)
@click.argument("id", required=False)
@click.option(
    "--limit",
    default=100,
    show_default=True,
    type=click.IntRange(0),
    metavar="N",
    help="List at most this many.",
)
@click.option("--ask-id", metavar="ID", help="Approve or decline only if this ask is the open one.")
@with_client
def jobs(
    client: Client,
    action: str | None,
    id: str | None,
    limit: int,
    ask_id: str | None,
    as_json: bool,
) -> None:
    """List jobs, or show, cancel, approve or decline the job ID."""
    if action is None:
        _list(client.jobs(limit), as_json)
        return
    if id is None:
        raise click.UsageError(f"`jobs {action}` needs a job's ID; `genswap jobs` lists them.")
    job = client.job(id)
    if action in ("approve", "decline"):
        job.answer(action == "approve", ask_id)
    elif action == "cancel" and not job.cancel():
        raise BadRequestError(
            f"The job {id} has ended already: it is {job.info().state}.", "Nothing was changed."
        )
    _show(job, as_json)


def _list(infos: list[CallInfo], as_json: bool) -> None:
    if as_json:
        output.json(infos)
    elif not infos:
        output.say("There are no jobs. `genswap call --durable` starts one.")
    else:
        rows = [
            (
                each.id,
                each.name,
                each.state,
                each.attempt,
                output.moment(each.created_at),
                _note(each),
            )
            for each in infos
        ]
        output.table(("JOB", "TOOL", "STATE", "ATTEMPT", "STARTED", "NOTE"), rows)


def _note(info: CallInfo) -> str:
    if info.ask is not None:
        return f"asks: {sendable(output.readable(info.ask.question), _LONGEST_NOTE)}"
    if info.state == "failed" and info.error:
        return f"{info.error['code']}: {info.error['message']}"
    return "" if info.state == "completed" else info.reason or ""


def _show(job: Call, as_json: bool) -> None:
    info = job.info()
    result = {"result": job.result()} if info.state == "completed" else {}
    if as_json:
        output.json({**msgspec.structs.asdict(info), **result})
        return
    fields = {
        "job": info.id,
        "tool": info.name,
        "state": info.state,
        "reason": info.reason,
        "attempt": info.attempt,
        "started": output.moment(info.created_at),
        "parent": info.parent,
        "session": info.session,
        "key": info.key,
        "ask": info.ask and f"{output.readable(info.ask.question)} (ask {info.ask.ask_id})",
        "error": info.error and f"{info.error['code']}: {info.error['message']}",
        "result": output.readable(result["result"]) if result else None,
    }
    for label, value in fields.items():
        if value is not None:
            output.say(f"{label:<9}{value}")
    if info.error and (traceback := info.error["details"].get("traceback")):
        output.block(traceback)
