"""Says which pool a plugin's next worker comes from, and teaches the pools what workers import.

A choice here is only a good guess, since the spare itself refuses a plugin that does not fit.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from itertools import takewhile
from weakref import WeakKeyDictionary

from ...protocol import messages
from ...protocol.messages import Load, Step
from ..model.launch import Launch
from ..model.seat import Seat
from .pools import Pool, Process, libraries_among

_MOST_REFUSALS = 3


@dataclass
class _Lesson:
    """What a seat's latest worker has imported."""

    steps: tuple[Step, ...]
    extras: list[str]
    bytecode: list[str]
    load: Load
    source: Pool  # Where its process came from.
    source_steps: tuple[Step, ...]  # What that pool loaded at the time.
    is_new: bool = True


class Pools:
    def __init__(self, forks: bool) -> None:
        self._forks = forks
        self.open: list[Pool] = []
        self._homes: dict[tuple[str, Launch], Pool] = {}  # By the plugin's name.
        # Each plugin's latest steps, and how often in a row their settings have changed.
        self._reports: dict[tuple[str, Launch], tuple[tuple[Step, ...], int]] = {}
        self._lessons: WeakKeyDictionary[Seat, _Lesson] = WeakKeyDictionary()

    def choose(self, seat: Seat, load: Load, refusals: int) -> Pool:
        """`refusals` counts the spares that have refused this worker.

        After a refusal we take a pool that loads exactly the plugin's leading imports. Its spare
        may refuse too, if an import ran too early or a file has changed. So the last resort is a
        pool that loads nothing, whose spare has no reason to.
        """
        imports, home = load.imports, self._homes.get((seat.name, seat.launch))
        first = imports.leading if refusals < _MOST_REFUSALS else ()
        origin = (first, load.folder if imports.own else "")
        pools = [pool for pool in self.open if pool.launch == seat.launch]
        if refusals:
            pools = [pool for pool in pools if pool.origin == origin]
        else:
            leading, every = libraries_among(imports.leading), imports.every()
            if home is not None and set(seat.copy.changed) - {load.entry}:
                home.try_again()  # An edit of another file may have removed the obstacle.
            if home is not None and _is_crowded(home, load) and set(leading) - set(home.libraries):
                home = None  # One new template costs less than an import in each of many workers.
            pools = [
                pool
                for pool in pools
                if (every.issuperset(pool.libraries) and (pool is home or pool.is_for(leading)))
                or (load.command and pool is home)  # Only its worker reads a command's imports.
            ]
        if pools:
            return max(pools, key=lambda pool: (len(pool.libraries), pool is home))
        pool = self._add(seat.launch)
        pool.origin = origin
        _teach(pool, tuple(map(Step, first)), load)
        return pool

    def note(self, seat: Seat, process: Process, ready: messages.Ready) -> None:
        """Keep a worker's imports for `settle`, so that a failed deploy teaches no pool."""
        assert process.load is not None
        steps, key = process.pool.allowed(ready.steps), (seat.name, seat.launch)
        before, changes = self._reports.get(key, ((), 0))
        earlier = {step.name: step for step in before}
        steady = tuple(takewhile(lambda step: earlier.get(step.name, step) == step, steps))
        changes = 0 if steady == steps else changes + 1
        self._reports[key] = steps, changes
        if changes > 1:  # A setting that differs at each start would cost a template each time.
            steps = steady
        extras = ready.extras if steps == ready.steps else []
        self._lessons[seat] = _Lesson(
            steps, extras, ready.bytecode, process.load, process.pool, process.steps
        )

    def why_not_ready(self, seat: Seat, process: Process) -> str:
        """A clause for the warning about a slow start, or nothing if no cause is known."""
        causes = [*process.refusals]
        causes += [it.explained() for it in process.pool.held_back.values() if it.lasts]
        if self._reports.get((seat.name, seat.launch), ((), 0))[1] > 1:
            causes.append("what the plugin sets before importing it has differed at each start")
        return next(iter(causes), "")

    def settle(self, seats: list[Seat]) -> Counter[Pool]:
        """Give each live seat a home that loads what it imports. Counts the replicas of each."""
        used: Counter[Pool] = Counter()
        homeless = []
        for seat in seats:
            home, lesson = self._homes.get((seat.name, seat.launch)), self._lessons.get(seat)
            if lesson is not None and (home is None or lesson.is_new):
                homeless.append((seat, lesson))
            elif home is not None:
                used[home] += len(seat.replicas)
        # Those that need nothing new go first, so that their pool is not changed under them.
        for seat, lesson in sorted(homeless, key=lambda each: len(each[1].steps)):
            home = self._homes[seat.name, seat.launch] = self._home_for(seat, lesson, used)
            lesson.is_new = False
            used[home] += len(seat.replicas)
        names = {seat.name for seat in seats}
        self._homes = {key: pool for key, pool in self._homes.items() if key[0] in names}
        live = {(seat.name, seat.launch) for seat in seats}
        self._reports = {key: report for key, report in self._reports.items() if key in live}
        return used

    def remove(self, pool: Pool) -> None:
        self.open = [each for each in self.open if each is not pool]
        self._homes = {key: each for key, each in self._homes.items() if each is not pool}

    def _home_for(self, seat: Seat, lesson: _Lesson, used: Counter[Pool]) -> Pool:
        source, steps = lesson.source, lesson.source.allowed(lesson.steps)
        pools = [pool for pool in self.open if pool.launch == seat.launch]
        pools.sort(key=lambda pool: pool is not source)
        if seat.launch.own_packages:  # Another pool may have another version of them.
            pools = [it for it in pools if it is source or _is_from_same_copy(it, lesson.load)]
        pool = next((pool for pool in pools if pool.steps == steps), None)
        if pool is None:
            # The worker has shown that these steps can be taken on top of what its spare had.
            is_as_it_was = source in pools and source.steps is lesson.source_steps
            pool = source if is_as_it_was and source not in used else self._add(seat.launch)
            pool.held_back |= source.held_back
        _teach(pool, steps, lesson.load)
        pool.origin, pool.bytecode = None, lesson.bytecode
        pool.learn_extras(lesson.extras)
        return pool

    def _add(self, launch: Launch) -> Pool:
        self.open.append(pool := Pool(launch, self._forks and launch.is_warm))
        return pool


def _is_crowded(pool: Pool, load: Load) -> bool:
    """Whether other plugins of this very deploy have taken all its spares."""
    return not pool.spares and pool.taken_at > (load.check_since or 0)


def _is_from_same_copy(pool: Pool, load: Load) -> bool:
    return pool.bundle is not None and pool.bundle.folder == load.folder


def _teach(pool: Pool, steps: tuple[Step, ...], load: Load) -> None:
    pool.learn_steps(steps)
    pool.leading = libraries_among(load.imports.leading)
    pool.bundle = load if load.imports.own else None
