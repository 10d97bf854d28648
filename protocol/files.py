"""Replaces a file in one step, so that a reader or a kill finds the old content or the new."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], sync: bool = False) -> Iterator[BinaryIO]:
    """Give a file to write, which takes the place of `path` if the block ends without an error.

    With `sync`, the content is on the disk before it gets the name, so a power cut is safe too.
    """
    # A dot file is no part of a generation, so a deploy at this moment does not see the draft.
    draft = os.path.join(os.path.dirname(path), f".{os.urandom(6).hex()}.draft")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(file.fileno(), os.stat(path).st_mode)
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
        raise
