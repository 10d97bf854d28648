"""Runs the `genswap` command as a fork of a process that has imported it already.

The suite starts over a thousand supervisors, and importing genswap is half of what each would cost.
A fork runs the real `main`, in a session of its own, and exits as Python always does.
"""

import contextlib
import functools
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading

FORKS = sys.platform == "linux" and os.environ.get("GENSWAP_FORK") != "0"
_ENVIRONMENT = dict(os.environ)
_READ_BY_A_NEW_INTERPRETER = ("PYTHON", "LANG", "LC_", "LD_", "TZ")


def can_fork(env):
    """Whether a fork with these variables is as a new interpreter would be."""
    differing = {name for name, _ in env.items() ^ _ENVIRONMENT.items()}
    if not any(os.path.exists(f"{each}/sitecustomize.py") for each in _python_path(env)):
        differing.discard("PYTHONPATH")
    return FORKS and not any(name.startswith(_READ_BY_A_NEW_INTERPRETER) for name in differing)


def _python_path(env):
    return [each for each in env.get("PYTHONPATH", "").split(":") if each]


class ForkedCommand:
    """Has as much of `subprocess.Popen` as the tests use."""

    def __init__(self, words, cwd, env, stdin, stdout, stderr):
        self.args, self.returncode = [*map(os.fspath, words)], None
        news, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            order = json.dumps([self.args, str(cwd), env]).encode()
            fds = [each.fileno() for each in (theirs, stdin, stdout, stderr)]
            socket.send_fds(_template()[0], [order], fds)
        self.pid = int(news.recv(16))
        self._waiter = threading.Thread(target=self._hear_of_exit, args=[news], daemon=True)
        self._waiter.start()

    def _hear_of_exit(self, news):
        with news:
            self.returncode = int(news.recv(16))

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._waiter.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    terminate = functools.partialmethod(send_signal, signal.SIGTERM)
    kill = functools.partialmethod(send_signal, signal.SIGKILL)


@functools.cache
def _template():
    """Its socket, and the process. It exits when that socket closes, as it does with the tests."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__]
        return ours, subprocess.Popen(
            command, stdin=theirs, stdout=subprocess.DEVNULL, env=_ENVIRONMENT
        )


def _serve_forks():
    """Returns only in a fork that is to run the command."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the keepers.
    with socket.socket(fileno=os.dup(0)) as orders:
        while True:
            order, fds, _, _ = socket.recv_fds(orders, 2**20, 4)
            if not order:
                sys.exit()
            if os.fork() == 0:
                break
            for fd in fds:
                os.close(fd)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    news, *streams = fds
    if pid := os.fork():  # This process stays as its keeper, to tell the test how it ends.
        with contextlib.suppress(OSError):
            os.write(news, b"%d" % pid)
            os.write(news, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    sys.argv[1:], cwd, env = json.loads(order)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = _python_path(env)
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
    for fd in fds:
        os.close(fd)


if __name__ == "__main__":
    for name in ("genswap._cli.running", "genswap.supervisor.server"):
        importlib.import_module(name)
    gc.freeze()  # Or each fork would copy every page at its first collection.
    _serve_forks()
    sys.modules["genswap._cli"].main()
