"""The answer after a save comes from that save, or says plainly that it does not."""

import contextlib
import shutil
import subprocess
import sys
from functools import cache, partial

import pytest
from mcp_http import PATIENT
from mcp_rig import Lines
from rig import PRELUDE, Rig, until, version

from genswap._mcp.saves.files import File
from genswap._mcp.saves.sources import CommandSource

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

    def serve(self, *words, watch="src", start="src/start.py", **options):
        if not self.is_wrapped:
            return Lines(self.rig, "plugins", "--watch", *words, **options)
        server = self.rig.file(".server.py", SERVER, self.rig.folder)
        command = (sys.executable, server, start)
        return Lines(self.rig, "--watch", watch, *words, "--", *command, **options)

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


@pytest.fixture(scope="module")
def fronts(tmp_path_factory):
    """Gives the project of a kind and its agent. Each front is started when it is first needed."""

    @cache
    def front(kind):
        rig = stack.enter_context(contextlib.closing(Rig(tmp_path_factory.mktemp(kind))))
        project = Project(rig, kind == "wrapped")
        patterns = ("state.json", "*.bak", f"{project.folder.name}/out/", "/top.txt", "!kept.bak")
        ignores = [f"--ignore={each}" for each in patterns]
        agent = project.serve("--start-timeout", "600", *ignores, program=PATIENT)
        return project, stack.enter_context(agent)

    with contextlib.ExitStack() as stack:
        yield front


@pytest.fixture(params=["wrapped", "bundle"])
def shared(fronts, request):
    """A project and its agent, for a test that needs no option of its own.

    A new process serves the word 0, the agent has listed its tools, and nothing is noted yet.
    """
    project, agent = fronts(request.param)
    for path in [*project.rig.folder.iterdir(), *project.folder.iterdir()]:
        if path.is_file() and path.name not in ("stderr", ".server.py", "start.py", "app.py"):
            path.unlink()
    project.save(0)
    project.file("test.txt", request.node.name)
    agent.ask("tools/list")
    assert said(agent) == ["0"]
    agent.others.clear()
    (project.rig.folder / "notes").unlink()
    return project, agent


only_wrapped = pytest.mark.parametrize("shared", ["wrapped"], indirect=True)


def said(agent, tool="app_version", **arguments):
    return [block["text"] for block in agent.call(tool, **arguments)["content"]]


def test_each_call_after_a_save_gets_the_new_code(shared):
    project, agent = shared
    for number in range(1, 13):  # That is more than a server's own writes would get.
        project.save(number)
        assert said(agent) == [str(number)]


def test_a_list_after_a_save_waits_for_a_slow_start(shared):
    project, agent = shared
    project.save(1, "gate('go')", has_extra=True)
    agent.send(id="list", method="tools/list")
    project.rig.noted("start")
    assert agent.ask("ping")["result"] == {}
    project.rig.open("go")
    listed = agent.expect(lambda each: each.get("id") == "list")["result"]["tools"]
    assert "app_extra" in [tool["name"] for tool in listed]


def test_the_notice_is_that_of_the_last_save(shared):
    project, agent = shared
    for number in (1, 2):
        project.save(-1, "raise KeyError('never seen')")
        project.save(number)
        assert said(agent) == [str(number)]
        for fault in ("first", "second"):
            project.save(-1, f"raise KeyError('{fault} fault')")
            answer, notice = said(agent)
            assert answer == str(number) and f"KeyError: '{fault} fault'" in notice


@only_wrapped
def test_errors_prompts_and_resources_tell_of_a_rejected_edit_too(shared):
    wrapped, agent = shared
    wrapped.save(1)
    assert agent.ask("resources/read", uri="note:one")["result"]["contents"][0]["text"] == "1"
    wrapped.save(2, "1 / 0", has_extra=True)
    error = agent.ask("tools/call", name="app_extra")["error"]
    assert error["code"] == -32602 and "ZeroDivisionError" in error["message"]
    old, notice = agent.ask("resources/read", uri="note:one")["result"]["contents"]
    assert old["text"] == "1" and "old code" in notice["text"]
    _, notice = agent.ask("prompts/get", name="p")["result"]["messages"]
    assert "ZeroDivisionError" in notice["content"]["text"]


