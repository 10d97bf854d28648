"""The helpers' compiled code. It is cached by content, and never by a file's time.

A spare can read ahead what the last worker used. That runs none of it, so it cannot show.
"""

from __future__ import annotations

import contextlib
import hashlib
import marshal
import sys
from collections.abc import Iterable
from importlib.util import MAGIC_NUMBER
from types import CodeType

_VARIANT = f"{MAGIC_NUMBER.hex()}-{sys.flags.optimize}"
_MOST_AHEAD = 1000

# Both have the paths of files in the cache.
_ahead: dict[str, CodeType | None] = {}
_used: list[str] = []


def code_for(path: str, cache: str) -> CodeType:
    with open(path, "rb", buffering=0) as helper:
        source = helper.readall()
    cached = f"{cache}/{hashlib.sha256(source).hexdigest()}.{_VARIANT}"
    _used.append(cached)
    # Two helpers may be alike, and each needs code of its own to put its path in.
    if (code := _ahead.pop(cached, None) or _read(cached)) is None:
        code = compile(source, path, "exec", dont_inherit=True)
        data = marshal.dumps(code)
        with contextlib.suppress(OSError), open(cached, "wb") as file:
            file.write(hashlib.sha256(data).digest() + data)
    return code


def read_ahead(paths: Iterable[str]) -> None:
    _ahead.update({path: _read(path) for path in paths})


def take_used() -> list[str]:
    """What has been used since the last call. Whatever else was read ahead is let go."""
    used = _used[:_MOST_AHEAD]
    _used.clear()
    _ahead.clear()
    return used


def _read(cached: str) -> CodeType | None:
    with contextlib.suppress(OSError), open(cached, "rb", buffering=0) as file:
        data = file.readall()
        # The cache is not synced, so a power cut may have left anything in it.
        if hashlib.sha256(data[32:]).digest() == data[:32]:
            return marshal.loads(data[32:])  # type: ignore[no-any-return]
    return None
