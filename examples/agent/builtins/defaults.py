"""The host's own policy. No deploy can remove it."""

from typing import Any

from genswap import Plugin

plugin = Plugin()


@plugin.hook("settings")
def no_automatic_compaction(settings: dict[str, Any]) -> dict[str, Any]:
    settings.setdefault("compaction", {})["auto"] = False
    return settings
