"""What the supervisor and a worker say to each other: each frame is a list of messages.

Waking a thread costs more than a call does, so whatever is ready travels together.
Both sides always run the same copy of this package, so the messages carry no version. Payloads
are packed values, which the supervisor passes on without reading them.

    worker      Hello ─ Loaded ──── Ready ─ Returned | Raised ... ─ Cleaned
    supervisor      Load      SetUp      Admit, Run ...        Stop

A generator sends each item as `Yielded`, and ends with `Exhausted` in place of `Returned`. Past
its first room it goes on only as far as the answers to its requests for `room` allow.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from .outcomes import CleanupReason, Reason
from .system.files import Marks
from .values import LARGE, Packed

# A worker receives on a connection named by its token, and sends on one with this suffix.
OUTBOUND = b">"
LONGEST_NAME = 2000  # Of a tool that a handler asks for. No tool has a longer one.
# A tool whose name begins with this is for the MCP front, and is not listed.
HIDDEN = "$"


class Handler(Struct, array_like=True):
    """A tool, a hook or an `every` function. `key` is unique; a tool's is its name."""

    key: str
    name: str
    hook: bool
    coroutine: bool
    timeout: float | None
    stall_timeout: float | None = None
    retries: int = 0
    retry_on_crash: bool = False
    tools: str | None = None
    description: str = ""
    input_schema: dict[str, Any] = {}
    output_schema: dict[str, Any] | None = None
    title: str | None = None
    annotations: dict[str, Any] = {}
    every: float | None = None

    @property
    def is_tool(self) -> bool:
        return not (self.hook or self.every)


class Imports(Struct, frozen=True, array_like=True):
    """What a plugin and its helpers import of libraries, as far as that may be loaded ahead.

    Each is `module` or `module:name`. A place reads as "app.py, line 3".
    """

    leading: tuple[str, ...] = ()  # These are imported before any of the plugin's code runs.
    later: dict[str, list[str]] = {}  # These follow quiet statements. They are listed by place.
    own: tuple[str, ...] = ()  # The bundle's packages that `preload` names, and so makes libraries.
    barrier: str = ""  # The place of the first statement that is not quiet, if an import follows.
    places: dict[str, str] = {}  # Where each top-level module is first imported.

    def every(self) -> set[str]:
        return set(self.leading).union(*self.later.values())


class Step(Struct, frozen=True, array_like=True):
    """An import that loads a library, and all that the plugin's statements had set before it."""

    name: str
    change: bytes = b""  # Only a worker reads this. See `worker/libraries/surroundings.py`.


class SlowImport(Struct, array_like=True):
    seconds: float
    module: str  # The one that cost most.
    module_seconds: float
    is_own: bool  # Whether it is the bundle's own code, and was not to be loaded ahead.
    cause: str  # What kept the libraries from being ready, as a clause, if that is known.


class _Message(Struct, tag=True, array_like=True, gc=False):
    pass


class Load(_Message):
    plugin: str
    revision: str
    generation: str
    folder: str
    source: str
    entry: str
    code: bytes | None  # The entry file, as `Source.code`.
    plugins: list[str]
    helpers: list[str]
    imports: Imports
    command: list[str] | None
    config: bytes
    threads: int
    data_dir: str
    bytecode_dir: str
    # These two are on the monotonic clock. The libraries' files must be looked at after the first.
    check_since: float | None = None
    launched_at: float = 0
    may_fork: bool = False  # This is the very interpreter that `command` names.
    has_uses: bool = False  # If so, `folder` has only a part of the bundle, and may lack `helpers`.
    working_directory: str | None = None  # For a command, if it is not the supervisor's.
    replica: int = 0
    replicas: int = 1
    debug_folder: str | None = None  # Under `--debug`, a breakpoint puts its socket here.
    sandbox: str | None = None  # If the worker is confined, this says where its table is.


class ReadAhead(_Message):
    """To a spare: its plugin is likely to need this `Ready.bytecode`."""

    bytecode: list[str]


class Check(_Message):
    """To a spare: a deploy has begun, so look at the libraries' files now."""


class SetUp(_Message):
    """Run the setups, and answer with `Ready` or `StartFailed`."""

    settings: bytes
    timeout: float


class Admit(_Message):
    """From now on `stamp` stands for this generation. Stamps not in `keep` are over."""

    stamp: int
    generation: str
    revision: str
    settings: bytes
    keep: list[int]


class Run(_Message):
    attempt: int
    stamp: int
    generation: str
    key: str
    payload: Packed
    call_id: str
    number: int
    timeout: float | None
    session: str | None = None
    restored: bytes | None = None
    room: tuple[int, int] | None = None  # A generator's first room, if that is more than one item.
    meta: bytes | None = None
    trace: bytes | None = None  # See `traces.py`.


class Halt(_Message):
    """Stop this attempt. It still sends its one `Ending`."""

    attempt: int
    reason: Reason


class Answer(_Message):
    """The reply to a `Request`. `remaining` resets the deadline, since waiting does not count."""

    attempt: int
    request: int
    payload: bytes
    error: dict[str, Any] | None
    remaining: float | None


class Hurry(_Message):
    """The supervisor is stopping, and running attempts have this long."""

    seconds: float


