"""What `ctx.stream` returns: another tool's items, fetched a batch at a time."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any, Self

from ...protocol import errors, messages, values
from ..activity import Activity


class _BaseStream:
    """The call begins when the first item is asked for."""

    _is_open = False  # Whether the supervisor has it, and must be told when we leave.

    def __init__(self, activity: Activity, name: str, args: object) -> None:
        self._activity = activity
        self._opening = activity.compose("stream", name, args)
        self._ready: deque[bytes] = deque()
        self._has_ended = self._was_cut = self._is_fetching = False

    def __del__(self) -> None:
        self._leave()

    @contextlib.contextmanager
    def _fetching(self) -> Iterator[messages.Request]:
        if self._was_cut:
            raise errors.CallCancelledError("The stream ended when a wait for it was cancelled.")
        if self._is_fetching:
            raise RuntimeError("A stream takes one reader at a time, and this one has two.")
        request = self._opening
        if self._is_open:
            request = self._activity.compose("more", "", request.request)
        self._is_open = self._is_fetching = True
        try:
            yield request
        except BaseException as error:
            self._leave()
            # Items may have been on their way, so what follows must not look like a clean end.
            self._was_cut = not isinstance(error, errors.GenswapError)
            self._has_ended = not self._was_cut
            raise
        finally:
            self._is_fetching = False

    def _keep(self, batch: list[bytes] | None) -> None:
        if batch is None:
            self._leave()
        else:
            self._ready.extend(batch)

    def _leave(self) -> None:
        was_open, self._is_open, self._has_ended = self._is_open, False, True
        self._ready = deque()
        if was_open:
            opening = self._opening
            self._activity.home.send(messages.Withdraw(opening.attempt, opening.request))


class NestedStream(_BaseStream):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not (self._ready or self._has_ended):
            with self._fetching() as request:
                self._keep(self._activity.exchange(request))
        if not self._ready:
            raise StopIteration
        return values.unpack(self._ready.popleft())

    def close(self) -> None:
        """Cancel the call, unless it has ended."""
        self._leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._leave()


class AsyncNestedStream(_BaseStream):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if not (self._ready or self._has_ended):
            with self._fetching() as request:
                self._keep(await self._activity.exchange_async(request))
        if not self._ready:
            raise StopAsyncIteration
        return values.unpack(self._ready.popleft())

    async def aclose(self) -> None:
        """Cancel the call, unless it has ended."""
        self._leave()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._leave()
