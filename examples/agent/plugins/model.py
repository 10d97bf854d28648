"""Stands in for a model behind a bad network: at a greeting it falls silent, then hangs up."""

import asyncio
from collections.abc import AsyncIterator

from genswap import AsyncContext, Plugin

plugin = Plugin()
NAME = "model 1"


@plugin.tool(stall_timeout=0.5)
async def complete(prompt: str, ctx: AsyncContext) -> AsyncIterator[str]:
    # Both mishaps come before the first token, so the stream is retried.
    if prompt == "hello" and ctx.attempt == 1:
        await asyncio.sleep(16 * 60)
    if prompt == "hello" and ctx.attempt == 2:
        raise ConnectionAbortedError("the upstream closed the stream")
    for token in (NAME, " answers ", prompt):
        yield token
        await asyncio.sleep(0.05)


@plugin.tool
def review(answer: str) -> str:
    return f"{answer}, and {NAME} agrees"
