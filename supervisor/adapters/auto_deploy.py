"""`run --watch`: deploys the bundle whenever its content has changed."""

from __future__ import annotations

from ..model.orders import Order
from ..tasks.promises import begin, first
from .attach import Parts
from .file_changes import Watcher


def attach(parts: Parts, bundle: str) -> None:
    watch = _Watch(parts, bundle)
    parts.closers.append(Watcher([bundle], parts.options.state, parts.loop, watch.changed).close)


class _Watch:
    def __init__(self, parts: Parts, bundle: str) -> None:
        self._core = parts.core
        self._store = parts.store
        self._bundle = bundle
        self._is_busy = self._is_dirty = False
        # Compared with what was there before, not with what is live: a touch undoes no rollback.
        self._seen = parts.store.look(bundle)

    def changed(self) -> None:
        self._is_dirty = True
        if not self._is_busy:
            begin(self._catch_up())

    async def _catch_up(self) -> None:
        self._is_busy = True
        await first(self._core.started)
        while self._is_dirty and not self._core.routing.stopping:
            self._is_dirty = False
            before, now = self._seen, self._store.look(self._bundle)
            await first(now)
            self._seen = now
            if (now.value, str(now.error)) != (before.value, str(before.error)):
                begin(self._core.swaps.deploy(Order(self._bundle, provisional=True)))
        self._is_busy = False
