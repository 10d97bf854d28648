"""What can be told about a Python file without running it."""

from __future__ import annotations

import ast
import functools
import marshal
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from importlib.util import MAGIC_NUMBER

from msgspec import Struct

from .requirements import block_of
from .statements import Summary, summarise, top_level

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Import(Struct, frozen=True):
    module: str
    names: tuple[str, ...] = ()
    level: int = 0  # The number of leading dots.
    line: int = 0
    is_certain: bool = True  # One in a `try` may not be reached.


class Source(Struct):
    defines_plugin: bool
    metadata: bytes  # The TOML of a PEP 723 block.
    code: bytes | None = None  # For a plugin: this Python's magic number, then the marshalled code.
    leading: tuple[Import, ...] = ()  # The imports that run before any other statement.
    later: tuple[Import, ...] = ()  # The others at the top level.
    only_imports: bool = False
    prelude_lines: int = 0  # So many lines hold all the statements that have an import.
    _summary: Summary | None = None

    def summary(self, read: Callable[[], bytes], is_entry: bool) -> Summary:
        """Few files need one, so it is made on demand.

        No import follows the last of a plugin's entry file, so the rest of that file is left out.
        Most edits are in that rest, and then the summary is not made again.
        """
        if is_entry:
            return _summarise_again(b"".join(read().splitlines(True)[: self.prelude_lines]))
        self._summary = self._summary or _summarise(read())
        return self._summary


def analyse(data: bytes, path: str) -> Source:
    """Raises `SyntaxError` for what Python would refuse."""
    try:
        with _silently():
            module = ast.parse(data, path)
            is_plugin = _binds_plugin(module.body)
            code = (
                compile(module, path, "exec", dont_inherit=True, optimize=0) if is_plugin else None
            )
    except (ValueError, RecursionError, MemoryError, SyntaxError) as error:
        if b"\0" in data:
            raise SyntaxError("the file has null bytes; save it as UTF-8, not UTF-16") from None
        if isinstance(error, SyntaxError):
            raise
        raise SyntaxError(str(error) or "the file is nested too deeply") from None
    compiled = MAGIC_NUMBER + marshal.dumps(code) if code else None
    leading, later, only_imports = _imports(module.body)
    ends = (it.end_lineno or 0 for it in module.body if later and it.lineno <= later[-1].line)
    prelude_lines = max(ends, default=0)
    return Source(is_plugin, block_of(data), compiled, leading, later, only_imports, prelude_lines)


def _summarise(data: bytes) -> Summary:
    with _silently():
        return summarise(ast.parse(data).body)


_summarise_again = functools.lru_cache(maxsize=256)(_summarise)


def _silently() -> AbstractContextManager[object]:
    """The parser's warnings would land in the supervisor's own stderr."""
    return warnings.catch_warnings(action="ignore")


def _binds_plugin(nodes: Iterable[ast.AST]) -> bool:
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            found = any((alias.asname or alias.name) == "plugin" for alias in node.names)
        elif isinstance(node, ast.Assign):
            found = any(map(_is_plugin, node.targets))
        elif isinstance(node, ast.AnnAssign):
            found = node.value is not None and _is_plugin(node.target)
        else:
            is_block = not isinstance(node, (*_SCOPES, ast.expr))
            found = is_block and _binds_plugin(ast.iter_child_nodes(node))
        if found:
            return True
    return False


def _is_plugin(target: ast.expr) -> bool:
    if isinstance(target, ast.Tuple | ast.List):
        return any(map(_is_plugin, target.elts))
    return isinstance(target, ast.Name) and target.id == "plugin"


def _imports(body: list[ast.stmt]) -> tuple[tuple[Import, ...], tuple[Import, ...], bool]:
    """The leading ones, the later ones, and whether there is nothing else."""
    leading: list[Import] = []
    later: list[Import] = []
    only_imports = True
    for node, is_certain in top_level(body):
        only_imports &= is_certain
        found = leading if only_imports else later
        if isinstance(node, ast.Import):
            found += [Import(it.name, (), 0, node.lineno, is_certain) for it in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = tuple(alias.name for alias in node.names if alias.name != "*")
            found.append(Import(node.module or "", names, node.level, node.lineno, is_certain))
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            only_imports = False
    return tuple(leading), tuple(later), only_imports
