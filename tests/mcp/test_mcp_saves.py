"""The answer after a save comes from that save, or says plainly that it does not."""

import shutil
import subprocess
import sys
from functools import partial

import pytest
from mcp_http import PATIENT
from mcp_rig import Lines
from rig import PRELUDE, until, version

# The lines of `src/start.py` run first. They may set `word` and `tools`.
SERVER = """
import json, os, sys, time
def note(text):
    with open("notes", "a") as file: file.write(f"{text}\\n")
def gate(name):
    while not os.path.exists(name): time.sleep(0.005)
tools = ["app_version"]
note("start")
exec(compile(open(sys.argv[1]).read(), sys.argv[1], "exec"))
for request in map(json.loads, sys.stdin):
    result = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}},
        "tools/list": {"tools": [{"name": it, "inputSchema": {"type": "object"}} for it in tools]},
        "tools/call": {"content": [{"type": "text", "text": str(word)}]},
        "prompts/get": {"messages": [{"role": "user", "content": {"type": "text", "text": "p"}}]},
        "resources/read": {"contents": [{"uri": "note:one", "text": str(word)}]},
    }.get(request["method"], {})
    reply = {"result": result}
    if request["method"] == "tools/call" and request["params"]["name"] not in tools:
        reply = {"error": {"code": -32602, "message": "Unknown tool"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""
# As `tsc` does, this reports on stdout and writes its output even when it fails.
BUILD = """
import os, sys, time
source = open("src/start.py").read()
with open("notes", "a") as file: file.write("build\\n")
while os.path.exists(".slow"): time.sleep(0.005)
os.makedirs("dist", exist_ok=True)
open("dist/start.py", "w").write(source + open("src/more.py").read())
open("dist/stamp", "w").write(str(time.time_ns()))
if "wrong" in source:
    print("src/start.py(1,7): error TS2322")
    print("and this is stderr", file=sys.stderr)
    sys.exit(2)
