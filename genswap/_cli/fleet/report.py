"""Prints a line for each machine, whatever has happened, and gives the exit code."""

from __future__ import annotations

import signal
from collections import Counter
from collections.abc import Callable, Sequence

from ..._client.blocking import Client
from ...protocol import errors
from ...protocol.errors import GenswapError
from .. import output
from .machines import Machine, on_each


def change(clients: Sequence[Client], act: Callable[[list[Machine]], None], as_json: bool) -> int:
    machines = [Machine(client) for client in clients]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A cancelled hook cleans up too.
    try:
        act(machines)
        error, code = _first_error(machines), 1
    except KeyboardInterrupt:
        error, code = errors.CallCancelledError("Interrupted.", "Run the command again."), 130
    if as_json:
        _as_json(machines, error, "outcome", "receipt")
    else:
        _show_changes(machines)
        if error is not None:
            failed = sum(each.error is not None for each in machines)
            said = f"It failed on {failed} of {len(machines)} machines."
            output.say(said if failed else error.message, err=True, color="red")
    return code if error else 0


def look(clients: Sequence[Client]) -> list[Machine]:
    machines = [Machine(client) for client in clients]
    on_each(machines, Machine.look)
    return machines


def show_status(machines: Sequence[Machine], as_json: bool) -> None:
    if as_json:
        _as_json(machines, _first_error(machines), "status")
    else:
        headings = ("MACHINE", "LIVE", "CANDIDATE", "PLUGINS")
        output.table(headings, [_state_of(each) for each in machines])
        _conclude(machines)


def agree(machines: Sequence[Machine]) -> bool:
    """On the live generation and the candidate. One with nothing live agrees with none."""
    served = {(each.generation, each.candidate) for each in machines}
    return len(served) == 1 and machines[0].generation is not None


def _first_error(machines: Sequence[Machine]) -> GenswapError | None:
    return next((each.error for each in machines if each.error), None)


def _as_json(machines: Sequence[Machine], error: GenswapError | None, *fields: str) -> None:
    listed = [
        {name: getattr(each, name) for name in ("endpoint", "generation", *fields)}
        | {"error": each.error and errors.to_wire(each.error)}
        for each in machines
    ]
    agreed = machines[0].generation if agree(machines) else None
    whole = {"agree": agreed is not None, "generation": agreed}
    output.json(whole | {"machines": listed} | ({"error": errors.to_wire(error)} if error else {}))


def _show_changes(machines: Sequence[Machine]) -> None:
    rows = [(each.endpoint, each.outcome, each.generation, _detail_of(each)) for each in machines]
    output.table(("MACHINE", "OUTCOME", "LIVE", "DETAIL"), rows)
    receipts = [each.receipt for each in machines if each.receipt]
    for label, field in (("breaking", "breaking"), ("warning ", "warnings")):
        for text in dict.fromkeys(text for each in receipts for text in getattr(each, field)):
            output.say(f"  {label} {text}", color="yellow")
    _conclude(machines)


def _detail_of(machine: Machine) -> str:
    receipt = machine.receipt
    if machine.error is not None:
        return machine.error.code
    if receipt is None:
        return ""
    if machine.outcome == "candidate" and receipt.canary is not None:
        return f"{receipt.generation} has {output.share(receipt.canary)} of the calls"
    if machine.outcome == "live":
        return f"in place of {receipt.previous or 'nothing'}" if receipt.changed else "as before"
    if machine.outcome == "checked":
        return f"{receipt.generation} would start {', '.join(receipt.started) or 'nothing'}"
    return receipt.generation


def _state_of(machine: Machine) -> tuple[object, ...]:
    if (now := machine.status) is None:
        return machine.endpoint, None, None, _detail_of(machine)
    new = now.candidate
    trial = new and (
        f"{new.generation} ({output.share(new.share)}; {new.failures:,} of {new.calls:,} failed)"
    )
    states = Counter(each.state for each in now.plugins.values())
    plugins = ", ".join(f"{count} {state}" for state, count in states.items())
    return machine.endpoint, now.generation, trial, plugins


def _conclude(machines: Sequence[Machine]) -> None:
    """Machines that have failed alike share one error, so a hundred tracebacks are one."""
    alike: dict[str, list[Machine]] = {}
    for machine in machines:
        if machine.error is not None:
            alike.setdefault(str(machine.error), []).append(machine)
    for first, *others in alike.values():
        assert first.error is not None
        output.say(f"On {', '.join(each.endpoint for each in (first, *others))}:", err=True)
        output.error(first.error, as_json=False)
    if agree(machines):
        said = f"All {len(machines)} machines agree: generation {machines[0].generation} is live."
        output.say(said, color=None if alike else "green")
    else:
        counts = Counter(map(_served_by, machines))
        split = "; ".join(f"{count} with {served}" for served, count in counts.most_common())
        output.say(f"The machines do not agree: {split}.", color="red")


def _served_by(machine: Machine) -> str:
    if machine.generation is None:
        return (
            "nothing live" if machine.status and machine.status.generation is None else "no answer"
        )
    beside = f" and the candidate {machine.candidate}" if machine.candidate else ""
    return machine.generation + beside
