"""What `genswap doctor` cannot see from outside: damage, outdated workers, and limits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from sqlite3 import Connection

import psutil

from ...protocol.errors import StorageFailedError
from ...protocol.results import Finding
from ...protocol.system import shortages
from ...protocol.system.threads import can_start_threads
from ..core.core import Core
from ..model.overlay import OverlayError
from ..model.seat import Seat
from ..processes import booting
from ..processes.environments import Environments
from ..processes.freshness import Freshness
from ..processes.sandbox.kernel import this_kernel
from ..storage import database
from ..storage.journal import Journal
from ..storage.overlay_files import OverlayFiles
from ..storage.store import Store
from ..system.descriptors import Descriptors
from ..system.side_thread import SideThread
from ..tables import job_tables


class Examination:
    def __init__(
        self,
        core: Core,
        journal: Journal,
        store: Store,
        overlay_files: OverlayFiles,
        freshness: Freshness,
        environments: Environments,
        descriptors: Descriptors,
        thread: SideThread,
    ) -> None:
        self._core = core
        self._journal = journal
        self._store = store
        self._overlay_files = overlay_files
        self._freshness = freshness
        self._environments = environments
        self._descriptors = descriptors
        self._thread = thread
        self.adapters: list[Callable[[], list[Finding]]] = []  # Each may add findings of its own.

    async def findings(self) -> list[Finding]:
        """This reads all that is stored, so it takes as long as the state folder is large."""
        live = self._core.routing.live
        seats = list(live.seats.values()) if live else []
        found = [await self._examine_journal()]
        with contextlib.suppress(StorageFailedError):  # The journal's finding says why.
            found += await self._store.examine(self._core.history.kept(), [it.copy for it in seats])
        found += await self._examine_libraries(seats)
        found += await self._examine_overlay(seats) if self._overlay_files.paths else []
        found += self._examine_candidate()
        found += await self._thread.submit(partial(list, _examine_sandboxes(seats)))
        pids = {it.pid: seat.name for seat in seats for it in seat.serving if it.pid}
        found += await self._thread.submit(partial(list, _examine_processes(pids)))
        found.append(self._examine_descriptors())
        return found + [finding for adapter in self.adapters for finding in adapter()]

    async def _examine_journal(self) -> Finding:
        path = self._journal.path

        def check(db: Connection) -> list[str]:
            (verdict,) = db.execute("PRAGMA integrity_check(1)").fetchone()
            if verdict != "ok":
                raise database.damaged(path, verdict.splitlines()[-1])
            return job_tables.damaged_jobs(db)

        try:
            jobs = await self._journal.read(check)
            if self._journal.failure is not None:
                await self._journal.write(database.try_writing)  # There may be room again.
        except StorageFailedError as error:
            return Finding("journal", False, error.message, error.remedy)
        if jobs:
            return Finding(
                "journal",
                False,
                f"The journal {path} has damaged records of jobs: {', '.join(jobs[:5])}.",
                "Check the disk, and start those jobs again. Their records go after seven days.",
            )
        return Finding("journal", True, "The journal is whole.")

    async def _examine_libraries(self, seats: list[Seat]) -> list[Finding]:
        for seat in seats:
            self._environments.doubt(seat)
        return [
            _outdated("libraries", seat, cause)
            for seat, cause in (await self._freshness.outdated(seats)).items()
        ] or [Finding("libraries", True, "No library has changed under a worker.")]

    async def _examine_overlay(self, seats: list[Seat]) -> list[Finding]:
        try:
            overlay = await self._overlay_files.read()
            return [
                _outdated("overlay", seat, "its values in the overlay or the env file have changed")
                for seat in seats
                if not overlay.is_in(seat)
            ] or [Finding("overlay", True, "Each worker has the values that are on disk.")]
        except OverlayError as error:
            return [Finding("overlay", False, error.message, error.remedy)]

    def _examine_candidate(self) -> list[Finding]:
        """`doctor` finds a plugin that is down in `status`, which has only the live ones."""
        candidate = self._core.routing.candidate
        return [
            Finding(
                "candidate",
                False,
                f"The candidate lacks a worker of {seat.name}; restarts so far: {seat.restarts}.",
                "`genswap discard` gives its calls back to the live generation.",
            )
            for seat in (candidate.generation.seats.values() if candidate else ())
            if not (seat.is_whole or seat.was_live)
        ]

    def _examine_descriptors(self) -> Finding:
        descriptors = self._descriptors
        limit = f"limit of {descriptors.limit:,} descriptors"
        if descriptors.is_tight():
            message = f"The supervisor is near its {limit}, and refuses further clients."
            return Finding("descriptors", False, message, shortages.DESCRIPTORS.remedy)
        slower = " Calls would be faster with 4,096." if descriptors.needs_relay else ""
        return Finding("descriptors", True, f"The supervisor has room under its {limit}.{slower}")


def _outdated(check: str, seat: Seat, cause: str) -> Finding:
    remedy = "Run `genswap deploy BUNDLE`, which gives it a fresh worker."
    if seat.builtin:
        remedy = "Restart the supervisor, since it is a built-in plugin."
    return Finding(check, False, f"The worker of {seat.name} is outdated: {cause}.", remedy)


def _examine_sandboxes(seats: list[Seat]) -> Iterator[Finding]:
    confined = {seat.name: it for seat in seats if (it := seat.launch.confinement)}
    for name, each in confined.items():
        gaps = "; ".join((*each.missing, *each.left_open))
        said = f"does not restrict {gaps}" if gaps else "is enforced in full"
        message = f"The sandbox of {name} {said}, with Landlock ABI {each.landlock_abi}."
        remedy = "Move to a machine that can, since `best_effort` only goes without."
        yield Finding("sandbox", not each.missing, message, remedy if each.missing else None)
    if not confined:
        gaps = "; ".join(this_kernel().missing())
        said = f"would not restrict {gaps}" if gaps else "would be enforced"
        yield Finding("sandbox", True, f"No plugin has a sandbox. On this machine one {said}.")


def _examine_processes(workers: dict[int, str]) -> Iterator[Finding]:
    try:
        booting.check_version()
    except booting.Upgraded as error:
        yield Finding(
            "version", False, f"No new interpreter can start: {error.cause}.", error.remedy
        )
    if not can_start_threads():
        cause, remedy = shortages.PROCESSES
        yield Finding("processes", False, f"No new worker can start: {cause}.", remedy)
    for pid, name in workers.items():
        with contextlib.suppress(psutil.Error):
            if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
                remedy = f"Wake it with `kill -CONT {pid}`, or kill it to have it restarted."
                yield Finding("plugin", False, f"The worker of {name} is suspended.", remedy)
