"""A supervisor of the front's own, with a state folder that no other copy uses."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import hashlib
import itertools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import msgspec

from .._client.asynchronous import AsyncClient
from .._client.child import Supervisor
from .._client.steps import control
from ..protocol import places
from ..protocol.results import Receipt
from .saves.build import Build
from .saves.sources import CommandSource, Source
from .saves.swaps import Swaps


class PrivateSupervisor:
    def __init__(
        self, source: Source, identity: str, state: str | None, build: Build | None, wait: float
    ) -> None:
        """Without `state`, the same `identity` gets the same folder, and its data, again."""
        self._claim: BinaryIO | None = None
        is_confined = isinstance(source, CommandSource) and source.sandbox is not None
        parent = places.beyond_project() if is_confined else places.DEFAULT_STATE
        self.state = os.path.abspath(state) if state else self._choose_folder(parent, identity)
        self.client = AsyncClient(self.state)
        self.is_wrapped = isinstance(source, CommandSource)
        self.swaps = Swaps(source, self, build, wait)
        self.on_start: Callable[[], object] = lambda: None
        self._supervisor = Supervisor(state=self.state)
        self._lock: BinaryIO | None = None  # The supervisor's own, which shows if it is deleted.

    def is_lost(self) -> bool:
        """Whether it must be started: it has ended, or `git clean` has taken its folder."""
        process = self._supervisor._process
        return not (self._lock and _exists(self._lock) and process and process.poll() is None)

    async def start(self) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None
        await asyncio.to_thread(self._supervisor.stop)
        is_ours = self._claim is not None and (_exists(self._claim) or self._take(self.state))
        if is_ours and self.is_wrapped:
            # There is nothing to resume for a command, which runs from what is on disk.
            for path in Path(self.state).glob("journal.sqlite*"):
                path.unlink()
        await asyncio.to_thread(self._supervisor.__enter__)
        self.on_start()
        self._lock = Path(self.state, places.LOCK).open("rb")  # noqa: SIM115

    def stop(self) -> None:
        self._supervisor.stop()

    async def deploy(self, path: str, is_asked_for: bool) -> Receipt:
        # A command may depend on files that are not watched, so only a restart is sure.
        force = is_asked_for and self.is_wrapped
        order = {"path": path, "force": force, "provisional": not is_asked_for}
        reply = await self.client._driver.run(control(self.client._driver, "deploy", order))
        return msgspec.msgpack.decode(reply, type=Receipt)

    def _choose_folder(self, parent: str, identity: str) -> str:
        name = f"{places.MCP_PREFIX}{hashlib.sha256(os.fsencode(identity)).hexdigest()[:6]}"
        with contextlib.suppress(OSError):  # Some agents start their servers in `/`.
            for number in itertools.count(1):
                if self._take(folder := os.path.abspath(f"{parent}/{name}-{number}")):
                    return folder
        return tempfile.mkdtemp(prefix=f"genswap-{name}-")

    def _take(self, folder: str) -> bool:
        """Make the folder, and hold it until we exit. False if another copy has it."""
        if not (parent := Path(folder).parent).is_dir():
            parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            (parent / ".gitignore").write_text("*\n")
        os.makedirs(folder, mode=0o700, exist_ok=True)
        claim = Path(folder, "front.lock").open("ab")  # noqa: SIM115
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not places.owner(folder):
                self._claim = claim
                return True
        claim.close()
        return False


def _exists(file: BinaryIO) -> bool:
    return os.fstat(file.fileno()).st_nlink > 0
