"""`run --watch`: deploys the bundle whenever its content has changed."""

from __future__ import annotations

from functools import partial

from ..core.core import Core
from ..model.orders import Order
from ..storage.store import Store
from ..tasks.promises import first
from ..tasks.scopes import Scope


class AutoDeploy:
    def __init__(
        self, bundle: str, ignore: list[str], core: Core, store: Store, scope: Scope
    ) -> None:
        self._bundle = bundle
        self._core = core
        self._look = partial(store.look, bundle, tuple(ignore))
        self._scope = scope
        self._is_dirty = False
        # The files are compared with the last look and not with what is live, so that touching one
        # does not undo a rollback.
        self._seen = self._look()

    def files_changed(self, paths: set[str]) -> None:
        self._is_dirty = True
        if not self._scope.tasks():
            self._scope.start(self._catch_up())

    async def _catch_up(self) -> None:
        await first(self._core.started)
        while self._is_dirty and not self._core.routing.stopping:
            self._is_dirty = False
            before, now = self._seen, self._look()
            await first(now)
            self._seen = now
            # A bundle that cannot be read is deployed too, so that the log says what is wrong.
            if (now.value, str(now.error)) != (before.value, str(before.error)):
                self._core.deployer.deploy_unattended(Order(self._bundle, provisional=True))
