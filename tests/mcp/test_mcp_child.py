"""Speaking to a wrapped server: eras, log levels, and whose question it is."""

import asyncio
import contextlib
import os
import subprocess
import sys

import mcp_puppet
import pytest
from mcp_http import envelope
from mcp_rig import Lines, connect, eventually
from rig import PATIENCE

from genswap.worker.mcp import running
from genswap.worker.mcp.child import ClientState, read_list
from genswap.worker.mcp.jsonrpc import STATELESS_VERSION, RpcError
from genswap.worker.mcp.relay import Relay
from genswap.worker.mcp.running import Origin

PUPPET = [sys.executable, "-S", mcp_puppet.__file__]
QUESTION = {"id": "q", "method": "elicitation/create", "params": {"message": "Name?"}}


@contextlib.asynccontextmanager
async def started(command=PUPPET, version="2025-11-25", patience=0):
    outside = []
    relay = Relay(ClientState(version), lambda *message: outside.append(message), print)
    relay.outside = outside
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        await relay.peer.open(process.stdout.fileno(), os.dup(process.stdin.fileno()))
        try:
            async with asyncio.timeout(PATIENCE):
                relay.has_ignored = await relay.child.shake_hands(patience)
                yield relay
        finally:
            process.kill()
            relay.peer.close_writer()
            await relay.peer.ended.wait()


class Caller:
    def __init__(self, relay, name):
        self.relay, self.name, self.asked, self.told = relay, name, [], []

    def start(self, tool="do", meta=None, **arguments):
        async def ask(method, params):
            self.asked.append(method)
            return {"action": "accept", "by": self.name}

        origin = Origin(self.name, ask, lambda method, params: self.told.append(params["data"]))
        params = {"name": tool, "arguments": arguments, "_meta": meta}
        return asyncio.ensure_future(self.relay.request("tools/call", params, origin))

    async def logs(self, **options):
        self.told = []
        await self.start("logs", **options)
        return self.told


async def do(relay, **arguments):
    return await relay.request("tools/call", {"name": "do", "arguments": arguments})


async def answer_to_question(relay):
    async def answers():
        return [each for each in (await do(relay))["seen"] if each.get("id") == "q"]

    return (await eventually(answers, bool))[0]


def stateless(level=None):
    return envelope(logLevel=level) if level else envelope()


def test_a_stateless_client_reaches_a_server_that_ignores_the_probe(rig):
    async def use():
        async with connect(rig, "--no-admin-tools", "--", *PUPPET) as client:
            assert (client.protocol_version, client.instructions) == (STATELESS_VERSION, "Pull.")
            assert (await client.list_tools()).tools[0].name == "do"

    asyncio.run(use())
    assert any(rig.folder.glob(".genswap/*/data/server/ignores-probe"))


def test_a_server_of_both_eras_that_is_slower_than_the_probe_stays_in_the_probes_era():
    source = "from mcp.server import MCPServer\nMCPServer('slow').run()"

    async def use():
        async with started([sys.executable, "-c", source], STATELESS_VERSION) as relay:
            assert not relay.has_ignored and relay.child.hello["supportedVersions"]
            assert await read_list(relay.request, "tools/list") == []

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
        async with started() as relay:
            new, old = Caller(relay, "new"), Caller(relay, "old")
            got = [await new.logs(meta=stateless(each)) for each in (None, "error", "debug", None)]
            assert got == [[], ["error"], ["debug", "info", "error"], []]
            await new.logs(meta=stateless("error"))
            assert await old.logs() == ["info", "error"]
            assert relay.outside == []

    asyncio.run(use())


def test_log_messages_reach_a_client_once_and_before_the_result(rig):
    def logs(**params):
        front.ask("tools/call", name="logs", **params)
        heard, front.others = front.others, []
        return [each["params"]["data"] for each in heard]

    with Lines(rig, "--", *PUPPET) as front:
        assert logs() == logs() == ["info", "error"]
        got = [logs(_meta=stateless(each)) for each in (None, "error", "debug", None)]
        assert got == [[], ["error"], ["debug", "info", "error"], []]


def test_a_subscription_that_the_server_ignores_is_refused_and_holds_nothing_up(monkeypatch):
    monkeypatch.setattr("genswap.worker.mcp.child.PROBE_PATIENCE", 0.01)

    async def use():
        async with started() as relay:
            response = await relay.child.replay(ClientState(subscriptions=["note://one"]))
            assert "does not offer" in response["error"]["message"]

    asyncio.run(use())


def test_a_log_message_goes_once_to_each_client_with_a_call_or_else_outside_any():
    async def use():
        async with started() as relay:
            ada, bob = Caller(relay, "ada"), Caller(relay, "bob")
            calls = [ada.start(held_as="a"), bob.start(held_as="b")]
            assert await ada.logs() == bob.told == ["info", "error"]
            await asyncio.gather(do(relay, end=["a", "b"]), *calls)
            assert relay.outside == []
            await relay.request("tools/call", {"name": "logs"})
            assert [params["data"] for _, params in relay.outside] == ["info", "error"]

    asyncio.run(use())


@contextlib.asynccontextmanager
async def asked_by_the_older_of_two_calls():
    async with started() as relay:
        ada, bob = Caller(relay, "ada"), Caller(relay, "bob")
        asker = ada.start(held_as="asker")
        bystander = bob.start(held_as="bystander", send_first=[QUESTION])
        await asyncio.sleep(0)
        await do(relay)
        yield relay, ada, bob, asker
        assert bob.asked == []
        asker.cancel()
        bystander.cancel()


def test_a_question_waits_until_only_one_client_can_be_meant():
    async def use():
        async with asked_by_the_older_of_two_calls() as (relay, ada, bob, _):
            later = bob.start(held_as="later")  # It cannot be the asker, so it holds nothing up.
            assert ada.asked == []
            await do(relay, end=["bystander"])
            assert (await answer_to_question(relay))["result"]["by"] == "ada"
            later.cancel()

    asyncio.run(use())


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_question_is_refused_if_its_client_cannot_be_told_apart(monkeypatch, is_cancelled):
    monkeypatch.setattr(running, "_PATIENCE", 600 if is_cancelled else 0.01)

    async def use():
        async with asked_by_the_older_of_two_calls() as (relay, ada, _, asker):
            if is_cancelled:
                asker.cancel()
            assert "several clients" in (await answer_to_question(relay))["error"]["message"]
            assert ada.asked == []

    asyncio.run(use())
