"""Values on the wire: which ones may be sent, and their encoding.

Both directions pass through `plain`, so the sender and the receiver refuse the same things.
"""

from __future__ import annotations

import contextlib
import datetime
import enum
import os
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgpack
import msgspec

from .errors import InvalidArgumentsError, TooLargeError

MAX_BYTES = 64 * 1024 * 1024
MAX_DEPTH = 100
NIL = b"\xc0"
EMPTY_MAP = b"\x80"

# Copying costs a large payload more than all else does. So from this size on it stays in the
# ZeroMQ frame that brought it, and is passed around as a view.
LARGE = 64 * 1024
if TYPE_CHECKING:
    Packed = bytes | memoryview
else:
    Packed = bytes  # What msgspec decodes, since it takes no union of the two.

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_KEYS = frozenset({str, int})
_KEPT = (bytes, bytearray, datetime.datetime)
_REMEDY = (
    "Use None, bool, 64-bit int, float, str, bytes, list, map with str or int keys, "
    "datetime, or a dataclass, enum or pydantic model made of those."
)
_VIEW_OWNS_PACKER = msgpack.version >= (1, 1)  # Before that, its memory was freed under it.
# This raises unless its input is exactly one packed value, and it allocates nothing.
skim = msgspec.msgpack.Decoder(msgspec.Raw).decode


class Image(msgspec.Struct, frozen=True, tag_field="type", tag="image"):
    """The bytes of an image file, and a MIME type such as "image/png"."""

    data: bytes
    mime_type: str

    def __post_init__(self) -> None:
        data: object = self.data
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(
                f"an Image takes the bytes of an image file, not {type(data).__name__}; "
                "write Image(path.read_bytes(), mime_type)"
            )
        if not data:
            raise ValueError("an Image takes the bytes of an image file, and these are empty")
        mime_type: object = self.mime_type
        if not isinstance(mime_type, str) or not re.fullmatch(r"(?ai)image/[\w.+-]+", mime_type):
            raise ValueError(
                f'an Image takes a MIME type such as "image/png", not {mime_type!r:.80}'
            )
        msgspec.structs.force_setattr(self, "data", bytes(data))

    def __repr__(self) -> str:
        return f"<Image {self.mime_type}, {len(self.data):,} bytes>"


def as_image(value: object) -> Image | None:
    """The image that a received value stands for, if it is the very map that one is sent as.

    Its data must be bytes, which JSON cannot hold, so no user's document passes for an image.
    """
    match value:
        case {"type": "image", "data": bytes(data), "mime_type": mime_type, **rest} if not rest:
            with contextlib.suppress(ValueError):
                return Image(data, mime_type)
    return None


def pack(value: object) -> bytes:
    return bytes(_pack(value, may_be_view=False))


def pack_payload(value: object) -> Packed:
    """For what goes straight into a frame. A large one is not copied out of its packer."""
    return _pack(value, may_be_view=_VIEW_OWNS_PACKER)


def pack_arguments(args: object) -> Packed:
    if args is None:
        return EMPTY_MAP
    if type(args) is not dict and isinstance(args, Mapping):
        args = dict(args)
    return pack_payload(args)


def _pack(value: object, may_be_view: bool) -> Packed:
    try:
        # Not msgspec, which is faster but crashes when it runs out of memory.
        packer = msgpack.Packer(datetime=True, autoreset=False)
        packer.pack(plain(value))
        view: memoryview = packer.getbuffer()
        data = view if may_be_view and len(view) >= LARGE else view.tobytes()
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidArgumentsError(f"The value cannot be sent: {error}.", _REMEDY) from None
    except MemoryError:
        raise TooLargeError("The value does not fit in memory, and the limit is 64 MiB.") from None
    check_size(data)
    return data


def unpack(data: Packed) -> Any:
    try:
        # msgpack allocates what a container's header claims. Skimming proves the claims true.
        skim(data)
        return plain(msgpack.unpackb(data, timestamp=3, strict_map_key=False, ext_hook=_no_ext))
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
        cause = str(error) or "it is nested too deeply"
        raise InvalidArgumentsError(f"The value cannot be read: {cause}.", _REMEDY) from None


def map_size(data: Packed) -> int | None:
    """The number of entries if a packed value is a map, and otherwise None. Nothing is decoded."""
    unpacker = msgpack.Unpacker()
    unpacker.feed(data[:5])  # No header is longer.
    try:
        return int(unpacker.read_map_header())
    except (ValueError, msgpack.OutOfData):
        return None


def list_of(count: int, items: bytes | bytearray) -> bytes:
    """A packed list, made of so many packed values that lie end to end."""
    header: bytes = msgpack.Packer().pack_array_header(count)
    return header + items


