"""The two ends of a stream in the simulation: a handler that yields, and a reader."""

from dataclasses import dataclass, field
from typing import NamedTuple

from genswap.protocol import values


class Item(NamedTuple):
    """Each item says where it comes from. `index` goes on from the last checkpoint."""

    call_id: str
    attempt: int
    index: int


@dataclass(eq=False)
class Reader:
    """A client that reads a stream, or a handler that reads a `ctx.stream`."""

    items: list = field(default_factory=list)  # It has been given these, unpacked.
    taken: int = 0
    call: object = None
    opening: int | None = None  # For a handler, this is the request that opened the stream.
    pull: int | None = None  # This is its request that has no answer yet.
    has_ended: bool = False
    error: str | None = None

    @property
    def ahead(self):
        return len(self.items) - self.taken

    def give(self, item):
        value = values.unpack(item)
        self.items.append(Item(*value) if isinstance(value, list) else value)


@dataclass
class Handling:
    """What a worker knows of one run. As in a real one, a generator starts with little room."""

    yielded: int = 0
    room: int = 1
    room_request: int | None = None
    requests: set = field(default_factory=set)  # Those without an answer.
    reader: Reader | None = None

    def answered(self, answer):
        self.requests.remove(answer.request)
        if answer.request == self.room_request:
            self.room_request, (self.room, _) = None, values.unpack(answer.payload)
        elif (reader := self.reader) and answer.request == reader.pull:
            batch = values.unpack(answer.payload)
            reader.pull, reader.has_ended = None, batch is None
            reader.error = answer.error and answer.error["code"]
            for item in batch or ():
                reader.give(item)
