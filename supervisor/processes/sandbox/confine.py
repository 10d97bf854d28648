"""Run by path, as `python -I -S confine.py FD`: confines itself, and then becomes another program.

It runs under the supervisor's own interpreter and variables. The plugin's come through FD and take
effect only at the `execve`, so not even an `LD_PRELOAD` of the bundle's runs before the sandbox.
Any step that fails ends the process. It imports nothing of genswap.
"""

import ctypes
import marshal
import os
import resource
import sys

_UNUSABLE = 87  # signs.UNUSABLE
_PR_SET_NO_NEW_PRIVS, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 38, 22, 2
_CAPABILITY_VERSION_3 = 0x20080522
_LANDLOCK_RESTRICT_SELF = 446
_BPF_INSTRUCTION_SIZE = 8


class _Filter(ctypes.Structure):
    _fields_ = [("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p)]


def _check(result: int, step: str) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), step)


def _confine(mark: tuple[int, int], ruleset: int | None, program: bytes) -> None:
    libc, long = ctypes.CDLL(None, use_errno=True), ctypes.c_ulong
    limit, token = mark
    resource.setrlimit(limit, (min(token, resource.getrlimit(limit)[1] % 2**64),) * 2)
    _check(libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(long, (1, 0, 0, 0))), "no_new_privs")
    # With no new privileges, not even root gets its capabilities back at an `execve`.
    header, none = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    _check(libc.capset(header, none), "capset")
    if ruleset is not None:
        _check(libc.syscall(*map(long, (_LANDLOCK_RESTRICT_SELF, ruleset, 0))), "Landlock")
        os.close(ruleset)
    if program:
        described = ctypes.byref(_Filter(len(program) // _BPF_INSTRUCTION_SIZE, program))
        _check(libc.prctl(_PR_SET_SECCOMP, long(_SECCOMP_MODE_FILTER), described), "seccomp")


def _main(fd: int) -> None:
    with open(fd, "rb") as file:
        file.seek(0)
        command, variables, *sandbox = marshal.load(file)
    try:
        _confine(*sandbox)
        os.execve(command[0], command, variables)
    except OSError as error:
        print(f"it cannot be started in its sandbox ({error})", file=sys.stderr)
        sys.exit(_UNUSABLE)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
