"""Keeps text from users and plugins harmless on the wire and on terminals."""

from __future__ import annotations

import io
import json
import re

_LIMIT = 32_000
# A terminal obeys these too: they turn the text around, or begin a line.
_LAYOUT = (0x061C, 0x200E, 0x200F, *range(0x2028, 0x202F), *range(0x2066, 0x206A))
_CONTROLS = {
    code: f"\\u{code:04x}" if code > 0xFF else f"\\x{code:02x}"
    for code in (*range(0x20), *range(0x7F, 0xA0), *_LAYOUT)
    if chr(code) not in "\n\t"
}
_JSON_CONTROLS = {code: f"\\u{code:04x}" for code in _CONTROLS if code >= 0x7F}
INDENT = "    "
_FIRST_LINES, _LAST_LINES, _LONGEST_LINE = 10, 20, 500
# A frame of a JavaScript or Java stack may have such a word in its name, but is no message.
_ERROR_LINE = re.compile(r"(?!\s+at ).*?(error|exception|panic|panicked|fatal)\b", re.IGNORECASE)


def sendable(text: str, limit: int = _LIMIT) -> str:
    """`text` with lone surrogates escaped and, if it is too long, its middle cut out."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def excerpt(output: str) -> str:
    """What a failed program has said, cut down to its two ends and the lines that name errors.

    Python puts its error last, while Node and Go put it before a stack of any length.
    """
    lines = output.splitlines()
    errors = [at for at, line in enumerate(lines) if _ERROR_LINE.match(line[:_LONGEST_LINE])]
    kept = {*range(_FIRST_LINES), *range(len(lines) - _LAST_LINES, len(lines))}
    for at in errors[:2] + errors[-2:]:
        kept.update(range(at - 5, at + 4))  # The file and the line stand near it.
    return "\n".join(
        sendable(line, _LONGEST_LINE if at < len(lines) - 1 else _LIMIT) if at in kept else "[...]"
        for at, line in enumerate(lines)
        if at in kept or at - 1 in kept
    )


def printable(text: str, line_break: str = f"\n{INDENT}") -> str:
    """`text` with nothing left that a terminal would obey, line ends and tabs aside.

    Its later lines are indented, so that none of them can pose as a line of ours.
    """
    escaped = text.translate(_CONTROLS).encode(errors="backslashreplace").decode()
    return escaped.replace("\n", line_break)


def printable_json(data: bytes) -> bytes:
    """The same JSON value, written so that a terminal obeys none of it."""
    return data if data.isascii() else data.decode().translate(_JSON_CONTROLS).encode()


def decode(data: bytes) -> str:
    """Text as editors and shells save it: UTF-8 or UTF-16, with any BOM and any line ends."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
