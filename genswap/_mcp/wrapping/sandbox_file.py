"""`--sandbox FILE`: the table that confines a wrapped command."""

from __future__ import annotations

import os
import shutil
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from ...protocol import text
from ...protocol.bundle.config import sandbox_table
from ...protocol.errors import BadRequestError


def read_table(path: str, command: list[str]) -> dict[str, Any]:
    """The file's table, widened to run the command's program and read the files that it names."""
    try:
        document = tomllib.loads(text.decode(Path(path).read_bytes()))
        table = sandbox_table(document["sandbox"] if [*document] == ["sandbox"] else document, "")
    except (OSError, ValueError, RecursionError) as error:
        cause = str(getattr(error, "strerror", error)).removesuffix(".")
        raise BadRequestError(
            text.sendable(f"The sandbox file {path} cannot be read: {cause}."),
            "It holds the keys of a `sandbox` table, such as `connect = [443]`, or nothing.",
        ) from None
    for folder in table.write:
        if Path(os.path.realpath(path)).is_relative_to(
            os.path.realpath(os.path.expanduser(folder))
        ):
            raise BadRequestError(
                text.sendable(
                    f"{path} lets the server write in {folder}, and so loosen that file."
                ),
                "Keep the file in a folder that the server may not write in.",
            )
    named = [word for word in command[1:] if os.path.isfile(word)]
    program = filter(None, [shutil.which(command[0])])
    table = msgspec.structs.replace(table, read=(*table.read, *named), run=(*table.run, *program))
    found: dict[str, Any] = msgspec.to_builtins(table)
    return found
