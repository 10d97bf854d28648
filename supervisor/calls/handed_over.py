"""What a draining generation's calls may not do once one of its exclusive plugins was handed over.

The old code is gone, and its successor stands in for it. A held call must never reach that, and no
result may slip out because its gate went with the old code.
"""

from __future__ import annotations

from ...protocol.errors import GenswapError
from ...protocol.outcomes import Reason
from ..model.call import Call
from ..model.generation import Generation, applies
from ..model.routing import Routing
from ..model.seat import Seat
from . import verdicts


def check_held(call: Call, generation: Generation, routing: Routing) -> None:
    """A held call neither reaches a plugin's successor nor goes without that plugin's hooks."""
    plugin = None if call.plan else call.name.partition(".")[0]
    names = (call.name,) if call.plan else ("before_call", "after_call")
    for old in generation.handed_over.values():
        if old.name == plugin or any(hook.name in names for hook in old.hooks):
            raise _refusal(old, generation, routing)


def lost_gate(call: Call, generation: Generation, routing: Routing) -> GenswapError | None:
    """Why a result or an item may not go out, if the `after_call` that it began under is gone."""
    for old in generation.handed_over.values():
        if not _gates(old, call.name):
            continue
        if call.root.hold is not None:
            return _refusal(old, generation, routing)
        # If the live generation has no such gate at all, it was meant to go.
        is_wanted = routing.live and routing.live.hooks_around("after_call", call.name)
        if is_wanted and not _gates(generation.seats[old.name], call.name):
            cause = f"its after_call hook has left the exclusive plugin {old.name}"
            return verdicts.interruption(call, Reason.SWAP, cause)
    return None


def _gates(seat: Seat, tool: str) -> bool:
    return any(hook.name == "after_call" and applies(hook, tool) for hook in seat.hooks)


def _refusal(old: Seat, generation: Generation, routing: Routing) -> GenswapError:
    message = f"{old.name} is exclusive, and has been handed over to newer code."
    return routing.refuse_held(generation.id, message)
