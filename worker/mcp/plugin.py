"""A `command` plugin: an MCP server whose tools are the plugin's tools.

The server is this worker's child, and they end together. So a swap, a crash and a stop mean for
it what they mean for any plugin, and its stdin is closed only after its calls have drained.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable
from typing import Any

import msgspec

from ...protocol import messages
from ...protocol.bundle.config import WRAPPED
from ...protocol.messages import Handler
from ...protocol.text import sendable
from ..context import AsyncContext, Context
from ..libraries.preloading import Libraries
from ..plugin import Plugin
from ..signatures.wrappers import Function
from ..threads.real import start_thread
from . import jsonrpc, process
from .child import CLIENT_FILE, PROBE_PATIENCE, ClientState, read_list
from .jsonrpc import Json, RpcError
from .relay import Relay
from .running import LOG, Origin

_IGNORES_PROBE = "ignores-probe"  # In the data folder, if `server/discover` was ignored.


class ToolError(Exception):
    """The server answered a call with `isError`."""


class CommandPlugin:
    def __init__(
        self,
        load: messages.Load,
        libraries: Libraries,
        send: Callable[[messages.FromWorker], None],
        start_over: process.StartOver,
    ) -> None:
        self._load = load
        self._libraries = libraries
        self._send = send
        self._is_stopping = False
        self._start_over = start_over
        self.plugin = plugin = Plugin()
        plugin.setup(self._start)
        plugin.setup(self._connect)
        plugin.cleanup(self._close)

    def _start(self, ctx: Context) -> None:
        command = [word.replace("{bundle}", self._load.folder) for word in self._load.command or ()]
        try:
            self._process = process.start(command, self._load, self._libraries, self._start_over)
        except OSError as error:
            raise OSError(f"the command {command[0]!r} cannot be run: {error.strerror}") from None

    async def _connect(self, ctx: AsyncContext) -> None:
        loop, self._exited = asyncio.get_running_loop(), asyncio.Event()
        start_thread(
            lambda: loop.call_soon_threadsafe(self._on_exit, self._process.wait()), "reaper"
        )
        self._is_wrapped = bool(ctx.config.get(WRAPPED))
        self._relay = relay = Relay(self._client(ctx), self._pass_on, ctx.log.warning)
        self._child = child = relay.child
        await relay.peer.open(self._process.stdout, self._process.stdin)
        self._watcher = asyncio.ensure_future(self._end_if_mute())
        await self._shake_hands(ctx)
        has_tools = "tools" in (child.hello.get("capabilities") or {})
        tools = await read_list(relay.request, "tools/list") if has_tools else []
        self.lesson = self._process.lesson()
        if self.lesson.refusal:
            self._start_over(self.lesson.refusal)
        for tool in tools:
            self._offer(
                sendable(str(tool["name"])),
                self._caller(tool["name"]),
                timeout=300,
                description=sendable(str(tool.get("description") or "")),
                input_schema=_schema(tool.get("inputSchema")) or {"type": "object"},
                output_schema=_schema(tool.get("outputSchema")),
                title=sendable(str(tool.get("title") or "")) or None,
                annotations=_schema(tool.get("annotations")) or {},
            )
        if self._is_wrapped:
            self._offer(f"{messages.HIDDEN}request", self._forward, timeout=None)
            self._offer(f"{messages.HIDDEN}replay", self._replay, timeout=30)

    async def _shake_hands(self, ctx: AsyncContext) -> None:
        """Only the first start waits for a server that ignores `server/discover`."""
        if self._client(ctx).version != jsonrpc.STATELESS_VERSION:
            await self._child.shake_hands()
            return
        mark = ctx.data_dir / _IGNORES_PROBE
        patience = 0 if mark.exists() else min(PROBE_PATIENCE, ctx.remaining / 3)
        has_ignored = await self._child.shake_hands(patience)
        with contextlib.suppress(OSError):
            (mark.touch if has_ignored else mark.unlink)()

    async def _close(self, ctx: AsyncContext) -> None:
        """As the protocol has it: close stdin, then SIGTERM. The supervisor has the SIGKILL."""
        self._is_stopping = True
        self._relay.peer.close_writer()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._exited.wait(), ctx.remaining / 2)
        if not self._exited.is_set():
            os.kill(self._process.pid, signal.SIGTERM)
            await self._exited.wait()

    def _on_exit(self, code: int) -> None:
        self._exited.set()
        if not self._is_stopping:
            # A moment later, so that its last answers are passed on.
            asyncio.get_running_loop().call_later(0.01, _exit_as, code)

    async def _end_if_mute(self) -> None:
        await self._relay.peer.ended.wait()
        await asyncio.sleep(0.5)
        if not self._is_stopping:
            print("The server closed its stdout.")
            _exit_as(1)

    def _offer(self, name: str, function: Function, **traits: Any) -> None:
        self.plugin._handlers[name] = (Handler(name, name, False, True, **traits), function)

    def _caller(self, name: str) -> Function:
        async def call(ctx: AsyncContext, arguments: Any) -> object:
            async def ask(method: str, params: Json) -> Json:
                # An ask is a yes or a no, so a form that needs more cannot be filled in.
                if method != "elicitation/create":
                    raise RpcError(jsonrpc.METHOD_NOT_FOUND, f"{method} is not supported.")
                if (params.get("requestedSchema") or {}).get("required") or "url" in params:
                    return {"action": "decline"}
                await ctx.ask(params.get("message"))
                return {"action": "accept", "content": {}}

            def notify(method: str, params: Json) -> None:
                if method != LOG:
                    ctx._progress({key: params[key] for key in params if key != "progressToken"})

            params = {
                "name": name,
                "arguments": jsonrpc.loads(msgspec.json.encode(arguments or {})),
                "_meta": {"progressToken": 0},
            }
            origin = Origin("", ask, notify)
            return _value_of(await self._relay.request("tools/call", params, origin))

        call.__name__ = name  # For errors.
        return call

    async def _forward(self, ctx: AsyncContext, message: bytes) -> bytes:
        """For the MCP front: any request, with questions and answers passed on as they are."""

        async def ask(method: str, params: Json) -> Json:
            question = jsonrpc.dumps([method, params])
            answer = jsonrpc.loads(await ctx._activity.request_async("ask", "", question))
            if "error" in answer:
                raise RpcError.of(answer["error"])
            return dict(answer["result"])

        def notify(method: str, params: Json) -> None:
            ctx._progress(jsonrpc.dumps([method, params]))

        method, params, caller, maker = jsonrpc.loads(message)
        origin, tasks = None if caller is None else Origin(caller, ask, notify), self._relay.tasks
        try:
            if maker is not None:
                tasks.check(params, maker)
            response = {"result": await self._relay.request(method, params, origin)}
        except RpcError as error:
            response = {"error": error.body}
        return jsonrpc.dumps({**response, "process": tasks.process})

    async def _replay(self, ctx: AsyncContext, nothing: object) -> bytes:
        """For the MCP front: catch up with its client. Returns the response, and the hello."""
        response = await self._child.replay(self._client(ctx))
        return jsonrpc.dumps([response, self._child.hello])

    def _client(self, ctx: AsyncContext) -> ClientState:
        if not self._is_wrapped:
            return ClientState(capabilities={"elicitation": {}})
        return msgspec.convert(
            jsonrpc.loads((ctx.data_dir / CLIENT_FILE).read_bytes()), ClientState
        )

    def _pass_on(self, method: str, params: Json) -> None:
        if self._is_wrapped:
            self._send(messages.McpNotification(jsonrpc.dumps([method, params])))


def _value_of(result: Json) -> object:
    content = result.get("content") or []
    texts = [block.get("text", "") for block in content if block.get("type") == "text"]
    if result.get("isError"):
        raise ToolError("\n".join(texts))
    if result.get("structuredContent") is not None:
        return result["structuredContent"]
    return "\n".join(texts) if len(texts) == len(content) else content


def _schema(given: object) -> Json | None:
    try:
        msgspec.msgpack.encode(given)
    except (OverflowError, ValueError):
        return None
    return given if isinstance(given, dict) else None


def _exit_as(code: int) -> None:
    if code < 0:
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code if code >= 0 else 128 - code)
