"""A pytest plugin: test a bundle through a real supervisor, at a swap and at a shutdown too.

def test_greet(serve_bundle):
    served = serve_bundle("plugins/")
    assert served.client.call("greeter.greet", {"name": "Ada"}) == "Hello, Ada"
"""

from __future__ import annotations

import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import pytest

if TYPE_CHECKING:  # pytest loads this module in every run, so it imports little.
    from . import LogEvent, Receipt

__all__ = ["ServeBundle", "ServedBundle"]

_StrPath = str | os.PathLike[str]


class ServedBundle:
    """A bundle under a supervisor of its own, with a state folder that lasts for one test."""

    def __init__(
        self, bundle: _StrPath, builtins: _StrPath | None, folder: Path, **options: Any
    ) -> None:
        from . import Supervisor

        self._bundle = os.path.abspath(bundle)
        self._log_path = folder / "log"
        self._log_file = log = self._log_path.open("ab")
        state = folder / "state"
        self._supervisor = Supervisor(bundle, state=state, builtins=builtins, log=log, **options)
        self._resuming = Supervisor(state=state, builtins=builtins, log=log, **options)
        self.client = self._supervisor.client()
        self._covering = None
        if running := "coverage" in sys.modules and sys.modules["coverage"].Coverage.current():
            from ._client.covering import Covering

            self._covering = Covering(running, state, folder / "coverage")
            for each in (self._supervisor, self._resuming):
                each._options["measuring"] = self._covering.measuring

    def start(self) -> None:
        """Start again after `stop` or `kill`, with the same generation, jobs, sessions and data."""
        self._supervisor = self._resuming.__enter__()

    def swap(self, bundle: _StrPath | None = None) -> Receipt:
        """Deploy `bundle`, or the same one again, and give every plugin a fresh worker.

        Returns once the old workers have cleaned up, unless calls are still draining.
        """
        import psutil

        plugins = self.client.status().plugins.values()
        old = [pid for each in plugins if not each.builtin for pid in each.pids]
        receipt = self.client.deploy(bundle or self._bundle, force=True)
        while not self.client.status().draining and any(map(psutil.pid_exists, old)):
            time.sleep(0.005)
        return receipt

    def stop(self, reason: Literal["shutdown", "restart"] = "shutdown") -> None:
        """Stop within the drain budget: `session_end` hooks run, then cleanups."""
        self._supervisor.stop(reason)

    def kill(self) -> None:
        """SIGKILL the supervisor: no hook and no cleanup runs."""
        if (pid := self._supervisor.pid) is not None:
            os.kill(pid, signal.SIGKILL)
            self._supervisor.stop()

    def data_dir(self, plugin: str) -> Path:
        """What that plugin knows as `ctx.data_dir`."""
        return Path(self._supervisor.state, "data", plugin)

    def log(self, event: str | None = None) -> list[LogEvent]:
        """The supervisor's log so far, or only the lines with this `event`."""
        from . import LogEvent

        records = self.client._recent_log(10**6)
        return [LogEvent(each) for each in records if event in (None, each["event"])]

    def _close(self) -> None:
        self.client.close()
        self.stop()
        if self._covering is not None:
            self._covering.hand_in()
        self._log_file.close()
        sys.stderr.write(self._log_path.read_text())  # pytest shows it if the test failed.


class ServeBundle(Protocol):
    """The type of the `serve_bundle` fixture."""

    def __call__(
        self,
        bundle: _StrPath,
        *,
        builtins: _StrPath | None = None,
        overlay: _StrPath | None = None,
        env_file: _StrPath | None = None,
        debug: bool = False,
    ) -> ServedBundle: ...


@pytest.fixture
def serve_bundle(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ServeBundle]:
    """Call it with a bundle's path to get a running `ServedBundle`, stopped after the test."""
    served: list[ServedBundle] = []

    def serve(
        bundle: _StrPath,
        *,
        builtins: _StrPath | None = None,
        overlay: _StrPath | None = None,
        env_file: _StrPath | None = None,
        debug: bool = False,
    ) -> ServedBundle:
        folder = tmp_path_factory.mktemp("genswap")
        served.append(
            ServedBundle(bundle, builtins, folder, overlay=overlay, env_file=env_file, debug=debug)
        )
        if debug:
            state = shlex.quote(served[-1]._supervisor.state)
            print(f"\nAt a breakpoint, run: genswap debug --state {state}", flush=True)
        served[-1]._supervisor.__enter__()
        return served[-1]

    yield serve
    for each in served:
        each._close()
