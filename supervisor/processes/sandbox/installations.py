"""What a program needs in order to start: its own file, its interpreter, and Python's libraries.

A bundle names its `python` or its `command`, and may have made what is there. So nothing is run to
find out, and a path is believed only as far as it leads into a real installation. Otherwise a link
or a `pyvenv.cfg` could loosen an overlay's sandbox.
"""

from __future__ import annotations

import glob
import os
import re
import shutil
import site
import sys
from collections.abc import Iterator
from os.path import basename, dirname, isfile, realpath

from ....protocol.system.files import head_of
from ..booting import own_code

_PARTS = ("pyvenv.cfg", "lib", "lib64", "share", "ssl")
_SHEBANG = re.compile(rb"#![ \t]*(/[^\s\0]+)(?:[ \t]+(?:-S[ \t]+)?([\w.+-]+))?")
_HOME = re.compile(rb"(?m)^home *= *(/[^\0\n]*?)\s*$")
_MOST_STEPS = 4
# Each is a path with no links in it, and what may be done with it. A path that has been judged is
# never resolved again, since a running plugin may have put a link in it by then.
Needs = Iterator[tuple[str, str]]
_COMPANIONS = {  # The program does not start, or lacks most of its commands, without these.
    "git": [
        ("/etc/gitconfig", "read"),
        ("/usr/lib/git-core", "run"),
        ("/usr/libexec/git-core", "run"),
    ]
}


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def of_supervisor() -> Needs:
    """Every worker runs genswap's code, and may borrow the supervisor's libraries."""
    yield from of_allowed(realpath(sys.executable))
    yield from of_program(sys.executable)
    users = [site.getusersitepackages()] if user_base() else []
    yield from ((realpath(path), "read") for path in (*own_code(), *site.getsitepackages(), *users))


def user_base() -> str | None:
    return site.getuserbase() if site.USER_SITE in sys.path else None


def of_program(path: str, steps: int = _MOST_STEPS) -> Needs:
    """It may be run only if it is on the supervisor's `PATH`, or is one of a Python's own."""
    folder = realpath(dirname(path))
    real = realpath(os.path.join(folder, basename(path)))
    if not (steps and isfile(real)):
        return
    prefixes = [it for it in {dirname(folder), _prefix_of(real)} if _is_installation(it)]
    for prefix in prefixes:
        yield from _of_installation(prefix, steps)
    is_installed = _prefix_of(real) in prefixes and dirname(real).endswith("/bin")
    if is_installed or folder in _program_folders():
        yield from of_allowed(real, steps)


def of_allowed(program: str, steps: int = _MOST_STEPS) -> Needs:
    """For a program that is known to be allowed, such as one that a table names under `run`."""
    yield program, "run"
    yield from of_shebang(program, steps - 1)
    for path, access in _COMPANIONS.get(basename(program), ()):
        yield realpath(path), access


def of_shebang(script: str, steps: int = _MOST_STEPS) -> Needs:
    if found := _SHEBANG.match(head_of(script)):
        program, word = map(os.fsdecode, found.groups(b""))
        yield from of_program(program, steps=steps)
        if program.endswith("/env") and (named := shutil.which(word)):
            yield from of_program(named, steps=steps)


def _of_installation(prefix: str, steps: int) -> Needs:
    parts = (realpath(f"{prefix}/{part}") for part in _PARTS)
    yield from ((path, "read") for path in parts if is_within(path, prefix))
    if found := _HOME.search(head_of(f"{prefix}/pyvenv.cfg")):
        # A virtual environment has only a link to its interpreter, or a copy of it.
        python = realpath(f"{prefix}/bin/python")
        for base in {dirname(realpath(os.fsdecode(found[1]))), _prefix_of(python)} - {prefix}:
            if steps > 1 and _is_installation(base):
                yield from _of_installation(base, steps=1)
                if dirname(python) == f"{base}/bin":
                    yield python, "run"


def _prefix_of(program: str) -> str:
    return dirname(dirname(program))


def _is_installation(prefix: str) -> bool:
    landmarks = glob.iglob("lib*/python3*/os.py", root_dir=prefix)
    return isfile(f"{prefix}/pyvenv.cfg") or any(landmarks)


def _program_folders() -> list[str]:
    return [realpath(it) for it in (*os.get_exec_path(), "/bin", "/usr/bin") if os.path.isabs(it)]
