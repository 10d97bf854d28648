"""Follows a plugin's imports through its helpers, to find those that may be loaded ahead."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence

from ..messages import Imports
from .source import Import, Source
from .statements import LOUD, Summary, Use, resolve

_NO_LIBRARIES = ("genswap", "__future__")


class _BarrierError(Exception):
    """The walk has come to a statement that is not quiet."""


class Walk:
    """Goes through files in the order in which Python would run them. Paths are relative."""

    def __init__(
        self,
        files: Container[str],
        source: Callable[[str], Source],
        read: Callable[[str], bytes],
        plugins: Container[str] = (),
    ) -> None:
        self._files = files
        self._source = source
        self._read = read
        self._plugins = plugins
        self._entry = ""
        self._preloaded: Collection[str] = ()  # The bundle's own packages that count as libraries.
        self._seen: set[str] = set()
        self._is_leading = True
        self._may_have_moved = False  # Whether a statement may have changed where imports look.
        self._leading: list[str] = []
        self._later: dict[str, list[str]] = {}
        self._certain: set[str] = set()
        self._places: dict[str, str] = {}
        # Statements are judged only if an import follows. These are the stretches still to judge:
        # each is a file, the line before the stretch, and its last line.
        self._unjudged: list[tuple[str, int, int]] = []
        self._summaries: dict[str, Summary] = {}
        self._quiet: set[tuple[str, Use]] = set()

    def plan(self, entry: str, preload: Sequence[str]) -> Imports:
        """What may be loaded ahead for the plugin with this entry file. Call this only once."""
        tops = {each.partition(".")[0] for each in preload}
        self._preloaded = {top for top in tops if self._is_own(top)}
        self._entry, barrier = entry, ""
        try:
            self._follow(entry)
        except _BarrierError as found:
            barrier = str(found)
        except (SyntaxError, RecursionError):
            pass  # If the plugin does come to that file, its worker reports it.
        for each in preload:
            # It goes with the rest of its package, which is to see what the plugin has set by then.
            lists = (it for it in reversed(self._later.values()) if top_of(each) in map(top_of, it))
            next(lists, self._leading).append(each)
        leading = dict.fromkeys(self._leading)
        own = tuple(sorted(self._preloaded))
        return Imports(tuple(leading), self._later, own, barrier, self._places)

    def is_self_contained(self, module: str) -> bool:
        """Whether a module is quiet throughout, and needs only the standard library."""
        files = self._files_of("", Import(module))
        try:
            for file in files:
                self._follow(file)
            self._judge()
        except (_BarrierError, SyntaxError, RecursionError):
            return False
        return bool(files) and all(map(is_standard, self._places))

    def _follow(self, path: str, is_certain: bool = True) -> None:
        if path in self._seen:
            return
        self._seen.add(path)
        source = self._source(path)
        for each in source.leading:
            self._import(path, each, is_certain)
        self._is_leading &= source.only_imports
        line = 0
        for each in source.later:
            self._unjudged.append((path, line, each.line))
            line = each.line
            self._import(path, each, is_certain and each.is_certain)
        if not source.only_imports:
            self._unjudged.append((path, line, sys.maxsize))

    def _import(self, path: str, each: Import, is_certain: bool) -> None:
        top = each.module.partition(".")[0]
        entries = [each.module, *(f"{each.module}:{name}" for name in each.names)]
        if not each.level and (top in _NO_LIBRARIES or self._certain.issuperset(entries)):
            return
        files = self._files_of(path, each)
        for file in files:
            self._follow(file, is_certain)
        if files or each.level:
            return
        place = place_of(path, each.line)
        self._judge()
        if is_standard(top) and self._may_have_moved:
            return  # The name may now lead to a file of the plugin's own.
        self._places.setdefault(top, place)
        if is_certain:
            self._certain.update(entries)
        if self._is_leading or is_standard(top):
            self._leading += entries
        else:
            self._later.setdefault(place, []).extend(entries)

    def _files_of(self, path: str, each: Import) -> list[str]:
        """The bundle's files that an import in `path` would run."""
        parts = _absolute(path, each.level, each.module.split("."))
        modules = ["/".join(parts[: count + 1]) for count in range(len(parts))]
        modules += ["/".join([*parts, name]) for name in each.names]
        files = [file for module in modules for file in self._files_for(module)]
        if each.level:
            return files
        # A plugin's name, if it imports at all, is the library of that name.
        is_plugin = parts[0] in self._plugins and len(files) < 2
        return [] if is_plugin or parts[0] in self._preloaded else files

    def _files_for(self, module: str) -> list[str]:
        return [it for it in (f"{module}/__init__.py", f"{module}.py") if it in self._files]

    def _is_own(self, top: str) -> bool:
        if top in self._plugins:
            return False
        assert isinstance(self._files, Iterable), "`preload` needs files that can be listed."
        inside = (it for it in self._files if it.startswith(f"{top}/") and it.endswith(".py"))
        return bool(self._files_for(top) or any(inside))

    def _judge(self) -> None:
        """Raises `_BarrierError` at the first statement passed so far that is not quiet."""
        stretches, self._unjudged = self._unjudged, []
        for path, after, until in stretches:
            for line, uses in self._summary(path).statements:
                if after < line <= until and not all(self._is_quiet(path, it) for it in uses):
                    raise _BarrierError(place_of(path, line))

    def _is_quiet(self, path: str, use: Use) -> bool:
        """A use that leads back to itself counts as quiet. If it is not, the walk ends anyway."""
        if (path, use) in self._quiet:
            return True
        self._quiet.add((path, use))
        parts = _absolute(path, use.level, use.parts)
        if use is LOUD or not parts or len(parts) > 32:
            return False
        if parts[0] not in self._preloaded:
            for count in range(len(parts), 0, -1):  # The longest start that names one of the files.
                if files := self._files_for("/".join(parts[:count])):
                    uses = self._uses_in(files[0], parts[count:])
                    return all(self._is_quiet(files[0], each) for each in uses)
        self._may_have_moved |= use.parts[:2] in (("sys", "path"), ("os", "chdir"))
        return not use.level and use.is_quiet()

    def _uses_in(self, file: str, attributes: list[str]) -> Iterator[Use]:
        """What may run when one of a helper's names is used."""
        if not attributes or file not in self._seen:
            yield LOUD
            return
        name, *rest = attributes
        summary = self._summary(file)
        yield from summary.definitions.get(name, ())
        yield from resolve(summary.origins, name, rest)

    def _summary(self, path: str) -> Summary:
        if path not in self._summaries:
            source = self._source(path)
            self._summaries[path] = source.summary(lambda: self._read(path), path == self._entry)
        return self._summaries[path]


def is_standard(each: str) -> bool:
    return top_of(each) in sys.stdlib_module_names


def top_of(each: str) -> str:
    """The top-level module of `module` or of `module:name`."""
    return each.partition(":")[0].partition(".")[0]


def module_of(each: str) -> str:
    """The module that `module:name` stands for, if that name is one."""
    return each.replace(":", ".")


def place_of(path: str, line: int) -> str:
    return f"{path}, line {line}"


def _absolute(path: str, level: int, parts: Sequence[str]) -> list[str]:
    return (path.split("/")[:-level] if level else []) + [part for part in parts if part]
