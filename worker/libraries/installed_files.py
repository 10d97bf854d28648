"""Compares a file with what uv installed, in an environment that genswap built.

Only a file that is newer than the build is read, so this costs little while all is well.
"""

from __future__ import annotations

import csv
import os
import sys
from pathlib import Path

from ...protocol.built_environment import SEAL, has_digest, recorded_files
from ...protocol.system.files import Mark, mark_of


class InstalledFiles:
    def __init__(self) -> None:
        self._seal = mark_of(os.fsencode(f"{sys.prefix}/{SEAL}"))
        self._digests: dict[str, str] | None = None

    def is_newer_than_build(self, path: str, mark: Mark) -> bool:
        seal = self._seal
        return bool(seal and mark.modified_ns > seal.modified_ns and path.startswith(sys.prefix))

    def is_damaged(self, path: str, mark: Mark | None) -> bool:
        """`mark` is None for a file that is absent, which is damage if it was installed."""
        if self._seal is None:
            return False
        # Removing a file touches the nearest folder above it that is still there.
        above = (mark_of(bytes(folder)) for folder in Path(path).parents)
        if not self.is_newer_than_build(path, mark or next(filter(None, above))):
            return False
        try:
            self._digests = self._digests or dict(recorded_files(Path(sys.prefix)))
            return path in self._digests and not has_digest(path, self._digests[path])
        except (OSError, ValueError, csv.Error):
            return True
