"""What earlier attempts were granted: approvals and child jobs.

A later attempt gets the same answer only for an equal request at the same position since the
checkpoint. The memo belongs to the top-level call, and holds its nested calls' and hooks' too.
"""

from __future__ import annotations

import hashlib

import msgspec

from .call import Call


def next_position(call: Call) -> str:
    """Each call counts its own requests, so a nested one that is retried finds them again."""
    stage, count = call.position
    call.position = (stage, count + 1)
    return f"{call.path}{stage}:{count}"


def digest(name: str, payload: bytes) -> bytes:
    """`name` is the tool for a spawn, and empty for an ask."""
    return hashlib.sha256(name.encode() + b"\0" + payload).digest()


def recall(root: Call, position: str, request: bytes) -> str | None:
    granted = root.memo.get(position) if root.memo else None
    return granted[1] if granted and granted[0] == request else None


def remember(root: Call, position: str, request: bytes, answer: str) -> None:
    if root.memo is None:
        root.memo = {}
    root.memo[position] = (request, answer)


def note(position: str, request: bytes, answer: str) -> dict[str, bytes | None]:
    return {position: msgspec.msgpack.encode((request, answer))}


def restart(root: Call) -> None:
    """At a checkpoint. What a `before_call` hook was granted still holds."""
    root.position = ("run", 0)
    if root.memo:
        root.memo = {key: each for key, each in root.memo.items() if not key.startswith("run:")}
