"""A template: a process with libraries imported, which forks spares on request.

It holds no plugin code, no thread and no ZeroMQ context. Each spare is forked twice, which makes
it a child of the supervisor, so a template may exit or be killed at no cost to any worker.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import os
import signal
import socket
import sys
import time
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from ...protocol.processes import families, signs
from ...protocol.processes.births import Ahead, Birth, Fork, Learn
from ...protocol.system import allocator
from .. import loader, standard_logging
from ..libraries.preloading import Libraries
from ..lifecycle import set_title
from ..observing.line_counts import LineCounts
from . import rehearsal, spare

_PR_SET_PDEATHSIG = 1
_decode = msgspec.msgpack.Decoder[Fork | Learn](Fork | Learn).decode


def main(argument: str) -> None:
    """The entry point of every process that the supervisor starts for plugins."""
    birth = msgspec.json.decode(argument, type=Birth)
    del sys.argv[1:]
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

    def die_with_supervisor() -> None:
        if prctl is not None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != birth.supervisor:
            os._exit(1)

    die_with_supervisor()
    families.mark(birth.token)
    allocator.keep_freed_pages()
    line_counts = LineCounts(birth.measuring) if birth.measuring else None
    libraries = Libraries(birth, loader.opened)
    standard_logging.capture()
    if birth.is_template:
        birth = _serve_forks(birth, libraries)
        families.mark(birth.token)
        die_with_supervisor()
        libraries.randomness.renew()
        standard_logging.capture()
    else:
        libraries.preload(_read_ahead(birth.ahead))
    spare.serve(birth, libraries, line_counts)


def _serve_forks(birth: Birth, libraries: Libraries) -> Birth:
    """Returns only in a new spare, with the birth that it would have had as a fresh one."""
    set_title("template")
    rehearsal.read_through(libraries)
    gc.collect()
    channel = socket.socket(fileno=birth.channel)
    channel.set_inheritable(False)
    _learn(libraries, birth.ahead)
    while True:
        gc.freeze()  # The collector would otherwise write to, and so copy, every shared page.
        data, fds, _, _ = socket.recv_fds(channel, 1024, 4)
        if not data:
            os._exit(0)
        if isinstance(request := _decode(data), Learn):
            _learn(libraries, *fds)
            continue
        output, black_box, *confined = fds
        if _fork_twice():
            channel.close()
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)
            return replace(birth, token=request.token, channel=black_box, confined=(*confined,))
        for fd in fds:
            os.close(fd)


def _learn(libraries: Libraries, fd: int) -> None:
    ahead = _read_ahead(fd)
    if ahead.bundle and libraries.own.first_changed(ahead.bundle.folder):
        _give_up()
    # If an import is about to use the network or run a program, the template exits before it does.
    # Each worker has to do that for itself, so here it would happen once too often.
    libraries.watcher.effects.before_uncheckable = _give_up
    libraries.preload(ahead)
    libraries.watcher.effects.before_uncheckable = lambda: None
    _exit_unless_forks_are_like_cold_starts(libraries)


def _read_ahead(fd: int) -> Ahead:
    with open(fd, "rb") as file:
        file.seek(0)
        return msgspec.msgpack.decode(file.read(), type=Ahead)


def _exit_unless_forks_are_like_cold_starts(libraries: Libraries) -> None:
    if libraries.watcher.too_early:
        _give_up()
    if not libraries.survives_fork:
        os._exit(signs.UNFORKABLE)
    if _native_threads() > 1:
        # Native threads are safe if their library stops them around a fork, as OpenBLAS does.
        if (probe := os.fork()) == 0:
            os._exit(0)
        os.waitpid(probe, 0)
        if _native_threads() > 1:
            os._exit(signs.UNFORKABLE)
    if libraries.randomness.is_spent:
        os._exit(signs.UNSHAREABLE)


def _give_up() -> NoReturn:
    """Exit. A fresh interpreter takes the next fork's place, and reports any early import."""
    atexit._run_exitfuncs()  # They remove the temporary files that the imports have made.
    os._exit(0)


def _fork_twice() -> bool:
    """True in the grandchild, once the supervisor has adopted it."""
    if (child := os.fork()) != 0:
        os.waitpid(child, 0)
        return False
    parent = os.getpid()
    if os.fork() != 0:
        os._exit(0)
    os.setsid()
    while os.getppid() == parent:
        time.sleep(0.0002)
    return True


def _native_threads() -> int:
    return len(os.listdir("/proc/self/task"))
