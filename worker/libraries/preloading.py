"""Loads libraries before a plugin is known. How far ahead that may be depends on the import:

in a template, for all its forks    if nothing below applies
in a spare, for one worker          the import holds a native thread, a descriptor or shared
                                    memory, or has drawn something at random
in the worker itself                the import is too early: see `watcher.py`

What is loaded ahead is what an earlier worker loaded, step by step. `follower.py` sees to it that
the next plugin takes the same steps.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from ...protocol.bundle.imports import is_standard, top_of
from ...protocol.messages import Load, Step, TooEarly
from ...protocol.processes.births import Ahead, Birth
from ..children import nothing_borrowed
from ..threads.real import threads_are_green
from . import surroundings
from .costs import Costs
from .library_files import LibraryFiles
from .modules import is_step
from .own_packages import OwnPackages
from .randomness import Randomness
from .watcher import Taken, Watcher


def _exercise_pydantic(pydantic: Any) -> None:
    class Warm(pydantic.BaseModel):  # type: ignore[misc]
        text: str
        numbers: list[int] | None = None

    Warm.model_json_schema()


# Slow first uses that are more than imports: pydantic's first model reads the metadata of every
# installed distribution.
_FIRST_USES: dict[str, Callable[[Any], None]] = {"pydantic": _exercise_pydantic}


class Libraries:
    def __init__(
        self, birth: Birth, opened: Callable[[Load], AbstractContextManager[None]]
    ) -> None:
        """Within `opened`, the helpers of a bundle can be imported."""
        self._opened = opened
        self.files = LibraryFiles(birth.supervisor_began_ns, birth.born_ns)
        self.randomness = Randomness()
        self.watcher = Watcher(self.randomness.note_draw)
        self.own = OwnPackages()
        self.costs = Costs()
        self.ahead: list[Taken] = []
        self.loaded_by_extra: dict[str, Step] = {}  # By module.
        self.survives_fork = True
        self.are_for_command = False
        self._checked_at = 0.0
        self._changed: bytes | None = None

    def preload(self, ahead: Ahead) -> None:
        """Load what is not loaded yet. A failure is left for the plugin to meet itself."""
        self.are_for_command = ahead.is_for_command
        with nothing_borrowed() if ahead.is_for_command else contextlib.nullcontext():
            self._preload(ahead)

    def _preload(self, ahead: Ahead) -> None:
        watcher = self.watcher
        wanted = (*(step.name for step in ahead.steps), *ahead.extras)
        new = [each for each in wanted if each not in watcher.tried]
        if all(map(is_standard, new)):
            for each in new:
                watcher.try_if_known(each)
            return
        if ahead.bundle is not None:  # The copy that the earlier steps used may be gone by now.
            self.own.move_to(ahead.bundle.folder)
        held, start = _holdings(), surroundings.look()
        self.costs.prepare()
        with self.randomness.watch(), self.costs.watch():
            change = self._take_steps(ahead)
            with self._as_part_of_last_step():
                for each in ahead.extras:
                    self._try_extra(Step(each, change), ahead.bundle)
                self.exercise()
        surroundings.put_back(start, change, [each.effect for each in self.ahead])
        if watcher.too_early is None and (kind := self.own.find_paths()):
            first = next(it.step.name for it in self.ahead if it.modules & self.own.modules.keys())
            cause = f"keeps a path of the bundle in a {kind}, where it cannot be replaced"
            watcher.too_early = TooEarly(first, cause, lasts=True)
        self.files.also_check(watcher.inputs.read)
        # A fork would lose a thread with its locks held, and share a descriptor or a mapping.
        holds_more = any(now > before for now, before in zip(_holdings(), held, strict=True))
        self.survives_fork &= not (holds_more or threads_are_green())

    def exercise(self) -> None:
        """Get the slow first use of a library over with, before a plugin waits for it."""
        for name, use in _FIRST_USES.items():
            if name in sys.modules:
                with contextlib.suppress(Exception):
                    use(sys.modules[name])

    def changed_file(self, since: float) -> bytes | None:
        """A file that the libraries have used or looked for, and which is no longer as it was.

        A look that began after `since` on the monotonic clock is not repeated, but for the
        folders that packages are installed in: a deploy may have run uv after that look.
        """
        if self._changed is None and self._checked_at <= since:
            self._checked_at = time.monotonic()
            self._changed = self.files.first_changed() or self.watcher.inputs.first_that_moved()
        return self._changed or self.files.first_installed()

    def _take_steps(self, ahead: Ahead) -> bytes:
        """Returns the change under which the last was taken."""
        earlier = {each.step.name: each for each in self.ahead}
        self.ahead, change = [], b""
        for step in ahead.steps:
            surroundings.repeat(step.change, change)
            change = step.change
            if step.name in earlier:
                surroundings.put(earlier[step.name].effect)
                self.ahead.append(earlier[step.name])
            elif is_step(step.name):
                self.ahead.append(self._take(step, ahead.bundle))
            else:
                with self._as_part_of_last_step():
                    self._try_extra(step, ahead.bundle)
        return change

    def _take(self, step: Step, bundle: Load | None) -> Taken:
        if bundle is None or top_of(step.name) not in bundle.imports.own:
            taken = self.watcher.take(step)
        else:
            with self._opened(bundle):
                taken = self.watcher.take(step, bundle)
                self.own.take_note(taken.modules, self.watcher.inputs)
        taken.error, taken.effect = None, surroundings.redoable(taken.effect)
        return taken

    def _try_extra(self, extra: Step, bundle: Load | None) -> None:
        if not self.watcher.try_if_known(extra.name):
            self.loaded_by_extra |= dict.fromkeys(self._take(extra, bundle).modules, extra)

    @contextlib.contextmanager
    def _as_part_of_last_step(self) -> Iterator[None]:
        """What the block sets counts as that step's effect, and so is undone and redone with it."""
        start = surroundings.look()
        yield
        if self.ahead:
            effect = surroundings.difference(start, surroundings.look())
            self.ahead[-1].effect |= surroundings.redoable(effect)


def _holdings() -> tuple[int, int, int]:
    """How many threads, descriptors and pieces of shared memory this process has."""
    if sys.platform != "linux":
        return 0, 0, 0  # Nothing is forked there.
    with open("/proc/self/maps", "rb") as maps:
        shared = maps.read().count(b" rw-s ")
    return len(sys._current_frames()), len(os.listdir("/proc/self/fd")), shared
