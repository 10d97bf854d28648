"""From a tree of files to its plugins and their revisions. No plugin code runs here."""

from __future__ import annotations

import hashlib
import re
import sys
import traceback
from collections.abc import Callable, Collection
from typing import Any

import msgspec
from msgspec import Struct

from ..errors import BundleInvalidError, DeployFailedError, did_you_mean
from ..messages import Imports
from ..text import sendable
from . import config as configs
from . import requirements
from . import source as sources
from .config import Config, PluginConfig
from .division import Division
from .imports import Walk, top_of
from .listing import Files, Selection
from .source import Source
from .tree import Tree
from .uses import Part, Uses, named_paths

Read = Callable[[str], bytes]  # The contents at a relative path.
_DEFAULTS = PluginConfig()
_WRITE_PATTERNS = 'Write paths from the top of the bundle as in .gitignore, such as "lib/".'
_TOP_LEVEL = re.compile(r"[^/]+(/__init__)?\.py")
# For a file whose syntax is newer than ours, only its text can tell whether it is a plugin.
_BINDS_PLUGIN = re.compile(rb"(?m)^[ \t]*(plugin[ \t]*(:[^=\n]+)?=|from .*\bimport .*\bplugin\b)")


class PluginSpec(Struct, frozen=True):
    """One revision of one plugin."""

    name: str
    revision: str
    config: PluginConfig
    entry: str = ""  # Empty for a `command`.
    code: bytes | None = None
    imports: Imports = Imports()
    requires: tuple[str, ...] = ()
    requires_python: str | None = None
    uv: dict[str, Any] = {}  # The `[tool.uv]` of its `# /// script` block.
    overlaid: str = ""  # This stands for the values that an overlay has put into `config`.
    sandbox_from: str = ""  # The overlay's path, if the sandbox in `config` is the overlay's.

    @property
    def sandbox_place(self) -> str:
        """Where its sandbox is set, in words for a remedy."""
        if self.sandbox_from:
            return f"the sandbox of {self.name} in the overlay {self.sandbox_from}"
        if configs.WRAPPED in self.config.config:
            return "the file of --sandbox"
        return f"[plugins.{self.name}.sandbox] in {configs.FILE}"


class Bundle(Struct, frozen=True):
    generation: str
    root: str  # The user's own folder, for messages.
    config: Config
    plugins: dict[str, PluginSpec]
    reserved: list[str]  # Plugins, enabled or not: none can be imported.
    helpers: list[str]  # The shared top-level modules, even those that `uses` hides from a plugin.
    parts: dict[str, Part] = {}  # The files of each plugin that has `uses`.


