"""What the watch of `genswap mcp` sees, and what it leaves alone."""

import shutil
import subprocess
import sys

import pytest
from mcp_rig import Lines
from rig import PRELUDE, until, update_config_map, version

from genswap._mcp.sources import CommandSource

SERVER = """
import json, sys
word = open("src/word.txt").read()
for request in map(json.loads, sys.stdin):
    result = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}},
        "tools/list": {"tools": [{"name": "word", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": word}]},
    }.get(request["method"], {})
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


def says(agent, tool, text):
    until(lambda: agent.call(tool)["content"][0]["text"] == text)


def wrap(rig, watched):
    return Lines(
        rig, "--watch", watched, "--", sys.executable, rig.file("s.py", SERVER, rig.folder)
    )


@pytest.mark.parametrize("watched", ["src", "src/word.txt"])
def test_a_wrapped_server_follows_a_config_map(rig, watched):
    (rig.folder / "src").mkdir()
    update_config_map(rig.folder / "src", {"word.txt": "0"})
    with wrap(rig, watched) as agent:
        for word in "123":
            update_config_map(rig.folder / "src", {"word.txt": word})
            says(agent, "word", word)


def test_a_bundle_follows_a_config_map(rig):
    update_config_map(rig.bundle, {"app.py": PRELUDE + version("0")})
    with Lines(rig, "plugins", "--watch") as agent:
        for word in "123":
            update_config_map(rig.bundle, {"app.py": PRELUDE + version(word)})
            says(agent, "app_version", word)


def test_a_file_that_a_nested_gitignore_brings_back_sets_off_a_swap(rig):
    rig.file(".gitignore", "*.txt", rig.folder)
    rig.file("src/.gitignore", "!word.txt", rig.folder)
    rig.file("src/word.txt", "old", rig.folder)
    with wrap(rig, "src") as agent:
        says(agent, "word", "old")
        rig.file("src/word.txt", "new", rig.folder)
        says(agent, "word", "new")


NAMES = ("x.gen", "tools.json", "other.json", "a.py", "é.txt")
FOLDERS = ("src", "src/sub", "src/sub/deep", "src/else")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize(
    "ignores",
    [
        {"src/sub": b"*.gen"},
        {"src/sub": b"/x.gen\ndeep/a.py"},
        {".": b"*.json", "src": b"!tools.json"},
        {".": b"*.json", "src/sub": b"!tools.json", "src/sub/deep": b"tools.json"},
        {".": b"sub/", "src/sub": b"!a.py"},
        {".": b"deep/\n/src/else/a.py", "src/sub": b"!deep/"},
        {"src": b"*\n!*/\n!*.py"},
        {".": b"# caf\xe9\n*.gen"},
        {".": b"broken\\\n*.gen"},
        {".": b"\xef\xbb\xbf*.gen"},
        {"src": "*.gen\r\né.txt  \r\n".encode()},
    ],
    ids=str,
)
def test_the_watch_agrees_with_git(rig, monkeypatch, ignores):
    for folder in FOLDERS:
        for name in NAMES:
            rig.file(f"{folder}/{name}", "", rig.folder)
    for folder, data in ignores.items():
        (rig.folder / folder / ".gitignore").write_bytes(data)
    monkeypatch.chdir(rig.folder)
    git = "git init --quiet && git ls-files -z --others --exclude-per-directory=.gitignore src"
    listed = subprocess.check_output(git, shell=True, encoding="utf-8").split("\0")
    watched = CommandSource([], ["src"], False, 1).look()
    assert set(watched) == {path for path in listed if path and ".gitignore" not in path}
