"""What a tool is given, and what becomes of what it returns or raises."""

import asyncio
import datetime
import traceback

import pytest
from rig import until

import genswap
from genswap import AsyncClient, InvalidArgumentsError, PluginError

TOOLS = '''
import dataclasses, datetime, enum, subprocess, threading, typing
import pydantic

class Color(enum.Enum):
    RED = "red"

@dataclasses.dataclass
class Point:
    x: int
    color: Color = Color.RED

class Shape(typing.TypedDict):
    points: list[Point]

class Address(pydantic.BaseModel):
    city: str

class User(pydantic.BaseModel):
    name: str
    address: Address

@plugin.tool
def greet(name: str, ctx: Context, times: int = 1) -> str:
    """Say hello."""
    return f"{ctx.config['greeting']}, {name}" * times

@plugin.tool
def echo(value): return value

@plugin.tool
def loose(
    who: Address | Point | str = "",
    n: typing.Annotated[int, pydantic.Field(gt=0)] = 1,
    tags: list[int] = None,
    **more: int,
):
    return type(who).__name__

@plugin.tool
def leaves_thread(ctx: Context):
    def late():
        gate("returned")
        try: ctx.call("app.echo", {"value": 1})
        except RuntimeError: note("refused")
    threading.Thread(target=late).start()

@plugin.tool
def first(shape: Shape) -> Point:
    assert type(shape["points"][0]) is Point
    return shape["points"][0]

@plugin.tool
def move(user: User, city: str) -> User:
    return User(name=user.name, address=Address(city=city))

@plugin.tool
async def context(ctx: AsyncContext):
    await ctx.sleep(0)
    return [ctx.plugin, ctx.generation, ctx.settings, ctx.data_dir.is_dir(), ctx.attempt,
            0 < ctx.remaining <= 300, ctx.cancelled, ctx.reason, os.environ["TZ"], os.getcwd()]

class Unprintable(Exception):
    def __str__(self): raise ValueError

@plugin.tool
def misbehave(how: str):
    cycle = []
    cycle.append(cycle)
    if how.startswith("raise"):
        raise eval(how[6:])
    return eval(how)

@plugin.tool
def stdio():
    os.write(1, b"\\x1b[2Jto descriptor 1\\n")
    subprocess.run(["cat"], check=True)
    try:
        input()
    except EOFError:
        return "empty"

@plugin.tool
def forks(then: str):
    if (pid := os.fork()) == 0:
        return eval(then)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

@plugin.tool
def logs(ctx: Context): ctx.log.warning("saved %d", 3, event="mine", exc_info=KeyError("given"))

@plugin.tool
def nest(name: str, args: dict, ctx: Context): return ctx.call(name, args)

@plugin.tool
async def fan(ctx: AsyncContext):
    return await asyncio.gather(*(ctx.call("app.echo", {"value": n}) for n in range(40)))

@plugin.tool
async def first_of_many_errors(ctx: AsyncContext):
    calls = [ctx.call("app.nope") for _ in range(100)]
    raise (await asyncio.gather(*calls, return_exceptions=True))[0]

@plugin.tool
def countdown(n: int, ctx: Context): return n and ctx.call("app.countdown", {"n": n - 1}) + 1

@plugin.tool(timeout=0.2)
def overdue(ctx: Context): ctx.sleep(600)
'''
SINGLE = """
import threading
threads = []
@plugin.setup
def up(): threads.append(threading.current_thread().name)
@plugin.tool
def plain(): return [*threads, threading.current_thread().name, asyncio.run(asyncio.sleep(0, 1))]
@plugin.tool
async def coroutine(): return threading.current_thread().name
@plugin.tool
def nest(name: str, args: dict, ctx: Context): return ctx.call(name, args)
"""


@pytest.fixture(scope="module")
def client(shared_rig):
    shared_rig.config(
        """
        [settings]
        mode = "calm"
        [plugins.app]
        config = { greeting = "Hi" }
        env = { TZ = "UTC" }
        threads = 2
        [plugins.single]
        threads = 1
        """
    )
    return shared_rig.serve(app=TOOLS, single=SINGLE)


