"""The seccomp filter, which refuses what Landlock has no rule for."""

from __future__ import annotations

import errno
import functools
from collections.abc import Iterator

import pyseccomp
from pyseccomp import EQ, GT, MASKED_EQ, NE, Arg

from ....protocol.processes.families import RLIMIT_CONFINED
from ....protocol.system.files import nameless_file

# These numbers are the same on each processor that `kernel.py` accepts.
_UNIX, _INET, _INET6 = 1, 2, 10
_STREAM, _DATAGRAM, _SEQPACKET, _KIND_MASK = 1, 2, 5, 0xF
_DEFAULT, _TCP, _UDP = 0, 6, 17
_MSG_FASTOPEN = 0x20000000
_F_SETLEASE = 1024
_INT = 0xFFFFFFFF  # The kernel ignores the other bits of an `int`, and a filter would not.

_NEVER = (
    "listen",  # A socket that is not bound gets a port here, which Landlock does not see.
    "ptrace",  # A wrapped server could take over its worker.
    # io_uring makes system calls that no filter sees.
    *("io_uring_setup", "io_uring_enter", "io_uring_register"),
    # These reach what other processes of the user hold, by a number or a name that is no path.
    *("add_key", "keyctl", "request_key", "mq_open", "mq_unlink"),
    *("msgctl", "msgget", "msgrcv", "msgsnd", "shmat", "shmctl", "shmget"),
    *("semctl", "semget", "semop", "semtimedop"),
)
_Rule = tuple[str, list[Arg]]  # A call is refused if all of these hold for its arguments.


@functools.cache
def program(allows_udp: bool) -> bytes:
    """The filter as BPF. It kills a process that makes another processor's system calls."""
    rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    rules.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
    for name, conditions in _refused(allows_udp):
        rules.add_rule(pyseccomp.ERRNO(errno.EPERM), name, *conditions)
    with open(nameless_file(b""), "r+b") as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()


def _refused(allows_udp: bool) -> Iterator[_Rule]:
    yield from ((name, []) for name in _NEVER)
    # Landlock's port rules are for plain TCP and UDP. With no Unix socket, there is no way to the
    # supervisor's or to any other service's, on any kernel.
    yield from _unless("socket", 0, _INET, _INET6)
    yield from _unless_of_kind("socket", _STREAM, *[_DATAGRAM] * allows_udp)
    yield from _unless("socket", 2, _DEFAULT, _TCP, _UDP)
    # Either end of a pair of datagram sockets could still send to any address.
    yield from _unless("socketpair", 0, _UNIX)
    yield from _unless_of_kind("socketpair", _STREAM, _SEQPACKET)
    # A send with this flag connects by itself.
    for name, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
        yield name, [Arg(flags, MASKED_EQ, _MSG_FASTOPEN, _MSG_FASTOPEN)]
    # A lease on a library's file would hold up all who open it.
    yield "fcntl", [Arg(1, MASKED_EQ, _INT, _F_SETLEASE)]
    # Another process could be killed through its limits, and our own has the warden's mark.
    is_mark = (MASKED_EQ, _INT, RLIMIT_CONFINED)
    yield "prlimit64", [Arg(0, NE, 0), Arg(2, NE, 0)]
    yield "prlimit64", [Arg(1, *is_mark), Arg(2, NE, 0)]
    yield "setrlimit", [Arg(0, *is_mark)]


def _unless(name: str, position: int, *allowed: int) -> Iterator[_Rule]:
    """libseccomp compares an argument once in a rule, so each other value needs its own."""
    yield name, [Arg(position, GT, max(allowed))]
    for value in sorted(set(range(max(allowed))) - set(allowed)):
        yield name, [Arg(position, EQ, value)]


def _unless_of_kind(name: str, *allowed: int) -> Iterator[_Rule]:
    for kind in sorted(set(range(_KIND_MASK + 1)) - set(allowed)):
        yield name, [Arg(1, MASKED_EQ, _KIND_MASK, kind)]
