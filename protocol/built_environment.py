"""How to tell that a file in an environment which genswap built is still as it was installed."""

from __future__ import annotations

import base64
import contextlib
import csv
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

# This folder is made last, so that half a build is never reused. It holds a checksum of each
# package's list of files, and only a file that is newer than it needs to be read.
SEAL = "genswap-complete"
PACKAGES = "lib/*/site-packages"


def recorded_files(folder: Path) -> Iterator[tuple[str, str]]:
    """Each installed file with its digest. Raises `OSError`, `ValueError` or `csv.Error`."""
    packages = next(folder.glob(PACKAGES), folder / "lib/site-packages")
    # An environment of genswap 0.1.0 names no packages, so those that are there count too.
    present = [name for name in os.listdir(packages) if name.endswith(".dist-info")]
    sealed = {path.name: path.read_bytes() for path in (folder / SEAL).iterdir()}
    for name in sorted({*sealed, *present}):
        if name in sealed and sealed[name] != checksum_of_record(packages / name):
            raise ValueError(f"the RECORD of {name} has been changed")
        with open(packages / name / "RECORD", newline="", encoding="utf-8") as record:
            for path, digest, *_ in filter(None, csv.reader(record)):
                if not path.endswith((".pyc", "/RECORD")):
                    yield f"{packages}/{path}", digest


def checksum_of_record(package: Path) -> bytes:
    return hashlib.sha256((package / "RECORD").read_bytes()).digest()


def has_digest(path: str, digest: str) -> bool:
    algorithm, _, expected = digest.partition("=")
    with contextlib.suppress(ValueError), open(path, "rb") as file:
        found = hashlib.file_digest(file, algorithm).digest()
        return base64.urlsafe_b64encode(found).decode().rstrip("=") == expected
    return False
