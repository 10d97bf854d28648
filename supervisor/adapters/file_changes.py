"""Tells when files under a path may have changed. A burst of saves is told once.

watchfiles does this on any system, and polls where it must, but it tells a little late.
Whoever must know of every change up to this moment uses `system/inotify.py`.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import stat
import threading
from collections.abc import Callable
from functools import partial

import watchfiles

from ...protocol import places
from ..system.side_thread import post

_QUIET_MS = 15  # A burst is over after this long with no event.
_LONGEST_MS = 1000  # No burst lasts longer than this.
_RECHECK_MS = 200
# Changes in these folders are not told. Those in other dot files are, since one may be a
# .gitignore, or the target of a link, as in a Kubernetes ConfigMap.
_NOISY = frozenset({".git", ".venv", "__pycache__", "node_modules", places.DEFAULT_STATE})


class Watcher:
    def __init__(
        self,
        path: str,
        skip: str,
        loop: asyncio.AbstractEventLoop,
        on_change: Callable[[set[str]], object],
    ) -> None:
        """`on_change` gets the real paths that were touched.

        It also runs once the watch is in place, so that no edit falls before that.
        """
        self._path = path
        self._skip = f"{os.path.realpath(skip)}/"
        self._tell: Callable[[set[str]], None] = lambda paths: post(loop, partial(on_change, paths))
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
        """Returns once the path is deleted, made anew or pointed elsewhere.

        No watch follows that, so the caller begins a new one.
        """
        if (found := self._root()) is None:
            self._closed.wait(_RECHECK_MS / 1000)
            return
        root, _ = found
        # An editor replaces a file when it saves, so for a file we watch its folder.
        folder = root if os.path.isdir(root) else os.path.dirname(root)
        is_new = True
        for changes in watchfiles.watch(
            folder,
            watch_filter=None,
            debounce=_LONGEST_MS,
            step=_QUIET_MS,
            stop_event=self._closed,
            rust_timeout=_RECHECK_MS,
            yield_on_timeout=True,
            force_polling=polls,
            recursive=folder == root,
            ignore_permission_denied=True,
        ):
            paths = {path for _, path in changes if self._counts(path, root)}
            if is_new or paths:
                self._tell(paths)
            is_new = False
            # A new folder may get the inode number of the one that was deleted.
            if (watchfiles.Change.deleted, folder) in changes or self._root() != found:
                return

    def _root(self) -> tuple[str, int] | None:
        path = os.path.realpath(self._path)
        with contextlib.suppress(OSError):
            status = os.stat(path)
            return path, status.st_ino if stat.S_ISDIR(status.st_mode) else 0
        return None

    def _counts(self, path: str, root: str) -> bool:
        if not path.startswith(f"{root}/"):
            return path == root
        return not path.startswith(self._skip) and _NOISY.isdisjoint(path[len(root) :].split("/"))
