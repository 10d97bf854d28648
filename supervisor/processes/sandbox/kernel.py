"""What this machine can enforce, and the words for what it cannot."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import sys
from typing import NamedTuple

from ....protocol.bundle.config import Sandbox

_NEWEST_ABI = 11  # A later kernel must not make a plugin's sandbox stricter than it was tested as.
BINDS_ALL_THREADS = 8
# A sandbox needs each of these: what it restricts, its Landlock ABI, and the Linux that has that.
_NEEDED = (
    ("files, programs, or other processes' memory and environment", 1, "5.13"),
    ("the truncation of files", 3, "6.2"),
    ("TCP ports", 4, "6.7"),
    ("signals to other processes", 6, "6.12"),
)
# On others a socket call's arguments may lie in memory, where a filter cannot see them.
_PROCESSORS = ("x86_64", "aarch64", "riscv64")


class Kernel(NamedTuple):
    landlock_abi: int
    has_seccomp: bool

    def missing(self) -> tuple[str, ...]:
        if sys.platform != "linux":
            return ("files, programs, the network or other processes (that takes Linux)",)
        found = [
            f"{what} (that takes Landlock ABI {abi}, of Linux {release})"
            for what, abi, release in _NEEDED
            if self.landlock_abi < abi
        ]
        if not self.has_seccomp:
            needs = f"seccomp, libseccomp 2.5, and one of {', '.join(_PROCESSORS)}"
            found.append(f"listening or sockets, the supervisor's included (that takes {needs})")
        return tuple(found)

    def left_open(self, table: Sandbox) -> tuple[str, ...]:
        found = []
        if 0 < self.landlock_abi < BINDS_ALL_THREADS:
            found.append("reading other generations' copies (that takes ABI 8, of Linux 7.0)")
        if table.connect and 0 < self.landlock_abi < 10:
            found.append("UDP ports (that takes ABI 10, of Linux 7.2)")
        return tuple(found)


@functools.cache
def this_kernel() -> Kernel:
    """This blocks, since the two libraries run `ldconfig` to find theirs."""
    abi, has_seccomp = 0, False
    if sys.platform == "linux" and platform.machine() in _PROCESSORS and sys.maxsize > 2**32:
        import landlockpy

        with contextlib.suppress(OSError):  # A container's own filter may refuse the question.
            abi = min(landlockpy.abi_version(), _NEWEST_ABI)
        with contextlib.suppress(OSError, RuntimeError):  # libseccomp is absent, or too old.
            import pyseccomp

            knows_our_calls = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, "io_uring_setup") > 0
            has_seccomp = knows_our_calls and pyseccomp.get_api() > 1
    cap = os.environ.get("GENSWAP_LANDLOCK_ABI", "")
    return Kernel(min(abi, int(cap)) if cap.isdecimal() else abi, has_seccomp)
