"""Starts the commands that tests run, each in a session of its own."""

import os
import subprocess
import sys
import tempfile

from forked_start import ForkedCommand, can_fork

GENSWAP = [sys.executable, "-m", "genswap"]


def start(command, cwd, env, stdout, stderr, stdin=None):
    """genswap starts as a fork, unless the test changes how Python starts."""
    with open(os.devnull) as nothing:
        streams = {"stdin": stdin or nothing, "stdout": stdout, "stderr": stderr}
        if command[: len(GENSWAP)] == GENSWAP and can_fork(env):
            return ForkedCommand(command[len(GENSWAP) :], cwd, env, **streams)
        return subprocess.Popen(command, cwd=cwd, env=env, start_new_session=True, **streams)


def run(command, cwd, timeout):
    """As `subprocess.run` does, with the output captured as text."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = start(command, cwd, dict(os.environ), stdout, stderr)
        try:
            code = process.wait(timeout)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, code, stdout.read(), stderr.read())


def with_pipes(command, cwd, stderr):
    """A process that has `stdin` and `stdout`, as `subprocess.PIPE` would give it."""
    (its_in, our_out), (our_in, its_out) = os.pipe(), os.pipe()
    with open(its_in) as stdin, open(its_out, "w") as stdout:
        process = start(command, cwd, dict(os.environ), stdout, stderr, stdin)
    process.stdin, process.stdout = open(our_out, "wb"), open(our_in, "rb")  # noqa: SIM115
    return process
