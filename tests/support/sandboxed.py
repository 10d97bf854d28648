"""For tests of the sandbox: a plugin that tries whatever it is told to, and things to try it on."""

import contextlib
import socket

import pytest

from genswap.supervisor.processes.sandbox.kernel import this_kernel

ABI = this_kernel().landlock_abi
needs_sandbox = pytest.mark.skipif(bool(this_kernel().missing()), reason="needs Landlock ABI 6")

# `outcome` gives "ok", or the name of the exception.
OUTCOME = """
import ctypes, os, resource, signal, socket, subprocess, sys, tempfile, threading
from pathlib import Path

def syscall(name_or_number, *args):
    libc = ctypes.CDLL(None, use_errno=True)
    is_name = isinstance(name_or_number, str)
    done = getattr(libc, name_or_number)(*args) if is_name else libc.syscall(name_or_number, *args)
    if done == -1:
        raise OSError(ctypes.get_errno(), "refused")

def outcome(code, **names):
    try:
        exec(code, globals() | names)
    except Exception as error:
        return type(error).__name__
    return "ok"
"""
PROBE = (
    OUTCOME
    + """
@plugin.tool
def attempt(deeds: dict, ctx: Context):
    return {name: outcome(code, ctx=ctx) for name, code in deeds.items()}

@plugin.tool
def do(code: str, ctx: Context):
    names = globals() | {"ctx": ctx}
    exec(code, names)
    return names.get("result")
"""
)


def do(client, plugin, code):
    return client.call(f"{plugin}.do", {"code": code})


def attempt(client, plugin, code):
    return client.call(f"{plugin}.attempt", {"deeds": {"it": code}})["it"]


@contextlib.contextmanager
def bound(family=socket.AF_INET, kind=socket.SOCK_STREAM, address=("127.0.0.1", 0)):
    """The address of a server of the test's own, which never answers."""
    with socket.socket(family, kind) as server:
        server.bind(address)
        if kind == socket.SOCK_STREAM:
            server.listen(128)
        yield server.getsockname()
