"""Wherever a tool has an `outputSchema`, the structured content of each result fits it."""

import asyncio
from collections.abc import Sequence

import jsonschema
import pytest
from mcp_http import PATIENT, Served, Session
from mcp_rig import Lines, connect
from typed_tools import CASES, DESCRIBED, SOURCE

from genswap._mcp.output_schemas import OutputSchema
from genswap.worker.signatures.binding import ToolSignature
from genswap.worker.signatures.inexact import INEXACT

both_eras = pytest.mark.parametrize("mode", ["auto", "legacy"])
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


@both_eras
def test_the_sdk_accepts_each_result_or_is_told_why_it_would_not(rig, mode):
    rig.plugin("app", SOURCE + WRONG)

    async def use():
        async with connect(rig, "plugins", mode=mode) as client:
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
def test_a_swap_between_the_list_and_the_call(rig, mode):
    rig.serve(app=answering("int", 1))

    async def use():
        async with connect(rig, "--state", "state", mode=mode) as client:
            await client.list_tools()
            running = asyncio.ensure_future(client.call_tool("app_answer", {"wait": True}))
            await asyncio.to_thread(rig.noted, "waiting")
            await asyncio.to_thread(rig.deploy, app=answering("int | str", 2))
            assert (await client.call_tool("app_answer")).structured_content == {"result": 2}

            await asyncio.to_thread(rig.deploy, app=answering("str", "three"))
            unlisted = await client.call_tool("app_answer")
            assert unlisted.is_error and unlisted.content[0].text == "three"
            assert "List the tools again" in unlisted.content[1].text

            # The old code's call fits the list that the client still has.
            rig.open("go")
            assert (await running).structured_content == {"result": 1}
            await client.session.list_tools()
            assert (await client.call_tool("app_answer")).structured_content == {"result": "three"}

    asyncio.run(use())


def test_a_stateless_client_over_http_is_held_to_its_list_too(rig):
    rig.plugin("app", answering("int", 1))
    served = Served(rig, "plugins", "--watch")
    served.stateless("tools/list").last()
    rig.plugin("app", answering("str", "two"))
    unlisted = served.stateless("tools/call", name="app_answer").last()["result"]
    assert unlisted["isError"] and unlisted["content"][0]["text"] == "two"
    served.stateless("tools/list").last()
    listed = served.stateless("tools/call", name="app_answer").last()["result"]
    assert listed["structuredContent"] == {"result": "two"}


def test_a_client_is_not_held_to_the_list_of_a_session_that_is_not_its_own(rig):
    rig.plugin("app", answering("int", 1))
    served = Served(rig, "plugins", "--watch")
    lister = Session(served)
    lister.start("tools/list").last()
    rig.plugin("app", answering("str", "two"))
    stateless = served.stateless("tools/call", name="app_answer")
    for response in (stateless, Session(served).call("app_answer")):
        assert response.last()["result"]["structuredContent"] == {"result": "two"}
    assert lister.call("app_answer").last()["result"]["isError"]


def test_an_inexact_schema_still_describes_its_tool():
    def tool() -> Sequence[str]: ...

    assert ToolSignature(tool).output_schema == {
        "type": "array",
        "items": {"type": "string"},
        **INEXACT,
    }


def test_a_call_that_outlives_the_schema_that_its_client_has(rig):
    rig.serve(app=answering("int", 1))
    with Lines(rig, "--state", "state") as front:
        front.send(id="old", method="tools/call", params=WAITING)
        rig.noted("waiting")
        rig.deploy(app=answering("str", "two"))
        assert front.call("app_answer")["structuredContent"] == {"result": "two"}
        front.ask("tools/list")
        rig.open("go")
        old = front.expect(lambda message: message.get("id") == "old")["result"]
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


def test_a_client_that_lists_again_when_told_gets_the_new_type_at_once(rig, monkeypatch):
    monkeypatch.setattr("mcp_rig.GENSWAP", PATIENT)
    rig.open("go")
    rig.plugin("app", answering("int", 1))
    with Lines(rig, "plugins", "--watch") as front:
        front.ask("tools/list")
        rig.plugin("app", answering("str", "two"))
        front.send(id="call", method="tools/call", params=WAITING)
        front.expect(lambda message: message.get("method") == "notifications/tools/list_changed")
        front.ask("tools/list")
        result = front.expect(lambda message: message.get("id") == "call")["result"]
        assert result["structuredContent"] == {"result": "two"}
