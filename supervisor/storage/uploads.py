"""Files that remote clients have sent, which wait here until a deploy takes them.

Each connection writes drafts of its own, so none can disturb another's. A deploy may take any
draft, since it checks the digest. Everything here runs on the store's thread.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterable
from typing import Protocol

from msgspec import Struct

from ...protocol.bundle import config
from ...protocol.bundle import tree as trees
from ...protocol.bundle.exclusion import has_dot_name
from ...protocol.bundle.listing import Files
from ...protocol.bundle.tree import MAX_BYTES
from ...protocol.errors import BadRequestError, BundleInvalidError, OverloadedError
from ..system.state_folder import StateFolder

_DIGEST = re.compile("[0-9a-f]{64}")
_KEEP_SECONDS = 3600
_BLOCK = 4096  # What each draft counts for beyond its bytes, which bounds their number too.
_MOST_OF_ONE, _MOST_OF_ALL = 2 * MAX_BYTES, 8 * MAX_BYTES


class Uploader(Protocol):
    is_gone: bool


class _Draft(Struct):
    path: str
    size: int = 0
    written_at: float = 0


class Uploads:
    def __init__(self, state: StateFolder) -> None:
        self._state = state
        shutil.rmtree(state.folder("uploads"), ignore_errors=True)
        self._serials = itertools.count()
        self._drafts: dict[str, dict[Uploader, _Draft]] = {}  # By digest.

    def add(self, uploader: Uploader, pieces: Collection[tuple[str, int, bytes]]) -> None:
        """A digest is the only name that a peer gives, and we name the file."""
        self._check_room(uploader, sum(len(data) + _BLOCK for _, _, data in pieces))
        folder = self._state.folder("uploads")
        for digest, offset, data in pieces:
            draft = self._draft_for(uploader, digest, offset, folder)
            with open(draft.path, "r+b" if offset else "wb") as file:
                file.seek(offset)
                file.write(data)
            draft.size = max(draft.size, offset + len(data)) if offset else len(data)
            draft.written_at = time.monotonic()

    def paths(self, digest: str) -> list[str]:
        return [draft.path for draft in self._drafts.get(digest, {}).values()]

    def drop_used(self, uploader: Uploader, files: Files) -> None:
        """After a deploy. Another client's draft stays if that client may yet need it."""
        sizes = {file.digest: file.size for file in files.values()}

        def is_used(digest: str, owner: Uploader, draft: _Draft) -> bool:
            is_finished = owner.is_gone and draft.size == sizes.get(digest)
            return is_finished or (owner is uploader and digest in sizes)

        self._drop(is_used)

    def drop_stale(self) -> None:
        self._drop(lambda _, owner, draft: draft.written_at < time.monotonic() - _KEEP_SECONDS)

    def _draft_for(self, uploader: Uploader, digest: str, offset: int, folder: str) -> _Draft:
        drafts = self._drafts.get(digest, {})
        # A hook that opens a connection for each request goes on from where its last one ended.
        begun = [uploader] if uploader in drafts else list(drafts)
        begun = [owner for owner in begun if drafts[owner].size >= offset]
        if not _DIGEST.fullmatch(digest) or (offset and not begun):
            raise BadRequestError("An upload takes SHA-256 digests, and pieces in order.")
        if uploader not in drafts:
            draft = _Draft(f"{folder}/{next(self._serials)}")
            if offset and begun[-1].is_gone:
                draft = drafts.pop(begun[-1])
            elif offset:
                shutil.copyfile(drafts[begun[-1]].path, draft.path)
                draft.size = drafts[begun[-1]].size
            self._drafts[digest] = drafts | {uploader: draft}
        return self._drafts[digest][uploader]

    def _check_room(self, uploader: Uploader, size: int) -> None:
        self.drop_stale()
        if size + self._size(lambda owner: owner is uploader) > _MOST_OF_ONE:
            self._drop(lambda _, owner, draft: owner is uploader)
            raise BadRequestError("More was uploaded than any deploy can use.", "Deploy again.")
        if size + self._size(lambda owner: True) > _MOST_OF_ALL:
            self._drop(lambda _, owner, draft: owner.is_gone)
            raise OverloadedError("4 GiB of uploads are waiting for a deploy.", "Deploy again.")

    def _size(self, counts: Callable[[Uploader], bool]) -> int:
        drafts = (each for by_owner in self._drafts.values() for each in by_owner.items())
        return sum(draft.size + _BLOCK for owner, draft in drafts if counts(owner))

    def _drop(self, is_dropped: Callable[[str, Uploader, _Draft], bool]) -> None:
        for digest, drafts in list(self._drafts.items()):
            for owner in [it for it in drafts if is_dropped(digest, it, drafts[it])]:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(drafts.pop(owner).path)
            if not drafts:
                del self._drafts[digest]


def check_listing(files: Files, source: str) -> None:
    """An uploaded list may hold only what a scan could have found."""
    if not all(_DIGEST.fullmatch(file.digest) and file.size >= 0 for file in files.values()):
        raise BadRequestError("Each file needs a SHA-256 digest in hex, a size and a run bit.")
    trees.check_limits(source, len(files), sum(file.size for file in files.values()))
    for path in files:
        parts = path.split("/")
        if "\0" in path or any(not part or trees.is_never_included(part) for part in parts):
            problem = "is not a relative path that a bundle can hold"
        elif any(folder in files for folder in _parents(parts)):
            problem = "lies below another file"
        else:
            continue
        raise BundleInvalidError(f"{path!r} {problem}.", details={"path": path})


def check_dot_files(files: Files, settings: config.Config) -> None:
    exclusion = trees.exclusion_of(settings, config.FILE)
    for path in filter(has_dot_name, files):
        if not (exclusion and exclusion.brings_in(path)):
            raise BundleInvalidError(
                f"{path!r} is a dot file that `exclude` does not bring in.", details={"path": path}
            )


def _parents(parts: list[str]) -> Iterable[str]:
    return ("/".join(parts[:count]) for count in range(1, len(parts)))
