"""The host's own policy. No deploy can remove it."""

from genswap import Plugin

plugin = Plugin()


@plugin.hook("settings")
def no_automatic_compaction(settings):
    settings.setdefault("compaction", {})["auto"] = False
    return settings
