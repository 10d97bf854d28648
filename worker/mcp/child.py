"""Speaks to an MCP server in either era of the protocol, and hides which.

Callers see the handshake era's shape: a request, perhaps some questions back, and a result.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from . import jsonrpc
from .jsonrpc import META, Json, Peer, RpcError, meta_of
from .running import LEVELS, LOG, Origin, Request, Running
from .tasks import MadeTasks, made_task, related_task

LISTS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}
_VERSION, _LEVEL = META + "protocolVersion", META + "logLevel"
_ENVELOPE = (_VERSION, META + "clientInfo", META + "clientCapabilities", _LEVEL)
_USUAL_LEVEL = "info"  # For a client of the handshake era that has set none, if one must be named.
_PROGRESS = "notifications/progress"
_ONLY_OURS = (
    _PROGRESS,
    "notifications/subscriptions/acknowledged",
)  # These hold our tokens or IDs.
_MOST_PAGES = 1000
_ROOTS_PATIENCE = 2
PROBE_PATIENCE = 3  # Some servers never answer a method that they do not know.
_T = TypeVar("_T")


class ClientState(Struct):
    """What a client has told the server so far. Each generation is told it again."""

    version: str = jsonrpc.HANDSHAKE_VERSIONS[-1]
    info: Json = {}
    capabilities: Json = {}
    roots: list[Any] | None = None  # Until the client has been asked, after its handshake.
    log_level: str | None = None
    subscriptions: list[str] = []


async def read_list(request: Callable[[str, Json], Awaitable[Json]], method: str) -> list[Any]:
    """All pages of one of `LISTS`, or of `tasks/list`."""
    page = await request(method, {})
    pages, cursors = [page], set()
    while (cursor := page.get("nextCursor")) is not None and len(pages) < _MOST_PAGES:
        if str(cursor) in cursors:
            break
        cursors.add(str(cursor))
        # An empty cursor is a cursor. But a server that means "no more" by it must still work, and
        # it then refuses the cursor or gives its first page again.
        try:
            page = await request(method, {"cursor": cursor})
        except RpcError:
            if cursor != "":
                raise
            break
        if page == pages[0]:
            break
        pages.append(page)
    return [item for page in pages for item in page.get(LISTS.get(method, "tasks")) or []]


class Child:
    def __init__(
        self,
        client: ClientState,
        on_notification: Callable[[str, Json], None],
        on_noise: Callable[[str], None],
    ) -> None:
        self.peer = Peer(self)
        self.hello: Json = {}  # The result of `initialize` or `server/discover`.
        self.tasks = MadeTasks()
        self._client = client
        self._on_notification = on_notification
        self._on_noise = on_noise
        self._is_stateless = False
        self._replaying = asyncio.Lock()
        self._has_roots = asyncio.Event()
        self._tokens = itertools.count(1)
        self._running = Running(on_noise)
        self._level: str | None = None  # What a server of the handshake era was told last.
        self._listening: asyncio.Future[Json] | None = None

    async def shake_hands(self, patience: float = PROBE_PATIENCE) -> bool:
        """In the client's own era if the server knows it, since then nothing is translated.

        Returns whether the server has ignored `server/discover`.
        """
        has_ignored = False
        if self._client.version == jsonrpc.STATELESS_VERSION:
            has_ignored = await self._probe(patience)
        else:
            try:
                await self._initialize()
            except RpcError:
                self.hello, self._is_stateless = await self._discover(), True
        await self._tell(self._client, ClientState(roots=self._client.roots))
        return has_ignored

    async def _probe(self, patience: float) -> bool:
        probe = beside(self._discover())
        await asyncio.wait([probe], timeout=patience)
        if not probe.done() or probe.exception():
            # The probe stays open. A server that was only slow to start may take it for the choice
            # of an era, and then refuses `initialize`.
            try:
                await self._initialize()
                return probe.cancel()
            except RpcError:
                await asyncio.wait([probe], timeout=PROBE_PATIENCE)
                if not probe.done() or probe.exception():
                    raise
        self.hello, self._is_stateless = probe.result(), True
        return False

    async def replay(self, now: ClientState) -> Json:
        """Tell the server what has changed. Returns its response; what it refuses is not kept."""
        async with self._replaying:
            before, self._client = self._client, now
            response = await self._tell(now, before)
            if "error" in response:
                kept = {"log_level": before.log_level, "subscriptions": before.subscriptions}
                self._client = replace(now, **kept)
            return response

    async def _tell(self, now: ClientState, before: ClientState) -> Json:
        if now.roots is not None:
            self._has_roots.set()
        if self._is_stateless:
            is_open = self._listening is not None and not self._listening.done()
            if not is_open or now.subscriptions != before.subscriptions:
                self._listen()
            return {"result": {}}
        may_subscribe = bool((self._offered("resources") or {}).get("subscribe"))
        responses = [
            await self._set(f"resources/{verb}", {"uri": uri}, may_subscribe)
            for verb, these, those in (("subscribe", now, before), ("unsubscribe", before, now))
            for uri in these.subscriptions
            if uri not in those.subscriptions
        ]
        if now.log_level not in (None, before.log_level):
            responses.append(await self._set_level(self._lowest_level()))
        if now.roots != before.roots:
            self.peer.notify("notifications/roots/list_changed")
        return next(
            (each for each in responses if "error" in each), [{"result": {}}, *responses][-1]
        )

    async def _set(self, method: str, params: Json, is_offered: bool) -> Json:
        """The response. A refusal does not stop a start: an edit may have dropped the feature."""
        try:
            async with asyncio.timeout(None if is_offered else PROBE_PATIENCE):
                return {"result": await self.peer.request(method, params)}
        except RpcError as error:
            return {"error": error.body}
        except TimeoutError:
            problem = f"The server does not offer {method}."
            return {"error": RpcError(jsonrpc.METHOD_NOT_FOUND, problem).body}

    async def _set_level(self, level: str | None) -> Json:
        self._level, is_offered = level, self._offered("logging") is not None
        return await self._set("logging/setLevel", {"level": level}, is_offered)

    def _lowest_level(self) -> str | None:
        """The handshake era has one level for all requests, so it must suit each of them."""
        wanted = {self._client.log_level, *(each.level for each in self._running.requests.values())}
        return next((level for level in LEVELS if level in wanted), None)

    def _offered(self, feature: str) -> Json | None:
        offer = (self.hello.get("capabilities") or {}).get(feature)
        return offer if isinstance(offer, dict) else None

    async def request(self, method: str, params: Json, origin: Origin | None = None) -> Json:
        """With no `origin` the request is our own, and takes no questions or notifications."""
        given, token = meta_of(params), next(self._tokens)
        if origin is None:
            return await self._exchange(method, self._addressed(params, token, None), None)
        request = Request(method, origin, _VERSION in given, self._level_for(given))
        request.fetches = params.get("taskId") if method == "tasks/result" else None
        self._running.begin(token, request)
        try:
            if request.level is not None and not self._is_stateless:
                level = self._lowest_level()
                if level != self._level and self._offered("logging") is not None:
                    await self._set_level(level)
            params = self._addressed(params, token, request.level)
            result = await self._exchange(method, params, request)
            if (task := made_task(result)) is not None:
                self.tasks.add(task["taskId"], token, given.get("progressToken"))
            return result
        except asyncio.CancelledError:
            request.is_cancelled = True
            raise
        finally:
            self._running.end(token)

    def _level_for(self, meta: Json) -> str | None:
        if _VERSION in meta:
            return meta.get(_LEVEL)
        has_own_level = not self._is_stateless and self._level is None
        return self._client.log_level or (None if has_own_level else _USUAL_LEVEL)

    def _addressed(self, params: Json, token: int, level: str | None) -> Json:
        """The parameters with the `_meta` of the server's era, and a progress token of our own."""
        meta = meta_of(params)
        if not self._is_stateless:
            meta = {key: value for key, value in meta.items() if key not in _ENVELOPE}
        else:
            meta = self._envelope() | meta | ({_LEVEL: level} if level else {})
        if "progressToken" in meta:
            meta["progressToken"] = token
        params = {key: value for key, value in params.items() if key != "_meta"}
        return params | {"_meta": meta} if meta else params

    async def _exchange(self, method: str, params: Json, request: Request | None) -> Json:
        result = await self.peer.request(method, params)
        # Only this process accepts its `requestState`, so the rounds are played out here.
        while result.get("resultType") == "input_required":
            again = {key: result[key] for key in ("requestState",) if key in result}
            if questions := result.get("inputRequests"):
                again["inputResponses"] = {
                    key: await self._input(each["method"], each.get("params") or {}, request)
                    for key, each in questions.items()
                }
            else:
                await asyncio.sleep(0.05)  # It only wants to be asked again.
            result = await self.peer.request(method, params | again)
        return result

    async def _input(self, method: str, params: Json, request: Request | None) -> Json:
        """The answer to a question of the stateless era, whose request is known."""
        if request is None or (self._is_told(method) and not request.is_stateless):
            return await self._answer_for_client(method)
        if params.get("mode") == "url" and not request.is_stateless:
            params = {"elicitationId": os.urandom(12).hex(), **params}  # That era requires one.
        return await request.origin.ask(method, params)

    async def requested(self, method: str, params: Json, id: str | int) -> Json:
        if method == "ping":
            return {}
        # We are told the roots of a client of the handshake era, and must ask for any other's.
        requests = self._running.requests.values()
        is_known = self._is_told(method) and not any(each.is_stateless for each in requests)
        if not is_known and (task := related_task(params)) is not None:
            marked = self.tasks.marked(method, params) or params
            return await self._running.ask_for_task(task, method, marked)
        answer = None if is_known else await self._running.ask(method, params)
        return await self._answer_for_client(method) if answer is None else answer

    def notified(self, method: str, params: Json) -> None:
        token = params.get("progressToken") if method == _PROGRESS else None
        if type(token) is int and (request := self._running.requests.get(token)):
            request.tell(method, params)
        elif (marked := self.tasks.marked(method, params)) is not None:
            self._on_notification(method, marked)
        elif method not in _ONLY_OURS and not (method == LOG and self._running.log(params)):
            meta_of(params).pop(META + "subscriptionId", None)
            self._on_notification(method, params)

    def unreadable(self, problem: str, line: bytes, id: str | int | None) -> None:
        said = (
            f"The server wrote a line to stdout that {problem}: {line.decode(errors='replace')!r}."
        )
        self._on_noise(f"{said} Only MCP messages belong there; print to stderr.")
        self.peer.fail(id, RpcError(jsonrpc.INTERNAL_ERROR, said))

    async def _initialize(self) -> None:
        client = self._client
        version = client.version if client.version != jsonrpc.STATELESS_VERSION else None
        params = {
            "protocolVersion": version or jsonrpc.HANDSHAKE_VERSIONS[-1],
            "capabilities": client.capabilities,
            "clientInfo": self._envelope()[META + "clientInfo"],
        }
        self.hello = await self.peer.request("initialize", params)
        self.peer.notify("notifications/initialized")

    async def _discover(self) -> Json:
        hello = await self.peer.request("server/discover", {"_meta": self._envelope()})
        if jsonrpc.STATELESS_VERSION not in (hello.get("supportedVersions") or ()):
            raise RpcError(jsonrpc.UNSUPPORTED_VERSION, "The server knows no version of ours.")
        return hello

    def _envelope(self) -> Json:
        return {
            _VERSION: jsonrpc.STATELESS_VERSION,
            META + "clientInfo": self._client.info or {"name": "genswap", "version": "0"},
            META + "clientCapabilities": self._client.capabilities,
        }

    def _listen(self) -> None:
        if self._listening is not None:
            self._listening.cancel()
        wanted: Json = {f"{kind}ListChanged": True for kind in ("tools", "prompts", "resources")}
        wanted["resourceSubscriptions"] = self._client.subscriptions
        params = {"notifications": wanted, "_meta": self._envelope()}
        self._listening = beside(self.peer.request("subscriptions/listen", params))

    def _is_told(self, method: str) -> bool:
        """A server that several clients share is told no roots, since each has its own."""
        return method == "roots/list" and "roots" in self._client.capabilities

    async def _answer_for_client(self, method: str) -> Json:
        if method == "roots/list":
            if self._client.roots is None and "roots" in self._client.capabilities:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._has_roots.wait(), _ROOTS_PATIENCE)
            return {"roots": self._client.roots or []}
        if method == "elicitation/create":
            return {"action": "decline"}
        raise RpcError(jsonrpc.INVALID_REQUEST, f"{method} can be passed on only during a call.")


def beside(request: Awaitable[_T]) -> asyncio.Future[_T]:
    """Start a request whose error may go unread."""
    task = asyncio.ensure_future(request)
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
    return task
