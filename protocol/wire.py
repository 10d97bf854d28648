"""The headers that clients and the supervisor exchange. A payload frame may follow each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from .errors import BadRequestError, TooLargeError
from .values import Packed, map_size

VERSION = 1
MAX_HEADER_BYTES = 8 * 1024
_MOST_META_BYTES, _MOST_META_ENTRIES = 4 * 1024, 1000

RequestId = str | int | None
Name = Annotated[str, Meta(min_length=1, max_length=256)]


class Request(Struct, omit_defaults=True, gc=False):
    v: int
    id: str | int
    op: str
    name: str | None = None
    generation: str | None = None
    call_id: Name | None = None
    session: Name | None = None
    timeout: Annotated[float, Meta(ge=0)] | None = None
    events: bool = False
    durable: bool = False
    key: Annotated[str, Meta(max_length=1024)] | None = None
    hold: Name | None = None
    stream: bool = False
    paced: bool = False  # The stream's reader takes its items in batches, and sends `taken`.
    meta: dict[str, str] | None = None
    trace: dict[str, str] | None = None  # See `traces.py`.
    pausable: bool = False  # Its client has a deadline of its own, and must hear of a breakpoint.


class Reply(Struct, omit_defaults=True, gc=False):
    """The one reply to a request or, with `event` set, one of the events that precede it."""

    v: int
    id: RequestId
    ok: bool
    generation: str | None
    error: dict[str, Any] | None = None
    event: bool = False
    state: str | None = None
    reason: str | None = None
    attempt: int | None = None
    missed: int | None = None  # The number of events that were dropped just before this reply.


class _AnyRequest(Struct):
    id: RequestId = None


encode = msgspec.msgpack.Encoder().encode
decode_reply = msgspec.msgpack.Decoder(Reply).decode
_decode_request = msgspec.msgpack.Decoder(Request).decode
_decode_id = msgspec.msgpack.Decoder(_AnyRequest).decode
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, OverflowError)


def decode_request(header: Packed) -> Request:
    if len(header) > MAX_HEADER_BYTES:
        raise BadRequestError(
            f"The header takes {len(header):,} bytes, and the limit is {MAX_HEADER_BYTES:,}.",
            "Put the arguments in the second frame.",
        )
    try:
        request = _decode_request(header)
    except UNREADABLE as error:
        raise BadRequestError(
            f"The header cannot be read: {error}.",
            'Send a msgpack map such as {"v": 1, "id": "1", "op": "status"}.',
        ) from None
    if request.v != VERSION:
        raise BadRequestError(
            f"The request has version {request.v}, and this supervisor speaks {VERSION}.",
            f'Send "v": {VERSION}, or upgrade the supervisor.',
        )
    return request


def checked_meta(given: object) -> dict[str, str]:
    """A caller's `meta` as plain strings. An error quotes no value, since one may be a token."""
    remedy = 'Give a map of strings, such as {"user": "ada"}.'
    if not isinstance(given, Mapping):
        raise BadRequestError(f"`meta` is of type {type(given).__name__}.", remedy)
    for key, value in given.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            pair = f"{type(key).__name__} to {type(value).__name__}"
            raise BadRequestError(f"The entry {key!r:.80} of `meta` maps {pair}.", remedy)
    meta = {str.__str__(key): str.__str__(value) for key, value in given.items()}
    try:
        size = len("".join((*meta, *meta.values())).encode())
    except UnicodeEncodeError:
        raise BadRequestError("`meta` holds a lone surrogate, which is not text.", remedy) from None
    if size > _MOST_META_BYTES or len(meta) > _MOST_META_ENTRIES:
        raise TooLargeError(
            f"`meta` has {size:,} bytes in {len(meta):,} entries, and the limit is 4 KiB in 1,000.",
            "Send an ID in `meta`, and the rest among the arguments.",
        )
    return meta


def encode_request(part: Request | dict[str, Any]) -> bytes:
    """A header, or a control op's arguments. Either may hold whatever a user gave."""
    try:
        return encode(part)
    except (TypeError, ValueError, OverflowError) as error:
        raise BadRequestError(f"The request cannot be sent: {error}.") from None


def after_gap(event: bytes, missed: int) -> bytes:
    """An encoded event, with the number of those that were dropped before it."""
    if not missed or map_size(event) is None:  # A deploy's lines of progress are plain text.
        return event
    fields = msgspec.msgpack.decode(event, type=dict[str, msgspec.Raw])
    earlier = msgspec.msgpack.decode(fields["missed"]) if "missed" in fields else 0
    return encode({**fields, "missed": earlier + missed})


def salvage_id(header: Packed) -> RequestId:
    """The `id` of a header that was refused, so that its sender can match the error."""
    try:
        return _decode_id(header).id
    except UNREADABLE:
        return None
