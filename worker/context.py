"""The contexts that plugin functions receive."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Awaitable, Generator, Mapping
from pathlib import Path
from typing import Any

from ..protocol import messages, values
from ..protocol.system.files import replacing
from .activity import Activity
from .logger import Logger
from .streams.nested import AsyncNestedStream, NestedStream


class _Done:
    """Awaiting this does nothing, and neither does not awaiting it."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class _BaseContext:
    __slots__ = ("_activity",)

    def __init__(self, activity: Activity) -> None:
        self._activity = activity

    @property
    def plugin(self) -> str:
        """This plugin's name."""
        return self._activity.home.plugin

    @property
    def replica(self) -> int:
        """Which of the plugin's `replicas` this is, counted from 0."""
        return self._activity.home.replica

    @property
    def generation(self) -> str:
        """The ID of the generation that this call belongs to."""
        return self._activity.generation

    @property
    def config(self) -> dict[str, Any]:
        """The `config` of this plugin's table in `genswap.toml`, with that of any overlay."""
        return self._activity.home.config

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of this generation's settings."""
        settings: dict[str, Any] = values.unpack(self._activity.settings)
        return settings

    @property
    def data_dir(self) -> Path:
        """This plugin's lasting folder, shared by its old and new workers."""
        folder = Path(self._activity.home.data_dir)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    @property
    def log(self) -> Logger:
        """Writes to the supervisor's log: `ctx.log.info("saved", rows=3)`."""
        return Logger(self._activity.home.send, self.generation, self.call_id)

    @property
    def call_id(self) -> str | None:
        """The ID of this call or job; None in a setup or a cleanup."""
        run = self._activity.run
        return run.call_id if run else None

    @property
    def session(self) -> str | None:
        """The ID of the session that made this call, if any."""
        run = self._activity.run
        return run.session if run else None

    @property
    def meta(self) -> dict[str, str]:
        """A copy of what the top-level caller gave as `meta`, such as who is calling."""
        run = self._activity.run
        meta: dict[str, str] = values.unpack(run.meta) if run and run.meta else {}
        return meta

    @property
    def attempt(self) -> int:
        """Counts from 1, across retries and restarts."""
        run = self._activity.run
        return run.number if run else 1

    @property
    def restored(self) -> Any:
        """The last value that this call gave to `checkpoint`, or None."""
        run = self._activity.run
        return values.unpack(run.restored) if run and run.restored else None

    @property
    def cancelled(self) -> bool:
        """Whether this attempt has been told to stop."""
        return self._activity.halted

    @property
    def remaining(self) -> float:
        """Seconds left of the time-out or the drain budget; infinite if there is none."""
        deadline = self._activity.deadline
        return math.inf if deadline is None else max(0.0, deadline - time.monotonic())

    @property
    def reason(self) -> str | None:
        """Why this attempt, or in a cleanup this worker, is stopping."""
        return self._activity.reason

    def write_atomic(self, path: str | os.PathLike[str], data: str | bytes) -> Path:
        """Replace a file in one step, so that a kill leaves the old content or the new.

        A relative path is taken from `data_dir`, and text is written as UTF-8. This works after
        a stop too, and returns the file's path.
        """
        target = self.data_dir / path
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target, sync=True) as file:
            file.write(data.encode() if isinstance(data, str) else data)
        return target

    def _progress(self, value: object) -> None:
        activity = self._activity
        activity.check()
        if activity.run is not None:
            activity.home.send(messages.Progress(activity.run.attempt, values.pack(value)))


class Context(_BaseContext):
    """What a plain function knows about its call, and can do beyond returning.

    Once the attempt is told to stop, `progress`, `sleep`, `call`, `stream`, `spawn`, `ask` and
    `checkpoint` raise a `BaseException`. Let it pass.
    """

    __slots__ = ()

    def progress(self, value: object = None) -> None:
        """Tell the caller how far the work is, and reset the stall timer."""
        self._progress(value)

    def sleep(self, seconds: float) -> None:
        """Sleep, unless a stop cuts it short."""
        self._activity.sleep(seconds)

    def call(self, name: str, args: Mapping[str, Any] | None = None) -> Any:
        """Call a tool of this call's generation. Its error, left uncaught, keeps its code."""
        return self._activity.request("call", name, dict(args or {}))

    def stream(self, name: str, args: Mapping[str, Any] | None = None) -> NestedStream:
        """As `call`, but iterate over the tool's items as they come. Leaving early cancels it."""
        return NestedStream(self._activity, name, dict(args or {}))

    def spawn(self, name: str, args: Mapping[str, Any] | None = None) -> str:
        """Start a child job, and return its ID once it is stored."""
        return str(self._activity.request("spawn", name, dict(args or {})))

    def ask(self, question: object) -> bool:
        """Return True when the user allows. A decline ends the call instead."""
        return bool(self._activity.request("ask", "", question))

    def checkpoint(self, value: object) -> None:
        """Save a value that later attempts find in `restored`. For a job it is on disk."""
        self._activity.request("checkpoint", "", value)


class AsyncContext(_BaseContext):
    """`Context` for a coroutine, which a stop cancels."""

    __slots__ = ()

    def progress(self, value: object = None) -> Awaitable[None]:
        """As `Context.progress`. It waits for no reply, so awaiting it is optional."""
        self._progress(value)
        return _Done()

    async def sleep(self, seconds: float) -> None:
        """As `Context.sleep`."""
        await self._activity.sleep_async(seconds)

    async def call(self, name: str, args: Mapping[str, Any] | None = None) -> Any:
        """As `Context.call`."""
        return await self._activity.request_async("call", name, dict(args or {}))

    def stream(self, name: str, args: Mapping[str, Any] | None = None) -> AsyncNestedStream:
        """As `Context.stream`, for `async for` and `async with`."""
        return AsyncNestedStream(self._activity, name, dict(args or {}))

    async def spawn(self, name: str, args: Mapping[str, Any] | None = None) -> str:
        """As `Context.spawn`."""
        return str(await self._activity.request_async("spawn", name, dict(args or {})))

    async def ask(self, question: object) -> bool:
        """As `Context.ask`."""
        return bool(await self._activity.request_async("ask", "", question))

    async def checkpoint(self, value: object) -> None:
        """As `Context.checkpoint`."""
        await self._activity.request_async("checkpoint", "", value)
