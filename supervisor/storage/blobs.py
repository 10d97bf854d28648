"""File contents by digest, which are checked against that digest whenever they are read back.

Small ones ride in the journal, in the commit of their deploy, which is far cheaper than syncing a
file each. Large ones are synced files. Everything here runs on the store's thread.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import BinaryIO

from ...protocol.bundle.listing import File, Files, changes
from ...protocol.bundle.tree import MOST_IN_MEMORY, SMALL_BYTES, Tree
from ...protocol.errors import BundleInvalidError, StorageFailedError
from ...protocol.system.files import replacing
from ..system.state_folder import StateFolder
from ..tables import deploy_tables
from .journal import Journal

Content = bytes | str  # The bytes of a small file, or the path of a large one.
Drafts = Callable[[str], list[str]]  # The paths of the uploads that claim to have a digest.

REDEPLOY = (
    "Deploy that generation again from its source. If no supervisor is running, give that source, "
    "or a newer one, to `genswap run`."
)


class Blobs:
    def __init__(self, state: StateFolder, journal: Journal) -> None:
        self._journal = journal
        self._folder = state.folder("blobs")
        self._small = journal.wait_for(deploy_tables.blob_digests)
        self._large = set(os.listdir(self._folder))
        # These count as missing, so the next deploy that has them mends them.
        self.damaged: set[str] = set()

    def missing(self, files: Files) -> Files:
        small, large, damaged = self._small, self._large, self.damaged
        return {
            path: file
            for path, file in files.items()
            if (file.digest not in small and file.digest not in large) or file.digest in damaged
        }

    def has_small(self, digest: str) -> bool:
        return digest in self._small and digest not in self.damaged

    def take_in(self, tree: Tree, drafts: Drafts | None, stored: Files) -> dict[str, bytes]:
        """Store a tree's new files. The last few small ones are returned for the commit instead.

        `stored` is a list whose files have all been taken in, and have not been pruned.
        """
        unstored: dict[str, bytes] = {}
        size = 0
        missing = self.missing(tree.files if self.damaged else changes(stored, tree.files)[0])
        for file, path in {file: path for path, file in missing.items()}.items():
            content: Content | None = tree.contents.get(file.digest)
            if content is None:
                sources = drafts(file.digest) if drafts else [f"{tree.root}/{path}"]
                content = self._read_source(sources, file, path)
            if isinstance(content, bytes):
                unstored[file.digest] = content
                size += len(content)
            if size > MOST_IN_MEMORY:
                self.store(unstored)
                unstored, size = {}, 0
        return unstored

    def store(self, small: Mapping[str, bytes]) -> None:
        self._journal.wait_for(partial(deploy_tables.add_blobs, blobs=small), writes=True)
        self.note_stored(small)

    def note_stored(self, digests: Collection[str]) -> None:
        self._small.update(digests)
        self.damaged.difference_update(digests)

    def fetch(
        self, files: Files, at_hand: Mapping[str, bytes], root: str
    ) -> Iterator[tuple[str, Content]]:
        """Each file's content. A damaged one is mended from the bundle at `root`, if possible."""
        for path, content in self._read_back(files, at_hand):
            try:
                yield path, self._mend(root, path, files[path]) if content is None else content
            except BundleInvalidError:
                self.check(files)  # So that one upload brings all that is needed.
                raise StorageFailedError(
                    f"The stored copy of {path} is damaged or gone, and {root} no longer has it.",
                    REDEPLOY,
                    {"path": path},
                ) from None

    def check(self, files: Files) -> list[str]:
        """The paths of those that are damaged or gone."""
        return [path for path, content in self._read_back(files, {}) if content is None]

    def prune(self, needed: Collection[str], generations: Collection[str]) -> None:
        """Remove these `generations`, and all contents but the `needed`."""
        if (small := self._small.difference(needed)) or generations:
            prune = partial(deploy_tables.prune, generations=generations, digests=small)
            self._journal.wait_for(prune, writes=True)
            self._small -= small
        for digest in self._large.difference(needed):
            self._large.remove(digest)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self._folder}/{digest}")
        self.damaged.intersection_update(needed)

    def _read_back(
        self, files: Files, at_hand: Mapping[str, bytes]
    ) -> Iterator[tuple[str, Content | None]]:
        for batch in _batches(files):
            wanted = {file.digest for file in batch.values() if file.size <= SMALL_BYTES}
            wanted -= at_hand.keys()
            query = partial(deploy_tables.blobs, digests=wanted)
            rows = self._journal.wait_for(query) if wanted else {}
            for path, file in batch.items():
                is_at_hand = file.digest in at_hand
                yield path, at_hand[file.digest] if is_at_hand else self._verified(file, rows)

    def _verified(self, file: File, rows: Mapping[str, bytes]) -> Content | None:
        content: Content
        with contextlib.suppress(KeyError, FileNotFoundError):
            if file.size <= SMALL_BYTES:
                content = rows[file.digest]
                found = hashlib.sha256(content)
            else:
                with open(content := f"{self._folder}/{file.digest}", "rb") as stored:
                    found = hashlib.file_digest(stored, "sha256")
            if found.hexdigest() == file.digest:
                self.damaged.discard(file.digest)
                return content
        self.damaged.add(file.digest)
        return None

    def _mend(self, root: str, path: str, file: File) -> Content:
        content = self._read_source([f"{root}/{path}"], file, path)
        if isinstance(content, bytes):
            self.store({file.digest: content})
        return content

    def _read_source(self, sources: list[str], file: File, path: str) -> Content:
        """From the first of `sources` that is right. A large file is stored on the way."""
        problem = "was not uploaded."
        for source in sources:
            try:
                # A FIFO that has taken the file's place must not be waited for.
                opened = open(os.open(source, os.O_RDONLY | os.O_NONBLOCK), "rb")  # noqa: SIM115
            except OSError as error:
                problem = f"cannot be read: {error.strerror}."
                continue
            with opened, contextlib.suppress(_Mismatch):
                if file.size > SMALL_BYTES:
                    return self._store_large(opened, file)
                data = opened.read(SMALL_BYTES + 1) or b""
                _verify(hashlib.sha256(data).hexdigest(), len(data), file)
                return data
            problem = "changed while it was being read."
        remedy = "Deploy again once it has been written."
        raise BundleInvalidError(f"{path} {problem}", remedy, {"path": path})

    def _store_large(self, source: BinaryIO, file: File) -> str:
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        with replacing(stored := f"{self._folder}/{file.digest}", sync=True) as target:
            digest = hashlib.sha256()
            while target.tell() <= file.size and (chunk := source.read(SMALL_BYTES)):
                digest.update(chunk)
                target.write(chunk)
            _verify(digest.hexdigest(), target.tell(), file)
        # The journal is about to name this file, so its entry in the folder must last too.
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        self._large.add(file.digest)
        self.damaged.discard(file.digest)
        return stored


class _Mismatch(Exception):
    """A source does not hold the file that it was named for."""


def _verify(digest: str, size: int, file: File) -> None:
    if (digest, size) != (file.digest, file.size):
        raise _Mismatch


def _batches(files: Files) -> Iterator[Files]:
    """Groups that fit in memory together."""
    batch: Files = {}
    size = 0
    for path, file in files.items():
        batch[path] = file
        size += min(file.size, SMALL_BYTES)
        if size > MOST_IN_MEMORY:
            yield batch
            batch, size = {}, 0
    yield batch
