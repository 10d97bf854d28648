"""A second Landlock layer, for what a worker must not share with the others of its template.

It keeps a worker from signalling its template and its siblings, and from reading any copy but its
own. The supervisor makes the ruleset, and adds that copy once it is known. By then the worker has
threads, so on a kernel that cannot bind them all the layer comes first and allows every copy.
"""

from __future__ import annotations

import ctypes
import os

from ...protocol import messages

_LANDLOCK_RESTRICT_SELF = 446  # The number is the same on every processor that is supported.
_ALL_THREADS = 8


class Narrowing:
    def __init__(self, ruleset: int, waits_for_load: bool) -> None:
        """Make this before the process has a thread of ours."""
        os.set_inheritable(ruleset, False)
        self._ruleset = ruleset
        self._waits_for_load = waits_for_load
        self._syscall = ctypes.CDLL(None, use_errno=True).syscall
        if waits_for_load:
            self._syscall(
                _LANDLOCK_RESTRICT_SELF, -1, 0
            )  # It fails, and warms this up for the swap.
        else:
            self._enter(0)

    def before_import(self) -> None:
        if self._waits_for_load:
            self._enter(_ALL_THREADS)

    def _enter(self, flags: int) -> None:
        if self._syscall(_LANDLOCK_RESTRICT_SELF, self._ruleset, flags):
            print(f"Landlock has refused its sandbox: {os.strerror(ctypes.get_errno())}")
            os._exit(messages.UNUSABLE)
        os.close(self._ruleset)
