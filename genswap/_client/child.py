"""`Supervisor`: a supervisor as a child of this process."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import IO, Literal, Self

import msgspec

from ..protocol import errors, places
from ..protocol.errors import GenswapError
from .address import Address, StrPath
from .blocking import Client

_LOOK_EVERY = 5.0
# A supervisor has no socket at its very start and end, so a few unanswered looks prove nothing.
_MOST_UNANSWERED = 12


class Supervisor:
    """Use it in a `with` block, which is entered once `bundle` is being served.

    With no `bundle` it serves what was live last. It stops when the block ends, or when this
    process does, however that happens. Its log goes to `log`, an open file, or else to this
    process's stderr. `overlay` and `env_file` hold what differs by machine, such as secrets.
    With `debug`, a plugin's `breakpoint()` waits for `genswap debug`.
    """

    def __init__(
        self,
        bundle: StrPath | None = None,
        *,
        state: StrPath = places.DEFAULT_STATE,
        builtins: StrPath | None = None,
        overlay: StrPath | None = None,
        env_file: StrPath | None = None,
        watch: bool = False,
        debug: bool = False,
        log: IO[bytes] | IO[str] | None = None,
    ) -> None:
        self.state = os.path.abspath(state)
        self._options: dict[str, object] = {
            "state": self.state,
            "bundle": bundle and os.path.abspath(bundle),
            "builtins": builtins and os.path.abspath(builtins),
            "overlay": overlay and os.path.abspath(overlay),
            "env_file": env_file and os.path.abspath(env_file),
            "watch": watch,
            "debug": debug,
        }
        self._log = log
        self._process: subprocess.Popen[bytes] | None = None
        self._lifeline: socket.socket | None = None

    @property
    def pid(self) -> int | None:
        """None unless it has been started and not yet stopped."""
        return self._process.pid if self._process else None

    @property
    def endpoint(self) -> str:
        """The ZeroMQ address that clients and deploy hooks connect to."""
        return Address(self.state, None, None).endpoint()

    def client(self, *, generation: str | None = None) -> Client:
        """A new client, pinned if `generation` is given."""
        return Client(self.state, generation=generation)

    def stop(self, reason: Literal["shutdown", "restart"] = "shutdown") -> None:
        """Stop it and wait for its exit. It may then be entered again."""
        process, lifeline = self._process, self._lifeline
        if process is None or lifeline is None:
            return
        if reason not in ("shutdown", "restart"):
            raise ValueError(f"reason must be 'shutdown' or 'restart', not {reason!r}")
        self._process = self._lifeline = None
        with lifeline, contextlib.suppress(OSError):
            lifeline.sendall(reason.encode())

        def has_exited() -> bool:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_LOOK_EVERY)
            return process.returncode is not None

        self._wait(process, has_exited)

    def __enter__(self) -> Self:
        if self._process is not None:
            raise RuntimeError("this Supervisor is running already")
        self._lifeline, theirs = socket.socketpair()
        options = msgspec.json.encode({**self._options, "owner_fd": theirs.fileno()}).decode()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "genswap.supervisor.server", options],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=(theirs.fileno(),),
                start_new_session=True,  # Ctrl-C is for the host, which stops us on its way out.
            )
        try:
            # The file keeps the socket open, should another thread call `stop` while we wait.
            with self._lifeline.makefile("rb") as report, selectors.DefaultSelector() as selector:
                selector.register(report, selectors.EVENT_READ)
                self._wait(self._process, lambda: selector.select(_LOOK_EVERY))
                _raise_for(report.readline())
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _wait(self, process: subprocess.Popen[bytes], is_over: Callable[[], object]) -> None:
        """A start or a stop may take as long as the bundle allows, but only while it answers."""
        unanswered = 0
        while not is_over():
            try:
                with self.client() as client:
                    client.status()
                unanswered = 0
            except GenswapError as error:
                unanswered += 1
                if error.details.get("pid") == process.pid or unanswered >= _MOST_UNANSWERED:
                    process.kill()


def _raise_for(report: bytes) -> None:
    if not report:
        raise errors.SupervisorUnavailableError(
            "The supervisor ended before it served.", "Its stderr says why.", {"sent": False}
        )
    if (fields := msgspec.json.decode(report)) is not None:
        raise errors.from_wire(fields)
