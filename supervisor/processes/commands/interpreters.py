"""Whether a worker can run under a command's interpreter, and what it must be lent for that."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable

from msgspec.structs import replace

from ....protocol.bundle.reader import PluginSpec
from ....protocol.errors import DeployFailedError
from ....protocol.system.files import mark_of
from ...model.events import Events
from ...model.launch import Invocation
from ...model.orders import unheard
from ...tasks.promises import Promise
from ...tasks.scopes import Scope
from ...tasks.timers import Timers
from ..booting import boot_command
from ..builds import WORKER_NEEDS, find_uv
from ..children import Children
from ..programs import Program
from . import uv_run

_LACKS = "lacks what a worker needs"  # As `worker/boot.py` says it.
_PATIENCE = 5  # A slower install goes on beside the server, which starts cold meanwhile.


class Interpreters:
    def __init__(
        self,
        folder: Callable[[], str],
        children: Children,
        timers: Timers,
        events: Events,
        scope: Scope,
    ) -> None:
        """`folder` gives the place for what is lent."""
        self._folder = folder
        self._children = children
        self._timers = timers
        self._events = events
        self._scope = scope
        # By interpreter and loans: the marks of its environment, and why no worker ran in it then.
        self._trials: dict[tuple[str, str], tuple[object, str]] = {}
        self._installs: dict[str, Promise[None]] = {}

    async def fit(self, found: Invocation, spec: PluginSpec) -> Invocation | None:
        """None if the command must start cold."""
        if spec.config.sandbox is not None:
            # A trial would run outside the sandbox. Any link to our own Python needs none.
            is_ours = os.path.realpath(found.words[0]) == os.path.realpath(sys.executable)
            return found if is_ours else None
        problem = "" if found.words[0] == sys.executable else await self._try(found)
        run = uv_run.parse(spec.config.command or [""])
        # Only a command that installs packages by itself is taken to allow that.
        if _LACKS in problem and run is not None:
            base = os.fsencode(os.path.realpath(found.words[0]))
            found = replace(
                found, loans=f"{self._folder()}/{hashlib.sha256(base).hexdigest()[:16]}"
            )
            if not os.path.isdir(found.loans) and found.loans not in self._installs:
                self._installs[found.loans] = self._scope.run(self._install(found, spec, run))
                await self._timers.within(_PATIENCE, self._installs[found.loans])
            if os.path.isdir(found.loans):
                problem = await self._try(found)
        return None if problem else found

    async def _try(self, found: Invocation) -> str:
        """Why no worker can run under its interpreter, or nothing if one can."""
        python = found.words[0]
        root = os.path.dirname(os.path.dirname(python))
        places = (python, *glob.glob(f"{glob.escape(root)}/lib/*/site-packages"))
        marks = [mark_of(os.fsencode(place)) for place in places]
        if self._trials.get((python, found.loans), (None, ""))[0] != marks:
            command = boot_command(python, "", found.loans)
            trial = Program(command, dict(found.env), self._children, unheard, found.folder)
            code, said = await trial.finish(self._timers)
            problem = (said or "it has failed") if code else ""
            self._trials[python, found.loans] = marks, problem
        return self._trials[python, found.loans][1]

    async def _install(self, found: Invocation, spec: PluginSpec, run: uv_run.UvRun) -> None:
        """The supervisor's own libraries cannot be lent to another version of Python.

        One that fails is not tried again, since each start would wait for it.
        """
        with contextlib.suppress(OSError, DeployFailedError):
            draft = tempfile.mkdtemp(dir=self._folder())
            words = ["pip", "install", "--compile-bytecode", "--link-mode=copy", *run.sources]
            words += [f"--python={found.words[0]}", f"--target={draft}", *WORKER_NEEDS]
            uv = Program(
                [find_uv(spec), *words], dict(found.env), self._children, unheard, found.folder
            )
            code, said = await uv.finish(self._timers)
            if code:
                shutil.rmtree(draft)
                cause = f"what a worker needs under its Python cannot be installed: {said}"
                self._events.note("info", "loaded_cold", plugin=spec.name, cause=cause)
            else:
                os.rename(draft, found.loans)
                self._installs.pop(found.loans, None)
