"""The payloads of control ops.

An unknown field is refused, unlike in a header: a misspelt `dry_run` must not deploy.
"""

from __future__ import annotations

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from .bundle.listing import Files
from .errors import BadRequestError
from .values import EMPTY_MAP, NIL, Packed
from .wire import UNREADABLE, Name

Share = Annotated[float, Meta(ge=0, le=1)]


class Nothing(Struct, forbid_unknown_fields=True):
    pass


class Deploy(Nothing):
    path: str | None = None
    files: Files | None = None  # In place of `path`, once `upload` has delivered the contents.
    expect: str | None = None
    dry_run: bool = False
    force: bool = False
    probation: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    canary: Share | None = None
    allow_breaking: bool = True
    provisional: bool = False
    left_out: Annotated[list[str], Meta(max_length=1000)] = []  # With `files`, for a warning.


class Rollback(Nothing):
    generation: str | None = None
    expect: str | None = None


class Discard(Nothing):
    expect: str | None = None


class Promote(Discard):
    canary: Share | None = None


class Missing(Nothing):
    files: Files


class Upload(Nothing):
    """Pieces of files, each as digest, offset and bytes."""

    pieces: list[tuple[str, Annotated[int, Meta(ge=0)], bytes]]


class Stop(Nothing):
    reason: Literal["shutdown", "restart"] = "shutdown"


class Listing(Nothing):
    limit: Annotated[int, Meta(ge=0, le=10**9)] | None = None


class Events(Nothing):
    # Only the MCP front gives this: the names of the events that it acts on. Those are never
    # dropped for a reader that is behind.
    only: list[str] | None = None


class ById(Nothing):
    id: str


class Answer(ById):
    allow: bool
    ask_id: str | None = None
    value: bytes | None = None  # Only the MCP front gives one: its client's response.


class Taken(ById):
    """The reader of a paced stream has taken so many more items."""

    count: Annotated[int, Meta(ge=0)]


class Attempt(Nothing):
    """One attempt at a job that its client stores. It is a call, and not a control op."""

    args: msgspec.Raw = msgspec.Raw(EMPTY_MAP)
    number: Annotated[int, Meta(ge=1, le=2**31)] = 1
    checkpoint: bytes | None = None


class OpenSession(Nothing):
    id: Name | None = None


class EndSession(ById):
    reason: str = "deleted"


class Withdraw(Nothing):
    """`id` is that of an earlier `events` or `result` request."""

    id: str | int


# What each control op takes.
ARGUMENTS: dict[str, type[Nothing]] = {
    "deploy": Deploy,
    "rollback": Rollback,
    "promote": Promote,
    "discard": Discard,
    "missing": Missing,
    "upload": Upload,
    "ping": Nothing,
    "status": Nothing,
    "doctor": Nothing,
    "history": Nothing,
    "tools": Nothing,
    "settings": Nothing,
    "stop": Stop,
    "events": Events,
    "logs": Listing,
    "withdraw": Withdraw,
    "job": ById,
    "jobs": Listing,
    "result": ById,
    "cancel": ById,
    "answer": Answer,
    "open_session": OpenSession,
    "end_session": EndSession,
    "hold": Nothing,
    "release": ById,
    "taken": Taken,
    "confirm": ById,
    "abandon": ById,
}
_SHARE_REMEDY = "Give `canary` as a share from 0 to 1, such as 0.1 for a tenth of the calls."
_Arguments = TypeVar("_Arguments", bound=Nothing)


def decode(op: str, payload: Packed, kind: type[_Arguments]) -> _Arguments:
    try:
        return msgspec.msgpack.decode(EMPTY_MAP if payload in (NIL, b"") else payload, type=kind)
    except UNREADABLE as error:
        fields = ", ".join(kind.__struct_fields__) or "nothing"
        remedy = _SHARE_REMEDY if "$.canary" in str(error) else f"Send a map of: {fields}."
        raise BadRequestError(f"The payload of {op!r} cannot be read: {error}.", remedy) from None
