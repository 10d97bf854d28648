"""Whether an environment that uv built is still whole.

Looking at each of its files would cost more than a swap does. So that is done once, and again only
if its landmarks, or a file that a worker has loaded from it, have changed since.
"""

from __future__ import annotations

import base64
import contextlib
import csv
import hashlib
import os
import shutil
from pathlib import Path

from ...protocol.files import Marks, changed_files, mark_of

# This folder is made last, so that half a build is never reused. It names each installed package.
_COMPLETE = "genswap-complete"
_PACKAGES = "lib/*/site-packages"


class EnvironmentChecks:
    """`damage` blocks, and the others may be called from the loop meanwhile."""

    def __init__(self) -> None:
        self._trusted: dict[str, Marks] = {}  # By folder.

    def damage(self, folder: str) -> str | None:
        """What is wrong with it, in words."""
        marks = self._trusted.get(folder)
        if marks is not None and not changed_files(marks):
            return None
        self.doubt(folder)
        damage = _find_damage(Path(folder))
        if damage is None:
            self._trust(folder, marks or {})
        return damage

    def note_loaded(self, folder: str, marks: Marks) -> None:
        if (trusted := self._trusted.get(folder)) is not None:
            self._trusted[folder] = marks | trusted

    def doubt(self, folder: str) -> None:
        self._trusted.pop(folder, None)

    def seal(self, folder: str) -> None:
        """The build has succeeded."""
        draft = Path(folder, f"{_COMPLETE}.draft")
        draft.mkdir()
        for package in Path(folder).glob(f"{_PACKAGES}/*.dist-info"):
            (draft / package.name).touch()
        draft.rename(Path(folder, _COMPLETE))
        self._trust(folder, {})

    def remove(self, folder: str) -> None:
        self.doubt(folder)
        shutil.rmtree(f"{folder}/{_COMPLETE}", ignore_errors=True)
        shutil.rmtree(folder, ignore_errors=True)

    def _trust(self, folder: str, watched: Marks) -> None:
        landmarks = (*_landmarks(Path(folder)), *Path(folder).glob(_PACKAGES))
        paths = (*map(os.fsencode, landmarks), *watched)
        self._trusted[folder] = {path: mark_of(path) for path in paths}


def _landmarks(folder: Path) -> list[Path]:
    return [folder / _COMPLETE, folder / "pyvenv.cfg", folder / "bin/python"]


def _find_damage(folder: Path) -> str | None:
    packages = next(folder.glob(_PACKAGES), folder / "lib/site-packages")
    try:
        built_ns, configured_ns, *_ = [
            path.stat().st_mtime_ns for path in (*_landmarks(folder), packages)
        ]
        if configured_ns > built_ns and b"home = " not in (folder / "pyvenv.cfg").read_bytes():
            return f"{folder / 'pyvenv.cfg'} has been changed"
        # An environment of genswap 0.1.0 names no packages, so those that are there count too.
        names = {*os.listdir(folder / _COMPLETE), *(it.name for it in packages.glob("*.dist-info"))}
        for name in sorted(names):
            with open(packages / name / "RECORD", newline="", encoding="utf-8") as record:
                for path, digest, *_ in filter(None, csv.reader(record)):
                    if not _is_intact(f"{packages}/{path}", digest, built_ns):
                        return f"{packages}/{path} has been changed"
    except OSError as error:
        return f"{error.filename} cannot be read ({error.strerror})"
    except (ValueError, csv.Error):
        return f"a list of files in {packages} cannot be read"
    return None


def _is_intact(path: str, digest: str, built_ns: int) -> bool:
    """Only a file that was written after the build is hashed, as all are after a restore."""
    if path.endswith((".pyc", "/RECORD")) or os.stat(path).st_mtime_ns <= built_ns:
        return True
    algorithm, _, expected = digest.partition("=")
    with contextlib.suppress(ValueError), open(path, "rb") as file:
        found = hashlib.file_digest(file, algorithm).digest()
        return base64.urlsafe_b64encode(found).decode().rstrip("=") == expected
    return False
