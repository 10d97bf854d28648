"""Hypothesis drives the core through any order of events and failures.

The rules and the invariants are in `support/machines/`. A machine with few rules tells deep stories
about one feature, and the last one mixes them all.
"""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import rule
from machines.ending import Ending
from machines.routing import Routing, pins
from machines.streaming import Streaming
from machines.swapping import Swapping, any_one, pick, tools

# These tests only compute, so their limit grows with the number of examples that is asked for.
pytestmark = pytest.mark.timeout(3 * settings().max_examples)


class Everything(Streaming, Routing, Ending):
    @rule(tool=tools, count=st.sampled_from([0, 1, 1100]), pin=pins, index=any_one)
    def routed_stream(self, tool, count, pin, index):
        hold, session = pick([None, *self.holds], index), self.session(index)
        self.open_stream(tool, count, hold=hold, pinned=self.pin(pin), session=session)

    @rule(pin=pins)
    def pinned_session_opens(self, pin):
        self.world.begin(self.world.core.sessions.start(None, self.pin(pin)))


def case_of(machine):
    machine.TestCase.settings = settings(stateful_step_count=80)
    return machine.TestCase


TestSwapping = case_of(Swapping)
TestEnding = case_of(Ending)
TestStreaming = case_of(Streaming)
TestRouting = case_of(Routing)
TestEverything = case_of(Everything)
