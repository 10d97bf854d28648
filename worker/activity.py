"""One run of one plugin function: its deadline, its stop, and its requests to the supervisor."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakSet

from msgspec import Struct

from ..protocol import errors, messages, traces, values
from ..protocol.messages import RequestKind

_request_ids = itertools.count(1)


class Halted(BaseException):
    """Unwinds a plain function that was told to stop. `except Exception` does not catch it."""


class Home(Struct):
    """What all the activities of a worker share."""

    plugin: str
    config: dict[str, Any]
    data_dir: str
    send: Callable[[messages.FromWorker], None]
    replica: int = 0
    is_debugged: bool = False


class Activity:
    """`run` is the supervisor's order, and is None in a setup or a cleanup."""

    __slots__ = (
        "deadline",
        "generation",
        "halted",
        "home",
        "is_unwinding",
        "isolated",
        "passed_on",
        "reason",
        "run",
        "settings",
        "task",
        "waiters",
    )

    def __init__(
        self,
        home: Home,
        generation: str,
        settings: bytes,
        timeout: float | None,
        run: messages.Run | None = None,
    ) -> None:
        self.home = home
        self.generation = generation
        self.settings = settings
        self.deadline = None if timeout is None else time.monotonic() + timeout
        self.run = run
        self.isolated = run is None  # If so, it may not reach other plugins or the user.
        self.halted = False
        self.is_unwinding = False  # Whether `check` has raised the stop in its task already.
        self.reason: str | None = None
        self.task: asyncio.Task[Any] | None = None
        # Whoever waits for an answer is here under the number of its request, and whoever sleeps
        # under a negative one. Each is woken with None at a stop.
        self.waiters: dict[int, Callable[[messages.Answer | None], object]] = {}
        self.passed_on: WeakSet[BaseException] | None = None  # See `pass_on`.

    def halt(self, reason: str) -> None:
        self.reason = reason
        self.halted = True
        if (task := self.task) is not None:
            task.get_loop().call_soon_threadsafe(self._cancel, task)
        for wake in list(self.waiters.values()):
            wake(None)

    def end(self) -> None:
        """Wake the threads that the handler left waiting for answers. Those that sleep go on."""
        self.isolated = True
        for key, wake in list(self.waiters.items()):
            if key > 0:
                wake(None)

    def answer(self, answer: messages.Answer) -> None:
        if answer.remaining is not None:
            self.deadline = time.monotonic() + answer.remaining
        if (wake := self.waiters.get(answer.request)) is not None:
            wake(answer)

    def pass_on(self, error: errors.GenswapError) -> errors.GenswapError:
        """Note an error that is not the handler's own, and so keeps its code if left uncaught."""
        fresh = WeakSet[BaseException]()  # Making it after the test would let another thread in.
        if self.passed_on is None:
            self.passed_on = fresh
        self.passed_on.add(error)
        return error

    def check(self) -> None:
        """Raise if this has been told to stop: `Halted`, or in a coroutine `CancelledError`."""
        if not self.halted:
            return
        if self.task is None:
            raise Halted(self.reason)
        with contextlib.suppress(RuntimeError):  # This may be a thread that the task waits for.
            self.is_unwinding |= asyncio.current_task() is self.task
        raise asyncio.CancelledError(self.reason)

    def _cancel(self, task: asyncio.Task[Any]) -> None:
        if not self.is_unwinding:  # A second cancel would cut its `finally` short.
            task.cancel()

    def sleep(self, seconds: float) -> None:
        self._wait(-next(_request_ids), None, min(max(seconds, 0), threading.TIMEOUT_MAX / 2))

    async def sleep_async(self, seconds: float) -> None:
        key, task = -next(_request_ids), asyncio.current_task()
        if self.task is None and task is not None:
            # A plain wrapper runs this coroutine in a loop of its own, where no stop cancels it.
            self.waiters[key] = lambda _: _call_soon(task.get_loop(), task.cancel)
        try:
            self.check()
            await asyncio.sleep(seconds)
        finally:
            self.waiters.pop(key, None)

    def request(self, kind: RequestKind, name: str, value: object) -> Any:
        return self.exchange(self.compose(kind, name, value))

    async def request_async(self, kind: RequestKind, name: str, value: object) -> Any:
        return await self.exchange_async(self.compose(kind, name, value))

    def exchange(self, request: messages.Request) -> Any:
        answer = self._wait(request.request, request, None)
        if answer is None:
            raise RuntimeError(
                f"ctx.{_method(request.kind)} was cut off, because its handler has returned."
            )
        return self._open(answer)

    def exchange_later(self, request: messages.Request, then: Callable[[Any], None]) -> None:
        """No thread waits. `then` is called once, with the answer or else with None at a stop."""

        def wake(answer: messages.Answer | None) -> None:
            if self.waiters.pop(request.request, None) is not None:
                then(answer and self._open(answer))

        self.waiters[request.request] = wake
        self.home.send(request)
        if self.halted:
            wake(None)

    async def exchange_async(self, request: messages.Request) -> Any:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[messages.Answer] = loop.create_future()

        def settle(answer: messages.Answer | None) -> None:
            if answer is None:
                future.cancel()
            elif not future.done():
                future.set_result(answer)

        def wake(answer: messages.Answer | None) -> None:
            _call_soon(loop, settle, answer)

        self.waiters[request.request] = wake
        try:
            self.check()
            self.home.send(request)
            return self._open(await future)
        except asyncio.CancelledError:
            self.home.send(messages.Withdraw(request.attempt, request.request))
            raise
        finally:
            del self.waiters[request.request]

    def compose(self, kind: RequestKind, name: str, value: object) -> messages.Request:
        if self.isolated or self.run is None:
            raise RuntimeError(
                f"ctx.{_method(kind)} cannot be used in setup, cleanup or a `settings` hook, "
                "or after its handler has returned. Use it in a running tool or another hook."
            )
        if not isinstance(name, str):
            raise TypeError(f"ctx.{kind} takes a tool's name, such as 'greeter.greet'")
        payload, trace = values.pack(value), traces.current() if name else None
        return messages.Request(
            self.run.attempt,
            next(_request_ids),
            kind,
            name[: messages.LONGEST_NAME],
            payload,
            values.pack(trace) if trace else None,
        )

    def _wait(
        self, key: int, request: messages.Request | None, timeout: float | None
    ) -> messages.Answer | None:
        inbox: SimpleQueue[messages.Answer | None] = SimpleQueue()
        self.waiters[key] = inbox.put  # Before the check, so that no halt falls between the two.
        try:
            self.check()
            if request is not None:
                self.home.send(request)
            answer = inbox.get(timeout=timeout)
        except Empty:
            answer = None
        finally:
            del self.waiters[key]
        self.check()
        return answer

    def _open(self, answer: messages.Answer) -> Any:
        if answer.error is None:
            return values.unpack(answer.payload)
        raise self.pass_on(errors.from_wire(answer.error))


def _method(kind: RequestKind) -> str:
    """The name of the context's method that makes such a request."""
    return "stream" if kind == "more" else kind


def _call_soon(loop: asyncio.AbstractEventLoop, action: Callable[..., object], *args: Any) -> None:
    with contextlib.suppress(RuntimeError):  # A loop that the plugin made may have just closed.
        loop.call_soon_threadsafe(action, *args)
