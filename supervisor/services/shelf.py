"""Keeps the arguments of a long queue of jobs on disk, and reads them back as the queue moves.

A job is in line from when it is set going until it first starts or asks. Once a plugin's line
holds enough bytes, later jobs give up their arguments and wait here, in order.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict, deque
from functools import partial

from ...protocol.outcomes import failed
from ..calls.machine import Calls
from ..model.call import Call
from ..model.ports import Ports
from ..tables import job_tables
from ..tables.retry import until_stored
from ..tasks.promises import Promise
from ..tasks.scopes import Scope
from .job import damage

MOST_BYTES = 8 * 1024 * 1024  # For each plugin.
_PAGE = 200  # At most so many jobs are read back at a time.


class Shelf:
    def __init__(self, ports: Ports, scope: Scope, calls: Calls) -> None:
        self._journal = ports.journal
        self._timers = ports.timers
        self._scope = scope
        self._calls = calls
        self._in_line: dict[str, Call] = {}  # By ID.
        self._bytes: Counter[str] = Counter()  # This and the next two are by plugin.
        self._shelved: dict[str, deque[Call]] = {}
        self._room: defaultdict[str, Promise[None]] = defaultdict(Promise)

    def submit(self, call: Call) -> None:
        plugin = _plugin_of(call)
        if plugin not in self._shelved and self._bytes[plugin] < MOST_BYTES:
            self._put_in_line(call)
            return
        call.payload = b""
        self._calls.register(call)
        if plugin in self._shelved:
            self._shelved[plugin].append(call)
        else:
            self._shelved[plugin] = deque([call])
            self._scope.start(self._take_down(plugin))

    def leave_line(self, id: str) -> None:
        """It has started, asked or ended."""
        if (call := self._in_line.pop(id, None)) is not None:
            plugin = _plugin_of(call)
            self._bytes[plugin] -= len(call.payload)
            if self._bytes[plugin] < MOST_BYTES and plugin in self._room:
                self._room.pop(plugin).keep(None)

    def _put_in_line(self, call: Call) -> None:
        self._in_line[call.id] = call
        self._bytes[_plugin_of(call)] += len(call.payload)
        self._calls.submit(call)

    async def _take_down(self, plugin: str) -> None:
        shelved = self._shelved[plugin]
        while shelved:
            if self._bytes[plugin] >= MOST_BYTES:
                await self._room[plugin]
            ids = [call.id for call in itertools.islice(shelved, _PAGE)]
            query = partial(job_tables.arguments, ids=ids, most_bytes=MOST_BYTES // 4)
            for args in await until_stored(self._timers, partial(self._journal.read, query)):
                call = shelved.popleft()
                if call.is_ending:
                    continue
                if args is None:
                    self._calls.end(call, failed(damage(call.id)))
                else:
                    call.payload = args
                    self._put_in_line(call)
        del self._shelved[plugin]


def _plugin_of(call: Call) -> str:
    return call.name.partition(".")[0]
