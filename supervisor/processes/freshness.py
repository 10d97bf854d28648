"""Finds the seats whose workers no longer run what a new worker would.

A revision covers only the bundle. This covers the rest: libraries, and the environment.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from functools import partial

from ...protocol.system.files import Marks, forget_bytecode, has_changed, mark_of
from ...protocol.text import sendable
from ..model.launch import environment_key
from ..model.seat import Seat, Worker
from ..system.side_thread import SideThread
from ..tasks.promises import Promise, kept
from .environments import Environments
from .sandbox.grants import first_replaced


class Freshness:
    def __init__(
        self, loaded_by: Callable[[Worker], Marks], environments: Environments, thread: SideThread
    ) -> None:
        self._loaded_by = loaded_by
        self._environments = environments
        self._thread = thread

    def outdated(self, seats: Collection[Seat]) -> Promise[dict[Seat, str]]:
        suspects = {}
        for seat in seats:
            loaded = [dict(marks) for it in seat.workers if (marks := self._loaded_by(it))]
            if loaded or environment_key(seat.spec) or seat.launch.confinement:
                suspects[seat] = loaded
        return self._thread.submit(partial(self._look, suspects)) if suspects else kept({})

    def _look(self, suspects: dict[Seat, list[Marks]]) -> dict[Seat, str]:
        paths = set[bytes]().union(*(marks for loaded in suspects.values() for marks in loaded))
        now = {path: mark_of(path) for path in paths}
        causes = {}
        for seat, loaded in suspects.items():
            changed = [
                os.fsdecode(path)
                for marks in loaded
                for path, mark in marks.items()
                if has_changed(mark, now[path])
            ]
            confinement = seat.launch.confinement
            if confinement is None:
                for path in changed:
                    forget_bytecode(path)
            elif changed:  # It may have named any path, and passes over stale bytecode by itself.
                self._environments.doubt(seat)
            if changed:
                causes[seat] = sendable(f"the library file {changed[0]} has changed")
            elif confinement and (replaced := first_replaced(confinement)):
                causes[seat] = sendable(f"{replaced}, which its sandbox allows, has been replaced")
            elif problem := self._environments.problem(seat):
                causes[seat] = problem
        return causes
