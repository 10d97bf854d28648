"""What the watch of `genswap mcp` sees, and what it leaves alone."""

import hashlib
import shutil
import subprocess
import sys

import pytest
from mcp_rig import Lines
from rig import until, update_config_map

from genswap._mcp.saves.sources import BundleSource, CommandSource
from genswap.protocol.bundle.tree import Scanner
from genswap.supervisor.system.inotify import Inotify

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


def test_a_wrapped_server_follows_a_config_map(rig):
    (rig.folder / "src").mkdir()
    update_config_map(rig.folder / "src", {"word.txt": "0"})
    server = rig.file("s.py", SERVER, rig.folder)
    with Lines(rig, "--watch", "src", "--", sys.executable, server) as agent:
        for word in "123":
            update_config_map(rig.folder / "src", {"word.txt": word})
            until(lambda word=word: agent.call("word")["content"][0]["text"] == word)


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
    watched = CommandSource([], ["src"], [], False, 1).watched[0]
    assert watched.may_have_changed()
    assert set(watched.look()) == {path for path in listed if path and ".gitignore" not in path}


@pytest.fixture(params=["with inotify", "without"])
def follow(request, rig, monkeypatch):
    """Gives a function that looks at a watched path as a call does, and returns the digests."""
    monkeypatch.chdir(rig.folder)
    if request.param == "without":
        monkeypatch.setattr(Inotify, "room", lambda self: 0)

    def follow(source):
        def look():
            source.watched[0].may_have_changed()
            return {path: file.digest for path, file in source.watched[0].look().items()}

        return look

    return follow


@pytest.mark.parametrize(
    "source",
    [
        lambda: CommandSource([], ["plugins"], [], False, 1),
        lambda: CommandSource([], ["plugins/app.py"], [], False, 1),
        lambda: BundleSource("plugins", True, []),
    ],
    ids=["folder", "file", "bundle"],
)
def test_each_update_of_a_config_map_shows_in_the_very_next_look(rig, follow, source):
    look = follow(source())
    for word in ("0", "1", "2", "3"):
        update_config_map(rig.bundle, {"app.py": word})
        assert look() == {"plugins/app.py": hashlib.sha256(word.encode()).hexdigest()}


def test_each_kind_of_change_shows_in_the_very_next_look(rig, follow):
    rig.file("outside/lib.py", "1", rig.folder)
    look = follow(CommandSource([], ["src"], [], False, 1))
    before = look()
    for change in (
        "mkdir -p src/a/b && echo 1 > src/a/b/c.py",
        "echo 2 > src/a/b/c.py",
        "echo 3 > src/.draft && mv src/.draft src/a/b/c.py",
        "chmod +x src/a/b/c.py",
        "mv src/a src/z",
        "echo 4 > src/z/b/c.py",
        "rm -r src/z && mkdir -p src/z/b && echo 5 > src/z/b/c.py",
        "mv src old && cp -r old src && echo 6 > src/z/b/c.py",
        "ln -s ../outside/lib.py src/link.py",
        "echo 2 > outside/lib.py",
        "ln -s ../outside src/linked && ln -s .. src/z/up && mkfifo src/pipe",
        "echo 1 > outside/new.py",
        "echo z > .gitignore",
        "echo '!z' > src/.gitignore",
        "echo 7 > src/z/b/c.py",
        "touch src/z/pyvenv.cfg",
        "rm src/z/pyvenv.cfg",
        "rm -r src",
    ):
        subprocess.run(change, shell=True, check=True)
        now = look()
        assert before != now == follow(CommandSource([], ["src"], [], False, 1))(), change
        before = now


@pytest.mark.parametrize("exclude", [[], ["data/", "*.md", "!.env"], ["!.keep/a", "*.toml"]])
def test_the_watch_of_a_bundle_has_the_files_of_its_generation(rig, follow, exclude):
    names = "app.py .env a.md data/x .keep/a .keep/b .git/c node_modules/d v/pyvenv.cfg v/e f.pyc"
    for name in names.split():
        rig.file(name, "")
    look = follow(BundleSource("plugins", True, []))
    look()
    rig.config(f"exclude = {exclude}")
    assert set(look()) == {f"plugins/{path}" for path in Scanner().scan("plugins", 0).files}


@pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
def test_a_call_looks_at_no_file_unless_one_that_counts_was_touched(rig, monkeypatch):
    monkeypatch.chdir(rig.folder)
    rig.file("src/a/b.py", "", rig.folder)
    watched = CommandSource([], ["src"], ["*.bak"], False, 1).watched[0]
    assert watched.may_have_changed() and watched.look()
    for name in ("server.log", "a/b.bak", "__pycache__/b.pyc", ".git/index"):
        rig.file(f"src/{name}", "", rig.folder)
    (rig.folder / "src/a/b.py").read_text()
    assert not watched.may_have_changed()
