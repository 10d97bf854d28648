"""Stands in for a model behind a bad network: it first falls silent, then drops the line."""

import asyncio

from genswap import AsyncContext, Plugin

plugin = Plugin()
NAME = "model 1"


@plugin.tool(stall_timeout=0.5)
async def complete(prompt: str, ctx: AsyncContext) -> str:
    if ctx.attempt == 1:
        await asyncio.sleep(16 * 60)
    if ctx.attempt == 2:
        raise ConnectionAbortedError("the upstream closed the stream")
    return f"{NAME} answers {prompt!r}"