def check_size(data: Packed) -> None:
    if len(data) > MAX_BYTES:
        raise TooLargeError(f"The value takes {len(data):,} bytes, and the limit is 64 MiB.")


def plain(value: Any, depth: int = 0) -> Any:
    """`value` in the wire's own types. Containers that need no change are not copied."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if depth >= MAX_DEPTH and isinstance(value, dict | list | tuple):
        raise TooLargeError(
            f"The value is nested more than {MAX_DEPTH} levels deep, or contains itself.",
            "Send a flatter value.",
        )
    if isinstance(value, dict):
        if _KEYS.issuperset(map(type, value)) and _SCALARS.issuperset(map(type, value.values())):
            return value
        return {_key(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        if _SCALARS.issuperset(map(type, value)):
            return value
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, datetime.datetime):
        if value != value:  # This is pandas' NaT.
            return None
        if value.utcoffset() is None:  # A timestamp would need a zone, and any guess may be wrong.
            return value.isoformat()
        # msgpack takes no subclass, such as pandas' Timestamp.
        return (
            value if kind is datetime.datetime else datetime.datetime.combine(value, value.timetz())
        )
    if isinstance(value, set | frozenset):
        return _in_order(plain(list(value), depth))
    return plain(_convert(value), depth)


def _in_order(items: list[Any]) -> list[Any]:
    """A set's own order differs by process, and a later attempt must make an equal request."""
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)


def _key(key: object) -> object:
    simple = plain(key)
    if type(simple) not in _KEYS:
        raise TypeError(f"a map has a key of type {type(key).__name__}")
    return simple


def _convert(value: Any) -> object:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if hasattr(type(value), "__dataclass_fields__"):
        import dataclasses  # msgspec would leave out a field that still has its class default.

        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return msgspec.to_builtins(value, builtin_types=_KEPT, enc_hook=_unusual)


def _unusual(value: Any) -> object:
    if hasattr(type(value), "model_dump"):
        fields = value.model_dump(by_alias=True)
        return msgspec.to_builtins(fields, builtin_types=_KEPT, enc_hook=_in_model)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):
        return str.__str__(value)
    for base in (int, float):
        if isinstance(value, base):
            return base(value)
    if isinstance(value, datetime.datetime):
        return plain(value)
    if isinstance(value, datetime.timedelta):
        return datetime.timedelta(value.days, value.seconds, value.microseconds)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic | numpy.ndarray):
        return _from_numpy(value, numpy)
    if pandas := sys.modules.get("pandas"):
        if value is pandas.NA:
            return None
        if isinstance(value, pandas.Period | pandas.Interval):
            return str(value)
        if isinstance(value, pandas.Series) and not _only_counts(value.index):
            raise TypeError("a Series would lose its index; send its to_dict() or its tolist()")
        if isinstance(value, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray):
            return value.tolist()
    kind = type(value)
    name = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
    if name == "array.array":
        return value.tolist()
    raise TypeError(f"it holds an object of type {name}")


def _only_counts(index: Any) -> bool:
    return index.dtype.kind in "iu" and index.tolist() == list(range(len(index)))


def _from_numpy(value: Any, numpy: Any) -> object:
    """`tolist` alone would give a time as a bare count of nanoseconds."""
    kind = value.dtype.kind
    unit = numpy.datetime_data(value.dtype)[0] if kind in "mM" else None
    if kind == "M":
        times = numpy.ma.filled(value, numpy.datetime64("NaT", unit))
        text = numpy.datetime_as_string(times, "s" if unit in ("h", "m") else None)
        return numpy.where(numpy.isnat(times), None, text).tolist()
    if kind == "f" or (kind == "m" and unit not in ("Y", "M", "generic")):  # Those have no length.
        return value.astype(float if kind == "f" else "timedelta64[us]").tolist()
    if kind not in "biuSUTO":
        raise TypeError(f"it holds a value of type numpy.{value.dtype.name}")
    return value.tolist()


def _in_model(value: Any) -> object:
    try:
        return _unusual(value)
    except TypeError:
        if "pydantic_core" not in sys.modules:
            raise
    # Only pydantic knows the form of its own types, such as a URL.
    return sys.modules["pydantic_core"].to_jsonable_python(value)


def _no_ext(code: int, data: bytes) -> None:
    raise ValueError(f"it holds msgpack extension type {code}")


def for_json(value: object) -> bytes:
    """JSON for any wire value: bytes as base64, datetimes as RFC 3339, NaN as null."""
    return msgspec.json.encode(value)


def as_text(value: object) -> str:
    """A string as it is, and any other value as one line of JSON."""
    return value if isinstance(value, str) else for_json(value).decode()
