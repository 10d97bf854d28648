"""Adds generators, and readers that take, stall or leave: clients, handlers, and lists."""

from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule
from simulated_streams import Item, Reader

from genswap.protocol import values
from genswap.protocol.outcomes import Reason
from genswap.supervisor.model.items import Items

from . import accounts
from .swapping import Swapping, any_one, pick, tools

MOST_AHEAD = 1024
counts = st.sampled_from([1, 1, 2, 600, 1100])


class CheckingReader(Reader):
    def give(self, item):
        assert self.call is None or self.call.outcome is None, "an item came after the end"
        super().give(item)
        assert self.ahead <= MOST_AHEAD


class Streaming(Swapping):
    def __init__(self):
        super().__init__()
        self.gated = set()  # The attempts whose items must pass a gate, by call ID and number.
        self.passed = set()  # The items that have.
        self.world.on_finish = self.note_ending

    def forget_clients(self):
        super().forget_clients()
        self.readers = {}  # Each with the number of its items that have been checked.
        self.totals = {}  # By call ID, how many items its generator had yielded at its end.

    @rule(tool=tools, count=st.sampled_from([0, 1, 1100]))
    def stream(self, tool, count):
        self.open_stream(tool, count)

    def open_stream(self, tool, count, **fields):
        reader = CheckingReader()
        reader.call = self.submit(tool, items=Items(reader.give), **fields)
        if reader.call is not None:
            self.readers[reader] = 0
            if count:
                self.world.settle()
                if running := self.world.run_of(reader.call):
                    self.generate(*running, count)

    @rule(index=any_one, count=counts, asks=st.booleans())
    def handler_yields(self, index, count, asks):
        if running := pick((each for each in self.acting() if "#" not in each[1].key), index):
            self.generate(*running, count, asks)

    def generate(self, worker, run, count, asks=True):
        if " h" in run.generation and not self.call_of(worker, run).skips_hooks:
            self.gated.add((run.call_id, run.number))
        self.world.generate(worker, run, count, asks)

    @rule(index=any_one, tool=tools, count=st.sampled_from([0, 1, 1100]))
    def handler_reads(self, index, tool, count):
        if running := self.requester(index):
            before = {run.attempt for _, run in self.world.running()}
            self.readers.setdefault(self.world.pull(*running, tool), 0)
            for worker, run in self.acting():
                if run.attempt not in before and "#" not in run.key:
                    self.generate(worker, run, count)

    @rule(index=any_one)
    def handler_stops_reading(self, index):
        reading = [each for each in self.acting() if self.world.handling(*each).reader]
        if running := pick(reading, index):
            self.world.leave_stream(*running)

    @rule(index=any_one)
    def generator_saves_a_checkpoint(self, index):
        if running := pick((it for it in self.acting() if self.world.handling(*it).yielded), index):
            self.world.request(*running, "checkpoint")

    @rule(index=any_one, ends=st.booleans())
    def generator_aborts_and_any_retry_yields(self, index, ends):
        if running := pick((it for it in self.acting() if "#" not in it[1].key), index):
            call = self.call_of(*running)
            self.generate(*running, 1)
            self.world.finish(*running, Reason.ABORT)
            self.world.pass_time(0.5)
            if running := self.world.run_of(call):
                self.generate(*running, 1)
                if ends and self.world.can_act(*running):
                    self.world.finish(*running)

    @rule(index=any_one)
    def waiting_generator_is_cancelled_by_its_plugin(self, index):
        waiting = [each for each in self.world.running() if self.world.handling(*each).room_request]
        if running := pick(waiting, index):
            self.world.withdraw(*running, self.world.handling(*running).room_request)
            self.world.finish(*running, Reason.ABORT)

    @rule(index=any_one, count=counts)
    def reader_takes(self, index, count):
        if reader := pick(self.open_readers(), index):
            self.world.take(reader, count)

    @rule(index=any_one)
    def reader_leaves(self, index):
        if reader := pick(self.open_readers(), index):
            self.calls.remove(reader.call)
            self.world.core.calls.abandon(reader.call, Reason.DISCONNECT)

    def open_readers(self):
        return [each for each in self.readers if each.call and each.call.outcome is None]

    def note_ending(self, worker, run, reason):
        if reason or self.world.is_halted(worker, run):
            return
        if run.key == "after_call#0":
            if isinstance(result := values.unpack(run.payload)["result"], list):
                self.passed.add(Item(*result))
        elif yielded := self.world.handling(worker, run).yielded:
            self.totals[run.call_id] = yielded

    def check_items(self, items, start=0):
        for index, item in enumerate(items[start:], start):
            if item is not None:  # That is the one result of a tool that did not yield.
                assert item.index == index, "an item was lost, repeated or reordered"
                assert item[:2] not in self.gated or item in self.passed, "it has skipped its gate"

    def check_end(self, call):
        super().check_end(call)
        if call.outcome.error is None and call.id in self.totals:
            assert call.items.count == self.totals[call.id]
            if call.items.reader is None:
                items = [Item(*each) for each in values.unpack(call.outcome.value)]
                assert len(items) == self.totals[call.id]
                self.check_items(items)

    @invariant()
    def each_reader_has_the_items_of_one_attempt_in_order(self):
        for reader, checked in self.readers.items():
            self.check_items(reader.items, checked)
            self.readers[reader] = len(reader.items)
            first = next(iter(reader.items), None)
            assert first is None or first[:2] == reader.items[-1][:2]
            assert reader.ahead <= MOST_AHEAD
            has_ended = reader.call.state == "completed" if reader.call else reader.has_ended
            if has_ended and not reader.error:
                assert len(reader.items) == (self.totals[first.call_id] if first else 1)

    @invariant()
    def a_generator_waits_only_for_its_gate_its_reader_or_a_slot(self):
        for reader in self.open_readers():
            running = self.world.run_of(reader.call)
            if running and self.world.handling(*running).room_request:
                worker, is_behind = running[0], reader.ahead > MOST_AHEAD / 2
                is_at_gate = any(child.target for child in reader.call.children or ())
                is_full = not (worker.has_room(False) and accounts.is_at_rest(self.world))
                assert is_at_gate or is_behind or is_full or self.world.is_halted(*running)

    def unblock(self):
        super().unblock()
        for reader in self.open_readers():
            self.world.take(reader, MOST_AHEAD)
