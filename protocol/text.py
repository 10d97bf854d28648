"""Keeps text from users and plugins harmless on the wire and on terminals."""

from __future__ import annotations

import io
import json

_LIMIT = 32_000
_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"
}


def sendable(text: str, limit: int = _LIMIT) -> str:
    """`text` with lone surrogates escaped and, if it is too long, its middle cut out."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """`text` with nothing left that a terminal would obey, line ends and tabs aside."""
    return text.translate(_CONTROLS).encode(errors="backslashreplace").decode()


def decode(data: bytes) -> str:
    """Text as editors and shells save it: UTF-8 or UTF-16, with any BOM and any line ends."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
