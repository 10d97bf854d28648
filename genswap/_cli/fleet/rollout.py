"""Changes a fleet: first what can be taken back on every machine, and only then the switch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from msgspec.structs import replace

from ..._client.blocking import Client
from ...protocol import errors
from ...protocol.errors import GenswapError
from ...protocol.results import HistoryEntry, Receipt
from .machines import Machine, on_each

# This deploys the user's bundle to one machine, with a share or none, and the user's other options.
Deploy = Callable[[Client, float | None], Receipt]


def check(machines: Sequence[Machine], to: Deploy, share: float | None) -> None:
    """For a dry run."""
    if on_each(machines, Machine.look):
        on_each(machines, lambda it: it.note(to(it.client, share), dry_run=True))


def deploy(machines: Sequence[Machine], to: Deploy, share: float | None) -> None:
    """With a `share`, the generation stays the candidate everywhere."""
    if not on_each(machines, Machine.look):
        return
    try:
        if not (on_each(machines, partial(_prepare, to, share)) and _have_one_id(machines)):
            return
        # These are the likeliest to fail, and until they are through the rest can be discarded.
        for machine in machines:
            if machine.outcome == "untouched":
                machine.outcome = "unknown"
                machine.attempt(lambda it: it.note(to(it.client, None)))
                if machine.error or not _have_one_id(machines):
                    return
        prepared = [each for each in machines if each.outcome == "candidate"]
        on_each(prepared, partial(_promote, share, _id_of(machines)))
    except KeyboardInterrupt:
        on_each(machines, partial(_discard, _id_of(machines)))
        raise
    finally:
        if any(each.error for each in machines):
            on_each(machines, partial(_discard, _id_of(machines)))


def promote(machines: Sequence[Machine], expect: str | None, share: float | None) -> None:
    """Only if every machine has the same candidate, or has it live already."""
    if not on_each(machines, Machine.look):
        return
    wanted = expect or next((each.candidate for each in machines if each.candidate), None)

    def is_ready(machine: Machine) -> None:
        if wanted is None or wanted not in (machine.candidate, machine.generation):
            raise errors.NotFoundError(
                f"Its candidate is not {wanted}." if wanted else "There is no candidate.",
                "Deploy the generation to all the machines again.",
            )
        if machine.candidate != wanted:
            machine.outcome = "live"

    if on_each(machines, is_ready):
        waiting = [each for each in machines if each.outcome != "live"]
        on_each(waiting, partial(_promote, share, wanted))


def discard(machines: Sequence[Machine], expect: str | None) -> None:
    def step(machine: Machine) -> None:
        machine.look()
        if machine.candidate is not None:
            machine.discard(expect)
            machine.outcome = "discarded"

    on_each(machines, step)


def rollback(machines: Sequence[Machine], generation: str | None, expect: str | None) -> None:
    """All go to one generation, since a step back on each may lead to different ones."""
    histories: dict[Machine, list[HistoryEntry]] = {}

    def read(machine: Machine) -> None:
        machine.look()
        histories[machine] = machine.client.history()

    if not on_each(machines, read):
        return
    target = generation or _common_step_back(histories.values())

    def has_it(machine: Machine) -> None:
        if target not in [each.generation for each in histories[machine] if each.available]:
            raise errors.NotFoundError(
                f"Generation {target} is not among those that it keeps."
                if target
                else "The machines' last steps were not one and the same deploy.",
                "Name one that all have, as `genswap history` shows, or deploy its bundle again.",
            )

    if on_each(machines, has_it):
        on_each(machines, lambda it: it.note(it.client.rollback(target, expect=expect)))


def _common_step_back(histories: Iterable[list[HistoryEntry]]) -> str | None:
    """What all had before the deploy of what they have now. A forced deploy of that is no step."""
    lasts = [next((it for it in each if it.previous != it.generation), None) for each in histories]
    steps = {(it.previous, it.generation) if it and it.kind == "deploy" else None for it in lasts}
    return step[0] if len(steps) == 1 and (step := steps.pop()) else None


def _prepare(to: Deploy, share: float | None, machine: Machine) -> None:
    """A machine that cannot have a candidate is left untouched, for a deploy of its own."""
    if machine.generation is None and share is None:
        return
    try:
        machine.outcome = "unknown"  # It stays so if the command is cut short.
        machine.note(to(machine.client, 0))
    except errors.BadRequestError as error:
        is_exclusive = "plugin" in error.details
        if not is_exclusive:
            raise
        if share is not None:
            raise errors.BadRequestError(error.message, "Deploy it without --canary.") from None
        machine.outcome = "untouched"


def _promote(share: float | None, id: str | None, machine: Machine) -> None:
    try:
        receipt = machine.client.promote(canary=share, expect=id)
    except GenswapError:
        # The reply may have been lost, or the machine was named twice, by two addresses.
        with contextlib.suppress(GenswapError):
            machine.look()
        if share is not None or machine.generation != id or machine.candidate == id:
            raise
        machine.outcome = "live"
    else:
        # The warnings came when it was prepared.
        warnings = machine.receipt.warnings if machine.receipt else []
        machine.note(replace(receipt, warnings=list(dict.fromkeys(warnings + receipt.warnings))))


def _discard(id: str | None, machine: Machine) -> None:
    """One that has failed may have it all the same, if only its link broke.

    Or it has an earlier candidate, which the others have given up for this one.
    """
    if machine.outcome in ("candidate", "failed") and id is not None:
        for each in {id, machine.candidate or id}:
            with contextlib.suppress(errors.NotFoundError, errors.PluginBundleStaleError):
                machine.discard(each)
        if machine.outcome == "candidate":
            machine.outcome = "discarded"


def _id_of(machines: Sequence[Machine]) -> str | None:
    return next((each.receipt.generation for each in machines if each.receipt), None)


def _have_one_id(machines: Sequence[Machine]) -> bool:
    """The bundle is read once for each machine, so an edit meanwhile would split the fleet."""
    id = _id_of(machines)

    def has_it(machine: Machine) -> None:
        if machine.receipt and machine.receipt.generation != id:
            raise errors.BundleInvalidError(
                f"The bundle changed during the deploy: {id} became {machine.receipt.generation}.",
                "Deploy again once it is saved.",
            )

    return on_each(machines, has_it)