def test_a_client_has_a_new_tool_by_the_time_of_its_next_result(shared):
    project, agent = shared
    project.save(1, has_extra=True)
    agent.send(id="call", method="tools/call", params={"name": "app_version"})
    agent.expect(lambda each: each.get("method") == "notifications/tools/list_changed")
    agent.ask("tools/list")
    assert agent.others == []
    assert agent.expect(lambda each: each.get("id") == "call")["result"]["content"]


@pytest.mark.parametrize("shared", ["bundle"], indirect=True)
def test_a_client_that_lists_again_when_told_gets_the_new_type_at_once(shared):
    project, agent = shared
    for hint, value in (("int", 1), ("str", "two")):
        tool = f"@plugin.tool\ndef version() -> {hint}: return {value!r}"
        project.file("app.py", PRELUDE + tool)
        agent.send(id=hint, method="tools/call", params={"name": "app_version"})
        agent.expect(lambda each: each.get("method") == "notifications/tools/list_changed")
        agent.ask("tools/list")
        result = agent.expect(lambda each, hint=hint: each.get("id") == hint)["result"]
        assert result["structuredContent"] == {"result": value}


@pytest.mark.parametrize(
    ("project", "wait"), [("wrapped", "0"), ("bundle", "0.2")], indirect=["project"]
)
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


def test_a_save_that_hangs_does_not_hold_up_the_call_after_its_fix(shared):
    project, agent = shared
    project.save(-1, "gate('never')")
    project.rig.noted("start")
    project.save(1)
    assert said(agent) == ["1"]


@only_wrapped
def test_a_process_that_may_have_read_another_version_is_not_kept(shared):
    wrapped, agent = shared
    wrapped.file("word.txt", "a")
    assert said(agent) == ["0"]
    starts = wrapped.starts()
    wrapped.save(1, "gate('go'); word = open('src/word.txt').read(); note(word); gate('on')")
    wrapped.rig.noted("start", starts + 1)
    wrapped.file("word.txt", "b")
    wrapped.rig.open("go")
    wrapped.rig.noted("b", 2)  # The start for `a` has read `b`, and so has the next one.
    wrapped.file("word.txt", "a")
    wrapped.rig.open("on")
    assert said(agent) == ["a"]


def check_an_undo_gets_a_new_process(wrapped, agent):
    wrapped.save(0, "word = os.getpid()")
    (before,) = said(agent)
    wrapped.save(0, "1 / 0")
    assert "ZeroDivisionError" in said(agent)[-1]
    wrapped.save(0, "word = os.getpid()")
    (after,) = said(agent)
    assert int(after) != int(before)


@only_wrapped
def test_an_undo_of_a_rejected_edit_gets_a_new_process(shared):
    """The old one may have imported the rejected files late."""
    check_an_undo_gets_a_new_process(*shared)


@pytest.fixture(scope="module")
def exclusive(shared_rig):
    wrapped = Project(shared_rig, is_wrapped=True)
    with wrapped.serve("--exclusive") as agent:
        yield wrapped, agent


def test_an_undo_gets_a_new_process_if_the_old_one_was_ended_for_the_edit(exclusive):
    check_an_undo_gets_a_new_process(*exclusive)


def test_exclusive_ends_the_old_server_before_the_new_one_starts(exclusive):
    wrapped, agent = exclusive
    locks = "import fcntl; fcntl.flock(lock := open('lock', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    for word in ("one", "two"):
        wrapped.save(word, locks)
        assert said(agent) == [word]


@only_wrapped
def test_a_save_that_changes_nothing_tries_a_rejected_edit_again(shared):
    wrapped, agent = shared
    wrapped.save(0)
    assert (said(agent), wrapped.starts()) == (["0"], 0)
    wrapped.save(1, "open('needed')")
    assert "FileNotFoundError" in said(agent)[1]
    wrapped.rig.open("needed")
    wrapped.save(1, "open('needed')")
    assert said(agent) == ["1"]


@pytest.mark.parametrize("place", ["src/.env", "src/.env.local", ".env"])
@only_wrapped
def test_a_dot_env_is_watched_though_git_ignores_it(shared, place):
    wrapped, agent = shared
    wrapped.rig.file(".gitignore", ".env*", wrapped.rig.folder)
    wrapped.save(0, f"if os.path.exists({place!r}): word = open({place!r}).read()")
    assert said(agent) == ["0"]
    for text in ("A=1", "A=2"):
        wrapped.rig.file(place, text, wrapped.rig.folder)
        assert said(agent) == [text]


