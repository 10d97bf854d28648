"""`genswap-manifest.json`: a bundle's own statement of what it holds."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Annotated

import msgspec

from .. import text
from ..errors import BundleInvalidError
from ..system.files import replacing

FILE = "genswap-manifest.json"
_REBUILD = "Finish copying the bundle, or run `genswap build` on it again."


class Manifest(msgspec.Struct):
    generation: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]
    built_at: str
    files: dict[str, str]


def read(bundle: str) -> Manifest | None:
    path = os.path.join(bundle, FILE)
    try:
        # Without this flag, a FIFO of that name would hold up every deploy and every status.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return msgspec.json.decode(text.decode(file.read() or b""), type=Manifest)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise BundleInvalidError(
            f"{path} cannot be read: {error}.", _REBUILD, {"path": path}
        ) from None


def write(bundle: str, manifest: Manifest) -> None:
    with replacing(os.path.join(bundle, FILE)) as file:
        file.write(msgspec.json.format(msgspec.json.encode(manifest, order="sorted")) + b"\n")


def check(bundle: str, manifest: Manifest, generation: str, digests: Mapping[str, str]) -> None:
    """Refuse a bundle whose files are not the ones that its manifest lists."""
    if manifest.generation == generation and manifest.files == digests:
        return
    problems = {
        name: "is missing" if name not in digests else "differs"
        for name, digest in manifest.files.items()
        if digests.get(name) != digest
    }
    problems |= {name: "is not listed" for name in digests if name not in manifest.files}
    found = [f"{name} {problem}" for name, problem in sorted(problems.items())]
    summary = ", ".join(found[:5]) or "a file's run bit differs"
    raise BundleInvalidError(
        f"The files in {bundle} do not match its manifest: {summary}"
        + (f", and {len(found) - 5} more." if len(found) > 5 else "."),
        _REBUILD,
        {"path": os.path.join(bundle, min(problems, default=FILE))},
    )


def read_generation(bundle: str | os.PathLike[str]) -> str:
    """The generation ID that `genswap build` recorded for this bundle. Nothing is hashed."""
    path = os.fspath(bundle)
    manifest = read(path)
    if manifest is None:
        raise BundleInvalidError(
            f"{path} has no {FILE}.", "Run `genswap build` on the bundle first.", {"path": path}
        )
    return manifest.generation
