"""Tells when files under some paths may have changed. A burst of saves is told once."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial

import watchfiles

from ...protocol import places
from ..system.side_thread import post

_QUIET_MS = 15  # A burst is over after this long with no event,
_LONGEST_MS = 1000  # or this long after it began.
_RECHECK_MS = 200
# A change anywhere else is worth a look, even in a dot file: that may be a .gitignore, or the
# target of a link, as in a Kubernetes ConfigMap.
_NOISY = frozenset({".git", ".venv", "__pycache__", "node_modules", places.DEFAULT_STATE})


class Watcher:
    def __init__(
        self,
        paths: Sequence[str],
        skip: str,
        loop: asyncio.AbstractEventLoop,
        on_change: Callable[[], object],
    ) -> None:
        """`on_change` also runs once the watch is in place, so that no edit falls before it."""
        self._paths = paths
        self._skip = f"{os.path.realpath(skip)}/"
        self._tell = partial(post, loop, on_change)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="watcher", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(1)  # Its native code must not be running when the interpreter ends.

    def _run(self) -> None:
        polls = None
        while not self._closed.is_set():
            try:
                self._watch(polls)
            except FileNotFoundError:
                pass
            except (OSError, RuntimeError):
                polls = True  # The system may be out of watches.
            self._closed.wait(_QUIET_MS / 1000)

    def _watch(self, polls: bool | None) -> None:
        """Until a path is deleted, made anew or pointed elsewhere, which no watch follows."""
        roots = self._roots()
        if not roots:
            self._closed.wait(_RECHECK_MS / 1000)
            return
        # An editor replaces a file when it saves, so for a file we watch its folder.
        folders = {root if os.path.isdir(root) else os.path.dirname(root) for root in roots}
        is_new = True
        for changes in watchfiles.watch(
            *folders,
            watch_filter=None,
            debounce=_LONGEST_MS,
            step=_QUIET_MS,
            stop_event=self._closed,
            rust_timeout=_RECHECK_MS,
            yield_on_timeout=True,
            force_polling=polls,
            recursive=any(map(os.path.isdir, roots)),
            ignore_permission_denied=True,
        ):
            if is_new or any(self._counts(path, roots) for _, path in changes):
                self._tell()
            is_new = False
            # A new folder may get the inode number of the one that was deleted.
            deleted = {path for change, path in changes if change is watchfiles.Change.deleted}
            if deleted & folders or self._roots() != roots:
                return

    def _roots(self) -> dict[str, int]:
        roots = {}
        for path in map(os.path.realpath, self._paths):
            with contextlib.suppress(OSError):
                roots[path] = os.stat(path).st_ino if os.path.isdir(path) else 0
        return roots

    def _counts(self, path: str, roots: dict[str, int]) -> bool:
        if path in roots:
            return True
        below = [path[len(root) + 1 :] for root in roots if path.startswith(f"{root}/")]
        return not path.startswith(self._skip) and any(
            _NOISY.isdisjoint(each.split("/")) for each in below
        )
