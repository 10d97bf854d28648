"""An expected failure reaches its caller as a `ToolError`, by every route."""

import pickle
from datetime import UTC, datetime

import pytest
from rig import until, version

from genswap import PluginError, ToolError

APP = """
from genswap import ToolError
class Gone(ToolError):
    kind = "gone"
    def __init__(self, id): super().__init__(f"{id} is gone", data=id)
@plugin.tool
def find(data={"id": 7}): raise ToolError("No such user", kind="not_found", data=data)
@plugin.tool
def fail(code: str): raise eval(code)
@plugin.tool
def nested(ctx: Context): return ctx.call("app.find")
@plugin.tool
async def in_group(ctx: AsyncContext):
    async with asyncio.TaskGroup() as group: group.create_task(ctx.call("app.find"))
@plugin.tool
def caught(ctx: Context):
    try: ctx.call("app.find")
    except ToolError as error: return [error.kind, error.data]
@plugin.tool
def items():
    yield 1
    find()
@plugin.tool
def gated(): pass
@plugin.hook("before_call", tools="app.gated")
def before(call): find()
@plugin.hook("saved")
def saved(value): find()
"""


@pytest.fixture(scope="module")
def client(shared_rig):
    return shared_rig.serve(app=APP)


def parts(error):
    assert type(error) is ToolError and isinstance(error, PluginError)
    assert error.code == "PLUGIN_ERROR" and not error.details["traceback"]
    return error.message, error.kind, error.data


NOT_FOUND = ("No such user", "not_found", {"id": 7})
ROUTES = {
    "call": lambda client: client.call("app.find"),
    "nested": lambda client: client.call("app.nested"),
    "task group": lambda client: client.call("app.in_group"),
    "stream": lambda client: list(client.stream("app.items")),
    "gate": lambda client: client.call("app.gated"),
    "transform": lambda client: client.transform("saved"),
    "job": lambda client: client.start("app.nested", durable=True).result(),
}


@pytest.mark.parametrize("route", ROUTES)
def test_the_caller_gets_its_message_kind_and_data(client, route):
    with pytest.raises(ToolError) as caught:
        ROUTES[route](client)
    assert parts(caught.value) == parts(pickle.loads(pickle.dumps(caught.value))) == NOT_FOUND


def test_a_handler_catches_it_and_an_emit_reports_it(client):
    assert client.call("app.caught") == ["not_found", {"id": 7}]
    assert parts(client.emit("saved")["app"].error) == NOT_FOUND


@pytest.mark.parametrize(
    "data",
    [None, 0, "x" * 100_000, {1: b"\xff", "at": datetime(2026, 1, 2, tzinfo=UTC)}],
    ids=lambda data: type(data).__name__,
)
def test_its_data_is_any_value_and_arrives_whole(client, data):
    with pytest.raises(ToolError) as caught:
        client.call("app.find", {"data": data})
    assert caught.value.data == data


@pytest.mark.parametrize(
    ("code", "expected"),
    [("ToolError('No')", ("No", "error", None)), ("Gone(3)", ("3 is gone", "gone", 3))],
)
def test_it_has_defaults_and_may_be_subclassed(client, code, expected):
    with pytest.raises(ToolError) as caught:
        client.call("app.fail", {"code": code})
    assert parts(caught.value) == expected


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("ValueError('a bug')", "a bug"),
        ("ToolError('No', data=object())", "ToolError what cannot be sent.*type object"),
        ("ToolError('No', data='x' * 2**18)", "256 KiB"),
        ("ToolError('No', kind=404)", "kind must be a string"),
    ],
)
def test_a_bug_is_no_tool_error_even_if_it_is_in_one(client, code, words):
    with pytest.raises(PluginError, match=words) as caught:
        client.call("app.fail", {"code": code})
    assert type(caught.value) is PluginError


def test_the_command_shows_it(client, shared_rig):
    said = shared_rig.cli("call", "app.find", code=1).stderr
    assert said == 'PLUGIN_ERROR: No such user\n(kind: not_found, data: {"id":7})\n'
    details = shared_rig.json("call", "app.find", code=1)["error"]["details"]
    assert (details["kind"], details["data"]) == NOT_FOUND[1:]


def test_a_job_keeps_it_over_a_restart(rig):
    job = rig.serve(app=APP).start("app.find", durable=True)
    until(lambda: job.info().state == "failed")
    rig.kill()
    with pytest.raises(ToolError) as caught:
        rig.start().job(job.id).result()
    assert parts(caught.value) == NOT_FOUND


def test_neither_probation_nor_a_canary_counts_it(rig):
    client = rig.serve(app=version(1))
    client.call("app.version")
    rig.plugin("app", f"{APP}@plugin.tool\ndef version(): find()")
    deploy = rig.begin("deploy", rig.bundle, "--canary", "1", "--probation", "600")
    rig.logged("candidate_ready")
    for _ in range(10):
        with pytest.raises(ToolError):
            client.call("app.version")
    candidate = client.status().candidate
    assert (candidate.calls, candidate.failures) == (10, 0)
    client.promote()
    assert deploy.wait() == 0
