"""The plans of the `before_call` and `after_call` hooks, which stand around a tool.

Arguments and results stay packed here. They are spliced into a hook's value and cut out of its
reply, since decoding a large one would keep every other plugin's calls waiting.
"""

from __future__ import annotations

import hashlib

import msgspec
from msgspec import Raw

from ...protocol import values
from ...protocol.outcomes import Outcome, completed
from ...protocol.values import Packed
from ..model.call import Call, Plan, RunHook
from ..model.generation import Generation, Target
from .hooks import blamed, misshapen

_split_map = msgspec.msgpack.Decoder(dict[str | int, Raw]).decode


def applying(hook: str, call: Call) -> list[Target]:
    """The `before_call` or `after_call` hooks for a call."""
    if call.skips_hooks or call.target is not None or call.generation is None:
        return []
    return call.generation.hooks_around(hook, call.name)


def sees_results(call: Call) -> bool:
    """Whether its result, or each of its items, must go by way of `after_call`."""
    if call.skips_hooks or call.target is not None or call.generation is None:
        return False
    # After a handover there may be a gate to miss, which `handed_over.py` looks for.
    return bool(call.generation.handed_over or applying("after_call", call))


def policy(generation: Generation, call: Call) -> str:
    """What a call passes its gates under: one or two words, either of which proves it again.

    The first is the generation's ID. The second hashes the gates' revisions and the settings, and
    is left out if a gate called another plugin, since its decision may then rest on anything. Both
    end in what stands for the gates' overlays.
    """
    gates = [generation.seats[name].spec for name, _ in applying("before_call", call)]
    revisions = " ".join(gate.revision for gate in gates)
    basis = hashlib.sha256(revisions.encode() + generation.settings).hexdigest()[:16]
    words = [generation.id] if call.gates.called_out else [generation.id, basis]
    return " ".join(word + "".join(gate.overlaid for gate in gates) for word in words)


def still_holds(passed: str, generation: Generation, call: Call) -> bool:
    """Whether a call that passed under one `policy` need not pass this generation's."""
    return not set(passed.split()).isdisjoint(policy(generation, call).split())


async def before_call(generation: Generation, call: Call, run: RunHook) -> Outcome:
    """Completes with the arguments that the tool is to get."""
    return await _transform_field("before_call", call, run, _describe(call), "args")


def after_call(result: Packed) -> Plan:
    async def plan(generation: Generation, call: Call, run: RunHook) -> Outcome:
        fields = {**_describe(call), "result": result}
        return await _transform_field("after_call", call, run, fields, "result")

    return plan


def _describe(call: Call) -> dict[str, Packed]:
    args = call.gates.args or call.payload
    return {
        "name": values.pack(call.name),
        "args": values.EMPTY_MAP if args == values.NIL else args,
    }


async def _transform_field(
    hook: str, call: Call, run: RunHook, fields: dict[str, Packed], changed: str
) -> Outcome:
    for target in applying(hook, call):
        value = msgspec.msgpack.encode({name: Raw(each) for name, each in fields.items()})
        values.check_size(value)
        outcome = await run(target, value)
        if outcome.error is not None:
            return blamed(outcome, outcome.error, target)
        if outcome.value == values.NIL:
            continue
        given = _field_of(outcome.value, fields, changed)
        if changed == "args" and values.map_size(given) is None:
            # Above all, `return False` must not let a call through.
            raise misshapen(target, "a map of arguments", " To refuse, raise genswap.Deny.")
        fields[changed] = given
    return completed(fields[changed])


def _field_of(returned: Packed, fields: dict[str, Packed], changed: str) -> Packed:
    """A hook may return the field's new content, or the whole value with that field changed."""
    if values.map_size(returned) == len(fields):
        parts = _split_map(returned)
        if parts.keys() == fields.keys() and bytes(parts["name"]) == fields["name"]:
            return bytes(parts[changed])
    return returned