def test_a_call_and_its_context(client, shared_rig):
    assert client.call("app.greet", {"name": "Ada"}) == "Hi, Ada"
    generation, cwd = client.status().generation, str(shared_rig.folder.resolve())
    expected = ["app", generation, {"mode": "calm"}, True, 1, True, False, None, "UTC", cwd]
    assert client.call("app.context") == expected


@pytest.mark.parametrize(
    "value",
    [
        None,
        -(2**63),
        2**64 - 1,
        1.5,
        "é\0",
        b"\xff",
        [True, {1: {"a": []}}],
        datetime.datetime(2030, 1, 2, 3, 4, 5, 6, datetime.UTC),
        pytest.param(b"x" * 5_000_000, id="large"),
    ],
)
def test_values_come_back_unchanged(client, value):
    assert client.call("app.echo", {"value": value}) == value


def test_typed_arguments_and_results(client):
    assert client.call("app.first", {"shape": {"points": [{"x": 1}]}}) == {"x": 1, "color": "red"}
    user = {"name": "Ada", "address": {"city": "London"}}
    assert client.call("app.move", {"user": user, "city": "Turin"})["address"] == {"city": "Turin"}


def test_schemas_come_from_the_annotations(client):
    tools = {tool.name: tool for tool in client.tools()}
    greet = tools["app.greet"]
    assert (greet.description, greet.output_schema) == ("Say hello.", {"type": "string"})
    assert greet.input_schema["required"] == ["name"]
    assert greet.input_schema["properties"] == {
        "name": {"type": "string"},
        "times": {"type": "integer", "default": 1},
    }
    assert "Address" in tools["app.move"].input_schema["$defs"]
    assert set(tools["app.first"].output_schema["properties"]) == {"x", "color"}


@pytest.mark.parametrize(
    ("tool", "args", "said"),
    [
        ("greet", {}, "'name' is missing"),
        ("greet", {"name": 5}, "'name' is wrong"),
        ("greet", {"name": "A", "times": True}, "'times' is wrong"),
        ("greet", {"nmae": "A"}, "Did you mean 'name'"),
        ("greet", {"name": "A", "ctx": 1}, "no parameter 'ctx'"),
        ("greet", ["Ada"], "must be a map"),
        ("first", {"shape": {"points": [{"x": "1"}]}}, r"shape.points\[0\].x"),
        ("move", {"user": {"name": "A"}, "city": "B"}, "address"),
        ("loose", {"who": 5}, "'who' is wrong"),
        ("loose", {"n": 0}, "greater than 0"),
        ("loose", {"other": "x"}, "'other' is wrong"),
        ("echo", {"value": object()}, "type object"),
        ("echo", {"value": 1j}, "type complex"),
        ("echo", {"value": {(1, 2): 3}}, "key"),
    ],
)
def test_bad_arguments_name_the_parameter(client, tool, args, said):
    with pytest.raises(InvalidArgumentsError, match=said):
        client.call(f"app.{tool}", args)


def test_a_handlers_own_fork_ends_when_it_leaves_the_handler(client):
    codes = [client.call("app.forks", {"then": each}) for each in ("sys.exit(3)", "1 / 0", "1")]
    assert codes == [3, 1, 0]


def test_a_deadline_that_has_passed_is_a_time_out(client):
    with pytest.raises(genswap.CallTimeoutError, match="caller's time-out"):
        client.call("app.overdue", timeout=-1)


def test_limits_on_size_and_depth(client):
    deep = 0
    for _ in range(99):
        deep = [deep]
    assert client.call("app.echo", {"value": deep}) == deep
    for value in ([deep], b"x" * (64 * 2**20)):
        with pytest.raises(genswap.TooLargeError):
            client.call("app.echo", {"value": value})


@pytest.mark.parametrize("name", ["app.gret", "ap.greet", "greet"])
def test_an_unknown_tool_names_the_near_ones(client, name):
    with pytest.raises(genswap.NotFoundError, match=r"app\.greet'"):
        client.call(name)


