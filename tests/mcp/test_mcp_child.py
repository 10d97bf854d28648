"""Speaking to a wrapped server: eras, log levels, and whose question it is."""

import asyncio
import contextlib
import os
import subprocess
import sys

import mcp_puppet
import pytest
from mcp_rig import connect, eventually
from rig import PATIENCE

from genswap.worker.mcp import running
from genswap.worker.mcp.child import Child, ClientState, read_list
from genswap.worker.mcp.jsonrpc import META, STATELESS_VERSION, RpcError
from genswap.worker.mcp.running import Origin

PUPPET = [sys.executable, "-S", mcp_puppet.__file__]
QUESTION = {"id": "q", "method": "elicitation/create", "params": {"message": "Name?"}}


@contextlib.asynccontextmanager
async def started(command=PUPPET, version="2025-11-25", patience=0):
    outside = []
    child = Child(ClientState(version), lambda *message: outside.append(message), print)
    child.outside = outside
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        await child.peer.open(process.stdout.fileno(), os.dup(process.stdin.fileno()))
        try:
            async with asyncio.timeout(PATIENCE):
                child.has_ignored = await child.shake_hands(patience)
                yield child
        finally:
            process.kill()
            child.peer.close_writer()
            await child.peer.ended.wait()


class Caller:
    def __init__(self, child, name):
        self.child, self.name, self.asked, self.told = child, name, [], []

    def start(self, tool="do", meta=None, **arguments):
        async def ask(method, params):
            self.asked.append(method)
            return {"action": "accept", "by": self.name}

        origin = Origin(self.name, ask, lambda method, params: self.told.append(params["data"]))
        params = {"name": tool, "arguments": arguments, "_meta": meta}
        return asyncio.ensure_future(self.child.request("tools/call", params, origin))

    async def logs(self, **options):
        self.told = []
        await self.start("logs", **options)
        return self.told


async def do(child, **arguments):
    return await child.request("tools/call", {"name": "do", "arguments": arguments})


async def answer_to_question(child):
    async def answers():
        return [each for each in (await do(child))["seen"] if each.get("id") == "q"]

    return (await eventually(answers, bool))[0]


def stateless(level=None):
    return {META + "protocolVersion": STATELESS_VERSION} | (
        {META + "logLevel": level} if level else {}
    )


def test_a_stateless_client_reaches_a_server_that_ignores_the_probe(rig):
    async def use():
        async with connect(rig, "--no-admin-tools", "--", *PUPPET) as client:
            assert (client.protocol_version, client.instructions) == (STATELESS_VERSION, "Pull.")
            assert (await client.list_tools()).tools[0].name == "do"

    asyncio.run(use())
    assert list(rig.folder.glob(".genswap/*/data/server/ignores-probe"))


def test_a_server_of_both_eras_that_is_slower_than_the_probe_stays_in_the_probes_era():
    source = "from mcp.server import MCPServer\nMCPServer('slow').run()"

    async def use():
        async with started([sys.executable, "-c", source], STATELESS_VERSION) as child:
            assert not child.has_ignored and child.hello["supportedVersions"]
            assert await read_list(child.request, "tools/list") == []

    asyncio.run(use())


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ({"tools": [2]}, [1, 2]),
        ({"tools": [2], "nextCursor": ""}, [1, 2]),
        ({"tools": [1], "nextCursor": ""}, [1]),
        (None, [1]),
    ],
)
def test_an_empty_cursor_is_followed_and_each_item_is_read_once(second, expected):
    async def request(method, params):
        if params and second is None:
            raise RpcError(-32602, "There is no such cursor.")
        return second if params == {"cursor": ""} else {"tools": [1], "nextCursor": ""}

    assert asyncio.run(read_list(request, "tools/list")) == expected


def test_a_stateless_request_gets_the_log_messages_that_it_asks_for_and_no_others():
    async def use():
        async with started() as child:
            new, old = Caller(child, "new"), Caller(child, "old")
            got = [await new.logs(meta=stateless(each)) for each in (None, "error", "debug", None)]
            assert got == [[], ["error"], ["debug", "info", "error"], []]
            await new.logs(meta=stateless("error"))
            assert await old.logs() == ["info", "error"]
            assert child.outside == []

    asyncio.run(use())


def test_a_log_message_goes_once_to_each_client_with_a_call_or_else_outside_any():
    async def use():
        async with started() as child:
            ada, bob = Caller(child, "ada"), Caller(child, "bob")
            calls = [ada.start(held_as="a"), bob.start(held_as="b")]
            assert await ada.logs() == bob.told == ["info", "error"]
            await asyncio.gather(do(child, end=["a", "b"]), *calls)
            assert child.outside == []
            await child.request("tools/call", {"name": "logs"})
            assert [params["data"] for _, params in child.outside] == ["info", "error"]

    asyncio.run(use())


@contextlib.asynccontextmanager
async def asked_by_the_older_of_two_calls():
    async with started() as child:
        ada, bob = Caller(child, "ada"), Caller(child, "bob")
        asker = ada.start(held_as="asker")
        bystander = bob.start(held_as="bystander", send_first=[QUESTION])
        await asyncio.sleep(0)
        await do(child)
        yield child, ada, bob, asker
        assert bob.asked == []
        asker.cancel()
        bystander.cancel()


def test_a_question_waits_until_only_one_client_can_be_meant():
    async def use():
        async with asked_by_the_older_of_two_calls() as (child, ada, bob, _):
            later = bob.start(held_as="later")  # It cannot be the asker, so it holds nothing up.
            assert ada.asked == []
            await do(child, end=["bystander"])
            assert (await answer_to_question(child))["result"]["by"] == "ada"
            later.cancel()

    asyncio.run(use())


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_question_is_refused_if_its_client_cannot_be_told_apart(monkeypatch, is_cancelled):
    monkeypatch.setattr(running, "_PATIENCE", 600 if is_cancelled else 0.01)

    async def use():
        async with asked_by_the_older_of_two_calls() as (child, ada, _, asker):
            if is_cancelled:
                asker.cancel()
            assert "several clients" in (await answer_to_question(child))["error"]["message"]
            assert ada.asked == []

    asyncio.run(use())
