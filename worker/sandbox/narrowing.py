"""A second Landlock layer, for what a worker must not share with the others of its template.

It keeps a worker from signalling its template and its siblings, and from reading any copy but its
own. The supervisor makes the ruleset, and the worker adds that copy once it is known. By then it
has threads, so on a kernel that cannot bind them all the layer comes first and allows every copy.

These system calls are made by hand, since a plugin's own interpreter has no library for them.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct

from ...protocol.processes import signs

_ADD_RULE, _RESTRICT_SELF = 445, 446  # The numbers are the same on each supported processor.
_PATH_BENEATH, _RULE = 1, struct.Struct("=Qi")
_RUN_AND_READ = 0b1101
_ALL_THREADS = 8


class Narrowing:
    def __init__(self, ruleset: int, waits_for_load: bool) -> None:
        """Make this before the process has a thread of ours."""
        os.set_inheritable(ruleset, False)
        self._ruleset = ruleset
        self._waits_for_load = waits_for_load
        self._syscall = ctypes.CDLL(None, use_errno=True).syscall
        if not waits_for_load:
            self._enter(0)

    def before_import(self, copy: str) -> None:
        if self._waits_for_load:
            with contextlib.suppress(OSError):  # The import will find it missing too.
                folder = os.open(copy, os.O_PATH)
                rule = _RULE.pack(_RUN_AND_READ, folder)
                self._syscall(_ADD_RULE, self._ruleset, _PATH_BENEATH, rule, 0)
                os.close(folder)
            self._enter(_ALL_THREADS)

    def _enter(self, flags: int) -> None:
        if self._syscall(_RESTRICT_SELF, self._ruleset, flags):
            print(f"Landlock has refused its sandbox: {os.strerror(ctypes.get_errno())}")
            os._exit(signs.UNUSABLE)
        os.close(self._ruleset)
