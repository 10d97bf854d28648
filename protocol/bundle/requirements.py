"""What a plugin's `# /// script` block (PEP 723) asks of its environment."""

from __future__ import annotations

import re
import sys
import tomllib
from typing import Any

import msgspec
from msgspec import Struct

_BLOCK = re.compile(rb"(?m)^(?:\xef\xbb\xbf)?# /// script\r?\n((?:#(?: .*)?\r?\n)*?)# ///\r?$")


class _Tools(Struct, frozen=True):
    uv: dict[str, Any] = {}


class Script(Struct, frozen=True, rename="kebab"):
    dependencies: list[str] = []
    requires_python: str | None = None
    tool: _Tools = _Tools()


def block_of(source: bytes) -> bytes:
    """The TOML in a file's block, or nothing."""
    block = _BLOCK.search(source) if b"# /// script" in source else None
    return b"\n".join(line[2:] for line in block[1].splitlines()) if block else b""


def parse(block: bytes) -> Script:
    """Raises `ValueError`."""
    try:
        return msgspec.convert(tomllib.loads(block.decode()), Script) if block else Script()
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def suits_us(requires_python: str | None) -> bool:
    """Whether this very interpreter will do."""
    if requires_python is None:
        return True
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        return ".".join(map(str, sys.version_info[:3])) in SpecifierSet(requires_python)
    except InvalidSpecifier:
        return False  # uv will say what is wrong with it.
