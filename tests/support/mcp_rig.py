"""Two MCP clients for `genswap mcp`: the official SDK's, and one that speaks bare lines."""

import asyncio
import contextlib
import itertools
import json
import os
import queue
import threading

import mcp.client.session
import pytest
from commands import GENSWAP, with_pipes
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from rig import PATIENCE

SESSION_SECONDS = 90
both_eras = pytest.mark.parametrize("mode", ["auto", "legacy"])

# The SDK's client settles for the older protocol when a server takes ten seconds to start, which
# a busy machine can cause. With this, the protocol that a test sees does not depend on speed.
mcp.client.session.DISCOVER_TIMEOUT_SECONDS = SESSION_SECONDS


@contextlib.asynccontextmanager
async def connect(rig, *words, front=(*GENSWAP, "mcp"), **options):
    command, *args = map(str, (*front, *words))
    server = StdioServerParameters(command=command, args=args, cwd=rig.folder, env=dict(os.environ))
    with open(rig.folder / "stderr", "a") as log:
        async with (
            asyncio.timeout(SESSION_SECONDS),
            Client(stdio_client(server, log), **options) as client,
        ):
            yield client


@contextlib.asynccontextmanager
async def visit(served, **options):
    """As `connect`, to a front that serves HTTP and so can be shared by several tests."""
    async with asyncio.timeout(SESSION_SECONDS), Client(served.url, **options) as client:
        yield client


async def texts(client, tool, arguments=None, **options):
    result = await client.call_tool(tool, arguments, **options)
    return [block.text for block in result.content]


async def eventually(probe, accept):
    async with asyncio.timeout(PATIENCE):
        while not accept(value := await probe()):
            await asyncio.sleep(0.01)
    return value


class Lines:
    def __init__(self, rig, *words, capabilities=None, program=GENSWAP, shakes_hands=True):
        with open(rig.folder / "stderr", "a") as log:
            self.process = with_pipes([*program, "mcp", *words], rig.folder, log)
        self.others = []
        self._ids = itertools.count(1)
        self._inbox = queue.SimpleQueue()
        threading.Thread(target=lambda: [*map(self._inbox.put, self.process.stdout)]).start()
        if shakes_hands:
            self.shake_hands(capabilities)

    def shake_hands(self, capabilities=None):
        hello = {"protocolVersion": "2025-06-18", "capabilities": capabilities or {}}
        response = self.ask("initialize", clientInfo={"name": "t", "version": "1"}, **hello)
        self.hello = response["result"]
        self.send(method="notifications/initialized")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.stdin.close()
        assert self.process.wait(PATIENCE) == 0

    def write(self, line):
        self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()

    def send(self, **message):
        self.write(json.dumps({"jsonrpc": "2.0", **message}).encode())

    def expect(self, accept):
        """Every line on stdout must be strict JSON."""
        while not (found := next(filter(accept, self.others), None)):
            line = self._inbox.get(timeout=PATIENCE)
            self.others.append(json.loads(line, parse_constant=lambda name: 1 / 0))
        self.others.remove(found)
        return found

    def ask(self, method, **params):
        id = f"request-{next(self._ids)}"
        self.send(id=id, method=method, params=params)
        return self.expect(lambda message: message.get("id") == id)

    def call(self, tool, **arguments):
        return self.ask("tools/call", name=tool, arguments=arguments)["result"]