"""


class Project:
    """One tool, `app_version`, as a wrapped server or as a bundle."""

    def __init__(self, rig, is_wrapped):
        self.rig, self.is_wrapped = rig, is_wrapped
        self.folder = rig.folder / "src" if is_wrapped else rig.bundle
        self.save(0)

    def save(self, word, first="", has_extra=False):
        if self.is_wrapped:
            extra = "tools += ['app_extra']\n" * has_extra
            self.file("start.py", f"word = {word!r}\n{first}\n{extra}")
        else:
            extra = "@plugin.tool\ndef extra(): ...\n" * has_extra
            self.file("app.py", f"{PRELUDE}note('start')\n{first}\n{version(word, extra)}")

    def file(self, name, text):
        return self.rig.file(name, text, self.folder)

    def serve(self, *words, watch="src", start="src/start.py"):
        if not self.is_wrapped:
            return Lines(self.rig, "plugins", "--watch", *words)
        server = self.rig.file(".server.py", SERVER, self.rig.folder)
        return Lines(self.rig, "--watch", watch, *words, "--", sys.executable, server, start)

    def serve_built(self, *words, watch="src"):
        self.file("more.py", "")
        self.rig.file(".build.py", BUILD, self.rig.folder)
        words = ("--build", f"{sys.executable} .build.py", *words)
        return self.serve(*words, watch=watch, start="dist/start.py")

    def starts(self):
        return self.rig.notes().count("start")


@pytest.fixture(params=["wrapped", "bundle"])
def project(rig, request):
    return Project(rig, request.param == "wrapped")


@pytest.fixture
def wrapped(rig):
    return Project(rig, is_wrapped=True)


def said(agent, tool="app_version", **arguments):
    return [block["text"] for block in agent.call(tool, **arguments)["content"]]


def test_each_call_after_a_save_gets_the_new_code(project):
    with project.serve() as agent:
        for number in range(1, 31):
            project.save(number)
            assert said(agent) == [str(number)]


def test_a_list_after_a_save_waits_for_a_slow_start(project):
    with project.serve() as agent:
        project.save(1, "gate('go')", has_extra=True)
        agent.send(id="list", method="tools/list")
        project.rig.noted("start", 2)
        assert agent.ask("ping")["result"] == {}
        project.rig.open("go")
        listed = agent.expect(lambda each: each.get("id") == "list")["result"]["tools"]
        assert "app_extra" in [tool["name"] for tool in listed]


def test_the_notice_is_that_of_the_last_save(project):
    with project.serve() as agent:
        for number in range(1, 6):
            project.save(-1, "raise KeyError('never seen')")
            project.save(number)
            assert said(agent) == [str(number)]
            for fault in ("first", "second"):
                project.save(-1, f"raise KeyError('{fault} fault')")
                answer, notice = said(agent)
                assert answer == str(number) and f"KeyError: '{fault} fault'" in notice


def test_errors_prompts_and_resources_tell_of_a_rejected_edit_too(wrapped):
    with wrapped.serve() as agent:
        wrapped.save(1)
        assert agent.ask("resources/read", uri="note:one")["result"]["contents"][0]["text"] == "1"
        wrapped.save(2, "1 / 0", has_extra=True)
        error = agent.ask("tools/call", name="app_extra")["error"]
        assert error["code"] == -32602 and "ZeroDivisionError" in error["message"]
        old, notice = agent.ask("resources/read", uri="note:one")["result"]["contents"]
        assert old["text"] == "1" and "old code" in notice["text"]
        _, notice = agent.ask("prompts/get", name="p")["result"]["messages"]
        assert "ZeroDivisionError" in notice["content"]["text"]


def test_a_client_has_a_new_tool_by_the_time_of_its_next_result(project, monkeypatch):
    monkeypatch.setattr("mcp_rig.GENSWAP", PATIENT)
    with project.serve() as agent:
        agent.ask("tools/list")
        project.save(1, has_extra=True)
        agent.send(id="call", method="tools/call", params={"name": "app_version"})
        agent.expect(lambda each: each.get("method") == "notifications/tools/list_changed")
        agent.ask("tools/list")
        assert agent.others == []
        assert agent.expect(lambda each: each.get("id") == "call")["result"]["content"]


@pytest.mark.parametrize("wait", ["0", "0.2"])
def test_past_the_wait_the_old_code_answers_and_says_so(project, wait):
    with project.serve("--wait", wait) as agent:
        project.save(-1, "1 / 0")
        until(lambda: "ZeroDivisionError" in said(agent)[-1])
        project.save(1, "gate('go')")
        answer, notice = said(agent)
        assert answer == "0" and "old code" in notice and "--wait" in notice
        assert "ZeroDivisionError" not in notice  # The agent would blame its newest edit for it.
        project.rig.open("go")
        until(lambda: said(agent) == ["1"])


def test_a_save_that_hangs_does_not_hold_up_the_call_after_its_fix(project):
    with project.serve("--start-timeout", "600") as agent:
        project.save(-1, "gate('never')")
        project.rig.noted("start", 2)
        project.save(1)
        assert said(agent) == ["1"]


def test_a_process_that_may_have_read_another_version_is_not_kept(wrapped):
    wrapped.file("word.txt", "a")
    with wrapped.serve() as agent:
        wrapped.save(1, "gate('go'); word = open('src/word.txt').read(); note(word); gate('on')")
        wrapped.rig.noted("start", 2)
        wrapped.file("word.txt", "b")
        wrapped.rig.open("go")
        wrapped.rig.noted("b", 2)  # The start for `a` has read `b`, and so has the next one.
        wrapped.file("word.txt", "a")
        wrapped.rig.open("on")
        assert said(agent) == ["a"]


@pytest.mark.parametrize("words", [[], ["--exclusive"]], ids=str)
def test_an_undo_of_a_rejected_edit_gets_a_new_process(wrapped, words):
    """The old one may have imported the rejected files late, or have been ended for them."""
    wrapped.save(0, "word = os.getpid()")
    with wrapped.serve(*words) as agent:
        (before,) = said(agent)
        wrapped.save(0, "1 / 0")
        assert "ZeroDivisionError" in said(agent)[-1]
        wrapped.save(0, "word = os.getpid()")
        (after,) = said(agent)
        assert int(after) != int(before)


def test_a_save_that_changes_nothing_tries_a_rejected_edit_again(wrapped):
    with wrapped.serve() as agent:
        wrapped.save(0)
        assert (said(agent), wrapped.starts()) == (["0"], 1)
        wrapped.save(1, "open('needed')")
        assert "FileNotFoundError" in said(agent)[1]
        wrapped.rig.open("needed")
        wrapped.save(1, "open('needed')")
        assert said(agent) == ["1"]


@pytest.mark.parametrize("place", ["src/.env", "src/.env.local", ".env"])
def test_a_dot_env_is_watched_though_git_ignores_it(wrapped, place):
    wrapped.rig.file(".gitignore", ".env*", wrapped.rig.folder)
    wrapped.save(0, f"if os.path.exists({place!r}): word = open({place!r}).read()")
    with wrapped.serve() as agent:
        for text in ("A=1", "A=2"):
            wrapped.rig.file(place, text, wrapped.rig.folder)
            assert said(agent) == [text]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_saves_are_served_after_git_clean(project):
    def git(*words):
        # A clean fails if the supervisor writes a file into a folder that it has just emptied.
        run = partial(subprocess.run, cwd=project.rig.folder, capture_output=True)
        until(lambda: run(["git", *words]).returncode == 0)

    with project.serve() as agent:
        git("init")
        git("add", ".")
        for number in (1, 3):
            git("clean", "-fdx")
            for each in (number, number + 1):
                project.save(each)
                assert said(agent) == [str(each)]
        git("clean", "-fdx")
        assert said(agent) == ["4"]
        assert project.rig.json("status", state=False)["generation"]


@pytest.mark.parametrize("noise", [0, 200])
@pytest.mark.parametrize("frames", [0, 14, 40, 400])
def test_the_notice_has_the_line_of_the_error(wrapped, noise, frames):
    lines = ["noise"] * noise + ["src/server.ts:7", "let x = ;", "^", "", "SyntaxError: no value"]
    lines += ["    at failureErrorWithLog (main.js:1)", "    at new NodeError (e.js:2)"] * frames
    with wrapped.serve() as agent:
        wrapped.save(1, f"sys.exit({chr(10).join(lines)!r})")
        notice = said(agent)[1]
        assert "src/server.ts:7" in notice and "SyntaxError: no value" in notice
        assert notice.count("\n") < 60


# Builds.


def test_a_build_runs_before_each_start_and_a_failed_one_is_told(wrapped):
    with wrapped.serve_built() as agent:
        assert said(agent) == ["0"]
        wrapped.save(1)
        assert said(agent) == ["1"]
        wrapped.save("wrong")
        answer, notice = said(agent)
        assert answer == "1"
        assert all(part in notice for part in ("error TS2322", "is stderr", "code 2", "old code"))
        assert "[build] src/start.py(1,7): error TS2322" in said(agent, "genswap_logs")[0]
        assert agent.call("genswap_reload")["isError"]
        assert not agent.call("genswap_status")["structuredContent"]["last_deploy"]["ok"]
        wrapped.save(2)
        assert said(agent) == ["2"]
        assert wrapped.starts() == 3


def test_what_a_build_writes_causes_no_swap_but_a_save_meanwhile_does(wrapped):
    rig = wrapped.rig
    with wrapped.serve_built("--ignore", "/notes", "--ignore", "/stderr", watch=".") as agent:
        for number in (1, 2):
            wrapped.save(number)
            assert said(agent) == said(agent) == [str(number)]
            assert wrapped.starts() == number + 1
        for number in (3, 5):
            builds = rig.notes().count("build")
            rig.open(".slow")
            wrapped.file("more.py", f"# {number}")
            rig.noted("build", builds + 1)
            wrapped.save(number)
            (rig.folder / ".slow").unlink()
            assert said(agent) == [str(number)]


def test_python_that_a_build_writes_is_not_served_from_old_bytecode(wrapped, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    wrapped.rig.file(".start.py", "from built import word", wrapped.rig.folder)
    with wrapped.serve("--build", "cp src/start.py built.py", start=".start.py") as agent:
        for number in (1, 2, 3):
            wrapped.save(number)
            assert said(agent) == [str(number)]


def test_javascript_that_is_older_than_its_typescript_is_told(wrapped):
    wrapped.file("server.ts", "")
    program = wrapped.rig.file("dist/server.js", "word = 'built'", wrapped.rig.folder)
    with wrapped.serve(start="dist/server.js") as agent:
        assert said(agent) == ["built"]
        wrapped.file("server.ts", "edited")
        wrapped.file("helper.js", "")
        answer, notice = said(agent)
        assert answer == "built" and "src/server.ts" in notice and "--build" in notice
        assert (
            agent.ask("resources/read", uri="note:one")["result"]["contents"][1]["text"] == notice
        )
        program.write_text("word = 'by hand'")
        agent.call("genswap_reload")
        assert said(agent) == ["by hand"]


def test_a_command_that_runs_an_installed_copy_is_told(wrapped):
    server = wrapped.rig.file(".server.py", SERVER, wrapped.rig.folder)
    command = (sys.executable, server, "src/start.py", "--no-editable")
    with Lines(wrapped.rig, "--watch", "src", "--", *command) as agent:
        assert said(agent) == ["0"]
        wrapped.save(1)
        assert "--reinstall-package" in said(agent)[1]


def test_a_build_that_does_not_end_is_ended(wrapped):
    with wrapped.serve("--build", "echo watching; sleep 600", "--start-timeout", "0.5") as agent:
        notice = said(agent)[-1]
        assert "watching" in notice and "--start-timeout" in notice and not wrapped.starts()


# Servers that write where they are watched.


@pytest.mark.parametrize("name", ["'cache.json'", "f'cache.json{time.time_ns()}'"])
def test_a_server_that_sets_off_its_own_swap_is_stopped_and_named(project, name):
    writes = f"open('{project.folder.name}/' + {name}, 'w').write(str(time.time_ns()))"
    project.save(0, writes)
    with project.serve() as agent:
        notice = until(lambda: "".join(said(agent)[1:]))
        assert "cache.json" in notice and "--ignore" in notice
        starts = project.starts()
        assert said(agent) == ["0", notice] and project.starts() == starts <= 10
        project.save(1, writes)
        assert said(agent)[0] == "1"
        project.save(2)
        assert said(agent) == ["2"]


def test_a_dozen_quick_saves_of_one_file_are_no_loop(project):
    with project.serve() as agent:
        for number in range(1, 13):
            project.save(number)
        assert said(agent) == ["12"]


def test_an_ignored_file_sets_off_nothing(project):
    name = project.folder.name
    project.save(0, f"open('{name}/cache.json', 'w').write(str(time.time_ns()))")
    patterns = ("cache.json", "*.bak", f"{name}/out/", "/top.txt", "!kept.bak")
    with project.serve(*(f"--ignore={each}" for each in patterns)) as agent:
        for file in ("a.bak", "deep/b.bak", "out/c/d.txt", "top.txt"):
            project.file(file, "x")
            assert (said(agent), project.starts()) == (["0"], 1)
        for count, file in enumerate(("deep/top.txt", "kept.bak"), 2):
            project.file(file, "x")
            assert (said(agent), project.starts()) == (["0"], count)


def test_options_that_cannot_work_are_refused(rig):
    for words, cause in (
        (["mcp", "plugins", "--ignore", "a"], "needs --watch"),
        (["run", "plugins", "--ignore", "a"], "needs --watch"),
        (["mcp", "plugins", "--watch", "--ignore", "a\\"], ".gitignore"),
        (["mcp", "--build", "make"], "needs a BUNDLE or a COMMAND"),
        (["mcp", "plugins", "--wait", "-1"], "--wait"),
    ):
        assert cause in rig.cli(*words, state=False, code=2).stderr


def test_the_agent_can_read_the_end_of_the_log(project):
    project.save(0, "print('first \\x1b[2J words', file=sys.stderr)")
    with project.serve() as agent:
        log = until(lambda: "words" in (log := said(agent, "genswap_logs")[0]) and log)
        assert "] first \\x1b[2J words" in log and "[genswap] generation" in log
        project.save(1, "for n in range(3000): print('line', n, file=sys.stderr)")
        log = until(lambda: "line 2999" in (log := said(agent, "genswap_logs")[0]) and log)
        assert len(log.splitlines()) == 100
        assert len(said(agent, "genswap_logs", lines=500)[0].splitlines()) == 500
        assert "whole number" in said(agent, "genswap_logs", lines="all")[0]
    with project.serve("--no-admin-tools") as agent:
        assert len(agent.ask("tools/list")["result"]["tools"]) == 1
