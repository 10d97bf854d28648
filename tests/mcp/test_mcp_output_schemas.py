"""Wherever a tool has an `outputSchema`, the structured content of each result fits it."""

import asyncio
import contextlib
from collections.abc import Sequence

import jsonschema
import pytest
from mcp_http import Served, Session
from mcp_rig import both_eras, visit
from rig import Rig
from typed_tools import CASES, DESCRIBED, SOURCE

from genswap._mcp.output_schemas import OutputSchema
from genswap.worker.signatures.binding import ToolSignature
from genswap.worker.signatures.inexact import INEXACT

WAITING = {"name": "app_answer", "arguments": {"wait": True}}
WRONG = """
@plugin.tool
def wrong() -> list[Item]: return [PEN, {"name": 5, "price": 1}]
@plugin.tool
def long_and_wrong() -> list[int]: return [*range(5000), "x" * 5000]
@plugin.tool
def hooked() -> int: return 1
@plugin.hook("after_call", tools="app.hook*")
def reword(call): return f"about {call['result']}"
"""


def answering(hint, value):
    return f"""
    @plugin.tool
    def answer(wait: bool = False) -> {hint}:
        if wait: note("waiting"); gate("go")
        return {value!r}
    """


@pytest.fixture(scope="module")
def served(shared_rig, tmp_path_factory):
    """A front that is attached to the supervisor of `shared_rig`, so any deploy is news to it."""
    shared_rig.serve(app=answering("int", 1))
    with contextlib.closing(Rig(tmp_path_factory.mktemp("front"))) as rig:
        yield Served(rig, "--state", shared_rig.state)


@pytest.fixture
def behind(shared_rig, served):
    """The rig behind that front, with no note and no open gate."""
    for name in ("notes", "go"):
        (shared_rig.folder / name).unlink(missing_ok=True)
    return shared_rig


@both_eras
def test_the_sdk_accepts_each_result_or_is_told_why_it_would_not(behind, served, mode):
    behind.deploy(app=SOURCE + WRONG)

    async def use():
        async with visit(served, mode=mode) as client:
            schemas = {tool.name: tool.output_schema for tool in (await client.list_tools()).tools}
            for number, case in enumerate(CASES):
                result = await client.call_tool(f"app_case{number}")  # The SDK checks it.
                assert (result.is_error, result.structured_content) == (False, case[2]), case
                schema = schemas[f"app_case{number}"]
                assert (schema and schema["type"]) == ("object" if case in DESCRIBED else None), (
                    case
                )
            assert schemas["app_case0"] == {
                "type": "object",
                "properties": {"result": {"type": "integer"}},
                "required": ["result"],
            }
            assert list(schemas["app_case2"]["properties"]) == ["name", "price"]
            for number in (2, 3, 4):
                with pytest.raises(jsonschema.ValidationError):
                    jsonschema.validate({"result": [{"name": 5}]}, schemas[f"app_case{number}"])

            wrong = await client.call_tool("app_wrong")
            value, why = (block.text for block in wrong.content)
            assert wrong.is_error and wrong.structured_content is None and '"name":5' in value
            assert "$.result[1].name" in why and "return annotation" in why and "`Any`" in why
            long = await client.call_tool("app_long_and_wrong")
            assert long.is_error and len(long.content[1].text) < 1000

            hooked = await client.call_tool("app_hooked")
            assert (hooked.is_error, hooked.structured_content) == (False, {"result": "about 1"})
            assert schemas["app_hooked"] is None

    asyncio.run(use())


@both_eras
def test_a_swap_between_the_list_and_the_call(behind, served, mode):
    behind.deploy(app=answering("int", 1))

    async def use():
        async with visit(served, mode=mode) as client:
            await client.list_tools()
            running = asyncio.ensure_future(client.call_tool("app_answer", {"wait": True}))
            await asyncio.to_thread(behind.noted, "waiting")
            await asyncio.to_thread(behind.deploy, app=answering("int | str", 2))
            assert (await client.call_tool("app_answer")).structured_content == {"result": 2}

            await asyncio.to_thread(behind.deploy, app=answering("str", "three"))
            unlisted = await client.call_tool("app_answer")
            assert unlisted.is_error and unlisted.content[0].text == "three"
            assert "List the tools again" in unlisted.content[1].text

            # The old code's call fits the list that the client still has.
            behind.open("go")
            assert (await running).structured_content == {"result": 1}
            await client.session.list_tools()
            assert (await client.call_tool("app_answer")).structured_content == {"result": "three"}

    asyncio.run(use())


def test_a_stateless_client_over_http_is_held_to_its_list_too(behind, served):
    behind.deploy(app=answering("int", 1))
    served.stateless("tools/list").last()
    behind.deploy(app=answering("str", "two"))
    unlisted = served.stateless("tools/call", name="app_answer").last()["result"]
    assert unlisted["isError"] and unlisted["content"][0]["text"] == "two"
    served.stateless("tools/list").last()
    listed = served.stateless("tools/call", name="app_answer").last()["result"]
    assert listed["structuredContent"] == {"result": "two"}


def test_a_client_is_not_held_to_the_list_of_a_session_that_is_not_its_own(behind, served):
    """Its plugin has a name of its own, so that no stateless client has listed the tool."""
    behind.deploy(other=answering("int", 1))
    lister = Session(served)
    lister.start("tools/list").last()
    behind.deploy(other=answering("str", "two"))
    stateless = served.stateless("tools/call", name="other_answer")
    for response in (stateless, Session(served).call("other_answer")):
        assert response.last()["result"]["structuredContent"] == {"result": "two"}
    assert lister.call("other_answer").last()["result"]["isError"]


def test_an_inexact_schema_still_describes_its_tool():
    def tool() -> Sequence[str]: ...

    assert ToolSignature(tool).output_schema == {
        "type": "array",
        "items": {"type": "string"},
        **INEXACT,
    }


def test_a_call_that_outlives_the_schema_that_its_client_has(behind, served):
    behind.deploy(app=answering("int", 1))
    agent = Session(served)
    call = agent.start("tools/call", **WAITING)
    behind.noted("waiting")
    behind.deploy(app=answering("str", "two"))
    assert agent.call("app_answer").last()["result"]["structuredContent"] == {"result": "two"}
    agent.start("tools/list").last()
    behind.open("go")
    old = call.last()["result"]
    assert old["isError"] and "structuredContent" not in old
    assert old["content"][0]["text"] == "1"


@pytest.mark.parametrize(
    "given",
    [
        {"type": "object", "properties": {"a": True, "b": {"$ref": "#/properties/a"}}},
        {"type": "object", "properties": {"a": {"$ref": "#/$defs/Gone"}, "b": {"enum": []}}},
        {"type": "object", "properties": {"a": {"type": "int", "exclusiveMinimum": True}}},
        {"type": ["object", "null"], "required": True, "properties": [], "$defs": 5},
        {"type": "object", "patternProperties": {"^[ab]$": {}}, "additionalProperties": False},
        {"oneOf": [{"type": "object"}, {"type": "array", "items": [{"type": "string"}]}]},
    ],
)
def test_any_schema_of_a_commands_becomes_a_valid_one(given):
    schema = OutputSchema(given)
    jsonschema.Draft7Validator.check_schema(schema.json)
    jsonschema.Draft202012Validator.check_schema(schema.json)
    assert schema.misfit({"a": 1, "b": 2}) is None


def test_a_schema_that_is_defined_as_itself_is_left_out():
    assert OutputSchema({"$ref": "#/$defs/A", "$defs": {"A": {"$ref": "#/$defs/A"}}}).json is None
