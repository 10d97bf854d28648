"""Names the setting that mends a failure, where the cause lies in how a plugin is run.

Libraries have no common class for these errors, so their words are all that there is to go by.
"""

from __future__ import annotations

import asyncio
import errno
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator

from ..protocol.messages import Load

_WRONG_THREAD = re.compile(
    r"(?i)\b(main|same|different|another|other) thread\b|event loop in thread|_thread\._local"
)
_FORKED = re.compile(r"(?i)\bforked\b|\bafter (a )?fork|\b(different|another) process\b")
_HELD = re.compile(r"(?i)\block(ed|file)?\b|already (in use|open|accessed|held)|by another")
_HELD_NUMBERS = (errno.EADDRINUSE, errno.EAGAIN, errno.EBUSY)
_NO_SUCH_NAME = re.compile(r"cannot import name '(\w+)' from")
_STARTING = ("import", "setup")
_ONLY_USED = "This plugin sees only the shared files that it uses."
_TABLE = "in the plugin's table in genswap.toml"
_ONLY_BUNDLE = "A worker runs from a copy of the bundle, and what lies above that is not copied."


def remedy_for(error: BaseException, load: Load, phase: str, said: str) -> str | None:
    """`phase` is `import`, `setup`, `call` or `cleanup`. `said` is the text of all its causes."""
    if load.sandbox is None:
        return _unconfined_remedy(error, load, phase, said)
    from .sandbox import refusals  # Other plugins' workers never need it.

    if isinstance(error, KeyError) and _is_raised_by_environ(error):
        return f"If the supervisor has that variable, add its name to `env` in {load.sandbox}."
    remedy = refusals.remedy_for_refusal(causes(error), said, load)
    # A library may make anything of a file or a variable that it finds missing as it starts.
    guess = f"Fix the plugin. {refusals.guess(load)}" if phase in _STARTING else None
    return remedy or _unconfined_remedy(error, load, phase, said) or guess


def _unconfined_remedy(error: BaseException, load: Load, phase: str, said: str) -> str | None:
    general = _general_remedy(error, load, phase, said)
    if not load.has_uses:
        return general
    missing = _sought(causes(error), said, load)
    if certain := _for_hidden_file(missing, load):
        return certain
    return " ".join(filter(None, (_for_unknown_file(missing, load), general))) or None


def _general_remedy(error: BaseException, load: Load, phase: str, said: str) -> str | None:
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
    if isinstance(error, KeyError) and _is_raised_by_environ(error):
        return f"Set that variable: with `genswap run --env-file`, or in `env` {_TABLE}."
    if type(error).__name__ == "BdbQuit":
        return "pdb has quit. To debug a plugin, use `breakpoint()` under `genswap run --debug`."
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
    if is_held and phase in _STARTING and load.replicas > 1:
        return (
            "Another replica or the old worker may hold that port or lock. Share it, or have no "
            f"`replicas` and set `exclusive = true` {_TABLE}. `ctx.replica` tells replicas apart."
        )
    if is_held and phase in _STARTING:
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


def _is_raised_by_environ(error: KeyError) -> bool:
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return codes[-1:] == [os._Environ.__getitem__.__code__]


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


def _for_hidden_file(missing: list[str], load: Load) -> str | None:
    """Names `uses`, if the bundle has something that was looked for and this plugin lacks."""
    for path in missing:
        top = path.partition("/")[0].removesuffix(".py")
        is_shared = top not in load.plugins and top != "genswap.toml"
        if is_shared and os.path.exists(f"{load.source}/{path}"):
            pattern = path.removesuffix("__init__.py") or path
            return f'{_ONLY_USED} Add "{pattern}" to {_key(load)}, and deploy again.'
    return None


def _for_unknown_file(missing: list[str], load: Load) -> str | None:
    """Names `uses` as a guess, where there is no source to look in, as after an upload."""
    has_source = os.path.isabs(load.source) and os.path.isdir(load.source)
    # After a rollback, the source may have lost a helper that the generation has.
    if any(not has_source or path.removesuffix(".py") in load.helpers for path in missing):
        return f"{_ONLY_USED} If what is missing is in the bundle, add it to {_key(load)}."
    return None


def _key(load: Load) -> str:
    return f"`uses` under [plugins.{load.plugin}] in genswap.toml"


def _sought(errors: Iterable[BaseException], said: str, load: Load) -> list[str]:
    """The relative paths that these errors have looked for in the worker's copy, in vain."""
    # Many a library names the path only in its message.
    paths = re.findall(re.escape(load.folder) + r"/[^\s'\":,)]*[^\s'\":,).]", said)
    modules = []
    for error in errors:
        if isinstance(error, FileNotFoundError) and isinstance(error.filename, str | bytes):
            paths.insert(0, os.fsdecode(error.filename))
        elif isinstance(error, ImportError) and error.name:
            module = error.name.replace(".", "/")
            if isinstance(error, ModuleNotFoundError):
                modules.append(module)
            elif (name := _NO_SUCH_NAME.match(error.msg or "")) and _has(load, module):
                modules.append(f"{module}/{name[1]}")
    inside = (it for it in map(os.path.normpath, paths) if it.startswith(f"{load.folder}/"))
    found = [it.removeprefix(f"{load.folder}/") for it in inside]
    found += [module + ending for module in modules for ending in (".py", "/__init__.py", "/")]
    return [path for path in found if not _has(load, path)]


def _has(load: Load, path: str) -> bool:
    return os.path.exists(f"{load.folder}/{path}")


def _is_above(path: object, load: Load) -> bool:
    """Whether a path was probably made by going up from a `__file__` of the bundle."""
    place = f"{os.path.normpath(str(path))}/"
    is_near = place.startswith(f"{os.path.dirname(load.folder)}/")
    return is_near and not place.startswith(f"{load.folder}/")
