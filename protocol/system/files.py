"""Small jobs with files, such as replacing one in one step or telling whether it has changed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from operator import attrgetter
from os import access, stat  # A worker taps these in `os`, to see what a library looks for.
from typing import BinaryIO

from msgspec import Struct


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], sync: bool = False) -> Iterator[BinaryIO]:
    """Give a file to write, which takes the place of `path` if the block ends without an error.

    A reader or a kill finds the old content or the new. With `sync`, the content is on the disk
    before it gets the name, so a power cut is safe too.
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


def nameless_file(content: bytes) -> int:
    """A file for passing to a child. The caller must close it."""
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("genswap")
    else:
        import tempfile  # A worker would pay for this import at each start.

        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    os.write(fd, content)
    return fd


def head_of(path: str) -> bytes:
    """The first bytes of a file, or none if it cannot be read. A FIFO does not hold this up."""
    with contextlib.suppress(OSError), open(os.open(path, os.O_NONBLOCK), "rb") as file:
        return file.read(4096) or b""
    return b""


class Mark(Struct, frozen=True, array_like=True, gc=False):
    """What differs after a file that is not ours has been edited or installed again."""

    modified_ns: int
    size: int
    inode: int
    changed_ns: int
    links: int


Marks = dict[bytes, Mark | None]  # By path. None stands for a file that is absent.
REFUSED = Mark(0, 0, 0, 0, 0)  # For a damaged file. Whatever is found there later differs from it.
_marking = attrgetter("st_mtime_ns", "st_size", "st_ino", "st_ctime_ns", "st_nlink")


def mark_of(path: bytes) -> Mark | None:
    try:
        return Mark(*_marking(stat(path)))
    except OSError:
        return None


def has_changed(old: Mark | None, new: Mark | None) -> bool:
    if old == new or old is None or new is None:
        return old != new
    # Installers link one file into many environments, and each link that comes or goes sets its
    # ctime. Otherwise that is how an edit is seen whose time has been set back.
    is_same = (old.modified_ns, old.size, old.inode) == (new.modified_ns, new.size, new.inode)
    return not is_same or old.links == new.links == 1


def changed_files(marks: Marks) -> list[bytes]:
    """A swap waits for this, so a file that is just as it was costs one system call and no more."""
    changed = []
    for path, mark in marks.items():
        now = mark_of(path) if mark is not None or access(path, os.F_OK) else None
        if now != mark and has_changed(mark, now):
            changed.append(path)
    return changed


def forget_bytecode(source: str) -> None:
    """Python would trust it after an edit that left the size and the second as they were."""
    folder, name = os.path.split(source)
    stem, suffix = os.path.splitext(name)
    if suffix != ".py":
        return
    with contextlib.suppress(OSError):
        for cached in os.listdir(f"{folder}/__pycache__"):
            if cached.startswith(f"{stem}."):
                os.unlink(f"{folder}/__pycache__/{cached}")
