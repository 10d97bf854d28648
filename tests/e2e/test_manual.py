"""The manual's examples run, and its links lead somewhere."""

import re
import shutil
import subprocess
import sys

import pytest
from rig import REPO

import genswap
from genswap._mcp.wrapping import sandbox_file
from genswap.protocol.bundle import config

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]
# The fleet's examples need Temporal, and the tutorial's build on one another.
RUN_ELSEWHERE = ("fleet", "tutorial")


def blocks(language):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        if page.stem not in RUN_ELSEWHERE
        for number, block in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_example(rig, code):
    if "Plugin()" in code:
        rig.file("example.py", code)
        assert list(rig.start().status().plugins) == ["example"]
        return
    shutil.copytree(REPO / "examples/plugins", rig.bundle, dirs_exist_ok=True)
    script = rig.file("test_it.py", code, rig.folder)
    runner = ["-m", "pytest", "-q"] if code.startswith("def test") else []
    command = [sys.executable, *runner, script]
    done = subprocess.run(command, cwd=rig.folder, capture_output=True)
    assert done.returncode == 0 and done.stdout, done
    # Run again after an edit, with the state folder that it left, it must show the edit.
    for path in rig.bundle.glob("*.py"):
        path.write_text(path.read_text().replace('return f"', 'return f"edited '))
    done = subprocess.run(command, cwd=rig.folder, capture_output=True)
    assert b"edited" in done.stdout and done.returncode == bool(runner), done


@pytest.mark.parametrize("text", blocks("toml"))
def test_a_toml_example(text, tmp_path):
    if text.startswith("# ~/"):  # This is a file for `genswap mcp --sandbox`: one bare table.
        (path := tmp_path / "files.toml").write_text(text)
        assert sandbox_file.read_table(str(path), [sys.executable])["read"]
    else:
        assert config.parse(text.encode(), "example").plugins


def test_the_example_host():
    shown = subprocess.check_output([sys.executable, REPO / "examples/host.py"], text=True)
    assert shown == "Hello, Ada\npublished 2026\n"


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_every_public_name_loads_and_every_error_code_is_documented():
    manual = (REPO / "docs/deploying.md").read_text()
    for name in genswap.__all__:
        value = getattr(genswap, name)
        assert value.__doc__
        assert not name.endswith("Error") or f"`{value.code}`" in manual
