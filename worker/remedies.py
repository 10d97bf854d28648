"""Names the setting that mends a failure, where the cause lies in how a plugin is run.

Libraries have no common class for these errors, so their words are all that there is to go by.
"""

from __future__ import annotations

import asyncio
import errno
import os
import re
import sys
from collections.abc import Iterator

from ..protocol.messages import Load

_WRONG_THREAD = re.compile(
    r"(?i)\b(main|same|different|another|other) thread\b|event loop in thread|_thread\._local"
)
_FORKED = re.compile(r"(?i)\bforked\b|\bafter (a )?fork|\b(different|another) process\b")
_HELD = re.compile(r"(?i)\block(ed|file)?\b|already (in use|open|accessed|held)|by another")
_HELD_NUMBERS = (errno.EADDRINUSE, errno.EAGAIN, errno.EBUSY)
_TABLE = "in the plugin's table in genswap.toml"
_ONLY_BUNDLE = "A worker runs from a copy of the bundle, and what lies above that is not copied."


def remedy_for(error: BaseException, load: Load, phase: str, said: str) -> str | None:
    """`phase` is `import`, `setup`, `call` or `cleanup`. `said` is the text of all its causes."""
    numbers = [each.errno for each in causes(error) if isinstance(each, OSError)]
    is_held = _HELD.search(said) or any(number in _HELD_NUMBERS for number in numbers)
    if isinstance(error, ModuleNotFoundError) and any(_is_above(each, load) for each in sys.path):
        return f"{_ONLY_BUNDLE} Move that code into the bundle, or put it on PYTHONPATH."
    if isinstance(error, ModuleNotFoundError) and error.name:
        return (
            f"Install the package that provides {error.name!r} for {sys.executable}, or list it "
            f"under `requires` {_TABLE}."
        )
    if isinstance(error, FileNotFoundError) and (remedy := _for_missing_file(error, load)):
        return remedy
    is_loop_elsewhere = "loop is already running" in said and not asyncio._get_running_loop()
    if load.threads > 1 and (is_loop_elsewhere or _WRONG_THREAD.search(said)):
        return (
            "Tools and coroutines run on other threads than the import and plain setups do. Set "
            f"`threads = 1` {_TABLE} to run everything on the main thread."
        )
    if load.threads > 1 and "(sqlite3.OperationalError) no such table" in said:
        return (
            "If the database is in memory, SQLAlchemy gives each thread an empty one. Then set "
            f"`threads = 1` {_TABLE}."
        )
    if is_held and phase in ("import", "setup"):
        first = "take it in a setup instead of at import, and " if phase == "import" else ""
        return (
            f"If the old worker holds that port or lock, {first}set `exclusive = true` {_TABLE}, "
            "so that it lets go first."
        )
    if load.imports.every() and _FORKED.search(said):
        return (
            "If a library must be imported by the process that uses it, set `preload = false` "
            f"{_TABLE}."
        )
    return None


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error and those behind it, since libraries wrap each other's."""
    found = [error]
    for each in found:
        yield each
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        behind = (each.__cause__ or each.__context__, *members)
        found += [it for it in behind if it is not None and len(found) < 20]


def _for_missing_file(error: FileNotFoundError, load: Load) -> str | None:
    if not isinstance(error.filename, str):
        return None
    path = error.filename
    if not os.path.isabs(path):
        if not os.path.exists(f"{load.folder}/{path}"):
            return None
        return (
            "A worker runs in the supervisor's working directory. Open the bundle's files from "
            "`Path(__file__).parent`."
        )
    if _is_above(path, load):
        return f"{_ONLY_BUNDLE} Move the file into the bundle, or name it by its absolute path."
    if not path.startswith(f"{load.folder}/"):
        return None
    if os.path.exists(load.source + path.removeprefix(load.folder)):
        return (
            "A worker runs from a copy of the bundle, which lacks that file. If it is new, deploy "
            'again. If it was left out, `exclude` in genswap.toml can bring it in, as in "!.env".'
        )
    return "What a plugin writes beside its source is lost at a swap. Use `ctx.data_dir` for that."


def _is_above(path: object, load: Load) -> bool:
    """Whether a path was probably made by going up from a `__file__` of the bundle."""
    place = f"{os.path.normpath(str(path))}/"
    is_near = place.startswith(f"{os.path.dirname(load.folder)}/")
    return is_near and not place.startswith(f"{load.folder}/")
