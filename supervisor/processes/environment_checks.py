"""Whether an environment that uv built is still whole.

Looking at each of its files would cost more than a swap does. So that is done once, and again only
if its landmarks, or a file that a worker has loaded from it, have changed since. A worker
checks each file that it imports itself; see `worker/libraries/installed_files.py`.
"""

from __future__ import annotations

import csv
import os
import shutil
from pathlib import Path

from ...protocol.built_environment import (
    PACKAGES,
    SEAL,
    checksum_of_record,
    has_digest,
    recorded_files,
)
from ...protocol.system.files import REFUSED, Marks, changed_files, mark_of

# A confined worker may name any paths, and they are kept after it has gone, so they have a bound.
_MOST_WATCHED, _LONGEST_PATH = 20_000, 1024


class EnvironmentChecks:
    """`damage` blocks, and the others may be called from the loop meanwhile."""

    def __init__(self) -> None:
        self._trusted: dict[str, Marks] = {}  # By folder.

    def damage(self, folder: str) -> str | None:
        """What is wrong with it, in words."""
        marks = dict(self._trusted.get(folder, {}))  # The loop may add to the original meanwhile.
        if marks and not changed_files(marks):
            return None
        self.doubt(folder)
        damage = _find_damage(Path(folder))
        if damage is None:
            self._trust(folder, marks)
        return damage

    def note_loaded(self, folder: str, marks: Marks) -> None:
        if REFUSED in marks.values():
            self.doubt(folder)
        elif (trusted := self._trusted.get(folder)) is not None:
            for path, mark in marks.items():
                if len(trusted) < _MOST_WATCHED and len(path) <= _LONGEST_PATH:
                    trusted.setdefault(path, mark)

    def doubt(self, folder: str) -> None:
        self._trusted.pop(folder, None)

    def seal(self, folder: str) -> None:
        """The build has succeeded."""
        draft = Path(folder, f"{SEAL}.draft")
        for taken in (draft, Path(folder, SEAL)):  # A wheel may put its files anywhere here.
            shutil.rmtree(taken, ignore_errors=True)
            taken.unlink(missing_ok=True)
        draft.mkdir()
        for package in Path(folder).glob(f"{PACKAGES}/*.dist-info"):
            (draft / package.name).write_bytes(checksum_of_record(package))
        draft.rename(Path(folder, SEAL))
        self._trust(folder, {})

    def remove(self, folder: str) -> None:
        self.doubt(folder)
        shutil.rmtree(f"{folder}/{SEAL}", ignore_errors=True)
        shutil.rmtree(folder, ignore_errors=True)

    def _trust(self, folder: str, watched: Marks) -> None:
        landmarks = (*_landmarks(Path(folder)), *Path(folder).glob(PACKAGES))
        paths = (*map(os.fsencode, landmarks), *watched)
        self._trusted[folder] = {path: mark_of(path) for path in paths}


def _landmarks(folder: Path) -> list[Path]:
    return [folder / SEAL, folder / "pyvenv.cfg", folder / "bin/python"]


def _find_damage(folder: Path) -> str | None:
    try:
        built_ns, configured_ns, _ = [path.stat().st_mtime_ns for path in _landmarks(folder)]
        if configured_ns > built_ns and b"home = " not in (folder / "pyvenv.cfg").read_bytes():
            return f"{folder / 'pyvenv.cfg'} has been changed"
        for path, digest in recorded_files(folder):
            if os.stat(path).st_mtime_ns > built_ns and not has_digest(path, digest):
                return f"{path} has been changed"
    except OSError as error:
        return f"{error.filename} cannot be read ({error.strerror})"
    except (ValueError, csv.Error):
        return f"a list of installed files in {folder} is damaged"
    return None
