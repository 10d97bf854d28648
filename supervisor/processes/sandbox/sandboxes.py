"""Works out each confined plugin's `Confinement`, and keeps the folders that it needs."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Collection, Sequence
from itertools import islice

from msgspec.structs import replace

from ....protocol.bundle.config import PluginConfig, Sandbox
from ....protocol.bundle.reader import PluginSpec
from ....protocol.processes.births import Measuring
from ...model.launch import Confinement, Copy, Grant, Launch, environment_key
from ...system.side_thread import SideThread
from ...system.state_folder import StateFolder
from ...tasks.promises import Promise, kept
from ..failures import failure
from . import installations, system_files
from .grants import Granter, UnfitError, first_replaced, inode_of
from .installations import Needs
from .kernel import this_kernel

_MOST_CACHED = 4096
_MOST_ON_LOOP = 64  # The loop can look at this many paths faster than it could wake the thread.


class Sandboxes:
    def __init__(
        self,
        state: StateFolder,
        thread: SideThread,
        private: Sequence[str],
        measuring: Measuring | None,
    ) -> None:
        """`thread` must be the one on which `prune` runs. No table opens the `private` paths."""
        self._state = state
        self._thread = thread
        self._private = [state.sockets, *private]
        # Where any sandbox has let a plugin write. It only grows, since a link made there stays.
        self._writable = frozenset[str]()
        self._measuring = measuring
        self._root = f"{state.path}/sandboxes"
        self._latest: dict[str, tuple[PluginConfig, Launch]] = {}  # By the plugin's name.
        _remove(self._root)

    def confine(
        self, launch: Launch, spec: PluginSpec, copy: Copy, others: Collection[Sandbox] = ()
    ) -> Promise[Launch]:
        def work() -> Launch:
            try:
                confined = replace(launch, confinement=self._work_out(launch, spec, copy))
            except UnfitError as error:
                remedy = f"{error.remedy} {spec.sandbox_place}."
                raise failure(spec, f"{error.cause}.", remedy, phase="sandbox") from None
            if not spec.config.command:  # What a command needs depends on the bundle's files too.
                self._latest[spec.name] = spec.config, confined
            return confined

        self._writable |= {path for table in others for path in table.write}
        config, latest = self._latest.get(spec.name, (None, launch))
        as_before = replace(launch, confinement=latest.confinement)
        if config == spec.config and as_before == latest and _still_holds(latest.confinement):
            return kept(latest)
        return self._thread.submit(work)

    def prune(self, in_use: Collection[Launch]) -> None:
        """Remove the folders of the plugins that have gone, and what the others no longer need."""
        caches = {each.confinement.bytecode for each in in_use if each.confinement}
        for name in os.listdir(self._root) if os.path.isdir(self._root) else ():
            if (cache := f"{self._root}/{name}/__pycache__") in caches:
                self._prune_cache(cache)
            else:
                self._latest.pop(name, None)
                _remove(f"{self._root}/{name}")

    def _prune_cache(self, cache: str) -> None:
        """It has compiled helpers, and for some copies a folder of signposts by the same name."""
        with contextlib.suppress(OSError), os.scandir(cache) as listing:
            entries = list(islice(listing, _MOST_CACHED))
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    if not os.path.exists(f"{self._state.path}/generations/{entry.name}"):
                        _remove(entry.path)
                elif len(entries) == _MOST_CACHED:
                    os.unlink(entry.path)

    def _work_out(self, launch: Launch, spec: PluginSpec, copy: Copy) -> Confinement:
        table, kernel = spec.config.sandbox, this_kernel()
        assert table is not None
        if (missing := kernel.missing()) and not table.best_effort:
            raise UnfitError(
                f"this machine cannot restrict {'; '.join(missing)}",
                "Use one that can. To go on without that, set `best_effort = true` in",
            )
        folders = (f"sandboxes/{spec.name}/home", f"sandboxes/{spec.name}/__pycache__")
        home, bytecode = map(self._state.folder, folders)
        data = os.path.realpath(self._state.folder(f"data/{spec.name}"))
        granter = Granter(self._state.path, self._private, self._writable)
        needs = [(home, "run"), (home, "write"), (bytecode, "write"), (data, "write")]
        needs += granter.named_in(table)
        needs += granter.public(_needs_of_program(launch, spec, copy))
        if environment_key(spec) and not spec.config.command:  # genswap has built this one for it.
            needs.append((os.path.dirname(os.path.dirname(launch.interpreter)), "run"))
        changing = system_files.CHANGING + (system_files.FOR_LOOK_UPS if table.connect else [])
        needs += ((os.path.realpath(path), "read") for path in changing)
        if table.run:
            needs += system_files.for_programs()
        grants = tuple(dict.fromkeys(granter.grants(needs)))
        paths = dict.fromkeys([*granter.followed, *changing, *(grant.path for grant in grants)])
        return Confinement(
            table,
            self._common_grants,
            grants,
            tuple((path, inode_of(path)) for path in paths),
            home,
            bytecode,
            None if spec.config.python else installations.user_base(),
            kernel.landlock_abi,
            missing,
            kernel.left_open(table),
        )

    @functools.cached_property
    def _common_grants(self) -> tuple[Grant, ...]:
        needs = [*system_files.for_all(), *installations.of_supervisor()]
        if self._measuring is not None:
            needs.append((os.path.realpath(os.path.dirname(self._measuring.data_file)), "write"))
        return tuple(dict.fromkeys(Granter(self._state.path, self._private, ()).grants(needs)))


def _still_holds(confinement: Confinement | None) -> bool:
    if confinement is None or len(confinement.inodes) > _MOST_ON_LOOP:
        return False
    if any(grant.access == "list" for grant in confinement.grants):
        return False  # A folder that is granted entry by entry may have new ones.
    return first_replaced(confinement) is None


def _needs_of_program(launch: Launch, spec: PluginSpec, copy: Copy) -> Needs:
    if launch.python is not None:
        yield from installations.of_program(launch.python)
    if command := spec.config.command:
        name = command[0].replace("{bundle}", copy.folder)
        path = shutil.which(name, path=spec.config.env.get("PATH")) or ""
        is_own = installations.is_within(os.path.abspath(path), copy.folder)
        yield from installations.of_shebang(path) if is_own else installations.of_program(path)


def _remove(folder: str) -> None:
    with contextlib.suppress(RecursionError):  # A plugin can nest folders without end.
        shutil.rmtree(folder, ignore_errors=True)