class Trace(_Message):
    """Answer with `Stacks`, to show what the plugin is busy with."""


class Stop(_Message):
    """Run the cleanups within `budget` seconds, send `Cleaned`, and exit."""

    reason: CleanupReason
    budget: float
    generation: str
    settings: bytes


class Hello(_Message):
    pid: int


class Outdated(_Message):
    """This spare's libraries are not as a cold start would have them, for this `cause`."""

    cause: str
    has_changed_file: bool = False


class TooEarly(_Message):
    """This import does something that each worker must do for itself, as `cause` says."""

    library: str
    cause: str
    # Whether only a process that loads ahead can notice the cause. If so, a worker that starts
    # without meeting it does not prove that it has gone.
    lasts: bool = False

    def explained(self) -> str:
        library = self.library.replace(":", ".")
        return (
            f"importing {library} {self.cause}, so each worker does that and the imports after it"
        )


class LibrariesLoaded(_Message):
    """These files, as they were just before the process loaded them or looked for them."""

    marks: Marks


class Loaded(_Message):
    handlers: list[Handler]
    slow_import: SlowImport | None = None


class Ready(_Message):
    """`extras` and `steps` are for the next `Ahead`."""

    extras: list[str]
    steps: tuple[Step, ...] = ()
    bytecode: list[str] = []  # The cached files that its helpers were loaded from.
    has_cleanups: bool = True


class StartFailed(_Message):
    """The phase `start` means that the machine is at fault, and not the plugin."""

    phase: str
    message: str
    traceback: str
    remedy: str | None = None


class Returned(_Message):
    attempt: int
    payload: Packed


class Yielded(_Message):
    attempt: int
    payload: Packed


class Exhausted(_Message):
    attempt: int


class Raised(_Message):
    attempt: int
    reason: Reason
    error: dict[str, Any]
    retry_after: float | None = None


class Progress(_Message):
    attempt: int
    payload: bytes


RequestKind = Literal["call", "spawn", "ask", "checkpoint", "stream", "more", "room"]


class Request(_Message):
    """Most kinds are those of the context's methods. The last three are for streams.

    `stream` and then `more`, whose payload is the number of that first request, are answered with
    a list of packed items, or with nil at the end. `room` is answered with how many more items and
    bytes the handler's own generator may send.
    """

    attempt: int
    request: int
    kind: RequestKind
    name: str
    payload: bytes
    trace: bytes | None = None  # For a call or a job, if the handler has a span of its own.


class Withdraw(_Message):
    """A coroutine stopped waiting for its `Request`, or a handler left the stream of one."""

    attempt: int
    request: int


class Log(_Message):
    level: str
    event: str
    fields: dict[str, Any]


class Paused(_Message):
    """A thread waits at a breakpoint. `attempt` is None unless it is a handler's."""

    id: Annotated[str, Meta(pattern=r"\A[0-9a-f]{6}\Z")]
    attempt: int | None
    place: str


class Resumed(_Message):
    id: str


class McpNotification(_Message):
    """A wrapped server's notification, as the JSON of its method and its parameters."""

    payload: bytes


class Cleaned(_Message):
    """Every cleanup has run. The process exits next."""


class Stacks(_Message):
    text: str


class Echo(_Message):
    """The supervisor sends this back, which proves that it has read all that came before."""


ToWorker = (
    ReadAhead | Check | Load | SetUp | Admit | Run | Halt | Answer | Hurry | Trace | Stop | Echo
)
FromWorker = (
    Hello
    | Outdated
    | TooEarly
    | LibrariesLoaded
    | Loaded
    | Ready
    | StartFailed
    | Returned
    | Yielded
    | Exhausted
    | Raised
    | Progress
    | Request
    | Withdraw
    | Log
    | Paused
    | Resumed
    | McpNotification
    | Cleaned
    | Stacks
    | Echo
)

Ending = Returned | Exhausted | Raised
CARRIERS = (Run, Returned, Yielded)  # A large payload of theirs is passed on as a view.

encode = msgspec.msgpack.Encoder().encode
_decode_to_worker = msgspec.msgpack.Decoder[list[ToWorker]](list[ToWorker]).decode
_decode_from_worker = msgspec.msgpack.Decoder[list[FromWorker]](list[FromWorker]).decode


def to_frames(batch: Sequence[Any]) -> Iterator[list[Packed]]:
    """The ZeroMQ messages for a batch. A large payload ends one, in a frame of its own."""
    start = 0
    for index, message in enumerate(batch):
        if type(message) in CARRIERS and len(message.payload) >= LARGE:
            emptied = msgspec.structs.replace(message, payload=b"")
            yield [encode([*batch[start:index], emptied]), message.payload]
            start = index + 1
    if start < len(batch):
        yield [encode(batch[start:])]


def to_worker(frames: Sequence[Packed]) -> list[ToWorker]:
    return _rejoined(_decode_to_worker(frames[0]), frames)


def from_worker(frames: Sequence[Packed]) -> list[FromWorker]:
    return _rejoined(_decode_from_worker(frames[0]), frames)


def _rejoined(batch: list[Any], frames: Sequence[Packed]) -> list[Any]:
    if len(frames) > 1:
        batch[-1].payload = frames[1]
    return batch
