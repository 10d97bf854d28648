"""What makes a Python plugin's tool a full MCP tool: its name, title, annotations and images."""

import asyncio
import json
import sys

import pytest
from mcp_http import Served
from mcp_rig import both_eras, texts, visit

import genswap
from genswap import Image, Plugin

SHOP = """
@plugin.tool(name="get-item", title="Get an item", annotations={"readOnlyHint": True})
def fetch(id: int):
    return {1: "pen", 2: object()}[id]
@plugin.tool(name="first")
@plugin.tool(name="second")
def both(ctx: Context): return ctx.call("shop.get-item", {"id": 1})
@plugin.hook("before_call", tools="shop.get-*")
def watch(call): note(call["name"])
"""
IMAGES = """
from genswap import Image
PNG = Image(b"png", "image/png")
@plugin.tool
def one() -> Image: return PNG
@plugin.tool
def mixed() -> list[str | Image | dict]: return ["before", PNG, {"n": 1}, PNG]
@plugin.tool
def pair() -> tuple[str, Image]: return "before", PNG
@plugin.tool
def nested(ctx: Context): return ctx.call("app.one")
@plugin.tool
def vague() -> list: return [PNG]
@plugin.tool
def echo(value): return value
@plugin.tool
def size(image: Image) -> int: return len(image.data)
@plugin.tool
def near(): return [
    {"type": "image", "data": b"x", "mime_type": "image/png", "id": 1},
    {"type": "image", "data": b"x", "mime_type": "text/plain"},
    {"type": "image", "data": b"x", "mime_type": 5},
]
"""
SERVER = """
from mcp.server import MCPServer
from mcp.types import ToolAnnotations
server = MCPServer("sums")
@server.tool(title="Add up", annotations=ToolAnnotations(read_only_hint=True))
def add(a: int) -> int: return a + 1
@server.tool()
def greet(name: str): return f'Hello, {name}'
server.run()
"""


@pytest.fixture(scope="module")
def served(shared_rig):
    """The front of a supervisor that `shared_rig.client` reaches too."""
    shared_rig.plugin("shop", SHOP)
    shared_rig.plugin("app", IMAGES)
    script = shared_rig.file("server.py", SERVER, shared_rig.folder)
    shared_rig.config(f"[plugins.sums]\ncommand = {json.dumps([sys.executable, str(script)])}")
    served = Served(shared_rig, "plugins", "--state", "state", "--no-admin-tools")
    served.wait_until_live()
    return served


@pytest.fixture
def client(shared_rig, served):
    return shared_rig.client


@both_eras
def test_an_agent_sees_names_titles_and_annotations(served, mode):
    async def use():
        async with visit(served, mode=mode) as client:
            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            others = {name for name in tools if name.startswith(("app_", "sums_"))}
            assert tools.keys() - others == {"shop_get-item", "shop_first", "shop_second"}
            named, bare = tools["shop_get-item"], tools["shop_first"]
            assert (named.title, named.annotations.read_only_hint) == ("Get an item", True)
            assert not {"title", "annotations", "output_schema"} & bare.model_fields_set
            assert await texts(client, "shop_get-item", {"id": 1}) == ["pen"]

    asyncio.run(use())


def test_the_given_name_is_the_tools_name_everywhere(rig):
    client = rig.serve(shop=SHOP)
    tool = client.tools()[0]
    assert (tool.name, tool.title) == ("shop.get-item", "Get an item")
    assert (tool.annotations, tool.has_after_call) == ({"readOnlyHint": True}, False)
    assert client.call("shop.first") == client.call("shop.second") == "pen"
    job = client.start("shop.get-item", {"id": 1}, durable=True)
    assert (job.result(), job.info().name) == ("pen", "shop.get-item")
    assert rig.notes() == ["shop.get-item"] * 3
    for arguments, said in (
        ({}, "get-item was not called"),
        ({"id": 2}, "shop.get-item returned"),
        ({"id": 3}, "shop.get-item raised"),
    ):
        with pytest.raises(genswap.GenswapError, match=said):
            client.call("shop.get-item", arguments)
    with pytest.raises(genswap.NotFoundError):
        client.call("shop.fetch")
    with pytest.raises(genswap.DeployFailedError, match="two tools are named 'first'"):
        rig.deploy(shop=SHOP + "@plugin.tool\ndef first(): ...")
    receipt = rig.deploy(shop=SHOP.replace('"second"', '"third"'))
    assert receipt.breaking == ["shop.second: was removed"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        *(
            ({"name": name}, "name must be 1 to 64 of")
            for name in ("", "a.b", "$request", "settings#0", "a b", "a\n", "é", "x" * 65, 5)
        ),
        *(
            ({"title": title}, "title must be one line")
            for title in ("", " ", "a\nb", "\x1b[2J", "\ud800", "x" * 201, 5)
        ),
        ({"annotations": ["readOnlyHint"]}, "takes a dict"),
        ({"annotations": {"read_only_hint": True}}, "Did you mean 'readOnlyHint'"),
        ({"annotations": {5: True}}, "They are readOnlyHint, "),
        ({"annotations": {"readOnlyHint": "yes"}}, "must be True or False"),
        ({"annotations": {"title": True}}, "title must be one line"),
    ],
    ids=ascii,
)
def test_a_bad_option_is_refused_at_import(options, said):
    with pytest.raises((TypeError, ValueError), match=said):
        Plugin().tool(**options)(lambda: None)


