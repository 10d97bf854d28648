"""What a caller gives as `meta` reaches its handler, and all that runs for it."""

import asyncio

import pytest

from genswap import AsyncClient, BadRequestError, TooLargeError
from genswap.protocol import wire
from genswap.supervisor.services.shelf import MOST_BYTES

ADA = {"user": "ada", "team": "größe"}
APP = """
@plugin.tool
def who(ctx: Context, padding=None): return ctx.meta
@plugin.tool
async def nested(ctx: AsyncContext):
    ctx.meta["user"] = "eve"
    return await ctx.call("app.who")
@plugin.tool
def items(ctx: Context): yield from ctx.stream("app.who")
@plugin.tool
def spawns(ctx: Context): return ctx.spawn("app.who")
@plugin.tool
def gated(before=None): return before
@plugin.hook("before_call", tools="app.gated")
def before(call, ctx: Context): return {"before": ctx.meta}
@plugin.hook("after_call", tools="app.gated")
def after(call, ctx: Context): return ctx.meta if ctx.meta == call["result"] else "they differ"
@plugin.hook("saved")
def saved(value, ctx: Context): return ctx.meta
@plugin.tool
def waits(ctx: Context):
    note("waits")
    gate("go", ctx.sleep)
    return ctx.meta
"""


@pytest.fixture(scope="module")
def client(shared_rig):
    return shared_rig.serve(app=APP)


def held(client, meta):
    with client.hold() as turn:
        return turn.call("app.who", meta=meta)


ROUTES = {
    "call": lambda client, meta: client.call("app.who", meta=meta),
    "nested": lambda client, meta: client.call("app.nested", meta=meta),
    "stream": lambda client, meta: next(client.stream("app.items", meta=meta)),
    "start": lambda client, meta: client.start("app.who", meta=meta).result(),
    "job": lambda client, meta: client.start("app.nested", meta=meta, durable=True).result(),
    "child job": lambda client, meta: client.job(client.call("app.spawns", meta=meta)).result(),
    "gates": lambda client, meta: client.call("app.gated", meta=meta),
    "transform": lambda client, meta: client.transform("saved", meta=meta),
    "emit": lambda client, meta: client.emit("saved", meta=meta)["app"].value,
    "session": lambda client, meta: client.open_session().call("app.who", meta=meta),
    "turn": held,
}


@pytest.mark.parametrize("route", ROUTES)
def test_it_arrives_and_does_not_reach_the_next_call(client, route):
    assert ROUTES[route](client, ADA) == ADA
    assert ROUTES[route](client, None) == {}


def test_calls_at_once_each_have_their_own(client, shared_rig):
    metas = [{"user": str(number)} for number in range(100)]

    async def main():
        async with AsyncClient(shared_rig.state) as client:
            return await asyncio.gather(*(client.call("app.nested", meta=it) for it in metas))

    assert asyncio.run(main()) == metas


def test_the_command_gives_it(client, shared_rig):
    given = ("--meta", "user=ada", "--meta", "query=a=b")
    assert shared_rig.json("call", "app.who", *given) == {"user": "ada", "query": "a=b"}
    assert "NAME=VALUE" in shared_rig.cli("call", "app.who", "--meta", "ada", code=2).stderr


def test_the_limit_is_4_kib_for_any_client(client):
    full = {"k": "x" * 4095}
    assert client.start("app.who", meta=full, durable=True, key="k" * 1024).result() == full
    with pytest.raises(TooLargeError, match="4 KiB"):
        client.call("app.who", meta={"k": "é" * 2048})
    with pytest.raises(TooLargeError, match="1,001 entries"):
        client.call("app.who", meta=dict.fromkeys(map(str, range(1001)), ""))
    unchecked = wire.Request(wire.VERSION, 0, "call", "app.who", meta={"k": "x" * 4096})
    with pytest.raises(TooLargeError, match="4 KiB"):
        client._driver.run(client._perform(unchecked, b"\x80", None, None))


@pytest.mark.parametrize("meta", [{"id": 7}, {7: "id"}, "ada", {"user": "\ud800"}], ids=ascii)
def test_it_holds_only_strings(client, meta):
    with pytest.raises(BadRequestError, match="`meta`"):
        client.call("app.who", meta=meta)


def test_a_job_keeps_it_over_a_restart_also_far_back_in_a_queue(rig):
    rig.config("[plugins.app]\nthreads = 1")
    client = rig.serve(app=APP)
    jobs = [client.start("app.waits", meta={"n": "0"}, durable=True)]
    rig.noted("waits")
    args = {"padding": bytes(MOST_BYTES // 2)}
    jobs += [client.start("app.who", args, meta={"n": n}, durable=True) for n in "1234"]
    rig.kill()
    client = rig.start()
    rig.noted("waits", 2)
    rig.open("go")
    assert [client.job(job.id).result()["n"] for job in jobs] == [*"01234"]
