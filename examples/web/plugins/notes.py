"""Each note may be read only by its owner. Change `EDITION`, and deploy."""

from collections.abc import AsyncIterator

from genswap import AsyncContext, Plugin, ToolError

plugin = Plugin()

EDITION = 1
NOTES = {
    1: ("ada", "Start the new code before you stop the old"),
    2: ("bob", "Refuse a mismatch at once"),
}


@plugin.tool
async def read(id: int, ctx: AsyncContext) -> dict[str, str | int]:
    """The text of a note."""
    return {"text": text_of(id, ctx.meta.get("user")), "edition": EDITION}


@plugin.tool
async def words(id: int, ctx: AsyncContext) -> AsyncIterator[dict[str, str | int]]:
    """The words of a note, one at a time, as a model would give them."""
    for word in text_of(id, ctx.meta.get("user")).split():
        yield {"word": word, "edition": EDITION}
        await ctx.sleep(0.02)


def text_of(id: int, user: str | None) -> str:
    if id not in NOTES:
        raise ToolError("There is no such note.", kind="not_found", data={"id": id})
    owner, text = NOTES[id]
    if owner != user:
        raise ToolError("That note is not yours.", kind="forbidden")
    return text