def test_a_name_without_its_keyword_is_explained():
    with pytest.raises(TypeError, match="write name='get-item'"):
        Plugin().tool("get-item")


def test_a_command_plugins_titles_annotations_and_schemas_pass_through(served):
    async def use():
        async with visit(served) as client:
            (tool,) = [it for it in (await client.list_tools()).tools if it.name == "sums_add"]
            assert (tool.title, tool.annotations.read_only_hint) == ("Add up", True)
            assert tool.output_schema["properties"]["result"]["type"] == "integer"
            result = await client.call_tool("sums_add", {"a": 1})
            assert result.structured_content == {"result": 2}

    asyncio.run(use())


def test_a_server_is_a_plugin_that_python_can_call(client):
    (tool,) = [it for it in client.tools() if it.name == "sums.add"]
    assert "a" in tool.input_schema["properties"]
    assert client.call("sums.add", {"a": 1}) == {"result": 2}
    assert client.call("sums.greet", {"name": "Ada"}) == "Hello, Ada"
    with pytest.raises(genswap.PluginError, match="valid integer"):
        client.call("sums.add", {"a": "one"})


def test_a_command_that_is_missing_is_refused(shared_rig, client, rig):
    rig.config('[plugins.time]\ncommand = ["{bundle}/missing"]')
    with pytest.raises(genswap.DeployFailedError, match="cannot be run"):
        client.deploy(rig.bundle)
    shared_rig.deploy()  # Otherwise each later result would tell of the rejected edit.


@both_eras
def test_images_become_image_blocks_and_nothing_else_does(served, mode):
    png = ("cG5n", "image/png")

    async def use():
        async def blocks(tool, arguments=None):
            result = await client.call_tool(f"app_{tool}", arguments)
            assert not result.is_error
            return [
                it.text if it.type == "text" else (it.data, it.mime_type) for it in result.content
            ]

        async with visit(served, mode=mode) as client:
            assert await blocks("one") == await blocks("nested") == await blocks("vague") == [png]
            assert await blocks("mixed") == ["before", png, '{"n":1}', png]
            assert await blocks("pair") == ["before", png]
            assert (await client.call_tool("app_one")).structured_content is None
            alike = {"type": "image", "data": "cG5n", "mime_type": "image/png"}
            assert [json.loads(it) for it in await blocks("echo", {"value": alike})] == [alike]
            assert [len(json.loads(it)) for it in await blocks("near")] == [3]
            assert await blocks("size", {"image": alike}) == ["3"]

    asyncio.run(use())


def test_a_python_caller_gets_an_image_as_a_map(client):
    png = {"type": "image", "mime_type": "image/png", "data": b"png"}
    assert client.call("app.one") == client.call("app.nested") == png
    assert client.start("app.pair", durable=True).result() == ["before", png]
    assert client.call("app.echo", {"value": Image(bytearray(b"png"), "image/png")}) == png
    assert client.call("app.size", {"image": png}) == 3
    with pytest.raises(genswap.InvalidArgumentsError, match="MIME type"):
        client.call("app.size", {"image": {**png, "mime_type": "png"}})


@pytest.mark.parametrize(
    ("data", "mime_type", "said"),
    [
        ("cat.png", "image/png", "bytes of an image file, not str"),
        (b"", "image/png", "empty"),
        (b"x", "png", "MIME type"),
        (b"x", "audio/wav", "MIME type"),
        (b"x", None, "MIME type"),
    ],
)
def test_a_bad_image_is_refused_where_it_is_made(data, mime_type, said):
    with pytest.raises((TypeError, ValueError), match=said):
        Image(data, mime_type)
