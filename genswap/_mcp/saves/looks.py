"""Looks at all that is watched, beside the loop, and numbers each look that finds a difference."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...supervisor.adapters.file_changes import Watcher
from .files import Files, WatchedPath


class Look(NamedTuple):
    number: int
    files: Files


class Looks:
    def __init__(self, watched: list[WatchedPath], on_difference: Callable[[], None]) -> None:
        self.newest = Look(1, {})
        self._watched = watched
        self._on_difference = on_difference
        self._turn = asyncio.Lock()
        self._heard: set[str] = set()
        self._looking: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def watching(self, state: str, on_news: Callable[[], None]) -> Iterator[None]:
        """Have `on_news` say when a look is worth while, so that no swap needs a call."""

        def hear(paths: set[str]) -> None:
            self._heard |= paths
            on_news()

        with contextlib.ExitStack() as stack:
            for each in self._watched:
                stack.callback(Watcher(each.path, state, asyncio.get_running_loop(), hear).close)
            yield

    async def update(self) -> None:
        """Afterwards `newest` holds each save that had returned when this was called."""
        await self._turn.acquire()
        heard, self._heard = self._heard, set()
        # Each path must be asked, since its `look` reads only what the question has found.
        answers = [each.may_have_changed(heard) for each in self._watched]
        if any(answers):
            # A caller that is cancelled must neither lose the look nor let a second thread in.
            self._looking = asyncio.ensure_future(self._look())
            await asyncio.shield(self._looking)
        else:
            self._turn.release()

    def renumber(self) -> None:
        """Have the same files count as a new look."""
        self.newest = Look(self.newest.number + 1, self.newest.files)

    def problems(self) -> list[str]:
        return [
            f"{each.problem}, so a save there may go unseen. Narrow --watch, or add --ignore."
            for each in self._watched
            if each.problem
        ]

    async def _look(self) -> None:
        try:
            if (files := await asyncio.to_thread(self._read)) != self.newest.files:
                self.newest = Look(self.newest.number + 1, files)
                self._on_difference()
        finally:
            self._turn.release()

    def _read(self) -> Files:
        files: Files = {}
        for each in self._watched:
            files |= each.look()
        return files
