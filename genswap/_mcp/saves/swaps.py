"""Swaps each save in, and has a call wait for the swap of any save that came before it.

Each look that finds a difference has a number. A swap covers the looks up to the one from which it
began, and a call waits until the newest look at its arrival is covered by a swap that has ended.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import sys
from collections.abc import Coroutine
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from ...protocol.errors import DeployFailedError, GenswapError
from ...protocol.results import Receipt
from ...protocol.text import printable
from .build import Build
from .looks import Look, Looks
from .loops import LoopBreaker
from .outputs import MOST_BUILDS, Outputs
from .sources import Source

T = TypeVar("T")


class Target(Protocol):
    """The supervisor that the swaps happen in."""

    state: str
    is_wrapped: bool

    def is_lost(self) -> bool: ...

    async def start(self) -> None: ...

    async def deploy(self, path: str, is_asked_for: bool) -> Receipt: ...


class _Swap(Struct):
    covers: Look
    changed: set[str] = set()
    is_over: bool = False
    is_rushed: bool = False  # Files changed under it, so nobody knows which version it has read.
    was_deployed: bool = False  # Whether it got as far as the supervisor, which then knows its end.
    error: GenswapError | None = None

    @property
    def is_in_doubt(self) -> bool:
        """Whether a running process may have read a file in a state that it has left again."""
        return self.is_rushed or self.error is not None


class Swaps:
    def __init__(self, source: Source, target: Target, build: Build | None, wait: float) -> None:
        self.build = build
        self.wait = wait
        self._source = source
        self._target = target
        self._breaker = LoopBreaker()
        self._held_back: set[str] = set()  # The changes for which the breaker allows no start.
        self._outputs = Outputs(each.path for each in source.watched)
        self._looks = Looks(source.watched, self._on_difference)
        self._beginning = asyncio.Lock()
        self._latest = _Swap(Look(0, {}), is_over=True)
        self._decided = self._latest  # The newest swap whose end is the last word on its save.
        self._covered = 0  # The number of the newest look that no call needs to wait for.
        self._progress = asyncio.Event()  # It is set and replaced whenever that number rises.
        self._news = asyncio.Event()
        self._tasks: set[asyncio.Task[object]] = set()

    @property
    def has_failed(self) -> bool:
        return self._decided.error is not None

    @property
    def error_before_deploy(self) -> GenswapError | None:
        """That of the last save, if the supervisor knows nothing of it, as for a failed build."""
        return None if self._decided.was_deployed else self._decided.error

    async def run(self) -> None:
        """Make the first swap, and then one for each save."""
        with self._looks.watching(self._target.state, self._news.set):
            try:
                while True:
                    self._news.clear()
                    async with self._beginning:
                        await self._looks.update()
                        pause = await self._consider()
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._news.wait(), pause)
            finally:
                for task in self._tasks:
                    task.cancel()

    async def catch_up(self, patience: float | None) -> bool:
        """Wait for the swap of any save so far. False if the time ran out."""
        if self._target.is_lost():
            self._looks.renumber()
            self._news.set()
        await self._looks.update()
        needed = self._looks.newest.number
        if self._covered < needed:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self._until_covered(needed)
                    # That look may have caught an editor half way through a save.
                    await self._until_covered(self._looks.newest.number)
        if self._covered < needed:
            return False
        self._breaker.call_passed(_now())
        return True

    async def reload(self) -> Receipt:
        """Swap now, whatever has changed. Raises what made it fail."""

        async def swap() -> Receipt | GenswapError:
            async with self._beginning:
                await self._looks.update()
                ending = await self._begin(*self._changes(), is_asked_for=True)
            return await ending

        # Calls wait for its end, so it must go on if the client cancels its request.
        if isinstance(outcome := await asyncio.shield(self._own(swap())), GenswapError):
            raise outcome
        return outcome

    def problems(self) -> list[str]:
        """Which changes are not swapped in, and what to do about it."""
        found = self._looks.problems()
        if self._source.doubt and self.build is None:
            found.append(self._source.doubt)
        if self._held_back:
            who = "the server or its build" if self.build else "the server"
            found.append(
                f"{who} seems to set off its own swap by writing {_listed(self._held_back)}, so "
                "that change is not swapped in. Start genswap with --ignore and a pattern for it."
            )
        return found

    def _on_difference(self) -> None:
        self._breaker.files_changed(_now())
        if not self._latest.is_over and self._changes()[0]:
            self._latest.is_rushed = True
        self._news.set()

    def _changes(self) -> tuple[set[str], set[str]]:
        """The files that differ since the latest swap, and those of them that were only edited."""
        old, new = self._latest.covers.files, self._looks.newest.files
        written = {path for path, _ in old.items() ^ new.items()}
        edited = {path for path in written if path in old and path in new}
        if not self._latest.is_in_doubt:
            same = {path for path in edited if old[path].digest == new[path].digest}
            return written - same, edited - same
        return written, edited

    async def _consider(self) -> float | None:
        """Begin a swap if one is due. Returns how long until one may be, with nothing new."""
        if self._covered == self._looks.newest.number and not self._held_back:
            return None
        changed, edited = self._changes()
        due, holds_calls = self._breaker.judge(changed, edited) if changed else (math.inf, False)
        if self._latest.covers.number == 0 or due <= _now() or self._needs_restart():
            _ = await self._begin(changed, edited, is_asked_for=False)
            return None
        self._held_back = set() if holds_calls else changed
        if not holds_calls and self._latest.is_over:
            self._cover(self._looks.newest.number)
        return None if due == math.inf else due - _now()

    def _needs_restart(self) -> bool:
        # After a start that failed, the next try waits until somebody asks again.
        return self._latest.covers.number < self._looks.newest.number and self._target.is_lost()

    async def _begin(
        self, changed: set[str], edited: set[str], is_asked_for: bool
    ) -> asyncio.Task[Receipt | GenswapError]:
        """Returns once the supervisor has the order, so that a later one can take its place."""
        began = _now()
        is_in_doubt, self._held_back = self._latest.is_in_doubt, set()
        swap = self._latest = _Swap(self._looks.newest, changed)
        self._breaker.start_began(changed, edited, began)
        path = ""
        try:
            if self._target.is_lost():
                await self._target.start()
            if self.build is not None:
                await self._build(self.build, swap)
            path = self._source.bundle(self._target.state, swap.covers.files, is_in_doubt)
        except Exception as error:
            swap.error = _tellable(error)
        return self._own(self._finish(swap, path, is_asked_for, began))

    async def _build(self, build: Build, swap: _Swap) -> None:
        """Build again while it may have missed a save. What remains gets a swap of its own."""
        await build.await_new_second()
        await self._looks.update()
        for _ in range(MOST_BUILDS):
            swap.covers = before = self._looks.newest
            failure = await build.run()
            await self._looks.update()
            after = self._looks.newest
            if not self._outputs.saves_between(before.files, after.files, failure is None):
                swap.covers, swap.is_rushed = after, False
                break
        if failure is not None:
            raise failure

    async def _finish(
        self, swap: _Swap, path: str, is_asked_for: bool, began: float
    ) -> Receipt | GenswapError:
        outcome: Receipt | GenswapError
        try:
            outcome = swap.error or await self._target.deploy(path, is_asked_for)
        except Exception as error:
            outcome = swap.error = _tellable(error)
        swap.was_deployed = bool(path)
        # What the start has written must be told from the agent's next save.
        await self._looks.update()
        swap.is_over = True
        if swap is self._latest:
            self._breaker.start_ended(_now())
        # A later swap may mend what made this one fail, and has then the last word.
        if swap is self._latest or (swap.error is None and swap.covers.number > self._covered):
            self._decided = swap
            self._cover(swap.covers.number)
        self._news.set()
        has_swapped = isinstance(outcome, Receipt) and outcome.previous and outcome.started
        if has_swapped and self._target.is_wrapped:  # The log names the files only of a bundle.
            what = _listed(swap.changed) or "no watched file"
            said = f"genswap: {what} changed; swapped in {(_now() - began) * 1000:.0f} ms"
            print(printable(said), file=sys.stderr)
        return outcome

    def _own(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that ends with `run`, so that no build or deploy goes on into the stop."""
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _cover(self, number: int) -> None:
        if number > self._covered:
            self._covered = number
            self._progress.set()
            self._progress = asyncio.Event()

    async def _until_covered(self, number: int) -> None:
        while self._covered < number:
            await self._progress.wait()


def _tellable(error: Exception) -> GenswapError:
    """Whatever goes wrong must end the swap, since calls are waiting for that."""
    if isinstance(error, GenswapError):
        return error
    return DeployFailedError(f"The swap has failed: {error!r}.", "Save again, or restart genswap.")


def _now() -> float:
    return asyncio.get_running_loop().time()


def _listed(paths: set[str]) -> str:
    return ", ".join(sorted(paths)[:10])
