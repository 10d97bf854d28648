"""What passes through Temporal: the names, the JSON of a call, its failures and its limits.

Histories keep all of this, and other languages write it. So it can be added to, but never changed.
"""

from __future__ import annotations

from datetime import timedelta
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from ..protocol import errors, values, wire
from ..protocol.errors import GenswapError
from ..protocol.wire import Name

CALL = "genswap.call"  # Both a workflow and an activity.
CHECK = "genswap.check"  # The activity that decides whether a stamp is stale.
ASK = "genswap.ask"  # The memo in which the workflow shows its open ask.
ANSWER = "genswap.answer"  # The signal that answers it.

# Temporal refuses a message of over 2 MiB. One that has two of our values must still fit.
MOST_BYTES = 1024 * 1024
MOST_BYTES_TOGETHER = 2 * MOST_BYTES - 64 * 1024
MOST_BYTES_SHOWN = MOST_BYTES // 4  # This limits a question, and a report of progress.

# A call that ends with one of these has run nothing, unless its details have `ran`.
REFUSALS = (errors.PluginBundleStaleError, errors.NotFoundError)

FOR_EVER = timedelta(days=3650)  # Temporal wants some time-out for each activity.
_FORM = (
    "A call has a `name` and may have `args`, `meta`, a `generation` and a `timeout` in seconds."
)


class Private(Struct, omit_defaults=True):
    """What our own callers add to a request. A bridge ignores the fields that it does not know."""

    id: Annotated[str, Meta(max_length=64)] | None = None  # It is the same in every activity.
    asks: bool = False  # Somebody will answer them.
    progress: bool = False  # Somebody follows it, and is owed the last report with the result.
    trace: dict[str, str] | None = None


class Request(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """An unknown field is refused, since a misspelt `generation` would let any code answer."""

    name: Name
    args: msgspec.Raw = msgspec.Raw(b"{}")
    generation: Name | None = None
    timeout: float | None = None
    meta: dict[str, str] = {}
    private: Private = msgspec.field(default_factory=Private)

    @property
    def limit(self) -> timedelta | None:
        if self.timeout is None or self.timeout >= FOR_EVER.total_seconds():
            return None
        return timedelta(seconds=max(self.timeout, 0))


class Counts(Struct):
    """What a call takes from one try to the next, beside its checkpoint."""

    attempts: int = 0  # The times that the tool has run.
    losses: int = 0  # The machines that were lost under it in a row, with no new checkpoint.
    tries: int = 0  # The tries of this activity that are counted above.
    is_open: bool = False  # The last of them was still running, and is counted as lost.


class Check(Struct):
    """A call with this stamp has lain untaken for `seconds`, until this time on the server."""

    generation: str
    seconds: float
    until: float


class Result(Struct, omit_defaults=True):
    value: Any
    generation: str | None
    progress: Progress | None = None


class Progress(Struct):
    """`serial` tells a new report from the one before, also if it has the same value."""

    serial: str
    value: Any


# In a workflow's sandbox msgspec could not find this module, to read the classes' annotations.
_decode_request = msgspec.json.Decoder(Request).decode
_decode_counts = msgspec.json.Decoder(Counts).decode


def new_request(
    name: str, args: object, generation: str | None, timeout: float | None, meta: object
) -> Request:
    """The request for a caller's arguments, which are refused as `AsyncClient` refuses them."""
    if not isinstance(timeout, int | float | None) or timeout != timeout:
        raise errors.BadRequestError(f"The time-out is {timeout!r:.80}.", "Give seconds, or None.")
    encoded = values.for_json(values.unpack(values.pack_arguments(args)))
    checked = {} if meta is None else wire.checked_meta(meta)
    # Reading it back checks each field, just as the bridge will.
    given = {"name": name, "generation": generation, "timeout": timeout, "meta": checked}
    return read_request(as_payload({**values.plain(given), "args": msgspec.Raw(encoded)}))


def read_request(given: RawValue | None) -> Request:
    if given is None or given.payload.metadata.get("encoding") != b"json/plain":
        raise errors.BadRequestError(
            "The call's input is not plain JSON.", f"{_FORM} A bridge has no payload codec."
        )
    try:
        request = _decode_request(given.payload.data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise errors.BadRequestError(f"The call cannot be read: {error}.", _FORM) from None
    check_size(f"The arguments of {request.name} take", len(request.args))
    wire.checked_meta(request.meta)
    return request


def read_counts(fields: object) -> Counts:
    return _decode_counts(values.for_json(fields))


def check_queue(queue: object) -> None:
    # Temporal takes 1,000 bytes, and the queue of a generation adds its stamp to this name.
    if not (isinstance(queue, str) and queue.isprintable() and 0 < len(queue.encode()) <= 200):
        raise errors.BadRequestError(
            f"{queue!r:.100} cannot be the name of a queue.", "Give a text of 1 to 200 bytes."
        )


def queue_of(queue: str, generation: str) -> str:
    """Only the bridges that serve this generation poll it."""
    return f"{queue}/generation/{generation}"


def queue_of_checks(queue: str) -> str:
    """Every bridge polls it, even one that has no slot free."""
    return f"{queue}/checks"


def name_for_asks(id: str) -> str:
    """That of the update which puts a call's questions, and of the signal which withdraws one."""
    return f"{ASK}/{id}"


def as_payload(value: object) -> RawValue:
    """The SDK's own JSON would sort a map's keys, and take up to three times the room."""
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=values.for_json(value)))


def check_size(what_takes: str, size: int, most: int = MOST_BYTES) -> None:
    if size > most:
        raise errors.TooLargeError(
            f"{what_takes} {size:,} bytes, and the limit on a fleet is {most:,}.",
            "Put the data where every machine can reach it, and send its address.",
        )


def timed_out(
    request: Request, queue: str, attempts: int | None, last: GenswapError | None = None
) -> GenswapError:
    """`attempts` is None if that is not known. `last` is why the latest try gave no result."""
    message = f"{request.name} did not end within {request.timeout:g} s on the queue {queue!r}."
    remedy = "Raise the time-out, or make the handler return sooner."
    details = {"attempts": attempts, "queue": queue}
    if last is not None:
        message += f" Its last try ended so: {last.message}"
        if isinstance(last, errors.PluginBundleStaleError):
            return errors.CallTimeoutError(message, last.remedy, last.details | details)
    elif not attempts:
        remedy = "See that a `genswap temporal` polls that queue, and that it has a slot free."
    return errors.CallTimeoutError(message, remedy, details)


def as_failure(
    error: GenswapError, *more: object, again: bool = False, delay: float | None = None
) -> ApplicationError:
    """With `again`, Temporal retries the activity, after `delay` or else by its own policy."""
    return ApplicationError(
        f"{error.message} {error.remedy}",
        msgspec.json.decode(values.for_json(errors.to_wire(error))),
        *more,
        type=error.code,
        non_retryable=not again,
        next_retry_delay=timedelta(seconds=min(delay, FOR_EVER.total_seconds())) if delay else None,
    )


def error_of(failure: BaseException | None) -> GenswapError:
    if isinstance(failure, ApplicationError):
        match failure.details:
            case [{"code": _, "message": _, "remedy": _, "details": _} as fields, *_]:
                return errors.from_wire(fields)
    return GenswapError(
        f"The call failed in Temporal: {failure}",
        "Its history has the cause. Only bridges may poll its queue.",
    )
