"""Generations on disk: reads bundles, makes their copies, and prunes what is no longer needed.

The work is done on one thread, so that a prune and a deploy never overlap.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable
from functools import partial
from sqlite3 import Connection

from ...protocol.bundle import tree as trees
from ...protocol.bundle.reader import Bundle, BundleReader
from ...protocol.bundle.tree import Files, Scanner, Tree
from ...protocol.errors import BundleInvalidError, GenswapError, NotFoundError
from ..model.history import Entry
from ..model.launch import Copy, environment_key
from ..model.orders import Order
from ..system.side_thread import SideThread
from ..system.state_folder import StateFolder
from ..tables import deploy_tables
from ..tables.deploy_tables import Contents
from ..tasks.promises import Promise
from .blobs import Blobs, check_upload
from .folders import Fetch, Folder
from .journal import Journal


class StoredCopy:
    """A `Copy`, with what the store needs to commit it and to mend it."""

    def __init__(
        self, bundle: Bundle, files: Files, on_disk: Folder, unstored: dict[str, bytes]
    ) -> None:
        self.bundle = bundle
        self.folder = on_disk.path
        self.on_disk = on_disk
        keys = map(environment_key, bundle.plugins.values())
        self.contents = Contents(files, [key for key in keys if key is not None])
        self.changed: list[str] = []
        self.unstored = unstored  # Small files that the journal does not have yet.


class Store:
    def __init__(self, state: StateFolder, journal: Journal, thread: SideThread) -> None:
        self._journal = journal
        self._thread = thread
        self._scanner = Scanner()
        self._reader = BundleReader()
        self._blobs = Blobs(state, journal)
        self._stored = journal.wait_for(deploy_tables.generations)
        shutil.rmtree(state.folder("generations"), ignore_errors=True)
        self._root = state.folder("generations")
        self._bytecode = state.folder("bytecode")
        self._serials = itertools.count(1)
        self._copies: list[StoredCopy] = []
        self._spare: Folder | None = None

    def identify(self, path: str) -> Promise[str]:
        return self._thread.submit(lambda: self._read(Order(path)).generation)

    def look(self, path: str) -> Promise[str]:
        """A hash of what a watch cares about."""
        return self._thread.submit(lambda: trees.hash_files(trees.watched(self._read(Order(path)))))

    def copy(self, order: Order, live: Copy | None) -> Promise[Copy]:
        return self._thread.submit(partial(self._copy, order, live))

    def repair(self, copy: Copy) -> Promise[None]:
        assert isinstance(copy, StoredCopy)
        return self._thread.submit(partial(self._repair, copy))

    def record(self, entry: Entry, copy: Copy) -> Promise[None]:
        assert isinstance(copy, StoredCopy)
        contents, unstored = copy.contents, copy.unstored

        def transaction(db: Connection) -> None:
            deploy_tables.add_generation(db, entry.generation, contents, unstored)
            deploy_tables.add(db, entry)

        def committed(promise: Promise[None]) -> None:
            if promise.error is None:
                self._stored[entry.generation] = contents
                self._blobs.small.update(unstored)
                copy.unstored = {}

        stored = self._journal.write(transaction)
        stored.then(committed)
        return stored

    def missing(self, files: Files) -> Promise[list[str]]:
        return self._thread.submit(
            lambda: sorted({file.digest for file in self._blobs.missing(files).values()})
        )

    def upload(self, pieces: list[tuple[str, int, bytes]]) -> Promise[None]:
        return self._thread.submit(partial(self._blobs.upload, pieces))

    def tidy(
        self,
        keep: list[str],
        used: Collection[Copy],
        live: Copy | None,
        prune_environments: Callable[[set[str]], None],
    ) -> Promise[None]:
        """Prune all but the generations to `keep` and the copies in use, and make the spare folder.

        No deploy may be under way. `prune_environments` is called on the store's thread, with the
        keys of those that are still needed.
        """
        return self._thread.submit(lambda: prune_environments(self._tidy(keep, used, live)))

    def _copy(self, order: Order, live: Copy | None) -> Copy:
        tree = self._read(order)
        if live is not None and live.bundle.generation == tree.generation and not order.force:
            return live
        unstored = self._blobs.take_in(tree, uploaded=order.files is not None)
        fetch = partial(self._blobs.fetch, at_hand=tree.contents | unstored)
        bundle = self._read_bundle(tree, fetch, self._live_entries(order, live))
        folder = self._take_folder(f"{self._root}/{tree.generation}.{next(self._serials)}")
        try:
            folder.sync(tree.files, fetch)
        except BaseException:
            folder.remove()
            raise
        copy = StoredCopy(bundle, tree.files, folder, unstored)
        if isinstance(live, StoredCopy):
            copy.changed = trees.differences(live.contents.files, tree.files)[:10]
        self._copies.append(copy)
        return copy

    def _read_bundle(self, tree: Tree, fetch: Fetch, live: Collection[str] = ()) -> Bundle:
        def read(path: str) -> bytes:
            (content,) = fetch([tree.files[path]]).values()
            if isinstance(content, bytes):
                return content
            with open(content, "rb") as file:
                return file.read()

        return self._reader.read(tree, read, live)

    def _live_entries(self, order: Order, live: Copy | None) -> set[str]:
        """The entry files of the live plugins, each of which must still have its `plugin`.

        An editor can leave a file empty for a moment, and that must not remove the plugin. A stored
        generation needs no such check, since it was whole when it was deployed.
        """
        bundle = live.bundle if live else None
        if order.replaces is not None:
            with contextlib.suppress(GenswapError):  # A damaged copy must not stand in the way.
                tree = self._read(Order(generation=order.replaces))
                bundle = self._read_bundle(tree, partial(self._blobs.fetch, at_hand={}))
        if bundle is None or order.generation is not None:
            return set()
        return {spec.entry for spec in bundle.plugins.values()}

    def _read(self, order: Order) -> Tree:
        if order.files is not None:
            _check_paths(order.files, order.source)
            return Tree(order.source, trees.hash_files(order.files), order.files, {})
        if order.generation is None:
            tree = self._scanner.scan(order.source, time.time_ns())
            trees.check_manifest(tree)
            return tree
        if order.generation not in self._stored:
            raise NotFoundError(f"The files of {order.generation} are gone.", "Deploy it again.")
        return Tree(order.source, order.generation, self._stored[order.generation].files, {})

    def _take_folder(self, path: str) -> Folder:
        spare, self._spare = self._spare, None
        if spare is not None:
            with contextlib.suppress(FileNotFoundError):
                spare.move(path)
                return spare
        return Folder(path)

    def _repair(self, copy: StoredCopy) -> None:
        copy.on_disk.forget_changed()
        copy.on_disk.sync(copy.contents.files, partial(self._blobs.fetch, at_hand=copy.unstored))

    def _tidy(self, keep: list[str], used: Collection[Copy], live: Copy | None) -> set[str]:
        unused = [copy.on_disk for copy in self._copies if copy not in used]
        self._copies = [copy for copy in self._copies if copy in used]
        spare, self._spare = self._spare, None
        recycled = unused.pop() if spare is None and unused else None
        for folder in unused:
            folder.remove()
        if isinstance(live, StoredCopy):
            self._spare = self._make_spare(spare, recycled, live)
        elif leftover := spare or recycled:
            leftover.remove()
        dropped = [id for id in self._stored if id not in keep]
        needed = [each for id, each in self._stored.items() if id in keep]
        needed += [copy.contents for copy in self._copies]
        digests = {file.digest for each in needed for file in each.files.values()}
        self._blobs.prune(digests, dropped)
        for id in dropped:
            del self._stored[id]
        for name in os.listdir(self._bytecode):
            if name.partition(".")[0] not in digests:
                os.unlink(f"{self._bytecode}/{name}")
        return {key for each in needed for key in each.environments}

    def _make_spare(
        self, spare: Folder | None, recycled: Folder | None, live: StoredCopy
    ) -> Folder | None:
        folder = spare or recycled or Folder(f"{self._root}/.spare")
        try:
            if folder is recycled:
                folder.move(f"{self._root}/.spare")
                folder.remove_foreign()
                folder.forget_changed()
            folder.sync(live.contents.files, partial(self._blobs.fetch, at_hand=live.unstored))
        except OSError:
            folder.remove()  # A deploy can do without a spare, and pruning may yet make room.
            return None
        return folder


def _check_paths(files: Files, source: str) -> None:
    """An uploaded list may hold only what a scan could have found."""
    check_upload(files)
    trees.check_limits(source, len(files), sum(file.size for file in files.values()))
    for path in files:
        parts = path.split("/")
        if "\0" in path or any(not part or trees.left_out(part) for part in parts):
            problem = "is not a relative path that a bundle can hold"
        elif any(folder in files for folder in _parents(parts)):
            problem = "lies below another file"
        else:
            continue
        raise BundleInvalidError(f"{path!r} {problem}.", details={"path": path})


def _parents(parts: list[str]) -> Iterable[str]:
    return ("/".join(parts[:count]) for count in range(1, len(parts)))
