"""The command line that makes any interpreter run our `worker/boot.py`."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[2])
_LENT = ("zmq", "msgpack", "msgspec", "setproctitle")


def boot_command(python: str, birth: str) -> list[str]:
    """With an empty `birth` it only finds out whether that interpreter can run a worker."""
    tag = importlib.machinery.EXTENSION_SUFFIXES[0]
    script, package = f"{_PACKAGE}/worker/boot.py", f"{_PACKAGE}/__init__.py"
    return [python, "-u", "-P", script, birth, package, tag, *_loans()]


@functools.cache
def _loans() -> list[str]:
    specs = [importlib.util.find_spec(name) for name in _LENT]
    return [
        f"{spec.name}={os.path.dirname(os.path.dirname(spec.origin))}"
        for spec in specs
        if spec and spec.origin
    ]
