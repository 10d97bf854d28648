"""What a chaos run must not leave behind.

The yardstick is a second supervisor, which has only just started on the same bundle.
"""

import contextlib
import os
import time
from collections import Counter

import psutil
from ledger import SECRET
from rig import PATIENCE

# The other folders keep some of the past on purpose: the history's files and the plugins' data.
_FOLDERS = ("", "generations", "environments", "loans", "sandboxes", "uploads", "blobs")


def surplus(used, fresh):
    """What the first rig holds beyond what the second does, once it has had time to tidy up."""
    deadline = time.monotonic() + PATIENCE
    while (more := _footprint(used) - _footprint(fresh)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return [f"{count} more {what} are left than after a start" for what, count in more.items()]


def secrets_in(rig):
    """The plugins print theirs, which must reach neither the log nor the state folder."""
    files = [rig.folder / "stderr", *(each for each in rig.state.rglob("*") if each.is_file())]
    return [f"a secret is in {each}" for each in files if SECRET.encode() in each.read_bytes()]


def _footprint(rig):
    held = Counter(processes=len(rig.family()))
    held["descriptors"] = psutil.Process(rig.process.pid).num_fds()
    held["sockets"] = len(os.listdir(rig.socket_file().parent))
    for folder in ("tmp", *(f"state/{name}" for name in _FOLDERS)):
        with contextlib.suppress(FileNotFoundError):
            held[f"files in {folder}"] = len(os.listdir(rig.folder / folder))
    return held
