"""Checks all that a confined worker sends, before the supervisor acts on any of it.

The rest of the supervisor trusts a worker to run genswap's own code, and a plugin can replace that.
So each message must have the shape, the size and the place in the conversation that it would have
from that code. Anything else is a `Breach`, which ends the worker.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from .. import errors, messages, values
from ..outcomes import Reason
from .records import Breach, Record

LONGEST_HEAD = 4 * 1024 * 1024  # A large payload comes beside the head, and has the wire's limit.
LONGEST_QUESTION = 1024 * 1024
_LONGEST_ERROR = 1024 * 1024
_LONGEST_TRACE = 16 * 1024
_LONGEST_NAME = 1000
# A worker may tell of so many of these in its life, since the supervisor keeps each.
_MOST = {
    "lists of handlers": 2,
    "handlers": 10_000,
    "imports": 20_000,
    "steps": 2000,
    "early imports": 100,
    "library files": 100_000,
    "bytes of paths": 32 * 1024 * 1024,
}
_LOGGED = (
    "plugin_log",
    "cleanup_failed",
    "task_abandoned",
    "setup_cancelled",
    "breakpoint_ignored",
)
_LEVELS = ("debug", "info", "warning", "error", "critical")
# A client that gets one of these blames the supervisor or its deploy. No call ends with one.
_NEVER_RAISED = ("SUPERVISOR_UNAVAILABLE", "UNAUTHORIZED", "DEPLOY_FAILED", "BUNDLE_INVALID")
_decode = msgspec.msgpack.Decoder[messages.FromWorker](messages.FromWorker).decode


class _Error(Struct, forbid_unknown_fields=True):
    code: str
    message: str
    remedy: str
    details: dict[str, Any]


class _Details(Struct):
    """Those that the supervisor or a client reads."""

    plugin: str | None = None
    hook: str | None = None
    type: str | None = None
    traceback: str | None = None
    kind: str = ""


class _LogFields(Struct, forbid_unknown_fields=True):
    """Any other could pose as one of the supervisor's own, such as `plugin` or `event`."""

    message: str = ""
    generation: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")] = ""
    call_id: str | None = None
    fields: dict[str, str | int | float | bool | None] = {}
    cut: str = ""
    cleanup: str = ""
    error: str = ""
    remedy: str | None = None
    traceback: str = ""
    stack: str = ""
    place: str = ""


class _Attempt(Struct, gc=False):
    items: int  # These two are the room that its generator has left.
    size: int
    has_yielded: bool = False
    asks_for_room: int | None = None  # The number of that request.


