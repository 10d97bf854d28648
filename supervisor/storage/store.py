"""Generations on disk: reads bundles, makes their copies, and prunes what is no longer needed.

The work is done on one thread, so that a prune never overlaps the making of a copy.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from functools import partial
from sqlite3 import Connection

from ...protocol.bundle import tree as trees
from ...protocol.bundle.listing import Files, Listing, as_listing, changes, hash_files
from ...protocol.bundle.reader import Bundle, BundleReader
from ...protocol.bundle.tree import Scanner, Tree
from ...protocol.bundle.watching import watched
from ...protocol.errors import BundleInvalidError, GenswapError, StorageFailedError
from ...protocol.results import Finding
from ...protocol.text import sendable
from ..model.history import Entry
from ..model.launch import Copy, environment_key
from ..model.orders import Order
from ..system.side_thread import SideThread
from ..system.state_folder import StateFolder
from ..tables import deploy_tables
from ..tables.deploy_tables import Base, Contents
from ..tasks.promises import Promise
from .blobs import REDEPLOY, Blobs
from .copies import StoredCopy
from .folders import MANY_FILES, Fetch
from .journal import Journal
from .spare_folders import SpareFolders
from .uploads import Uploader, Uploads, check_dot_files, check_listing

# A receipt names the files that the old workers wrote in their copies, if those copies have at most
# so many files. Larger ones are looked at after the deploy, and only the log tells of them.
_MOST_FILES_AT_DEPLOY = 200
_LONGEST_WHOLE_LIST = 128  # A longer list of files is stored as a difference.


class Store:
    def __init__(
        self, state: StateFolder, journal: Journal, thread: SideThread, private: Sequence[str]
    ) -> None:
        """The `private` files may hold secrets, and so are never a part of a generation."""
        self._state = state
        self._journal = journal
        self._thread = thread
        self._scanner = Scanner(private)
        self._reader = BundleReader()
        self._blobs = Blobs(state, journal)
        self._uploads = Uploads(state)
        self._stored = journal.wait_for(deploy_tables.generations)
        shutil.rmtree(state.folder("generations"), ignore_errors=True)
        self._root = state.folder("generations")
        self._serials = itertools.count(1)
        self._copies: list[StoredCopy] = []
        self._spares = SpareFolders(self._root)
        # The files that plugins wrote in copies that are gone, of which no warning has told yet.
        self._lost: set[str] = set()

    def identify(self, path: str) -> Promise[str]:
        return self._thread.submit(lambda: self._scan(path).generation)

    def look(self, path: str, ignore: tuple[str, ...]) -> Promise[str]:
        """A hash of what a watch cares about."""

        def work() -> str:
            tree = self._scan(path)
            return f"{hash_files(watched(tree, ignore))} {tree.left_out}"

        return self._thread.submit(work)

    def copy(
        self, order: Order, live: Copy | None, homes: Mapping[str, Copy], used: Collection[Copy]
    ) -> Promise[Copy]:
        return self._thread.submit(partial(self._copy, order, live, homes, used))

    def repair(self, copy: Copy) -> Promise[None]:
        assert isinstance(copy, StoredCopy)
        return self._thread.submit(partial(self._repair, copy))

    def written_and_untold(self) -> Promise[list[str]]:
        """For a stop, after which no copy is used again."""
        return self._thread.submit(lambda: _sorted([self._lost, *map(_untold_in, self._copies)]))

    def record(self, entry: Entry, copy: Copy) -> Promise[None]:
        assert isinstance(copy, StoredCopy)
        contents, unstored = copy.contents, copy.unstored

        def transaction(db: Connection) -> None:
            deploy_tables.add_generation(db, entry.generation, contents, unstored)
            deploy_tables.add(db, entry)

        def committed(promise: Promise[None]) -> None:
            if promise.error is None:
                self._stored[entry.generation] = contents
                self._blobs.note_stored(unstored)
                copy.note_stored()

        stored = self._journal.write(transaction)
        stored.then(committed)
        return stored

    def missing(self, files: Files) -> Promise[list[str]]:
        return self._thread.submit(
            lambda: sorted({file.digest for file in self._blobs.missing(files).values()})
        )

    def upload(self, uploader: Uploader, pieces: list[tuple[str, int, bytes]]) -> Promise[None]:
        return self._thread.submit(partial(self._uploads.add, uploader, pieces))

    def drop_uploads(self, uploader: Uploader, files: Files | None) -> None:
        if files is not None:  # If this fails, they go when they are stale.
            _ = self._thread.submit(partial(self._uploads.drop_used, uploader, files))

    def examine(self, ids: list[str], running: Collection[Copy]) -> Promise[list[Finding]]:
        return self._thread.submit(partial(self._examine, ids, running))

    def tidy(
        self,
        keep: list[str],
        used: Collection[Copy],
        live: Copy | None,
        prune_others: Callable[[set[str]], None],
    ) -> Promise[list[str]]:
        """Prune all but the generations to `keep` and the copies in use, and make the spare folder.

        No deploy may be under way. `prune_others` is called on the store's thread, with the keys
        of the environments that are still needed. The result has the files that plugins wrote in
        the pruned copies, apart from those that a receipt has named.
        """

        def work() -> list[str]:
            self._state.check()  # Or we might be pruning another supervisor's files.
            self._uploads.drop_stale()
            lost = self._prune_copies(used, live)
            # A promotion does not wait for this thread, so a copy in use may be stored meanwhile.
            running = {copy.bundle.generation for copy in self._copies if not copy.plugin}
            prune_others(self._prune_contents({*keep, *running}))
            return lost

        return self._thread.submit(work)

    def _copy(
        self, order: Order, live: Copy | None, homes: Mapping[str, Copy], used: Collection[Copy]
    ) -> Copy:
        tree = self._read(order)
        if tree.from_outside and order.overlay.sandboxes:
            raise _link_out(f"{tree.root}/{min(tree.from_outside)}")
        order.left_out = order.left_out or tree.left_out
        drafts = self._uploads.paths if order.files is not None else None
        before = live.contents.files if isinstance(live, StoredCopy) else Listing()
        if live is not None and live.bundle.generation == tree.generation and not order.force:
            if self._blobs.damaged and order.generation is None:
                self._mend(live, self._blobs.take_in(tree, drafts, before))
            return live
        if order.files is not None:
            tree.files = before.following(tree.files)
        unstored = self._blobs.take_in(tree, drafts, before) if order.generation is None else {}
        fetch = self._fetcher(tree.root, tree.contents | unstored)
        bundle = self._read_bundle(tree, fetch, self._live_entries(order, live))
        if order.files is not None:
            check_dot_files(order.files, bundle.config)
        files = as_listing(tree.files)
        contents = Contents(files, _environments(bundle), self._base_for(files, unstored))
        folder = f"{self._root}/{tree.generation}.{next(self._serials)}"
        copy = StoredCopy(bundle, contents, folder, unstored)
        for each in (live, *homes.values()):
            if isinstance(each, StoredCopy):
                each.has_served = True
        # A deploy may come before the tidy has made a spare. If a copy has never served, uv may
        # still be building from it.
        free = [each for each in self._copies if each.has_served and each not in used]
        self._recycle(free, {"", *bundle.parts}, may_reserve=False)
        self._place(copy, fetch)
        if live is not None:
            copy.come_after(live)
        kept = () if order.force else {spec.revision for spec in bundle.plugins.values()}
        left = {it for key, it in homes.items() if key not in kept and isinstance(it, StoredCopy)}
        if sum(len(each.contents.files) for each in left) <= _MOST_FILES_AT_DEPLOY:
            copy.dropped = _sorted(map(_written_in, left))
        return copy

    def _place(self, copy: StoredCopy, fetch: Fetch) -> None:
        copy.on_disk = self._spares.take(copy.plugin, copy.folder)
        try:
            copy.on_disk.sync(copy.contents.files, fetch)
        except BaseException:
            copy.on_disk.remove()
            raise
        copy.is_placed = True
        self._copies.append(copy)

    def _base_for(self, files: Listing, unstored: dict[str, bytes]) -> Base | None:
        """The list that `files` is stored as a difference from. A new one joins `unstored`."""
        if len(files) <= _LONGEST_WHOLE_LIST:
            return None
        for each in list(self._stored.values()):
            base = each.base
            if base and base.files is files.base and self._blobs.has_small(base.digest):
                return base
        base, data = deploy_tables.as_base(files.base)
        unstored[base.digest] = data
        return base

    def _mend(self, live: Copy, unstored: dict[str, bytes]) -> None:
        """Store again what is damaged of the live generation: these files, and its base list."""
        stored = self._stored.get(live.bundle.generation)
        if stored and stored.base and not self._blobs.has_small(stored.base.digest):
            base, data = deploy_tables.as_base(stored.base.files)
            unstored[base.digest] = data
        self._blobs.store(unstored)

    def _fetcher(self, root: str, at_hand: dict[str, bytes]) -> Fetch:
        return partial(self._blobs.fetch, at_hand=at_hand, root=root)

    def _read_bundle(self, tree: Tree, fetch: Fetch, live: Collection[str] = ()) -> Bundle:
        def read(path: str) -> bytes:
            ((_, content),) = fetch({path: tree.files[path]})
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
                tree = self._stored_tree(order.replaces, "")
                bundle = self._read_bundle(tree, self._fetcher(order.source, {}))
        if bundle is None or order.generation is not None:
            return set()
        return {spec.entry for spec in bundle.plugins.values()}

    def _read(self, order: Order) -> Tree:
        if order.files is not None:
            check_listing(order.files, order.source)
            return Tree(order.source, hash_files(order.files), order.files, {})
        if order.generation is None:
            return self._scan(order.source)
        return self._stored_tree(order.generation, order.source)

    def _scan(self, path: str) -> Tree:
        tree = self._scanner.scan(path, time.time_ns())
        trees.check_manifest(tree)
        return tree

    def _stored_tree(self, generation: str, source: str) -> Tree:
        if generation not in self._stored:
            self._relist(generation, source)
        return Tree(source, generation, self._stored[generation].files, {})

    def _relist(self, generation: str, source: str) -> None:
        """The journal has lost a generation's list of files, so take it from the source."""
        tree = None
        with contextlib.suppress(GenswapError):
            tree = self._scan(source) if os.path.isabs(source) else None
        if tree is None or tree.generation != generation:
            raise StorageFailedError(
                f"The journal's list of the files of generation {generation} is damaged.", REDEPLOY
            )
        bundle = self._read_bundle(tree, self._fetcher(tree.root, tree.contents))
        contents = Contents(as_listing(tree.files), _environments(bundle))
        self._stored[generation] = contents
        add = partial(deploy_tables.add_generation, id=generation, contents=contents, blobs={})
        self._journal.wait_for(add, writes=True)

    def _examine(self, ids: list[str], running: Collection[Copy]) -> list[Finding]:
        listed = self._journal.wait_for(deploy_tables.generations)
        unchecked = {it.digest: it for each in listed.values() for it in each.files.values()}
        damaged, found = set(self._blobs.check(unchecked)), []
        # No later generation may be stored as its difference from a damaged list.
        self._blobs.damaged |= _bases(list(self._stored.values())) - _bases(listed.values())
        for id in ids:
            files = listed[id].files if id in listed else None
            paths = [path for path, file in (files or {}).items() if file.digest in damaged]
            if paths or files is None:
                what = paths[0] if paths else "its list of files"
                message = f"The stored copy of generation {id} is damaged: {what}."
                found.append(Finding("files", False, message, REDEPLOY))
        for copy in self._copies:
            if copy in running and (paths := copy.on_disk.changed()):
                message = (
                    f"{copy.folder}/{paths[0]} was changed under the workers that run from it."
                )
                remedy = "Run `genswap deploy --force BUNDLE`. Plugins should write in `data_dir`."
                found.append(Finding("files", False, message, remedy))
        return found or [Finding("files", True, "The stored generations are whole.")]

    def _repair(self, copy: StoredCopy) -> None:
        fetch = self._fetcher(copy.bundle.root, copy.unstored)
        if copy.is_placed:
            copy.on_disk.forget_changed()
            copy.on_disk.sync(copy.contents.files, fetch)
        else:
            self._place(copy, fetch)

    def _prune_copies(self, used: Collection[Copy], live: Copy | None) -> list[str]:
        wanted: dict[str, Files] = {}
        if isinstance(live, StoredCopy):
            wanted = {name: part.files for name, part in live.bundle.parts.items()}
            wanted[""] = live.contents.files
        self._spares.keep_only(wanted)
        unused = [copy for copy in self._copies if copy not in used]
        self._recycle(unused, wanted, may_reserve=True)
        for copy in self._copies:
            if copy not in used:
                self._lost |= _untold_in(copy)
                copy.on_disk.remove()
        self._copies = [copy for copy in self._copies if copy in used]
        if isinstance(live, StoredCopy):
            self._spares.refill(wanted, self._fetcher(live.bundle.root, live.unstored))
        lost, self._lost = self._lost, set()
        return _sorted([lost])

    def _recycle(self, unused: list[StoredCopy], wanted: Container[str], may_reserve: bool) -> None:
        """Make each `wanted` spare that is lacking from the newest of these that will do."""
        for copy in reversed(unused):
            is_large = len(copy.contents.files) >= MANY_FILES
            if copy.plugin in wanted and self._spares.has_room(
                copy.plugin, may_reserve and is_large
            ):
                self._copies.remove(copy)
                self._lost |= copy.untold(self._spares.recycle(copy.plugin, copy.on_disk))

    def _prune_contents(self, keep: Container[str]) -> set[str]:
        """Returns the keys of the environments that are still needed."""
        stored = dict(self._stored)
        dropped = [id for id in stored if id not in keep]
        needed = [each for id, each in stored.items() if id in keep]
        needed += [copy.contents for copy in self._copies]
        digests = _digests([each.files for each in needed]) | _bases(needed)
        self._blobs.prune(digests, dropped)
        for id in dropped:
            del self._stored[id]
        for name in os.listdir(bytecode := self._state.folder("bytecode")):
            if name.partition(".")[0] not in digests:
                os.unlink(f"{bytecode}/{name}")
        return {key for each in needed for key in each.environments}


