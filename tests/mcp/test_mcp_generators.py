"""A generator is an ordinary tool to an agent, which gets the list of its items."""

import asyncio

import pytest
from mcp_http import Served, Session
from mcp_rig import both_eras, texts, visit

APP = """
from collections.abc import AsyncIterator, Iterator
from genswap import Image

@plugin.tool
def count(n: int, ctx: Context) -> Iterator[int]:
    ctx.progress(0.5)
    yield from range(n)

@plugin.tool
async def album() -> AsyncIterator[str | Image]:
    yield "From the front:"
    yield Image(b"png", "image/png")

@plugin.tool
def fails() -> Iterator[int]:
    yield 1
    raise ValueError("out of tokens")

@plugin.tool
def sleepy(ctx: Context):
    try:
        yield 1
        note("sleeping")
        ctx.sleep(600)
    finally: note("finally")
"""


@pytest.fixture(scope="module")
def served(shared_rig):
    shared_rig.plugin("app", APP)
    return Served(shared_rig, "plugins")


@both_eras
def test_the_list_of_items_fits_the_output_schema(served, mode):
    async def main():
        async with visit(served, mode=mode) as client:
            schemas = {tool.name: tool.output_schema for tool in (await client.list_tools()).tools}
            listed = schemas["app_count"]["properties"]["result"]
            assert (listed["type"], listed["items"]) == ("array", {"type": "integer"})
            for n in (0, 2000):
                result = await client.call_tool("app_count", {"n": n})
                assert result.structured_content == {"result": list(range(n))}
            assert "out of tokens" in (await texts(client, "app_fails"))[0]

    asyncio.run(main())


def test_a_yielded_image_becomes_an_image_block(served):
    content = Session(served).call("app_album").last()["result"]["content"]
    assert [block["type"] for block in content] == ["text", "image"]


def test_the_agents_cancel_closes_the_generator(shared_rig, served):
    agent = Session(served)
    call = agent.post(id="long", method="tools/call", params={"name": "app_sleepy"})
    shared_rig.noted("sleeping")
    agent.post(method="notifications/cancelled", params={"requestId": "long"})
    shared_rig.noted("finally")
    assert list(call) == []
