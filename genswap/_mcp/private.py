"""A supervisor of the front's own: started for it, kept running, and deployed to on each edit."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import hashlib
import itertools
import os
import sys
import tempfile
from pathlib import Path

import msgspec

from .._client.asynchronous import AsyncClient
from .._client.child import Supervisor
from .._client.steps import control
from ..protocol import places
from ..protocol.errors import GenswapError
from ..protocol.results import Receipt
from ..protocol.text import printable
from ..supervisor.adapters.file_changes import Watcher
from .sources import CommandSource, Source


def claim_state(identity: str) -> str:
    """A folder that no other copy uses. The same server gets the same one, and its data, again."""
    name = f"{places.MCP_PREFIX}{hashlib.sha256(os.fsencode(identity)).hexdigest()[:6]}"
    try:
        if not os.path.isdir(places.DEFAULT_STATE):
            os.makedirs(places.DEFAULT_STATE, mode=0o700, exist_ok=True)
            Path(places.DEFAULT_STATE, ".gitignore").write_text("*\n")
        for number in itertools.count(1):
            folder = os.path.abspath(f"{places.DEFAULT_STATE}/{name}-{number}")
            os.makedirs(folder, mode=0o700, exist_ok=True)
            lock = os.open(f"{folder}/front.lock", os.O_RDWR | os.O_CREAT, 0o600)
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Held until we exit.
                if not places.owner(folder):
                    return folder
            os.close(lock)
    except OSError:
        pass  # Some agents start their servers in `/`.
    return tempfile.mkdtemp(prefix=f"genswap-{name}-")


class PrivateSupervisor:
    def __init__(self, source: Source, state: str, client: AsyncClient) -> None:
        self._source = source
        self.state = state
        self.is_wrapped = isinstance(source, CommandSource)
        self._client = client
        self._supervisor = Supervisor(state=state)
        self._seen: dict[str, str] | None = None
        self._turn = asyncio.Lock()
        self._dirty = asyncio.Event()

    async def start(self) -> None:
        """Also after it has died."""
        await asyncio.to_thread(self._supervisor.stop)
        is_ours = Path(self.state, "front.lock").exists() and not places.owner(self.state)
        if isinstance(self._source, CommandSource) and is_ours:
            # There is nothing to resume: the command runs from what is on disk.
            for path in Path(self.state).glob("journal.sqlite*"):
                path.unlink()
        await asyncio.to_thread(self._supervisor.__enter__)
        self._seen = None

    def stop(self) -> None:
        self._supervisor.stop()

    async def deploy(self, force: bool = False) -> Receipt | None:
        """None if nothing has changed."""
        source, state, driver = self._source, self.state, self._client._driver
        is_command = isinstance(source, CommandSource)
        async with self._turn:
            before, files = self._seen, await asyncio.to_thread(source.look)
            if files == before and not force:
                return None
            self._seen = files
            began = asyncio.get_running_loop().time()
            # A command may depend on files that are not watched, so only a restart is sure.
            order = {"path": source.bundle(state, files), "force": force and is_command}
        reply = await driver.run(control(driver, "deploy", {**order, "provisional": not force}))
        receipt = msgspec.msgpack.decode(reply, type=Receipt)
        if before is not None and is_command and receipt.started:
            changed = sorted({path for path, _ in before.items() ^ files.items()})
            took = (asyncio.get_running_loop().time() - began) * 1000
            what = ", ".join(changed[:10]) or "no watched file"
            print(printable(f"genswap: {what} changed; swapped in {took:.0f} ms"), file=sys.stderr)
        return receipt

    async def watch(self) -> None:
        if not self._source.watched:
            return
        loop = asyncio.get_running_loop()
        with contextlib.closing(Watcher(self._source.watched, self.state, loop, self._dirty.set)):
            async with asyncio.TaskGroup() as deploys:
                while await self._dirty.wait():
                    self._dirty.clear()
                    deploys.create_task(self._deploy_quietly())

    async def _deploy_quietly(self) -> None:
        with contextlib.suppress(GenswapError, OSError):  # The log and the agent are told.
            await self.deploy()
