"""Tells, from the text alone, whether a statement is quiet.

A quiet statement changes nothing that a later import could notice, apart from the surroundings that
a worker can compare: environment variables, `sys.path`, the working directory, loggers and warning
filters. So the imports after it may be loaded ahead, and it may be run again if that was a mistake.
Whatever is not known to be quiet is taken not to be.
"""

from __future__ import annotations

import ast
import builtins
import itertools
from collections.abc import Iterable, Iterator
from sys import stdlib_module_names

from msgspec import Struct

# What a quiet statement may use. A `*` stands for all that a module has.
_QUIET = {
    **dict.fromkeys(("abc", "base64", "collections", "configparser", "copy", "dataclasses"), "*"),
    **dict.fromkeys(("datetime", "enum", "fractions", "functools", "hashlib"), "*"),
    **dict.fromkeys(("itertools", "json", "math", "pathlib", "re", "string", "textwrap"), "*"),
    **dict.fromkeys(("tomllib", "typing", "typing_extensions", "uuid"), "*"),
    "asyncio": "Event Lock Queue Semaphore",
    "contextlib": "asynccontextmanager contextmanager suppress",
    "contextvars": "ContextVar",
    "decimal": "Decimal",
    "dotenv": "dotenv_values find_dotenv load_dotenv",
    "genswap": "Abort AsyncContext Context Deny Image Plugin",
    "logging": "CRITICAL DEBUG ERROR INFO NOTSET WARN WARNING FileHandler Filter Formatter Handler "
    "Logger NullHandler StreamHandler basicConfig debug error getLogger info root warning",
    "os": "chdir cpu_count environ fspath getcwd getenv getpid name path pathsep sep",
    "pydantic": "BaseModel ConfigDict Field SecretStr field_validator model_validator",
    "pydantic_settings": "BaseSettings SettingsConfigDict",
    "sys": "executable exit path platform stderr stdout version version_info",
    "threading": "Event Lock RLock local",
    "time": "monotonic perf_counter time time_ns",
    "warnings": "filterwarnings simplefilter",
}
_LOUD_BUILTINS = frozenset(
    {"__builtins__", "__import__", "breakpoint", "delattr", "eval", "exec", "globals", "setattr"}
)
# `pathlib` is quiet but for these. The text does not say what is a path, so any object counts.
_WRITES = frozenset(
    {"chmod", "mkdir", "rename", "rmdir", "symlink_to", "touch", "unlink"}
    | {"hardlink_to", "write_bytes", "write_text"}
)
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Use(Struct, frozen=True):
    """A dotted name from another module, such as `os.environ.get`."""

    parts: tuple[str, ...]
    level: int = 0  # The number of leading dots.

    def is_quiet(self) -> bool:
        """For one that is not the bundle's own."""
        if len(self.parts) < 2:
            return False  # A module that is used as a whole may be put to any use.
        known = _QUIET.get(self.parts[0], "").split()
        return "*" in known or self.parts[1] in known


LOUD = Use(("",))  # This stands for something that a statement does by itself.
Uses = frozenset[Use]
_Origins = dict[str, list[Use]]  # Where each imported name may have come from.


class Summary(Struct, frozen=True):
    statements: tuple[tuple[int, Uses], ...]  # By line. Those that use nothing are left out.
    definitions: dict[str, Uses]  # What may run when another module uses a function or a class.
    origins: _Origins


def top_level(body: list[ast.stmt], is_certain: bool = True) -> Iterator[tuple[ast.stmt, bool]]:
    """The statements that an import may run, each with whether it is sure to."""
    for node in body:
        if isinstance(node, ast.Try) and _is_foreseeable(node):
            handlers = (it.body for it in node.handlers)
            for part in (node.body, *handlers, node.orelse, node.finalbody):
                yield from top_level(part, False)
        elif isinstance(node, ast.If) and _is_never_true(node.test):
            yield from top_level(node.orelse, is_certain)
        else:
            yield node, is_certain


def summarise(module: list[ast.stmt]) -> Summary:
    nodes = list(_walk(module, enters_functions=False))
    origins = _origins(nodes)
    bodies: dict[str, list[ast.AST]] = {}
    for node in nodes:
        if isinstance(node, _Function | ast.ClassDef):
            bodies.setdefault(node.name, []).append(node)
    direct = {}
    for name, body in bodies.items():
        inside = list(_walk(body, enters_functions=True))
        direct[name] = _mentions(inside, _origins(inside, origins))

    def in_all(mentions: Iterable[Use | str]) -> Uses:
        """Their uses, with those of each function and class of this module that they lead to."""
        found = list(mentions)
        seen = set(found)
        for each in found:
            new = direct.get(each, set()) - seen if isinstance(each, str) else set()
            found += new
            seen |= new
        return frozenset(each for each in found if isinstance(each, Use))

    statements = (
        (node.lineno, in_all(_mentions(_walk([node], enters_functions=False), origins)))
        for node, _ in top_level(module)
        if not isinstance(node, ast.Import | ast.ImportFrom)
    )
    definitions = {name: in_all([name]) for name in direct}
    return Summary(tuple(each for each in statements if each[1]), definitions, origins)


