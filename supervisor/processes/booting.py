"""The command line that makes any interpreter run our `worker/boot.py`."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import zlib
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]
_LENT = ("zmq", "msgpack", "msgspec", "setproctitle")


class Upgraded(OSError):
    """A new process would run another version of genswap than the supervisor does."""

    cause = "genswap was upgraded or changed on disk after this supervisor started"
    remedy = "Restart the supervisor, so that it and its workers run the same version."


def boot_command(python: str, birth: str, loans: str = "") -> list[str]:
    """With an empty `birth` it only finds out whether that interpreter can run a worker.

    `loans` is a folder of libraries that suit that interpreter, to be lent in place of our own.
    """
    check_version()
    tag = "" if loans else importlib.machinery.EXTENSION_SUFFIXES[0]
    lent = [f"{name}={loans}" for name in _LENT] if loans else _loans()
    script, package = f"{_PACKAGE}/worker/boot.py", f"{_PACKAGE}/__init__.py"
    return [python, "-u", "-P", script, birth, package, tag, *lent]


def own_code() -> list[str]:
    """The folders that hold what a worker loads of ours, and what it may borrow."""
    lent = (loan.partition("=")[2] for loan in _loans())
    return [str(_PACKAGE), f"{_PACKAGE}/protocol", f"{_PACKAGE}/worker", *lent]


def programs_beside(python: str | None) -> str | None:
    """The folder that holds an interpreter, if that is a virtual environment's."""
    folder = os.path.dirname(python or "")
    return folder if folder and os.path.exists(f"{folder}/../pyvenv.cfg") else None


def check_version() -> None:
    """Raises `Upgraded`. The same version may be installed again, so contents are compared."""
    if _worker_code() != _AS_STARTED:
        raise Upgraded(Upgraded.cause)


def _worker_code() -> dict[Path, int]:
    """A checksum of each of our files that a worker loads."""
    paths = [path for part in ("protocol", "worker") for path in (_PACKAGE / part).rglob("*.py")]
    found = {}
    for path in (_PACKAGE / "__init__.py", *paths):
        with contextlib.suppress(FileNotFoundError):
            found[path] = zlib.crc32(path.read_bytes())
    return found


_AS_STARTED = _worker_code()


@functools.cache
def _loans() -> list[str]:
    specs = [importlib.util.find_spec(name) for name in _LENT]
    return [
        f"{spec.name}={os.path.dirname(os.path.dirname(spec.origin))}"
        for spec in specs
        if spec and spec.origin
    ]
