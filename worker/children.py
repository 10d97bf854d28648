"""Lets the Python processes that a plugin starts import what its worker can.

multiprocessing, joblib and their kind hand a child `sys.path` and nothing else. So for each module
that the worker finds in some other way, a folder at the front of `sys.path` has a small file that
loads it. Most plugins need none.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Mapping

from ..protocol.system.files import replacing

_SIGNPOST = """\
import importlib.util, sys
spec = importlib.util.spec_from_file_location(__name__, {!a})
module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
"""
# genswap and the libraries that it needs, where this interpreter would not find them by itself.
# `boot.py` fills this in.
borrowed: dict[str, str] = {}


@contextlib.contextmanager
def nothing_borrowed() -> Iterator[None]:
    """Within this block an import finds only what this interpreter has by itself."""
    lenders = [each for each in sys.meta_path if type(each).__name__ == "_Borrowed"]
    names = [name for name in sys.modules if name.partition(".")[0] in borrowed]
    hidden = {name: sys.modules.pop(name) for name in names}
    sys.meta_path[:] = [each for each in sys.meta_path if each not in lenders]
    try:
        yield
    finally:
        sys.meta_path += lenders
        sys.modules.update(hidden)


def point_to(files: Mapping[str, str], folder: str) -> None:
    """`files` has the source file of each module, by name."""
    signposts = {**borrowed, **files}
    if not signposts:
        return
    with contextlib.suppress(OSError):  # A full disk should not fail a plugin with no children.
        os.makedirs(folder, exist_ok=True)
        for name, path in signposts.items():
            with replacing(f"{folder}/{name}.py") as file:
                file.write(_SIGNPOST.format(path).encode())
    sys.path.insert(0, folder)


@functools.cache
def installed_names() -> frozenset[str]:
    """The top-level names on `sys.path`. A spare works this out before its plugin is known."""
    names: list[str] = []
    for place in sys.path:
        with contextlib.suppress(OSError):
            names += os.listdir(place)
    return frozenset(name.partition(".")[0] for name in names)
