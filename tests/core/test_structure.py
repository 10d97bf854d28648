"""The rules of the source's shape that import-linter cannot hold."""

import ast
import re
import tomllib
from collections import defaultdict

import pytest
from diagrams import PAGE, diagram, redrawn
from rig import REPO

from genswap.supervisor.model.call import Call
from genswap.supervisor.model.states import CALL, TABLES, CallState

TOPS = ("genswap", "protocol", "supervisor", "worker")
FOLDERS = sorted(
    {path.parent for top in TOPS for path in (REPO / top).rglob("*.py") if path == path.resolve()}
)
DECIDING = ("tasks", "model", "tables", "calls", "seats", "services", "deploys", "core")


def test_each_source_folder_is_in_the_wheel():
    listed = tomllib.loads((REPO / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    names = [".".join(folder.relative_to(REPO).parts) for folder in FOLDERS]
    assert set(listed) == {it if it.startswith("genswap") else f"genswap.{it}" for it in names}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: str(folder.relative_to(REPO)))
def test_a_source_folder_says_what_it_owns_and_can_be_taken_in_at_a_glance(folder):
    assert ast.get_docstring(ast.parse((folder / "__init__.py").read_text()))
    assert len(list(folder.glob("*.py"))) <= 18


def assignments():
    """Each attribute that the deciding packages assign on another object than `self`."""
    for path in (it for name in DECIDING for it in (REPO / "supervisor" / name).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            is_store = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_store and ast.unparse(node.value) != "self":
                yield ast.unparse(node.value), node.attr, path.name


def test_each_field_of_a_call_has_one_writer():
    writers = defaultdict(set)
    for owner, name, module in assignments():
        # An attempt and an order each have a field of the same name as one of a call's.
        if name in Call.__struct_fields__ and owner not in ("attempt", "order"):
            writers[name].add(module)
    assert {name for name, modules in writers.items() if len(modules) > 1} == set()
    assert writers["attempt"] == {"dispatch.py"}


def test_a_part_of_a_call_and_a_state_are_changed_only_through_their_own_methods():
    parts = ("retries", "asks", "gates", "grants")
    assert [
        (owner, name, module)
        for owner, name, module in assignments()
        if owner.rpartition(".")[2] in parts or name in (*parts, "state", "phase")
    ] == []


def test_a_move_that_is_not_in_the_table_is_refused():
    with pytest.raises(RuntimeError, match="a call cannot go from completed to running"):
        CALL.move(CallState.COMPLETED, CallState.RUNNING)


@pytest.mark.parametrize("table", TABLES, ids=lambda table: table.name)
def test_each_state_can_be_reached_and_is_in_the_manual(table):
    first = next(iter(table.moves))
    assert {first, *(new for row in table.moves.values() for new in row)} == set(type(first))
    assert diagram(table) in PAGE.read_text(), "run `make diagrams`"


def test_the_diagrams_are_drawn_from_the_tables():
    assert redrawn(PAGE.read_text()) == PAGE.read_text(), "run `make diagrams`"


def test_each_file_that_the_architecture_names_exists():
    paths = {str(path) for folder in FOLDERS for path in folder.glob("*.py")}
    paths |= {str(path) for path in (REPO / "tests").rglob("*.py")}
    named = re.findall(r"`([\w/]+\.py)`", PAGE.read_text())
    assert named
    assert [name for name in named if not any(it.endswith(f"/{name}") for it in paths)] == []
