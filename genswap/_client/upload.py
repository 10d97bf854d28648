"""Sends a remote supervisor the files of a bundle that it does not have."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.msgpack import decode

from ..protocol.bundle import tree as trees
from ..protocol.bundle.tree import Scanner, Tree
from ..protocol.errors import BundleInvalidError
from .callbacks import settle
from .steps import Driver, Offload, Steps, control

_BATCH_BYTES = 4 * 1024 * 1024
Piece = tuple[str, int, bytes]


def upload(
    driver: Driver, path: str, report: Callable[[str], object] | None
) -> Steps[dict[str, object]]:
    """Returns what the `deploy` op must be told."""
    tree: Tree = yield Offload(partial(_read, path))
    missing = decode((yield from control(driver, "missing", {"files": tree.files})))
    if report is not None:
        yield from settle(report(f"uploading {len(missing)} of {len(tree.files)} files"))
    batches = _batches(tree, missing)
    while batch := (yield Offload(lambda: next(batches, None))):
        yield from control(driver, "upload", {"pieces": batch})
    return {"files": tree.files} | ({"left_out": tree.left_out[:1000]} if tree.left_out else {})


def _read(path: str) -> Tree:
    tree = Scanner().scan(path, time.time_ns())
    trees.check_manifest(tree)
    return tree


def _batches(tree: Tree, digests: list[str]) -> Iterator[list[Piece]]:
    paths = {file.digest: f"{tree.root}/{path}" for path, file in tree.files.items()}
    batch: list[Piece] = []
    size = 0
    for digest in digests:
        for offset, data in _pieces(paths[digest], tree.contents.get(digest)):
            batch.append((digest, offset, data))
            size += len(data)
            if size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _pieces(path: str, content: bytes | None) -> Iterator[tuple[int, bytes]]:
    if content is not None:
        yield 0, content
        return
    try:
        with open(path, "rb") as file:
            while data := file.read(_BATCH_BYTES):
                yield file.tell() - len(data), data
    except OSError as error:
        raise BundleInvalidError(
            f"{path} cannot be read: {error.strerror}.", details={"path": path}
        ) from None
