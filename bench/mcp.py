"""From a file's write to the first new answer of an MCP server, and what wrapping costs a call."""

import contextlib
import importlib.metadata
import itertools
import json
import os
import select
import shutil
import subprocess
import sys
import time
from functools import partial
from statistics import median

import psutil

from .report import Goals, Table, alternate
from .serving import BIN, median_seconds

SERVER = """\
from {module} import {kind}
mcp = {kind}("bench")
@mcp.tool()
def version() -> int:
    return {number}
if __name__ == "__main__":
    mcp.run()
"""
PROJECT = """\
[project]
name = "bench"
version = "1"
requires-python = ">=3.11"
dependencies = ["mcp=={sdk}"]
scripts = {{ serve = "server:mcp.run" }}
[tool.setuptools]
py-modules = ["server"]
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
"""
_versions = itertools.count(1)


class Server:
    def __init__(self, folder, command, module="mcp.server", kind="MCPServer", forgets=False):
        """`forgets`: a reload starts a server that has not had the handshake."""
        self.path, self._form, self._forgets = folder / "server.py", (module, kind), forgets
        self.calls = self.failed = 0
        self._ids, self._buffer = itertools.count(1), b""
        folder.mkdir(parents=True, exist_ok=True)
        self.write(0)
        self._log = folder.with_suffix(".log")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log.open("w")}
        # Python would take a same-second edit for its cached bytecode.
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", "FASTMCP_CHECK_FOR_UPDATES": "off"}
        env["PATH"] = f"{BIN}:{env['PATH']}"
        self._process = subprocess.Popen(command, cwd=folder, env=env, bufsize=0, **pipes)
        self._greet(60)

    def close(self):
        family = psutil.Process(self._process.pid).children(True)
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(3)
        for each in (self._process, *family):
            with contextlib.suppress(psutil.Error):
                each.kill()

    def write(self, number):
        self.path.write_text(SERVER.format(module=self._form[0], kind=self._form[1], number=number))

    def call(self):
        patience = 0.25 if self._forgets else 10
        reply = self._ask("tools/call", {"name": "version", "arguments": {}}, patience)
        self.calls += 1
        if "result" in reply and not reply["result"].get("isError"):
            return int(reply["result"]["content"][0]["text"])
        self.failed += 1
        if self._forgets and "error" in reply:
            self._greet(patience)

    def edit(self, pause=0.5):
        time.sleep(pause)
        number, began = next(_versions), time.perf_counter()
        self.write(number)
        while self.call() != number:
            assert time.perf_counter() < began + 60, f"{self._process.args} never reloaded"
        return time.perf_counter() - began

    def _greet(self, patience):
        client = {"name": "bench", "version": "1"}
        self._ask(
            "initialize",
            {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client},
            patience,
        )
        self._send({"method": "notifications/initialized"})

    def _send(self, message):
        self._process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def _ask(self, method, params, patience):
        id = next(self._ids)
        self._send({"id": id, "method": method, "params": params})
        while True:
            while b"\n" not in self._buffer:
                if not select.select([self._process.stdout], [], [], patience)[0]:
                    return {}
                self._buffer += self._process.stdout.read(65536) or sys.exit(self._log.read_text())
            line, _, self._buffer = self._buffer.partition(b"\n")
            if line.startswith(b"{") and (message := json.loads(line)).get("id") == id:
                return message


def install_hmr(folder):
    """Its command, or None. It needs Python 3.12 and an older fastmcp, so it has its own place."""
    python = os.environ.get("PYTHON312") or shutil.which("python3.12") or "python3.12"
    steps = (
        ["venv", "--python", python, folder],
        ["pip", "install", "--compile-bytecode", "--python", folder, "mcp-hmr", "fastmcp<3"],
    )
    if not any(
        subprocess.run([BIN / "uv", *step], capture_output=True).returncode for step in steps
    ):
        return [folder / "bin" / "mcp-hmr", "server.py:mcp"]


