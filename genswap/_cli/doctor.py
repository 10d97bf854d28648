"""`genswap doctor`: adds what can be seen from outside to the supervisor's own findings."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator

import click
import msgspec

from .._client.blocking import Client
from .._client.steps import control
from ..protocol.bundle import tree as trees
from ..protocol.bundle.tree import Scanner
from ..protocol.errors import (
    BadRequestError,
    GenswapError,
    SupervisorUnavailableError,
    UnauthorizedError,
    to_wire,
)
from ..protocol.results import Finding, Status
from . import output
from .options import with_client
from .project import read_bundle

_LOW_SPACE = 100 * 2**20


@click.command()
@click.argument("bundle", required=False)
@with_client
def doctor(client: Client, bundle: str | None, as_json: bool) -> int:
    """Look for what is wrong, and say what to do about it.

    It compares the files in BUNDLE, by default the folder last deployed, with what is live.
    """
    status, state, failure = None, client._address.state, {}
    try:
        status = client.status()
    except SupervisorUnavailableError as error:
        findings = [Finding("supervisor", False, error.message, error.remedy)]
        failure = {"error": to_wire(error)}
    else:
        findings = [*_examine(status), *_ask_supervisor(client)]
        if not client._address.is_remote and os.path.isabs(status.source or ""):
            bundle = bundle or status.source
    if bundle is not None:
        history = {each.generation for each in client.history()} if status else set()
        findings.append(_compare(bundle, status, history))
    if state is not None and os.path.isdir(state):
        free = shutil.disk_usage(state).free
        message = f"The state folder's disk has {free >> 20:,} MiB free."
        low = free < _LOW_SPACE
        findings.append(Finding("disk", not low, message, "Free some space." if low else None))
    healthy = all(each.ok for each in findings)
    if as_json:
        output.json({"ok": healthy, "checks": findings, **failure})
    else:
        for each in findings:
            mark, color = ("ok     ", None) if each.ok else ("PROBLEM", "red")
            output.say(f"{mark}  {each.message}", color=color)
            if each.remedy:
                output.say(f"         {each.remedy}")
    return 0 if healthy else 4 if status is None else 1


def _examine(status: Status) -> Iterator[Finding]:
    if status.generation is None:
        yield Finding(
            "supervisor", False, "Nothing is being served.", "Run `genswap deploy BUNDLE`."
        )
    else:
        yield Finding(
            "supervisor", True, f"Pid {status.pid} serves generation {status.generation}."
        )
    if (last := status.last_deploy) and last.error:
        message = (
            f"The last deploy failed, so the last good generation serves: {last.error['message']}"
        )
        yield Finding("deploy", False, message, last.error["remedy"])
    for name, plugin in status.plugins.items():
        message = f"The plugin {name} is {plugin.state}; restarts so far: {plugin.restarts}."
        if plugin.replicas > 1:
            message += f" {len(plugin.pids)} of its {plugin.replicas} replicas serve."
        if plugin.state == "ready" and (
            plugin.replicas == 1 or len(plugin.pids) >= plugin.replicas
        ):
            yield Finding("plugin", True, message)
        else:
            yield Finding("plugin", False, message, f"See `genswap logs --plugin {name}`.")
    if status.undeployed:
        message = f"Generation {status.undeployed} was built, and is undeployed."
        yield Finding("manifest", False, message, "Run `genswap deploy BUNDLE`.")


def _ask_supervisor(client: Client) -> list[Finding]:
    try:
        found = client._driver.run(control(client._driver, "doctor"))
    except UnauthorizedError:
        return [Finding("storage", True, "Damage was not looked for: that takes a `deploy` key.")]
    except BadRequestError:  # It does not know the op.
        message = "The supervisor runs an older genswap than this command does."
        return [Finding("version", False, message, "Restart the supervisor.")]
    return msgspec.msgpack.decode(found, type=list[Finding])


def _compare(bundle: str, status: Status | None, history: set[str]) -> Finding:
    try:
        tree = Scanner().scan(bundle, time.time_ns())
        trees.check_manifest(tree)
        read_bundle(tree)
    except GenswapError as error:
        return Finding("bundle", False, error.message, error.remedy)
    found = f"The files in {bundle} are generation {tree.generation}"
    if status is None:
        return Finding("bundle", True, f"{found}.")
    if tree.generation == status.generation:
        return Finding("bundle", True, f"{found}, which is live.")
    if status.candidate and tree.generation == status.candidate.generation:
        return Finding("bundle", True, f"{found}, which is the candidate.")
    known = "was live earlier" if tree.generation in history else "is undeployed"
    remedy = f"Run `genswap deploy {bundle}` if they should be live."
    return Finding("bundle", False, f"{found}, which {known}; {status.generation} is live.", remedy)
