"""What can be told about a Python file without running it."""

from __future__ import annotations

import ast
import marshal
import warnings
from collections.abc import Iterable
from importlib.util import MAGIC_NUMBER

from msgspec import Struct

from .requirements import block_of

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Import(Struct, frozen=True):
    module: str
    names: tuple[str, ...] = ()
    level: int = 0  # The number of leading dots.


class Source(Struct, frozen=True):
    defines_plugin: bool
    leading: tuple[Import, ...]  # The imports that run before any other statement.
    only_imports: bool
    code: bytes | None  # For a plugin: this Python's magic number, then the marshalled code.
    metadata: bytes  # The TOML of a PEP 723 block.


def analyse(data: bytes, path: str) -> Source:
    """Raises `SyntaxError` for what Python would refuse."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They would land in the supervisor's own stderr.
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
    leading, only_imports = _leading(module.body)
    compiled = MAGIC_NUMBER + marshal.dumps(code) if code else None
    return Source(is_plugin, leading, only_imports, compiled, block_of(data))


def _binds_plugin(nodes: Iterable[ast.AST]) -> bool:
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            found = any((alias.asname or alias.name) == "plugin" for alias in node.names)
        elif isinstance(node, ast.Assign):
            found = any(map(_is_plugin, node.targets))
        elif isinstance(node, ast.AnnAssign):
            found = node.value is not None and _is_plugin(node.target)
        else:
            found = not isinstance(node, (*_SCOPES, ast.expr)) and _binds_plugin(
                ast.iter_child_nodes(node)
            )
        if found:
            return True
    return False


def _is_plugin(target: ast.expr) -> bool:
    if isinstance(target, ast.Tuple | ast.List):
        return any(map(_is_plugin, target.elts))
    return isinstance(target, ast.Name) and target.id == "plugin"


def _leading(body: list[ast.stmt]) -> tuple[tuple[Import, ...], bool]:
    imports: list[Import] = []
    for node in body:
        if isinstance(node, ast.Import):
            imports += [Import(alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = tuple(alias.name for alias in node.names if alias.name != "*")
            imports.append(Import(node.module or "", names, node.level))
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            return tuple(imports), False
    return tuple(imports), True
