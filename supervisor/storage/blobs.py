"""File contents by digest.

Small ones ride in the journal, in the commit of their deploy, which is far cheaper than syncing a
file each. Large ones are synced files. Uploads wait in a folder until a deploy claims them.
Everything here runs on the store's thread.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import BinaryIO

from ...protocol.bundle.tree import MAX_BYTES, SMALL_BYTES, File, Files, Tree
from ...protocol.errors import BadRequestError, BundleInvalidError, StorageFailedError
from ...protocol.files import replacing
from ..system.state_folder import StateFolder
from ..tables import deploy_tables
from .journal import Journal

_DIGEST = re.compile("[0-9a-f]{64}")
_UPLOAD_SECONDS = 3600


class Blobs:
    def __init__(self, state: StateFolder, journal: Journal) -> None:
        self._journal = journal
        self._folder = state.folder("blobs")
        shutil.rmtree(state.folder("uploads"), ignore_errors=True)
        self._uploads = state.folder("uploads")
        self._uploaded: dict[str, int] = {}
        self.small = journal.wait_for(deploy_tables.blob_digests)
        self._large = set(os.listdir(self._folder))

    def missing(self, files: Files) -> dict[str, File]:
        small, large = self.small, self._large
        return {
            path: file
            for path, file in files.items()
            if file.digest not in small and file.digest not in large
        }

    def take_in(self, tree: Tree, uploaded: bool) -> dict[str, bytes]:
        """Store a tree's new large files, and return its new small ones for the commit."""
        unstored = {}
        for path, file in self.missing(tree.files).items():
            source = f"{self._uploads}/{file.digest}" if uploaded else f"{tree.root}/{path}"
            if file.digest in tree.contents:
                unstored[file.digest] = tree.contents[file.digest]
            elif file.digest not in unstored and file.digest not in self._large:
                with _open_source(source, path, uploaded) as opened:
                    if file.size <= SMALL_BYTES:
                        data = unstored[file.digest] = opened.read(SMALL_BYTES + 1)
                        found = (hashlib.sha256(data).hexdigest(), len(data))
                        _verify(found, file, path)
                    else:
                        self._store_large(opened, file, path)
        if uploaded:
            self._drop_uploads({file.digest for file in tree.files.values()})
        return unstored

    def upload(self, pieces: Iterable[tuple[str, int, bytes]]) -> None:
        """A digest is the only name that a peer gives, so it can write nowhere else."""
        total = sum(self._uploaded.values()) + 4096 * len(self._uploaded)
        for digest, offset, data in pieces:
            if not _DIGEST.fullmatch(digest) or offset > self._uploaded.get(digest, 0):
                raise BadRequestError("An upload takes SHA-256 digests, and pieces in order.")
            size = max(self._uploaded.get(digest, 0), offset + len(data)) if offset else len(data)
            total += len(data) + 4096  # Each piece costs a block, which bounds their number too.
            if total > 2 * MAX_BYTES:
                self._drop_uploads(list(self._uploaded))
                raise BadRequestError("More was uploaded than any deploy can use.", "Deploy again.")
            with open(f"{self._uploads}/{digest}", "r+b" if offset else "wb") as file:
                file.seek(offset)
                file.write(data)
            self._uploaded[digest] = size

    def fetch(self, files: Iterable[File], at_hand: Mapping[str, bytes]) -> dict[str, bytes | str]:
        """For each digest, the bytes of a small file or the path of a large one."""
        digests = {file.digest for file in files}
        found: dict[str, bytes | str] = {each: at_hand[each] for each in digests if each in at_hand}
        found |= {each: f"{self._folder}/{each}" for each in digests & self._large}
        if wanted := digests - found.keys():
            found |= self._journal.wait_for(partial(deploy_tables.blobs, digests=wanted))
        if len(found) < len(digests):
            raise StorageFailedError(
                "A file of this generation is missing from the state folder.",
                "Deploy it again from its source.",
            )
        return found

    def prune(self, needed: Collection[str], generations: Collection[str]) -> None:
        """Remove these `generations`, and all contents but the `needed`."""
        if (small := self.small.difference(needed)) or generations:
            prune = partial(deploy_tables.prune, generations=generations, digests=small)
            self._journal.wait_for(prune, writes=True)
            self.small -= small
        for digest in self._large.difference(needed):
            self._large.remove(digest)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self._folder}/{digest}")
        stale = time.time() - _UPLOAD_SECONDS
        self._drop_uploads(
            [each for each in self._uploaded if os.stat(f"{self._uploads}/{each}").st_mtime < stale]
        )

    def _drop_uploads(self, digests: Iterable[str]) -> None:
        for digest in digests:
            if self._uploaded.pop(digest, None) is not None:
                os.unlink(f"{self._uploads}/{digest}")

    def _store_large(self, source: BinaryIO, file: File, path: str) -> None:
        with replacing(f"{self._folder}/{file.digest}", sync=True) as target:
            digest = hashlib.sha256()
            while target.tell() <= file.size and (chunk := source.read(SMALL_BYTES)):
                digest.update(chunk)
                target.write(chunk)
            _verify((digest.hexdigest(), target.tell()), file, path)
        # The journal is about to name this file, so its entry in the folder must last too.
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        self._large.add(file.digest)


def check_upload(files: Files) -> None:
    for file in files.values():
        if not _DIGEST.fullmatch(file.digest) or file.size < 0:
            raise BadRequestError("Each file needs a SHA-256 digest in hex, a size and a run bit.")


def _open_source(source: str, path: str, uploaded: bool) -> BinaryIO:
    try:
        return open(source, "rb")
    except OSError as error:
        problem = "was not uploaded" if uploaded else f"cannot be read: {error.strerror}"
        raise BundleInvalidError(f"{path} {problem}.", "Deploy again.", {"path": path}) from None


def _verify(found: tuple[str, int], file: File, path: str) -> None:
    if found != (file.digest, file.size):
        raise BundleInvalidError(
            f"{path} changed while it was being read.",
            "Deploy again once it has been written.",
            {"path": path},
        )
