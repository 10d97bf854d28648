"""An agent's loop of edit and call, with the real OpenCode, tsc and tsx. `make interop` runs it."""

import json
import os
import re
import sys
from typing import NamedTuple

import pytest
from mcp_http import PATIENT
from mcp_rig import Lines
from opencode_rig import NPM_OFFLINE, PROGRAMS, run_session

pytestmark = pytest.mark.interop

PYTHON = """\
from mcp.server import MCPServer

server = MCPServer("demo")

@server.tool()
def answer() -> str:
    return "one"

# More tools
server.run()
"""
TYPESCRIPT = """\
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StdioServerTransport } from "@modelcontextprotocol/sdk/server/stdio.js";

const server = new McpServer({ name: "demo", version: "1" });
const say = (text: string) => async () => ({ content: [{ type: "text" as const, text }] });

const text: string = "one";
server.registerTool("answer", {}, say(text));

// More tools
await server.connect(new StdioServerTransport());
"""
TSCONFIG = {
    "compilerOptions": {
        "module": "nodenext",
        "target": "es2022",
        "rootDir": "src",
        "outDir": "dist",
        "strict": True,
        "skipLibCheck": True,
    },
    "include": ["src"],
}


class Project(NamedTuple):
    words: list[str]  # After `genswap mcp`.
    file: str
    source: str
    extra: str  # One more tool.
    broken: str  # In place of the answer.
    error: list[str]  # Patterns for its real lines.


IN_TYPESCRIPT = "src/server.ts", TYPESCRIPT, 'server.registerTool("extra", {}, say("added"));'
PROJECTS = {
    "python": Project(
        ["--watch", "src", "--", sys.executable, "src/server.py"],
        "src/server.py",
        PYTHON,
        '@server.tool()\ndef extra() -> str:\n    return "added"',
        "= 404",
        [r'server\.py", line 7', "SyntaxError: invalid syntax"],
    ),
    # tsc writes its output despite a type error, and that code would start and answer.
    "tsc": Project(
        ["--watch", "src", "--build", "npx tsc", "--", "node", "dist/server.js"],
        *IN_TYPESCRIPT,
        "String(404) as string | null",
        [r"src/server\.ts\(7,7\): error TS2322"],
    ),
    "tsx": Project(
        ["--watch", "src", "--", "npx", "tsx", "src/server.ts"],
        *IN_TYPESCRIPT,
        "= 404",
        [r'src/server\.ts:7:\d+: ERROR: Unexpected "="'],
    ),
}


@pytest.fixture(params=PROJECTS)
def project(request, rig, monkeypatch):
    project = PROJECTS[request.param]
    rig.file(project.file, project.source, rig.folder)
    if project.file.endswith(".ts"):
        rig.file("package.json", '{"type": "module"}', rig.folder)
        rig.file("tsconfig.json", json.dumps(TSCONFIG), rig.folder)
        os.symlink(PROGRAMS.parent, rig.folder / "node_modules")
        for name, value in NPM_OFFLINE.items():
            monkeypatch.setenv(name, value)
    return project


def edits(project):
    """A good one, a broken one and its fix, each as the old text and the new."""
    return [('"one"', '"two"'), ('"two"', project.broken), (project.broken, '"three"')]


def check_answers(project, first, edited, broken, fixed):
    assert (first, edited, fixed) == ("one", "two", "three")
    assert broken.startswith("two\n") and "the last edit was rejected" in broken
    assert [line for line in project.error if not re.search(line, broken)] == [], broken


def test_each_call_is_sent_at_once_after_the_save(rig, project):
    def answer():
        return "\n".join(block["text"] for block in front.call("answer")["content"])

    path = rig.folder / project.file
    with Lines(rig, *project.words) as front:
        answers = [answer()]
        for old, new in edits(project):
            path.write_text(path.read_text().replace(old, new))
            answers.append(answer())
    check_answers(project, *answers)


def test_a_whole_opencode_session(rig, project):
    def edit(old, new):
        return "edit", {"filePath": path, "oldString": old, "newString": new}

    path, call = str(rig.folder / project.file), ("tools_answer", {})
    calls = [("read", {"filePath": path}), call]
    for old, new in edits(project):
        calls += [edit(old, new), call]
    # OpenCode offers only what it has listed, and asks nothing between an edit and the next step.
    marker = re.search(".* More tools", project.source)[0]
    calls += [edit(marker, project.extra), call, ("tools_extra", {})]
    results = run_session(rig, [*PATIENT, "mcp", *project.words], calls)
    check_answers(project, *results[1:8:2])
    assert results[-1] == "added"


def test_opencode_gets_a_plugins_result_right_after_an_edit_of_its_type(rig):
    rig.plugin("app", '@plugin.tool(name="get-count")\ndef count() -> int: return 1')
    path, call = str(rig.bundle / "app.py"), ("tools_app_get-count", {})
    edit = {"filePath": path, "oldString": "int: return 1", "newString": "str: return 'two'"}
    calls = [("read", {"filePath": path}), call, ("edit", edit), call]
    assert run_session(rig, [*PATIENT, "mcp", "plugins", "--watch"], calls)[1::2] == ["1", "two"]