class BundleReader:
    """Works out bundles, and repeats no work for the files that the last one shared."""

    def __init__(self) -> None:
        self._sources: dict[str, Source] = {}
        self._specs: dict[tuple[str, str, str, str], PluginSpec] = {}
        self._uses: dict[str, Uses] = {}
        self._config = ("", Config())
        self._modules = Selection(_names_a_module)
        self._division = Division()

    def read(self, tree: Tree, read: Read, live: Collection[str] = ()) -> Bundle:
        """`live` has the entry files of the live plugins, which must not be half-saved."""
        config = self._read_config(tree, read)
        reading = _Reading(tree, read, self._sources, self._modules.of(tree.files))
        entries, helpers = reading.sort_modules(config, live)
        self._division.follow(tree.files, entries.values())
        names = set(entries)
        for name, table in config.plugins.items():
            if table.command and name not in entries:
                names.add(name)
            elif table.command:
                raise _invalid(tree, configs.FILE, f"{name!r} is both a file and a `command`.")
            elif table.enabled and name not in entries:
                hint = " Only an overlay has that." if name == "*" else did_you_mean(name, entries)
                problem = f"[plugins.{name}] names no plugin.{hint}"
                raise _invalid(tree, configs.FILE, problem, "Correct or remove the table.")
        shared_hash = self._division.shared.hash()
        specs, plugins, parts = {}, {}, {}
        for name in sorted(names):
            table = config.plugins.get(name, _DEFAULTS)
            if not table.enabled:
                continue
            files_hash = self._division.own(entries.get(name, "")).hash() + shared_hash
            part = None
            if table.uses is not None:
                part = parts[name] = self._part(tree, reading, name, table, entries.get(name, ""))
            # Even with `uses`, the shared files decide which imports are those of libraries.
            key = (name, files_hash, self._config[0], part.hash if part else "")
            spec = self._specs.get(key) or reading.spec(name, table, entries, files_hash, part)
            specs[key] = plugins[name] = spec
        self._specs, self._sources = specs, reading.keep()
        self._uses = {name: self._uses[name] for name in parts}
        return Bundle(tree.generation, tree.root, config, plugins, sorted(entries), helpers, parts)

    def _part(
        self, tree: Tree, reading: _Reading, name: str, table: PluginConfig, entry: str
    ) -> Part:
        uv = reading.script(entry).tool.uv if entry else {}
        said = (tuple(table.uses or ()), named_paths(entry, table.command or (), uv))
        if name not in self._uses or self._uses[name].said != said:
            try:
                self._uses[name] = Uses(*said)
            except ValueError as error:
                problem = f"`plugins.{name}.uses`: {error}."
                raise _invalid(tree, configs.FILE, problem, _WRITE_PATTERNS) from None
        return self._uses[name].part(tree.files, self._division.shared, self._division.own(entry))

    def _read_config(self, tree: Tree, read: Read) -> Config:
        file = tree.files.get(configs.FILE)
        if file is None:
            self._config = ("", Config())
        elif file.digest != self._config[0]:
            path = f"{tree.root}/{configs.FILE}"
            self._config = (file.digest, configs.parse(read(configs.FILE), path))
        return self._config[1]


