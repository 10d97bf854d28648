"""Keeps each session's lines in memory, and writes them out before the memory goes."""

import time
from collections import defaultdict

from genswap import Context, Plugin

plugin = Plugin()
STARTED = time.time_ns()
unsaved: dict[str, list[str]] = defaultdict(list)


@plugin.hook("message")
def remember(line: str, ctx: Context) -> None:
    if ctx.session is not None:
        unsaved[ctx.session].append(line)


@plugin.hook("session_end")
def flush(ended: dict[str, str], ctx: Context) -> None:
    save(ended["session"], ctx)


@plugin.cleanup
def flush_all(ctx: Context) -> None:
    """Sessions outlive a swap, and this worker does not."""
    for session in list(unsaved):
        save(session, ctx)


def save(session: str, ctx: Context) -> None:
    # A file per worker, since the old and the new one overlap at a swap.
    if lines := unsaved.pop(session, None):
        path = ctx.data_dir / session / f"{STARTED}.txt"
        earlier = path.read_text() if path.exists() else ""
        ctx.write_atomic(path, earlier + "".join(f"{line}\n" for line in lines))
