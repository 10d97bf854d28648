"""Plans: which hooks run for a call, in which order, and what their results add up to.

Each hook runs as a child call, so it has the time-outs, asks and generation of any other.
"""

from __future__ import annotations

import hashlib
from fnmatch import fnmatchcase

import msgspec
from msgspec import Raw

from ...protocol import errors, values
from ...protocol.errors import GenswapError
from ...protocol.messages import Handler
from ...protocol.outcomes import Outcome, completed, failed
from ...protocol.values import Packed
from ..model.call import Call, Plan, RunHook
from ..model.routing import Generation, Seat, Target

_encode = msgspec.msgpack.encode


def locate(generation: Generation, target: Target) -> tuple[Seat, Handler]:
    plugin, handler = target
    seat = generation.seats[plugin]
    if any(each is handler for each in seat.hooks):
        return seat, handler
    # An exclusive plugin was handed over after this plan began, or the worker was restarted.
    same_name = [each for each in seat.hooks if each.name == handler.name]
    for each in same_name:
        if each.key == handler.key or len(same_name) == 1:
            return seat, each
    raise errors.NotFoundError(f"{plugin} no longer has the hook {handler.name!r}.", "Call again.")


def applying(hook: str, call: Call) -> list[Target]:
    """The `before_call` or `after_call` hooks for a call."""
    if call.skips_hooks or call.target is not None or call.generation is None:
        return []
    return [
        target
        for target in call.generation.hooks.get(hook, ())
        if target[1].tools is None or fnmatchcase(call.name, target[1].tools)
    ]


def policy(generation: Generation, call: Call) -> str:
    """Names the generation and, unless its gates called other plugins, all that they went by."""
    gates = [generation.seats[name].spec.revision for name, _ in applying("before_call", call)]
    basis = hashlib.sha256(" ".join(gates).encode() + generation.settings).hexdigest()[:16]
    return generation.id if call.hooks_called_out else f"{generation.id} {basis}"


def still_holds(passed: str, generation: Generation, call: Call) -> bool:
    """Whether a call that passed under one `policy` need not pass this generation's."""
    return not set(passed.split()).isdisjoint(policy(generation, call).split())


async def transform(generation: Generation, call: Call, run: RunHook) -> Outcome:
    value = call.payload
    for target in generation.hooks.get(call.name, ()):
        outcome = await run(target, value)
        if outcome.error is not None:
            return _blamed(outcome, outcome.error, target)
        if outcome.value != values.NIL:
            value = outcome.value
            if call.name == "settings" and not isinstance(values.unpack(value), dict):
                raise _misshapen(target, "a map of settings")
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
    return completed(_encode(report))


async def before_call(generation: Generation, call: Call, run: RunHook) -> Outcome:
    """Completes with the arguments that the tool is to get."""
    args = values.unpack(call.payload)
    value = {"name": call.name, "args": {} if args is None else args}
    return await _transform_field("before_call", call, run, value, "args")


def after_call(result: Packed) -> Plan:
    async def plan(generation: Generation, call: Call, run: RunHook) -> Outcome:
        args = values.unpack(call.payload if call.gated is None else call.gated[1])
        value = {"name": call.name, "args": args or {}, "result": values.unpack(result)}
        return await _transform_field("after_call", call, run, value, "result")

    return plan


async def _transform_field(
    hook: str, call: Call, run: RunHook, value: dict[str, object], field: str
) -> Outcome:
    """A hook may return the field's new content, or the whole value with that field changed."""
    for target in applying(hook, call):
        outcome = await run(target, values.pack(value))
        if outcome.error is not None:
            return _blamed(outcome, outcome.error, target)
        if outcome.value == values.NIL:
            continue
        given = values.unpack(outcome.value)
        if isinstance(given, dict) and given.keys() == value.keys() and given["name"] == call.name:
            given = given[field]
        if field == "args" and not isinstance(given, dict):
            # Above all, `return False` must not let a call through.
            raise _misshapen(target, "a map of arguments", " To refuse, raise genswap.Deny.")
        value[field] = given
    return completed(values.pack(value[field]))


def _blamed(outcome: Outcome, error: GenswapError, target: Target) -> Outcome:
    details = {"plugin": target[0], "hook": target[1].name, **error.details}
    return failed(errors.amended(error, **details), outcome.reason)


def _misshapen(target: Target, wanted: str, hint: str = "") -> GenswapError:
    plugin, handler = target
    return errors.PluginError(
        f"The {handler.name} hook of {plugin} returned something other than {wanted}.",
        f"Return {wanted}, or None for no change.{hint}",
        {"plugin": plugin, "hook": handler.name, "type": "TypeError", "traceback": ""},
    )