class _Reading:
    """The Python files of one tree, each parsed at most once."""

    def __init__(self, tree: Tree, read: Read, cache: dict[str, Source], modules: Files) -> None:
        self._tree = tree
        self._read = read
        self._cache = cache
        self._modules = modules
        self._shadowing: list[str] = []  # The helpers that have the name of a standard module.

    def keep(self) -> dict[str, Source]:
        """The cache, once it is rid of what this tree does not need."""
        if len(self._cache) <= len(self._tree.files) + 32:
            return self._cache
        present = {file.digest for file in self._tree.files.values()}
        return {digest: each for digest, each in self._cache.items() if digest in present}

    def source(self, path: str) -> Source:
        digest = self._tree.files[path].digest
        if digest not in self._cache:
            self._cache[digest] = sources.analyse(self._read(path), f"{self._tree.root}/{path}")
        return self._cache[digest]

    def sort_modules(
        self, config: Config, live: Collection[str]
    ) -> tuple[dict[str, str], list[str]]:
        """The entry file of each plugin by name, and the names of the helpers."""
        entries: dict[str, str] = {}
        helpers, folders = [], set()
        for path in self._modules:
            name = path.removesuffix("/__init__.py" if "/" in path else ".py")
            if "/" in name:
                folders.add(name.partition("/")[0])
                continue
            if self._is_plugin(name, path, config):
                if name in entries:
                    raise _invalid(self._tree, path, f"{entries[name]} is the plugin {name!r} too.")
                entries[name] = path
            elif path in live:
                raise _invalid(
                    self._tree,
                    path,
                    f"this is the live plugin {name!r}, and it no longer has `plugin`.",
                    "Finish saving it. To remove the plugin, delete the file.",
                )
            else:
                helpers.append(name)
        # A folder of modules with no __init__.py would lose to a standard one, in silence.
        clashes = (folders & sys.stdlib_module_names) - {*entries, *helpers, "test"}
        helpers += sorted(clashes)
        self._shadowing = sorted(sys.stdlib_module_names.intersection(helpers))
        return entries, helpers

    def _is_plugin(self, name: str, path: str, config: Config) -> bool:
        try:
            return self.source(path).defines_plugin
        except SyntaxError as error:
            # Another interpreter may know syntax that ours does not.
            table, data = config.plugins.get(name, _DEFAULTS), self._read(path)
            if table.python or not table.enabled:
                return True
            if _BINDS_PLUGIN.search(data):
                if self._needs_other_python(path):
                    return True
            elif self._has_other_python(config):
                return False
            where = f"{self._tree.root}/{path}" + (f", line {error.lineno}" if error.lineno else "")
            raise DeployFailedError(
                sendable(f"{name} failed in import: SyntaxError: {error.msg} ({where})."),
                details={
                    "plugin": name,
                    "phase": "import",
                    "traceback": sendable("".join(traceback.format_exception_only(error))),
                },
            ) from None

    def _needs_other_python(self, path: str) -> bool:
        script = self._script(path, requirements.block_of(self._read(path)))
        return not requirements.suits_us(script.requires_python)

    def _has_other_python(self, config: Config) -> bool:
        tops = filter(_TOP_LEVEL.fullmatch, self._modules)
        return any(it.python for it in config.plugins.values()) or any(
            map(self._needs_other_python, tops)
        )

    def spec(
        self,
        name: str,
        table: PluginConfig,
        entries: dict[str, str],
        files_hash: str,
        part: Part | None,
    ) -> PluginSpec:
        entry = entries.get(name, "")
        if "." in name or "/" in name or not name or not name.isprintable():
            problem = f"{name!r} cannot be a plugin's name, which holds no dot or slash."
            raise _invalid(self._tree, entry or configs.FILE, problem, "Rename it.")
        imports, hidden = self._follow(entry, table, entries, part) if entry else (Imports(), "")
        if part is not None:
            # A hidden helper that takes an import away from a library may fail the plugin. That
            # must show at this deploy, and not at the supervisor's next start.
            files_hash = " ".join([part.hash, hidden, *self._shadowing])
        described = files_hash.encode() + msgspec.msgpack.encode((name, table), order="sorted")
        revision = hashlib.sha256(described).hexdigest()[:16]
        if not entry:
            return PluginSpec(name, revision, table)
        script = self.script(entry)
        return PluginSpec(
            name,
            revision,
            table,
            entry,
            self._entry_source(entry).code,
            imports,
            (*table.requires, *script.dependencies),
            script.requires_python,
            script.tool.uv,
        )

    def script(self, entry: str) -> requirements.Script:
        return self._script(entry, self._entry_source(entry).metadata)

    def _entry_source(self, entry: str) -> Source:
        try:
            return self.source(entry)
        except SyntaxError:
            return Source(True, requirements.block_of(self._read(entry)))

    def _follow(
        self, entry: str, table: PluginConfig, entries: dict[str, str], part: Part | None
    ) -> tuple[Imports, str]:
        """What may be imported ahead, and the file that `uses` hides if the imports reach one."""
        hidden = ""

        def is_hidden(path: str) -> bool:
            return part is not None and path in self._tree.files and path not in part.files

        def source(path: str) -> Source:
            nonlocal hidden
            if is_hidden(path):
                hidden = path
                raise SyntaxError  # The walk ends here, as at any file that cannot be imported.
            return self.source(path)

        def can_preload(module: str) -> bool:
            return not any(is_hidden(top_of(module) + end) for end in (".py", "/__init__.py"))

        if table.preload is False and part is None:
            return Imports(), ""
        preload = table.preload if isinstance(table.preload, list) else []
        walk = Walk(self._tree.files, source, self._read, entries)
        imports = walk.plan(entry, list(filter(can_preload, preload)))
        return (Imports() if table.preload is False else imports), hidden

    def _script(self, entry: str, block: bytes) -> requirements.Script:
        try:
            return requirements.parse(block)
        except ValueError as error:
            problem = f"the `# /// script` block cannot be read: {error}."
            raise _invalid(self._tree, entry, problem) from None


def _names_a_module(path: str) -> bool:
    """Whether a file makes a top-level module, or a folder with the name of a standard one."""
    return path.endswith(".py") and (
        _TOP_LEVEL.fullmatch(path) is not None or path.partition("/")[0] in sys.stdlib_module_names
    )


def _invalid(tree: Tree, file: str, problem: str, remedy: str | None = None) -> BundleInvalidError:
    path = f"{tree.root}/{file}"
    return BundleInvalidError(f"{path}: {problem}", remedy, {"path": path})