class Inspector:
    """It must see both directions of one process's conversation, in order."""

    def __init__(self) -> None:
        self._past: set[type] = set()  # The kinds of message that have passed, in either direction.
        self._attempts: dict[int, _Attempt] = {}
        self._totals: Counter[str] = Counter()

    def note_sent(self, message: messages.ToWorker) -> None:
        if type(message) is messages.Run:
            self._attempts[message.attempt] = _Attempt(*(message.room or (1, 0)))
        elif type(message) is messages.Answer:
            attempt = self._attempts.get(message.attempt)
            if attempt and attempt.asks_for_room == message.request and not message.error:
                attempt.asks_for_room = None
                attempt.items, attempt.size = values.unpack(message.payload)
        else:
            self._past.add(type(message))

    def check(self, record: Record) -> messages.FromWorker:
        """The message in a record. Raises `Breach`, and nothing else."""
        head, payload = record
        try:
            message = _decode(head)
            if payload:
                _rejoin(message, payload)
            if type(message) is messages.Returned:  # This is the one that nearly every call sends.
                values.skim(message.payload)
                is_sound = not self._attempts.pop(message.attempt).has_yielded
            else:
                is_sound = self._is_due(message) and self._is_sound(message, len(head))
                self._past.add(type(message))
        except KeyError:
            raise Breach("it answered a call that it did not have") from None
        except (
            msgspec.DecodeError,
            errors.GenswapError,
            AttributeError,
            OverflowError,
            RecursionError,
            ValueError,
        ):
            raise Breach("it sent something that is no message") from None
        if not is_sound:
            raise Breach(f"it sent a message that no worker would ({type(message).__name__})")
        return message

    def _is_due(self, message: messages.FromWorker) -> bool:
        past = self._past
        is_starting = messages.Load in past and messages.Ready not in past
        match message:
            case messages.Hello():
                return messages.Hello not in past
            case messages.Ready():
                return is_starting and past >= {messages.Loaded, messages.SetUp}
            case messages.Loaded():
                return is_starting  # A command's worker sends a second one, with its tools.
            case messages.StartFailed() | messages.Outdated():
                return is_starting and type(message) not in past
            case messages.Paused() | messages.Resumed() | messages.Echo():
                return False  # A confined worker has no debugger, and its socket holds it back.
        return messages.Hello in past

    def _is_sound(self, message: messages.FromWorker, size: int) -> bool:
        match message:
            case messages.Yielded():
                values.skim(message.payload)
                return _has_room(self._attempts[message.attempt], len(message.payload))
            case messages.Exhausted():
                return self._attempts.pop(message.attempt).items > 0
            case messages.Raised():
                del self._attempts[message.attempt]
                return size <= _LONGEST_ERROR and _is_sound_failure(message)
            case messages.Progress():
                values.skim(message.payload)
            case messages.Request():
                if message.kind == "room" and (attempt := self._attempts.get(message.attempt)):
                    if attempt.asks_for_room is not None:
                        return False
                    attempt.asks_for_room = message.request
                return _is_sound_request(message)
            case messages.Log():
                msgspec.convert(message.fields, _LogFields)
                return message.event in _LOGGED and message.level in _LEVELS
            case messages.Loaded():
                self._count("lists of handlers", 1)
                self._count("handlers", len(message.handlers))
                return all(map(_is_sound_handler, message.handlers))
            case messages.Ready():
                self._count("steps", len(message.steps))
                self._count("imports", len(message.extras) + len(message.bytecode))
            case messages.TooEarly():
                self._count("early imports", 1)
                return len(message.library) <= _LONGEST_NAME
            case messages.LibrariesLoaded():
                self._count("library files", len(message.marks) or 1)
                self._count("bytes of paths", size)
                return not any(b"\0" in path for path in message.marks)
            case messages.StartFailed():
                return message.phase in ("start", "import", "setup")
        return True

    def _count(self, what: str, count: int) -> None:
        self._totals[what] += count
        if self._totals[what] > _MOST[what]:
            raise Breach(f"it told of more than {_MOST[what]:,} {what}")


def _rejoin(message: Any, payload: values.Packed) -> None:
    message.payload = payload if type(message) in messages.CARRIERS else bytes(payload)


def _has_room(attempt: _Attempt, size: int) -> bool:
    """The last item may overdraw the bytes, since its size is not known before it is made."""
    had_room = attempt.items > 0 and attempt.size >= 0
    attempt.items -= 1
    attempt.size -= size
    attempt.has_yielded = True
    return had_room


def _is_sound_failure(raised: messages.Raised) -> bool:
    """Any other reason is the supervisor's to give, and may have a job run again for nothing."""
    error = msgspec.convert(raised.error, _Error)
    msgspec.convert(error.details, _Details)
    values.pack(error.details)
    is_known = error.code in {*errors.BY_CODE, "INTERNAL"} and error.code not in _NEVER_RAISED
    has_delay = 0 <= (raised.retry_after or 0) < 1e9
    return is_known and has_delay and raised.reason in (Reason.ERROR, Reason.ABORT)


def _is_sound_request(request: messages.Request) -> bool:
    values.skim(request.payload)
    if request.kind == "more":
        msgspec.msgpack.decode(request.payload, type=int)
    elif request.kind == "ask" and len(request.payload) <= LONGEST_QUESTION:
        # The supervisor decodes a question for each list of jobs. A longer one it refuses unread.
        values.unpack(request.payload)
    if request.trace is not None:
        if len(request.trace) > _LONGEST_TRACE:
            return False
        msgspec.msgpack.decode(request.trace, type=dict[str, str])
    return len(request.name) <= messages.LONGEST_NAME


def _is_sound_handler(handler: messages.Handler) -> bool:
    """All plugins' tools are listed together, so one that cannot be sent would hide the rest."""
    values.pack([handler.input_schema, handler.output_schema, handler.annotations])
    times = (handler.timeout, handler.stall_timeout, handler.every)
    names = (handler.key, handler.name, handler.tools or "")
    return (
        all(each is None or 0 < each < math.inf for each in times)
        and max(map(len, names)) <= _LONGEST_NAME
        and handler.retries >= 0
        and not (handler.hook and handler.every)
    )
