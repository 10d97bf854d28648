"""Requirements that come from a path on this machine, and the script that tells uv of them.

Such a requirement reads the same after its code has been edited. So a hash of that code is part of
the environment's name.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from ...protocol.bundle.gitignore import ignored_below
from ...protocol.bundle.reader import PluginSpec
from ...protocol.bundle.tree import is_marked, left_out
from ..model.launch import Copy

_FROM_PATH = re.compile(r"\s*(?:([\w.-]+)[^@/]*@\s*)?(?:file://(?:localhost)?|(?=[./]))([^\s#]+)")
_BUILD_OUTPUT = re.compile(r"build|dist|target|.*\.egg-info")
_LARGEST_READ = 4 * 1024 * 1024  # Every deploy looks, so a larger file is known by its time.


class LocalSources(NamedTuple):
    uv: dict[str, Any]  # The plugin's `[tool.uv]`, with each path made absolute.
    paths: list[str]  # What a build copies into the environment.
    packages: list[str]  # The names of what it makes of those.

    def digest(self, bundle: str) -> str | None:
        """None if one of the paths is gone."""
        if not all(map(os.path.exists, self.paths)):
            return None
        lines = (line for path in self.paths for line in _describe(os.path.abspath(path), bundle))
        return hashlib.sha256(b"\n".join(lines)).hexdigest()[:12]

    def script(self, dependencies: list[str], requires_python: str | None) -> str:
        """A script with no code, for `uv sync --script`."""
        import tomli_w  # Few plugins have a `[tool.uv]`.

        python = {"requires-python": requires_python} if requires_python else {}
        table = tomli_w.dumps({"dependencies": dependencies, **python, "tool": {"uv": self.uv}})
        lines = ["/// script", *table.split("\n"), "///"]
        return "".join(f"# {line}\n" if line else "#\n" for line in lines)


def local_sources(spec: PluginSpec, copy: Copy) -> LocalSources:
    def located(path: Any) -> Any:
        """As uv does, from beside the plugin's file. What the generation holds comes from there."""
        if not isinstance(path, str) or "://" in path:
            return path
        relative = os.path.normpath(os.path.join(os.path.dirname(spec.entry), path))
        inside = os.path.join(copy.folder, relative)
        is_inside = relative.split("/")[0] != ".." and os.path.exists(inside)
        return inside if is_inside else os.path.abspath(os.path.join(copy.bundle.root, relative))

    found = LocalSources(deepcopy(spec.uv), [], [])
    for requirement in spec.requires:
        if match := _FROM_PATH.match(requirement):
            found.paths.append(unquote(match[2]))
            found.packages.extend(filter(None, [match[1]]))
    # What has the wrong shape is passed on as it is, for uv to refuse.
    for table in _tables(found.uv.get("sources")):
        for name, choices in table.items():
            for source in (each for each in _tables(choices) if isinstance(each.get("path"), str)):
                path = source["path"] = located(source["path"])
                if path.startswith(copy.folder):
                    source.pop("editable", None)  # The environment outlasts this copy.
                # An editable package runs in place, and is watched as any other library is.
                found.paths.extend(_metadata_in(path) if source.get("editable") else [path])
                found.packages.append(name)
    for index in (each for each in _tables(found.uv.get("index")) if "url" in each):
        index["url"] = located(index["url"])
    if isinstance(found.uv.get("find-links"), list):
        found.uv["find-links"] = [located(each) for each in found.uv["find-links"]]
    return found


def _tables(value: object) -> list[dict[str, Any]]:
    return [it for it in (value if isinstance(value, list) else [value]) if isinstance(it, dict)]


def _metadata_in(project: str) -> list[str]:
    paths = [f"{project}/{name}" for name in ("pyproject.toml", "setup.py", "setup.cfg")]
    return list(filter(os.path.exists, paths))


def _describe(path: str, bundle: str) -> Iterator[bytes]:
    """A line for each file that a build may read. `bundle` is left out, if it lies in there."""
    if not os.path.isdir(path):
        yield _describe_file(path)
        return
    ignored = ignored_below(path)
    for folder, folders, names in os.walk(path):
        prefix = f"{folder}/"[len(path) :].lstrip("/")
        if prefix and (os.path.realpath(folder) == bundle or is_marked([*folders, *names])):
            folders.clear()
            continue
        folders[:] = sorted(
            name
            for name in folders
            if not (left_out(name) or ignored(f"{prefix}{name}/"))
            and not _BUILD_OUTPUT.fullmatch(prefix + name)
        )
        for name in sorted(names):
            if not (left_out(name) or ignored(prefix + name)):
                yield os.fsencode(prefix + name) + _describe_file(f"{folder}/{name}")


def _describe_file(path: str) -> bytes:
    with contextlib.suppress(OSError):  # If the build needs it, the build will say so.
        if (status := os.stat(path)).st_size > _LARGEST_READ:
            return f"{status.st_size} {status.st_mtime_ns}".encode()
        if os.path.isfile(path):
            return hashlib.sha256(Path(path).read_bytes()).digest()
    return b""
