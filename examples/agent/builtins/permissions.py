"""A gate: the user is asked before any shell tool runs."""

from typing import Any

from genswap import Context, Deny, Plugin

plugin = Plugin()


@plugin.hook("before_call", tools="shell.*")
def confirm(call: dict[str, Any], ctx: Context) -> None:
    command = call["args"]["command"]
    if "sudo" in command:
        raise Deny("the agent may not use sudo")
    ctx.ask(f"Run `{command}`?")
