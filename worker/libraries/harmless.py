"""The modules whose doings during an import need not be done again for each worker.

This list only saves time. Without an entry, a library that uses the module is loaded more slowly.
"""

from __future__ import annotations

import sys
from types import FrameType

_HARMLESS = (
    # These look at the machine or at what is installed, and change nothing that lasts.
    "ctypes.util",
    "genswap.worker.loader",
    "importlib.metadata",
    "importlib_metadata",
    "pkg_resources",
    "platform",
    "sysconfig",
    "tempfile",
    # What these draw at random has to be unique only within one process, or is drawn anew.
    "multiprocessing.process",
    "numpy.random",
    "opentelemetry.context",
    "rich.style",
    "scipy.stats._distribution_infrastructure",
)
_PREFIXES = tuple(f"{name}." for name in _HARMLESS)


def is_harmless(module: object) -> bool:
    return f"{module}.".startswith(_PREFIXES)


def is_excused() -> bool:
    """Whether a harmless module lies between our caller and the module that is being imported."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_harmless(frame.f_globals.get("__name__")):
            return True
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return False
