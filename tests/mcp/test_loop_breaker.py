"""Which writers the loop breaker takes for the server itself, under a fake clock."""

import heapq
import itertools
import math

import pytest

from genswap._mcp.saves.loops import LoopBreaker


class World:
    """One watched file. A start takes `start` seconds, and writes it at each of `echoes`."""

    def __init__(self, start, echoes=(), saves=()):
        self.breaker, self.starts = LoopBreaker(), []
        self.is_pending = self.holds_calls = False
        self._start, self._echoes = start, echoes
        self._queue, self._order = [], itertools.count()
        self._begin(0)
        for at in saves:
            self._at(at, self._write)

    def run(self, until=600):
        while self._queue and self._queue[0][0] <= until:
            now, _, action = heapq.heappop(self._queue)
            action(now)
            if self.is_pending:
                due, self.holds_calls = self.breaker.judge({"file"}, {"file"})
                if due <= now:
                    self._begin(now)
                elif due != math.inf and action is not id:
                    self._at(due, id)
        return self

    def _at(self, time, action):
        heapq.heappush(self._queue, (time, next(self._order), action))

    def _write(self, now):
        self.breaker.files_changed(now)
        self.is_pending = True

    def _begin(self, now):
        changed = {"file"} if self.is_pending else set()
        self.breaker.start_began(changed, changed, now)
        self.starts.append(now)
        self.is_pending = False
        self._at(
            now + self._start, lambda end: self.starts[-1] == now and self.breaker.start_ended(end)
        )
        for lag in self._echoes:
            self._at(now + lag, self._write)


@pytest.mark.parametrize("start", [0.01, 0.1, 3, 20])
@pytest.mark.parametrize("share, after", [(0.1, 0), (0.9, 0), (1, 0.2), (1, 1)])
def test_a_server_that_writes_at_its_start_or_its_exit_is_stopped(start, share, after):
    world = World(start, echoes=[start * share + after]).run()
    assert len(world.starts) <= 10 and world.is_pending and not world.holds_calls


@pytest.mark.parametrize("start", [0.01, 0.1, 1, 8])
@pytest.mark.parametrize("pace", [0.02, 0.1, 0.25, 0.4, 0.7, 1.2, 3, 7])
@pytest.mark.parametrize("count", [12, 60])
def test_the_last_of_many_saves_at_any_pace_is_swapped_in(start, pace, count):
    saves = [pace * number for number in range(1, count + 1)]
    world = World(start, saves=saves).run()
    assert not world.is_pending and world.starts[-1] >= saves[-1]


def test_a_later_edit_of_the_file_that_the_server_writes_is_swapped_in():
    world = World(0.1, echoes=[0.05], saves=[100]).run()
    assert len([at for at in world.starts if at >= 100]) == 1


def test_a_file_that_never_lies_still_is_named_and_holds_no_call():
    world = World(0.1, saves=[number / 20 for number in range(1, 2000)]).run(until=60)
    assert len(world.starts) <= 10 and world.is_pending and not world.holds_calls