def install_project(folder):
    """Whether uv has made it an editable project, with its own .venv and the script `serve`."""
    folder.mkdir(parents=True)
    (folder / "server.py").touch()
    (folder / "pyproject.toml").write_text(PROJECT.format(sdk=importlib.metadata.version("mcp")))
    sync = [BIN / "uv", "sync", "--compile-bytecode", "--python", sys.executable]
    return not subprocess.run(sync, cwd=folder, capture_output=True).returncode


def fill(folder, count):
    for number in range(count):
        path = folder / f"package{number // 50}" / f"module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"NUMBER = {number}\n")


def run(folder, quick):
    front = [BIN / "genswap", "mcp", "--watch", "server.py", "--"]
    wrapped = [*front, sys.executable, "server.py"]
    in_projects = {
        "uv run server.py": ("uv", ["uv", "run", "server.py"]),
        "a console script": ("script", [".venv/bin/serve"]),
    }
    reloading = [BIN / "fastmcp", "run", "server.py", "--reload", "--no-banner"]
    fast = {"module": "fastmcp", "kind": "FastMCP"}
    with contextlib.ExitStack() as stack:

        def start(name, command, **options):
            return stack.enter_context(
                contextlib.closing(Server(folder / name, command, **options))
            )

        servers = {"genswap mcp --watch": (ours := start("genswap", wrapped))}
        for name, (place, command) in in_projects.items():
            if install_project(folder / place):
                servers[f"the same, around {name}"] = start(place, [*front, *command])
        servers["fastmcp run --reload"] = start("fastmcp", reloading, forgets=True, **fast)
        if hmr := install_hmr(folder / "hmr-environment"):
            servers["mcp-hmr"] = start("hmr", hmr, **fast)
        time.sleep(3)
        took = alternate({name: each.edit for name, each in servers.items()}, 3 if quick else 25)
        table = Table(["system", "p50 ms", "failed or unanswered calls"])
        for name, each in servers.items():
            table.rows.append(
                [name, f"{took[name] * 1000:.0f}", f"{each.failed} of {each.calls:,}"]
            )
        yield table

        goals, mine = Goals(), took["genswap mcp --watch"]
        ratio = took["fastmcp run --reload"] / mine
        goals.add("10x faster than fastmcp", f"{ratio:.0f}x", ratio >= 10)
        ratio = mine / took["mcp-hmr"] if hmr else None
        goals.add(
            "no slower than mcp-hmr",
            f"{ratio:.2f}x its time" if hmr else "not installable",
            hmr and ratio <= 1,
        )
        for name in in_projects:
            ratio = took.get(f"the same, around {name}", 0) / mine
            goals.add(
                f"{name} within 1.5x of `python server.py`",
                f"{ratio:.2f}x its time" if ratio else "not installable",
                0 < ratio <= 1.5,
            )
        ours.calls = ours.failed = 0
        edits = [ours.edit(pause=0) for _ in range(10 if quick else 100)]
        measured = f"{ours.failed} of {ours.calls:,} calls; p50 {median(edits) * 1000:.0f} ms"
        goals.add(f"no failed call in {len(edits)} edits, back to back", measured, not ours.failed)
        sized = {"direct": start("direct", [sys.executable, "server.py"])}
        for count in (100, 20_000):
            fill(folder / f"{count} files", count - 1)
            command = [BIN / "genswap", "mcp", "--watch", ".", "--", sys.executable, "server.py"]
            sized[count] = start(f"{count} files", command)
        time.sleep(3)
        calls = alternate(
            {key: partial(median_seconds, each.call, 200) for key, each in sized.items()}, 21
        )
        direct = calls.pop("direct") * 1000
        for count, seconds in calls.items():
            added = seconds * 1000 - direct
            goals.add(
                f"wrapping adds at most 1 ms, with {count:,} files watched",
                f"{added:.2f} ms, to {direct:.2f} ms",
                added <= 1,
            )
        yield goals