@only_wrapped
def test_a_file_that_a_nested_gitignore_brings_back_sets_off_a_swap(shared):
    wrapped, agent = shared
    wrapped.rig.file(".gitignore", "*.txt", wrapped.rig.folder)
    wrapped.file(".gitignore", "!word.txt")
    wrapped.save(0, "word = open('src/word.txt').read()")
    for word in ("old", "new"):
        wrapped.file("word.txt", word)
        assert said(agent) == [word]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_saves_are_served_after_git_clean(project):
    def git(*words):
        # A clean fails if the supervisor writes a file into a folder that it has just emptied.
        run = partial(subprocess.run, cwd=project.rig.folder, capture_output=True)
        until(lambda: run(["git", *words]).returncode == 0)

    with project.serve() as agent:
        git("init")
        git("add", ".")
        git("clean", "-fdx")
        for number in (1, 2):
            project.save(number)
            assert said(agent) == [str(number)]
        git("clean", "-fdx")
        assert said(agent) == ["2"]
        assert project.rig.json("status", state=False)["generation"]


@pytest.mark.parametrize("noise", [0, 200])
@pytest.mark.parametrize("frames", [0, 14, 40, 400])
@only_wrapped
def test_the_notice_has_the_line_of_the_error(shared, noise, frames):
    wrapped, agent = shared
    lines = ["noise"] * noise + ["src/server.ts:7", "let x = ;", "^", "", "SyntaxError: no value"]
    lines += ["    at failureErrorWithLog (main.js:1)", "    at new NodeError (e.js:2)"] * frames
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


def test_a_command_that_runs_an_installed_copy_is_doubted_from_its_second_start(tmp_path):
    source = CommandSource(["uv", "run", "--no-editable", "serve"], [], [], False, 1)
    source.bundle(tmp_path, {"word.txt": File("one", (0, 0, 0, 0))}, False)
    assert source.doubt is None
    source.bundle(tmp_path, {"word.txt": File("two", (1, 1, 0, 0))}, False)
    assert "--reinstall-package" in source.doubt


def test_a_build_that_does_not_end_is_ended(wrapped):
    with wrapped.serve("--build", "echo watching; sleep 600", "--start-timeout", "0.5") as agent:
        notice = said(agent)[-1]
        assert "watching" in notice and "--start-timeout" in notice and not wrapped.starts()


# Servers that write where they are watched.


@pytest.mark.parametrize(
    ("project", "name"),
    [("wrapped", "'cache.json'"), ("bundle", "f'cache.json{time.time_ns()}'")],
    indirect=["project"],
)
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


def test_a_dozen_quick_saves_of_one_file_are_no_loop(shared):
    project, agent = shared
    for number in range(1, 13):
        project.save(number)
    assert said(agent) == ["12"]


def test_an_ignored_file_sets_off_nothing(shared):
    project, agent = shared
    project.save(0, f"open('{project.folder.name}/state.json', 'w').write(str(time.time_ns()))")
    assert said(agent) == ["0"]
    starts = project.starts()
    for file in ("a.bak", "deep/b.bak", "out/c/d.txt", "top.txt"):
        project.file(file, "x")
        assert (said(agent), project.starts()) == (["0"], starts)
    for count, file in enumerate(("deep/top.txt", "kept.bak"), starts + 1):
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


def test_the_agent_can_read_the_end_of_the_log(shared):
    project, agent = shared
    project.save(0, "print('first \\x1b[2J words', file=sys.stderr)")
    assert said(agent) == ["0"]
    log = until(lambda: "words" in (log := said(agent, "genswap_logs")[0]) and log)
    assert "] first \\x1b[2J words" in log and "[genswap] generation" in log
    project.save(1, "for n in range(3000): print('line', n, file=sys.stderr)")
    log = until(lambda: "line 2999" in (log := said(agent, "genswap_logs")[0]) and log)
    assert len(log.splitlines()) == 100
    assert len(said(agent, "genswap_logs", lines=500)[0].splitlines()) == 500
    assert "whole number" in said(agent, "genswap_logs", lines="all")[0]