def resolve(origins: _Origins, name: str, rest: Iterable[str]) -> list[Use]:
    """What `name`, with the attributes `rest`, may stand for in other modules."""
    found = origins.get(name, [])
    if not found and not hasattr(builtins, name):
        found = [Use((*each.parts, name), each.level) for each in origins.get("*", [])]
    return [Use((*each.parts, *rest), each.level) for each in found]


def _is_foreseeable(node: ast.Try) -> bool:
    """Whether only a failed import, and no other error, can change which of its imports run."""

    def is_harmless(each: ast.stmt) -> bool:
        is_flag = isinstance(each, ast.Assign) and isinstance(each.value, ast.Constant)
        return is_flag or isinstance(each, ast.Import | ast.ImportFrom)

    rest = list(itertools.dropwhile(is_harmless, node.body))
    after = _walk([*rest, *node.handlers, *node.orelse], enters_functions=False)
    return not (rest and any(isinstance(it, ast.Import | ast.ImportFrom) for it in after))


def _is_never_true(test: ast.expr) -> bool:
    if isinstance(test, ast.Compare):
        return ast.unparse(test) == "__name__ == '__main__'"
    return _dotted(test)[-1:] == ["TYPE_CHECKING"]


def _walk(roots: Iterable[ast.AST], enters_functions: bool) -> Iterator[ast.AST]:
    """As `ast.walk`, but a dotted name is one node, and annotations are left out."""
    nodes = list(roots)
    for node in nodes:
        yield node
        if isinstance(node, _Function):
            nodes += [*node.decorator_list, node.args, *(node.body if enters_functions else ())]
        elif isinstance(node, ast.AnnAssign):
            nodes += filter(None, (node.target, node.value))
        elif isinstance(node, ast.If) and _is_never_true(node.test):
            nodes += node.orelse
        elif not (isinstance(node, ast.arg) or _dotted(node)):
            nodes += ast.iter_child_nodes(node)


def _origins(nodes: Iterable[ast.AST], outer: _Origins | None = None) -> _Origins:
    origins = dict(outer or {})
    for node in nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        for alias in node.names:
            parts = alias.name.split(".")
            if isinstance(node, ast.ImportFrom):
                names = (*(node.module or "").split("."), alias.name.strip("*"))
                use = Use(tuple(filter(None, names)), node.level)
            else:
                use = Use(tuple(parts if alias.asname else parts[:1]))
            name = alias.asname or parts[0]
            origins[name] = [*origins.get(name, []), use]
    return origins


def _mentions(nodes: Iterable[ast.AST], origins: _Origins) -> set[Use | str]:
    """What these nodes use of other modules, and as plain names what they use of their own."""
    found: set[Use | str] = set()
    for node in nodes:
        if _is_loud(node):
            found.add(LOUD)
        elif isinstance(node, _Function) and any(
            _may_run(it, origins) for it in node.decorator_list
        ):
            found.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and (parts := _dotted(node)):
            uses = resolve(origins, parts[0], parts[1:])
            if isinstance(node.ctx, ast.Load):
                found.update(uses, parts[:1])
            elif uses and parts[1:]:
                found.add(LOUD)  # It patches another module.
    return found


def _may_run(decorator: ast.expr, origins: _Origins) -> bool:
    """Whether a decorator may call its function, or keep it for a later statement to call."""
    name, *rest = _dotted(decorator.func if isinstance(decorator, ast.Call) else decorator) or [""]
    if uses := resolve(origins, name, rest):
        return not all(use.is_quiet() for use in uses)
    return name != "plugin" and not hasattr(builtins, name)


def _is_loud(node: ast.AST) -> bool:
    match node:
        case ast.Name(id=name):
            return name in _LOUD_BUILTINS
        case ast.Attribute(attr=name):
            return name in _WRITES
        case ast.Import(names=names):
            return any(it.name.partition(".")[0] not in stdlib_module_names for it in names)
        case ast.ImportFrom(module=module, level=level):
            return level > 0 or (module or "").partition(".")[0] not in stdlib_module_names
        case ast.Call(func=ast.Attribute(attr="replace"), args=[_]):
            return True  # That of a string takes two arguments.
        case ast.Call(func=ast.Name(id="open")):
            return _may_write(node.args[1:2], node.keywords)
        case ast.Call(func=ast.Attribute(attr="open")):
            return _may_write(node.args[:1], node.keywords)
    return False


def _may_write(arguments: list[ast.expr], keywords: list[ast.keyword]) -> bool:
    modes = [*arguments, *(it.value for it in keywords if it.arg in ("mode", None))]
    return not all(isinstance(it, ast.Constant) and it.value in ("r", "rb", "rt") for it in modes)


def _dotted(node: ast.AST) -> list[str]:
    """The parts of a name such as `a.b.c`. Any other node has none."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return [node.id, *reversed(parts)] if isinstance(node, ast.Name) else []
