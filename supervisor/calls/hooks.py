"""The plans of `transform` and `emit`: which hooks run, and what their results add up to.

Each hook runs as a child call, so it has the time-outs, asks and generation of any other.
"""

from __future__ import annotations

from msgspec import Raw
from msgspec.msgpack import encode

from ...protocol import errors, values
from ...protocol.errors import GenswapError
from ...protocol.messages import Handler
from ...protocol.outcomes import Outcome, completed, failed
from ..model.call import Call, RunHook
from ..model.generation import Generation, Target
from ..model.seat import Seat


def locate(generation: Generation, target: Target) -> tuple[Seat, Handler]:
    plugin, handler = target
    seat = generation.seats[plugin]
    if handler.every:
        if handler.name not in seat.periodic:
            raise errors.NotFoundError(f"{plugin} no longer has the function {handler.name!r}.")
        return seat, seat.periodic[handler.name]
    if any(each is handler for each in seat.hooks):
        return seat, handler
    # An exclusive plugin was handed over after this plan began, or the worker was restarted.
    same_name = [each for each in seat.hooks if each.name == handler.name]
    for each in same_name:
        if each.key == handler.key or len(same_name) == 1:
            return seat, each
    raise errors.NotFoundError(f"{plugin} no longer has the hook {handler.name!r}.", "Call again.")


async def transform(generation: Generation, call: Call, run: RunHook) -> Outcome:
    value = call.payload
    for target in generation.hooks.get(call.name, ()):
        outcome = await run(target, value)
        if outcome.error is not None:
            return blamed(outcome, outcome.error, target)
        if outcome.value != values.NIL:
            value = outcome.value
            if call.name == "settings" and values.map_size(value) is None:
                raise misshapen(target, "a map of settings")
    return completed(value)


async def emit(generation: Generation, call: Call, run: RunHook) -> Outcome:
    started = [(each[0], run(each, call.payload)) for each in generation.hooks.get(call.name, ())]
    outcomes: dict[str, Outcome] = {}
    for plugin, ended in started:
        outcome = await ended
        # Of a plugin's several hooks, the first failure counts, or else the last value.
        if plugin not in outcomes or outcomes[plugin].error is None:
            outcomes[plugin] = outcome
    report = {
        plugin: {
            "ok": each.error is None,
            "value": Raw(each.value),
            "error": each.error and errors.to_wire(each.error),
        }
        for plugin, each in outcomes.items()
    }
    return completed(encode(report))


def blamed(outcome: Outcome, error: GenswapError, target: Target) -> Outcome:
    """A hook's failure as that of the whole call, with the hook's name in its details."""
    details = {"plugin": target[0], "hook": target[1].name, **error.details}
    return failed(errors.amended(error, **details), outcome.reason)


def misshapen(target: Target, wanted: str, hint: str = "") -> GenswapError:
    plugin, handler = target
    return errors.PluginError(
        f"The {handler.name} hook of {plugin} returned something other than {wanted}.",
        f"Return {wanted}, or None for no change.{hint}",
        {"plugin": plugin, "hook": handler.name, "type": "TypeError", "traceback": ""},
    )
