"""A deploy's entry in the journal. It is on disk before the switch, and is erased if none comes."""

from __future__ import annotations

from functools import partial

from ..model.history import Entry
from ..model.launch import Copy
from ..model.ports import Ports
from ..tables import deploy_tables
from ..tables.retry import until_stored
from ..tasks.promises import Promise, first, kept


class Commit:
    """Without an `entry`, as at a start or in a dry run, there is nothing to store."""

    def __init__(self, ports: Ports, entry: Entry | None, copy: Copy) -> None:
        self._ports = ports
        self._copy = copy
        self._stored: Promise[None] | None = None
        self.entry = entry

    def write(self) -> Promise[None]:
        """Kept once it is on disk. A deploy asks early too, to overlap the sync with the start."""
        if self._stored is None:
            entry = self.entry
            self._stored = self._ports.store.record(entry, self._copy) if entry else kept(None)
        return self._stored

    async def take_back(self) -> None:
        """A deploy that is answered as failed must not be live after a restart."""
        if self.entry is not None and self._stored is not None:
            await first(self._stored)
            if self._stored.error is None:
                erase = partial(deploy_tables.erase, serials=[self.entry.serial])
                await until_stored(self._ports.timers, lambda: self._ports.journal.write(erase))