@pytest.mark.parametrize(
    "how",
    [
        "cycle",
        "object()",
        "2**64",
        "chr(0xD800)",
        "{1j}",
        "b'x' * 2**26",
        "raise Unprintable()",
        "raise ValueError(chr(0xD800))",
        "raise SystemExit(3)",
        "raise KeyboardInterrupt",
        "raise __import__('genswap').CallCancelledError('from a client of its own')",
    ],
)
def test_whatever_a_handler_does_gives_one_error_and_the_worker_lives(client, shared_rig, how):
    pid = shared_rig.pid("app")
    with pytest.raises(PluginError) as caught:
        client.call("app.misbehave", {"how": how})
    assert caught.value.details["plugin"] == "app"
    assert shared_rig.pid("app") == pid


def test_a_traceback_shows_the_users_own_file(client, shared_rig):
    with pytest.raises(PluginError) as caught:
        client.call("app.misbehave", {"how": "raise KeyError('k')"})
    details = caught.value.details
    assert details["type"] == "KeyError"
    assert f'"{shared_rig.bundle.resolve()}/app.py"' in details["traceback"]
    assert "runner.py" not in details["traceback"]
    assert f"{shared_rig.bundle.resolve()}/app.py" in "".join(
        traceback.format_exception(caught.value)
    )


def test_stdin_is_empty_and_output_goes_to_the_log_as_text(client, shared_rig):
    assert client.call("app.stdio") == "empty"
    client.call("app.logs")
    line = until(lambda: [e for e in shared_rig.log("output") if "descriptor 1" in e["text"]])[0]
    assert line["plugin"] == "app"
    record = shared_rig.logged("plugin_log")
    assert (record["message"], record["fields"]) == (
        "saved 3",
        {"event": "mine", "traceback": "KeyError: 'given'\n"},
    )
    shown = shared_rig.cli("logs").stdout
    assert "descriptor 1" in shown and "\x1b" not in shown


def test_nested_calls_keep_their_codes_and_take_no_thread(client):
    assert client.call("app.fan") == list(range(40))
    assert client.call("app.countdown", {"n": 20}) == 20
    with pytest.raises(InvalidArgumentsError):
        client.call("app.nest", {"name": "app.greet", "args": {}})
    with pytest.raises(genswap.NotFoundError):
        client.call("app.first_of_many_errors")
    with pytest.raises(genswap.TooLargeError, match="nested"):
        client.call("app.countdown", {"n": 1000})


def test_with_one_thread_all_runs_on_the_main_one(client):
    assert client.call("single.coroutine") == "MainThread"
    assert client.call("single.plain") == ["MainThread", "MainThread", 1]


def test_a_call_that_would_wait_for_its_caller_is_refused(client):
    back = {"name": "single.plain", "args": {}}
    for args in (back, {"name": "app.nest", "args": back}):
        with pytest.raises(genswap.DeadlockError):
            client.call("single.nest", args)


def test_the_tools_time_out_and_the_callers(client):
    for timeout in (None, 0.01):
        with pytest.raises(genswap.CallTimeoutError) as caught:
            client.call("app.overdue", timeout=timeout)
        assert caught.value.details["attempts"] == 1


def test_the_async_client_has_the_same_methods(client, shared_rig):
    async def use():
        async with AsyncClient(shared_rig.state) as other:
            calls = [other.call("app.echo", {"value": number}) for number in range(500)]
            assert await asyncio.gather(*calls) == list(range(500))
            assert not (await other.deploy(shared_rig.bundle)).changed
            with pytest.raises(genswap.NotFoundError):
                await other.call("app.nothing")
            return await other.tools()

    assert asyncio.run(use()) == client.tools()
    assert {n for n in dir(AsyncClient) if n[0] != "_"} == {n for n in dir(client) if n[0] != "_"}


def test_a_union_takes_the_first_member_that_fits(client):
    given = [{"city": "Turin"}, {"x": 1}, "text"]
    kinds = [client.call("app.loose", {"who": who, "tags": None, "other": 1}) for who in given]
    assert kinds == ["Address", "Point", "str"]


def test_a_context_that_outlives_its_handler_refuses_instead_of_hanging(client, shared_rig):
    client.call("app.leaves_thread")
    shared_rig.open("returned")
    shared_rig.noted("refused")
