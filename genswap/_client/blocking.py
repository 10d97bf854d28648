"""`Client`: the socket is read by the threads that wait for its replies.

One of them polls it for all, and passes that duty on when it leaves. So a lone caller is woken by
its own reply, with no hand-over from a thread of the client's own.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Self

from ..protocol import wire
from ..protocol.results import CallEvent
from ..protocol.values import Packed
from .address import Address
from .callbacks import Callbacks
from .calling import Calling
from .connection import TICK, Connection, Exchange
from .handles import BaseCall
from .holds import BaseTurn
from .methods import BaseClient, BaseSession
from .replies import LogEvent
from .steps import Blocking, Offload, Steps, Wait
from .streams import BaseStream
from .subscription import Subscription


class _Driver:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._connection = connection = Connection(self._address)
        self._is_polled = False
        self._put_off: deque[Callable[[], object]] = deque()  # See `when_safe`.
        self._sleepers: dict[threading.Condition, None] = {}  # An ordered set of those that wait.
        # The poller also watches the bell, which rings if another thread takes in its reply.
        self._bell, self._ringer = pair = socket.socketpair()
        self._ringer.setblocking(False)
        self._watch(())
        weakref.finalize(self, _dispose, connection, pair).atexit = False

    def submit(self, request: wire.Request, payload: Packed) -> Exchange:
        if self._connection.pid != os.getpid():
            self._reset()  # What a fork inherits belongs to its parent.
        connection = self._connection
        with self._lock:
            if not self._is_polled:
                connection.check_link()  # Nobody has been watching; the supervisor may be new.
                if len(connection.open) % 256 == 255:
                    connection.pump()  # Or replies pile up for a caller that only starts calls.
            exchange = connection.submit(request, payload)
            if self._is_polled:
                connection.pump()  # The send may have swallowed the edge that the poller awaits.
        return exchange

    def forget(self, exchange: Exchange) -> None:
        with self._lock:
            self._connection.forget(exchange)

    def has_link_of(self, exchange: Exchange) -> bool:
        return self._connection.has_link_of(exchange)

    def when_safe(self, action: Callable[[], object]) -> None:
        if self._connection.pid == os.getpid():
            self._put_off.append(action)
            # If this very thread has the lock, it may stand between two frames of a message.
            if not self._lock._is_owned():  # type: ignore[attr-defined]
                self._catch_up()

    def _catch_up(self) -> None:
        with self._lock:
            while self._put_off:
                self._put_off.popleft()()

    def close(self) -> None:
        if self._connection.pid == os.getpid():
            with self._lock:
                self._connection.close()

    def run(self, steps: Steps[Any]) -> Any:
        try:
            step = next(steps)
            while True:
                value = None
                try:
                    if type(step) is Wait:
                        self._wait(step)
                    else:
                        value = _perform(step)
                except BaseException as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(value)
        except StopIteration as stop:
            return stop.value

    def _wait(self, wait: Wait) -> None:
        if wait.is_met():
            return
        wait.exchange.check_process()
        with self._lock:
            try:
                while not wait.is_met():
                    left = None if wait.deadline is None else wait.deadline - time.monotonic()
                    if not self._is_polled:
                        self._poll(wait, left)
                    else:
                        self._sleep(wait.exchange, left)
                    if left is not None and left <= 0:
                        return
            finally:
                if self._put_off:
                    self._catch_up()
                if self._sleepers and not self._is_polled:
                    next(iter(self._sleepers)).notify()  # It takes over the polling.

    def _sleep(self, exchange: Exchange, seconds: float | None) -> None:
        sleeper = threading.Condition(self._lock)
        self._sleepers[sleeper] = None
        exchange.wakers.append(sleeper.notify)
        try:
            sleeper.wait(None if seconds is None else min(seconds, 3600))
        finally:
            exchange.unwatch(sleeper.notify)
            del self._sleepers[sleeper]

    def _poll(self, wait: Wait, seconds: float | None) -> None:
        connection = self._connection
        if not wait.exchange.sent:
            connection.check_link()
        if self._put_off:
            self._catch_up()
        connection.check_silence()
        connection.pump()
        if wait.is_met():
            return
        if connection.fds != self._watched:
            self._watch(connection.fds)
        poller, fds = self._poller, self._watched
        self._is_polled = True
        wait.exchange.wakers.append(self._ring)
        self._lock.release()
        try:
            ready = poller.poll((TICK if seconds is None else min(max(0, seconds), TICK)) * 1000)
        finally:
            self._lock.acquire()
            wait.exchange.unwatch(self._ring)
            self._is_polled = False
        for fd, _ in ready:
            if fd == self._bell.fileno():
                self._bell.recv(4096)
            elif fd != fds[0]:
                connection.check_link()
        connection.pump()

    def _watch(self, fds: tuple[int, ...]) -> None:
        self._poller, self._watched = select.poll(), fds
        for fd in (*fds, self._bell.fileno()):
            self._poller.register(fd, select.POLLIN)

    def _ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._ringer.send(b"\0")


def _perform(step: object) -> object:
    if isinstance(step, Offload):
        return step.work()
    getattr(step, "close", lambda: None)()  # Or Python would warn that it was never awaited.
    raise TypeError("Client takes plain callbacks; use AsyncClient for coroutines")


def _dispose(connection: Connection, bell: tuple[socket.socket, socket.socket]) -> None:
    if connection.pid == os.getpid():
        connection.close()
    for end in bell:
        end.close()


class Call(BaseCall, Blocking):
    """A call or a job that has been started."""

    def events(self) -> Iterator[CallEvent]:
        """What has happened to it from the start, and then as it happens. The last is `done`."""
        exchange, index = self._follow(), 0
        while True:
            event: CallEvent = self._driver.run(self._event(exchange, index))
            yield event
            if event.kind == "done":
                return
            index += 1


class Stream(BaseStream):
    """An iterator over a tool's items. Use it in a `with` block if you may leave it early."""

    def __init__(self, driver: _Driver, exchange: Exchange, callbacks: Callbacks) -> None:
        super().__init__(driver, exchange, callbacks)
        if not exchange.sent:  # A new client has no thread that would finish connecting for it.
            driver.run(self._until_sent())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._ready or self._driver.run(self._fetch()):
            return self._take()
        raise StopIteration

    def close(self) -> None:
        """Cancel the call, unless it has ended."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()


class Turn(BaseTurn[Call, Stream], Blocking):
    """Calls that all run in one generation, such as those of one turn of an agent."""

    _call_type = Call
    _stream_type = Stream

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class _Holder(Calling[Call, Stream], Blocking):
    _call_type = Call
    _stream_type = Stream

    def hold(self) -> Turn:
        """For `with`: a turn whose calls stay in one generation, whatever is deployed meanwhile."""
        turn: Turn = self._driver.run(Turn(self)._take())
        return turn


class Session(BaseSession[Call, Stream], _Holder):
    """Calls that belong together, such as one conversation with an agent."""


class Events(Subscription):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> LogEvent:
        event: LogEvent | None = self._driver.run(self._next())
        if event is None:
            raise StopIteration
        return event


class Client(BaseClient[Call, Stream, Session], _Holder):
    """Talks to a supervisor. It is thread-safe, and reconnects without ever replaying a request."""

    _session_type = Session
    _driver_type = _Driver
    _driver: _Driver

    def events(self) -> Events:
        """An iterator over the supervisor's log from now on. `close()` it when you are done."""
        events = Events(self._driver)
        self._driver.run(events._confirmed())
        return events

    def close(self) -> None:
        """Disconnect. This cancels the client's plain calls; its jobs and sessions go on."""
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
