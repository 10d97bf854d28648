"""Starts, kills and reaps every child of the supervisor. There is no other reaper.

On Linux the supervisor adopts orphans. That makes a template's forks its own children, and leaves
no zombie when it is the first process of a container.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence

from ...protocol.processes import families
from ..system.secrets import Secrets
from ..tasks.promises import Promise
from .output import Output

_PR_SET_CHILD_SUBREAPER = 36
_WARDEN = os.path.join(os.path.dirname(__file__), "warden.py")
OnExit = Callable[[int], object]


class Children:
    def __init__(self, loop: asyncio.AbstractEventLoop, warden_lock: int, secrets: Secrets) -> None:
        self.loop = loop
        self.secrets = secrets
        self.adopts = sys.platform == "linux" and not ctypes.CDLL(None).prctl(
            _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0
        )
        self.forks = self.adopts and os.environ.get("GENSWAP_FORK") != "0"
        self.tokens = families.new_tokens()
        self.on_suspended: Callable[[int], None] = lambda pid: None
        self._warden_lock = warden_lock
        self._warden = self._warden_pipe = -1
        self._watched: dict[int, OnExit] = {}
        self._popens: dict[int, subprocess.Popen[bytes]] = {}
        self._leaders: dict[int, str] = {}
        self._host = 0
        self._closed: Promise[None] | None = None
        loop.add_signal_handler(signal.SIGCHLD, self.reap)
        self._start_warden()

    def spawn(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        output: Output,
        on_exit: OnExit,
        token: str = "",
        keep_fds: Sequence[int] = (),
        folder: str | None = None,
    ) -> int:
        """Start a session leader, out of the reach of the terminal's Ctrl-C."""
        popen = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output.writer,
            stderr=output.writer,
            pass_fds=keep_fds,
            cwd=folder,
            start_new_session=True,
        )
        output.handed_over()
        self._popens[popen.pid] = popen
        self._watch_leader(popen.pid, token, on_exit)
        return popen.pid

    def spawn_host(
        self, command: Sequence[str], environment: Mapping[str, str], on_exit: OnExit
    ) -> int:
        """The host shares our terminal."""

        def exited(code: int) -> None:
            self._host = 0
            self._tell_warden("host 0")
            on_exit(code)

        popen = subprocess.Popen(command, env=environment)
        self._host = popen.pid
        self._popens[popen.pid], self._watched[popen.pid] = popen, exited
        self._tell_warden(f"host {popen.pid}")
        return popen.pid

    def adopt(self, pid: int, token: str, on_exit: OnExit) -> bool:
        """Watch a template's fork. False if it is gone already."""
        if pid in self._watched:
            return False
        try:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        self._watch_leader(pid, token, on_exit)
        return True

    def kill(self, pid: int) -> None:
        if pid in self._leaders:  # It is not reaped yet, so no other process has its number.
            _kill_group(pid)
            with contextlib.suppress(OSError):  # A confined fork may never have made its group.
                os.kill(pid, signal.SIGKILL)

    def reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:
                return
            if not pid:
                return
            if os.WIFSTOPPED(status):
                if pid == self._warden:
                    os.kill(pid, signal.SIGCONT)
                else:
                    self.on_suspended(pid)
                continue
            code = os.waitstatus_to_exitcode(status)
            if (popen := self._popens.pop(pid, None)) is not None:
                popen.returncode = code  # Otherwise Popen would try to reap it a second time.
            if self._leaders.pop(pid, None) is not None:
                _kill_group(pid)
                self._tell_warden(f"- {pid}")
            if (on_exit := self._watched.pop(pid, None)) is not None:
                self.loop.call_soon(on_exit, code)

    def close(self) -> Promise[None]:
        """Kill all that is left. Kept once the warden has seen to the rest."""
        self._closed = Promise()
        for pid in self._leaders:
            _kill_group(pid)
        os.close(self._warden_pipe)
        return self._closed

    def _watch_leader(self, pid: int, token: str, on_exit: OnExit) -> None:
        self._watched[pid], self._leaders[pid] = on_exit, token
        self._tell_warden(f"+ {pid} {token}")

    def _start_warden(self) -> None:
        limits = (families.RLIMIT_LOCKS, families.RLIMIT_CONFINED)
        marks = (families.VARIABLE, self.tokens.start, self.tokens.stop, *limits)
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        if self._warden_pipe >= 0:
            os.close(self._warden_pipe)
        self._warden_pipe = writer
        with open(reader, "rb") as lines:
            popen = subprocess.Popen(
                [sys.executable, "-P", _WARDEN, *map(str, marks)],
                stdin=lines,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=(self._warden_lock,),
                start_new_session=True,
                cwd="/",
            )
        self._warden = popen.pid
        self._popens[popen.pid], self._watched[popen.pid] = popen, self._warden_exited
        self._tell_warden(f"host {self._host}")
        for pid, token in self._leaders.items():
            self._tell_warden(f"+ {pid} {token}")

    def _warden_exited(self, code: int) -> None:
        if self._closed is not None:
            self._closed.keep(None)
        elif code < 0:
            try:
                self._start_warden()
            except OSError:  # The limit on processes has been reached, perhaps not for long.
                self.loop.call_later(1, self._warden_exited, code)

    def _tell_warden(self, line: str) -> None:
        if self._closed is None:
            with contextlib.suppress(OSError):  # If it has died, its successor is told everything.
                os.write(self._warden_pipe, f"{line}\n".encode())


def _kill_group(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