def _link_out(path: str) -> BundleInvalidError:
    """The copy would give a confined plugin a file that its sandbox hides."""
    return BundleInvalidError(
        sendable(f"{path} is reached by a link that leads out of the bundle."),
        "An overlay's sandbox allows no such link. Put the file itself in the bundle, or leave "
        "the link out with `exclude`.",
        {"path": sendable(path)},
    )


def _written_in(copy: StoredCopy) -> set[str]:
    """For a receipt, which names them all, even those that an earlier one has named."""
    written = set(copy.on_disk.written_by_plugins())
    copy.untold(written)
    return written


def _untold_in(copy: StoredCopy) -> set[str]:
    return copy.untold(copy.on_disk.written_by_plugins())


def _sorted(groups: Iterable[set[str]]) -> list[str]:
    return sorted({sendable(path) for group in groups for path in group})


def _environments(bundle: Bundle) -> list[str]:
    return [key for key in map(environment_key, bundle.plugins.values()) if key is not None]


def _bases(contents: Iterable[Contents]) -> set[str]:
    return {each.base.digest for each in contents if each.base}


def _digests(lists: list[Listing]) -> set[str]:
    """Of the lists that have one base, only the first is gone through in full."""
    digests: set[str] = set()
    firsts: dict[int, Listing] = {}
    for files in lists:
        first = firsts.setdefault(id(files.base), files)
        new = files if first is files else changes(first, files)[0]
        digests.update([file.digest for file in new.values()])
    return digests
