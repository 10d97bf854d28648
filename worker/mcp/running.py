"""The clients' requests that a server is working on, and which of them its messages belong to.

Over stdio a server does not say which request a log message or a question of its own comes from.
Several clients may share the server, and a question must never reach the wrong one.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from msgspec import Struct

from . import jsonrpc
from .jsonrpc import Json, RpcError

LOG, PROGRESS = "notifications/message", "notifications/progress"
LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
# The stateless era can answer only these with a question.
ASKABLE = ("tools/call", "prompts/get", "resources/read")
_PATIENCE = 20  # For other clients' requests to end. Servers tend to give up on a question at 60 s.
_CROSSING = 0.5  # For this long, a question may come from a server that has yet to read a cancel.


class Origin(Struct):
    """The way back to the client that made a request."""

    caller: str
    ask: Callable[[str, Json], Awaitable[Json]]
    notify: Callable[[str, Json], object]  # Raises `CancelledError` if the call is being stopped.


class Request(Struct, eq=False):
    method: str
    origin: Origin
    is_stateless: bool
    level: str | None  # The lowest level of the log messages that the server should send for it.
    fetches: object = None  # The ID of the task, if this is `tasks/result`.
    is_answered: bool = False
    is_cancelled: bool = False

    @property
    def can_be_asked(self) -> bool:
        is_over = self.is_answered or self.is_cancelled
        return not is_over and (self.method in ASKABLE or not self.is_stateless)

    def wants(self, message: Json) -> bool:
        if not self.is_stateless:
            return True  # Its level belongs to its connection, so the front applies it.
        return is_loud_enough(message, self.level)

    def tell(self, method: str, params: Json) -> bool:
        """False if it is too late."""
        try:
            self.origin.notify(method, params)
        except asyncio.CancelledError:
            return False
        return True


class Running:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self.requests: dict[int, Request] = {}  # By progress token, oldest first.
        self._warn = warn
        self._just_cancelled: list[Request] = []
        self._changed = asyncio.Event()

    def begin(self, token: int, request: Request) -> None:
        self.requests[token] = request
        self._changed.set()

    def end(self, token: int) -> None:
        request = self.requests.pop(token)
        if request.is_cancelled:
            self._just_cancelled.append(request)
            asyncio.get_running_loop().call_later(_CROSSING, self._just_cancelled.remove, request)
        else:
            request.is_answered = True
        self._changed.set()

    def log(self, params: Json) -> bool:
        """Give a log message once to each client whose request wants it. False if none runs."""
        told: set[str] = set()
        is_unwanted = False
        for request in reversed(self.requests.values()):
            if not request.wants(params):
                is_unwanted = True
            elif request.origin.caller not in told and request.tell(LOG, params):
                told.add(request.origin.caller)
        return is_unwanted or bool(told)

    async def ask(self, method: str, params: Json) -> Json | None:
        """Put a server's request to the client that it is for. None if it is outside any call."""
        suspects = [*self._just_cancelled, *self.requests.values()]
        if not await self._narrow_down(suspects):
            said = (
                f"{method} was not passed on: calls of several clients were running, and the "
                "server's protocol does not say which one it is for. Call again when the other "
                "calls have ended, or give each client a server of its own."
            )
            self._warn(said)
            raise RpcError(jsonrpc.INTERNAL_ERROR, said)
        # The newest is likeliest, and if that one ends first, it was another.
        for request in reversed(suspects):
            if request.can_be_asked and (answer := await _put(request, method, params)) is not None:
                return answer
        return None

    async def ask_for_task(self, id: str, method: str, params: Json) -> Json:
        """A task's question waits for `tasks/result`, which is how its client offers to hear it."""
        tried: list[Request] = []
        while True:
            fetching = (each for each in self.requests.values() if each.fetches == id)
            if (request := next((each for each in fetching if each not in tried), None)) is None:
                await self._change()
            elif (answer := await _put(request, method, params)) is not None:
                return answer
            else:
                tried.append(request)

    async def _narrow_down(self, suspects: list[Request]) -> bool:
        """Wait until the unanswered ones are all one client's, as the asker's stays unanswered.

        A server that gives up on its question must cancel it, or else another client is left.
        """
        try:
            async with asyncio.timeout(_PATIENCE):
                while len({each.origin.caller for each in suspects if not each.is_answered}) > 1:
                    if any(each.is_cancelled for each in suspects):
                        return False  # It will never be answered, so it cannot be ruled out.
                    await self._change()
        except TimeoutError:
            return False
        return True

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


def is_loud_enough(message: Json, least: object) -> bool:
    """Whether a log message reaches a client that asked for `least`, or with None for nothing."""
    if not isinstance(least, str):
        return False
    return message.get("level") not in LEVELS or rank(message["level"]) >= rank(least)


def rank(level: str) -> int:
    """A level that only the server knows counts as the lowest, so that nothing is withheld."""
    return LEVELS.index(level) if level in LEVELS else -1


async def _put(request: Request, method: str, params: Json) -> Json | None:
    """None if the request ends before its client has answered."""
    try:
        return await request.origin.ask(method, params)
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) is None or task.cancelling():
            raise
        return None
