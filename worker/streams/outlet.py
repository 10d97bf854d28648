"""Runs a tool's generator, and sends its items as far as the supervisor has room for them."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from queue import SimpleQueue
from typing import Any

from ...protocol import messages, values
from ..activity import Activity
from ..ending import end_fork
from ..threads.lanes import Work
from ..threads.real import idle_until_next

# Sending wakes a thread, which costs more than an item does. So only so many items go out at once,
# and one more for each such gap of time. Faster ones are left for another thread to send together.
_BURST = 32
_GAP = 0.0005

Post = Callable[[messages.Yielded], None]


class Unsendable(Exception):
    """Its cause is what kept an item from being packed."""


class Outlet:
    def __init__(self, activity: Activity, run: messages.Run, send: Post, send_soon: Post) -> None:
        self._activity = activity
        self._attempt = run.attempt
        self._send = send
        self._send_soon = send_soon
        self._pid = os.getpid()
        self._items, self._bytes = run.room or (1, 0)  # The room that is left.
        self._next_send = 0.0

    def pour_on_thread(
        self,
        generator: Generator[Any, None, Any],
        then: Callable[[BaseException | None], None],
        submit: Callable[[Work], None] | None,
    ) -> None:
        """Run the generator on this thread alone, and tell `then` there what it raised.

        A worker's only thread cannot wait for room, since it has other calls to serve. For that
        one `submit` is given: this then returns, and submits the rest once there is room.
        """
        pauses = self._pour(generator)
        rooms: SimpleQueue[None] = SimpleQueue()

        def has_room(room: tuple[int, int] | None) -> None:
            self._items, self._bytes = room or (0, 0)
            if submit:
                submit(go_on)
            else:
                rooms.put(None)

        def go_on() -> None:
            try:
                for request in pauses:
                    self._activity.exchange_later(request, has_room)
                    if submit:
                        return
                    idle_until_next(rooms)
            except BaseException as error:
                then(error)
            else:
                then(None)

        go_on()

    async def pour_on_loop(
        self, generator: Generator[Any, None, Any] | AsyncGenerator[Any, None]
    ) -> None:
        ask = self._activity.exchange_async
        if isinstance(generator, Generator):
            with contextlib.closing(generator):
                for request in self._pour(generator):
                    self._items, self._bytes = await ask(request)
            return
        async with contextlib.aclosing(generator):
            async for item in generator:
                if not self._put(item):
                    self._items, self._bytes = await ask(self._request_for_room())

    def _pour(self, generator: Generator[Any, None, Any]) -> Iterator[messages.Request]:
        """This pauses whenever the room is used up, with the request for more."""
        with contextlib.closing(generator):
            for item in generator:
                if not self._put(item):
                    yield self._request_for_room()
                    self._activity.check()

    def _request_for_room(self) -> messages.Request:
        return self._activity.compose("room", "", None)

    def _put(self, item: object) -> bool:
        """Send an item. Returns whether there is room for another of its size."""
        if os.getpid() != self._pid:
            end_fork(None)
        self._activity.check()
        try:
            message = messages.Yielded(self._attempt, values.pack_payload(item))
        except BaseException as error:
            raise Unsendable from error
        size, now = len(message.payload), time.monotonic()
        self._items -= 1
        self._bytes -= size
        if self._next_send <= now:
            self._next_send = max(self._next_send, now - _BURST * _GAP) + _GAP
            self._send(message)
        else:
            self._send_soon(message)
        return self._items > 0 and self._bytes >= size
