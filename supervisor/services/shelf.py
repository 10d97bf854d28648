"""Keeps the arguments of a long queue of jobs on disk, and reads them back as the queue moves.

A job is in line from when it is set going until it first starts or asks. Once a line holds enough
bytes, later jobs give up their arguments and wait here, in order. Each plugin has one line for its
plain functions and one for its coroutines, since neither kind waits for the other.
"""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from functools import partial

from ...protocol.outcomes import failed
from ..calls.machine import Calls
from ..model.call import Call
from ..model.call_parts import ANONYMOUS
from ..model.ports import Ports
from ..model.routing import Routing
from ..tables import job_tables
from ..tables.retry import until_stored
from ..tasks.promises import Promise
from ..tasks.scopes import Scope
from .job import damage, is_whole, origin_in

MOST_BYTES = 8 * 1024 * 1024  # For each line.
_PAGE = 200  # At most so many jobs are read back at a time.


class _Line:
    def __init__(self) -> None:
        self.size = 0
        self.shelved: deque[Call] = deque()
        self.is_taking_down = False
        self.room: Promise[None] | None = None


class Shelf:
    def __init__(self, ports: Ports, scope: Scope, routing: Routing, calls: Calls) -> None:
        self._journal = ports.journal
        self._timers = ports.timers
        self._scope = scope
        self._routing = routing
        self._calls = calls
        self._lines: defaultdict[tuple[str, bool], _Line] = defaultdict(_Line)
        self._places: dict[str, tuple[_Line, int]] = {}  # By ID, the line and the job's size.

    def submit(self, call: Call) -> None:
        line = self._line_for(call.name)
        if not line.is_taking_down and line.size < MOST_BYTES:
            self._put_in(line, call)
            return
        call.payload, call.origin = b"", ANONYMOUS
        self._calls.register(call)
        line.shelved.append(call)
        if not line.is_taking_down:
            self._scope.start(self._take_down(line))

    def leave_line(self, id: str) -> None:
        """The job has started, asked or ended."""
        if id in self._places:
            line, size = self._places.pop(id)
            line.size -= size
            if line.room is not None and line.size < MOST_BYTES:
                room, line.room = line.room, None
                room.keep(None)

    def count(self, plugin: str) -> int:
        lines = (self._lines.get((plugin, kind)) for kind in (False, True))
        return sum(len(line.shelved) for line in lines if line)

    def _line_for(self, name: str) -> _Line:
        plugin, _, tool = name.partition(".")
        seat = self._routing.live.seats.get(plugin) if self._routing.live else None
        return self._lines[plugin, bool(seat and tool in seat.tools and seat.tools[tool].coroutine)]

    def _put_in(self, line: _Line, call: Call) -> None:
        size = len(call.payload) + call.origin.size
        self._places[call.id] = (line, size)
        line.size += size
        self._calls.submit(call)

    async def _take_down(self, line: _Line) -> None:
        line.is_taking_down = True
        while line.shelved:
            if line.size >= MOST_BYTES:
                line.room = Promise()
                await line.room
            ids = [call.id for call in itertools.islice(line.shelved, _PAGE)]
            query = partial(job_tables.orders, ids=ids, most_bytes=MOST_BYTES // 4)
            for notes in await until_stored(self._timers, partial(self._journal.read, query)):
                call = line.shelved.popleft()
                if call.is_ending:
                    continue
                if not is_whole(notes):
                    self._calls.end(call, failed(damage(call.id)))
                else:
                    call.payload, call.origin = notes["args"], origin_in(notes)
                    self._put_in(line, call)
        line.is_taking_down = False
