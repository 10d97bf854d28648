"""A small process that ends what workers leave behind, even if the supervisor is killed.

It reads lines from the supervisor: `+ PID TOKEN` for a new session leader, `- PID` when that one
has died, and `host PID`. A leader's family is its session, whatever carries its token (see
`protocol/processes/families.py`), and the descendants of those. End of input means that all
must go.

It imports nothing of genswap, and gets what it must know as arguments.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Container
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import psutil

_GATHER = 0.05  # Deaths are swept together, and well after the swap that caused them.


class Marks(NamedTuple):
    variable: str
    rlimits: list[int]

    def of(self, process: psutil.Process) -> list[int]:
        """What a process has in each place where a token may be."""
        found = [process.rlimit(it)[0] for it in self.rlimits] if sys.platform == "linux" else []
        with contextlib.suppress(Exception):  # A process may hide or garble its environment.
            found.append(int(process.environ()[self.variable]))
        return found


def main(marks: Marks, all_tokens: range) -> None:
    for ignored in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ignored, signal.SIG_IGN)
    living: dict[int, int] = {}
    dead: dict[int, int] = {}
    host, unfinished, due = 0, b"", 0.0
    while True:
        if select.select([0], [], [], max(0, due - time.monotonic()) if dead else None)[0]:
            if not (data := os.read(0, 65536)):
                break
            *lines, unfinished = (unfinished + data).split(b"\n")
            for verb, pid, *token in (line.decode().split() for line in lines):
                if verb == "+":
                    living[int(pid)] = int(token[0]) if token else 0
                elif verb == "host":
                    host = int(pid)
                elif int(pid) in living:
                    due = due if dead else time.monotonic() + _GATHER
                    dead[int(pid)] = living.pop(int(pid))
        if dead and time.monotonic() >= due:
            _sweep(dead, set(dead.values()) - {0}, living, marks)
            dead = {}
    for leader in living:
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGSTOP)  # Frozen, they keep their children for us to find.
    if host:
        with contextlib.suppress(OSError):
            os.kill(host, signal.SIGTERM)
    try:
        _sweep(living | dead, all_tokens, (), marks)
    finally:
        for leader in living:
            with contextlib.suppress(OSError):
                os.killpg(leader, signal.SIGKILL)


def _sweep(
    doomed: Container[int], tokens: Container[int], living: Container[int], marks: Marks
) -> None:
    import psutil  # This is imported late, so that an idle warden stays small.

    for _ in range(200):  # We look again, since one may have forked meanwhile, or be slow to die.
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                session = os.getsid(pid)
                if session and session not in living and pid != os.getpid():
                    process = psutil.Process(pid)
                    is_kin = session in doomed or any(it in tokens for it in marks.of(process))
                    if is_kin and process.status() != psutil.STATUS_ZOMBIE:
                        found.append(process)
        if not found:
            return
        by_parent: dict[int, list[psutil.Process]] = {}
        for process in psutil.process_iter(["ppid"]):
            by_parent.setdefault(process.info["ppid"], []).append(process)
        for process in found:  # Each one's children join the list as we go.
            found += by_parent.pop(process.pid, [])
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.005)


if __name__ == "__main__":
    first, stop, *rlimits = map(int, sys.argv[2:])
    main(Marks(sys.argv[1], rlimits), range(first, stop))
