"""Which changes to tools would break a caller that was written for the live generation."""

from __future__ import annotations

from typing import NamedTuple

from ...protocol.messages import Handler
from ..model.generation import Generation
from ..model.seat import Worker
from .schema_fit import misfits


class Change(NamedTuple):
    plugin: str
    old: Handler
    new: Handler | None  # None if the tool was removed.


def changed_tools(live: Generation, staged: Generation, started: list[Worker]) -> list[Change]:
    """The tools that are gone or have other schemas. This is quick, and mostly finds none."""
    loaded = {worker.seat: worker.handlers for worker in started}
    changes = []
    for name, old in live.seats.items():
        new = staged.seats.get(name)
        # A command's tools are not known before it has been started.
        if new is old or (new and new.spec.config.command and loaded.get(new) == []):
            continue
        handlers = loaded.get(new, new.tools.values()) if new else ()
        tools = {each.key: each for each in handlers if each.is_tool}
        changes += [
            Change(name, tool, tools.get(key))
            for key, tool in old.tools.items()
            if key not in tools or _schemas(tools[key]) != _schemas(tool)
        ]
    return changes


def breaks(changes: list[Change]) -> list[tuple[str, str]]:
    """Each break, with its plugin. This takes longer the larger the schemas are."""
    return [
        (plugin, f"{plugin}.{old.key}: {problem}")
        for plugin, old, new in changes
        for problem in (_compare(old, new) if new else ["was removed"])
    ]


def _schemas(tool: Handler) -> tuple[object, object]:
    return tool.input_schema, tool.output_schema


def _compare(old: Handler, new: Handler) -> list[str]:
    found = []
    if old.input_schema != new.input_schema:
        found += misfits(old.input_schema, new.input_schema, is_input=True)
    if old.output_schema and new.output_schema and old.output_schema != new.output_schema:
        found += misfits(new.output_schema, old.output_schema, is_input=False)
    return found
