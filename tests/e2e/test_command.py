"""The command, as people and scripts use it."""

import re
import signal
import socket
import subprocess
import sys

import pytest
from commands import GENSWAP
from rig import PATIENCE, version

TYPED = """
@plugin.tool
def typed(zip: str, count: int = 0, tags: list[str] | None = None):
    '''[bold]Markup[/bold] stays \\x1b[31mtext.'''
    return [zip, count, tags]
@plugin.tool
def odd(): return [float("nan"), b"\\xff", {1: 2}]
"""


@pytest.fixture(scope="module")
def served(shared_rig):
    shared_rig.serve(app=version(1, TYPED))
    return shared_rig


def test_from_init_to_stop(rig):
    rig.cli("init", state=False)
    assert "exists already" in rig.cli("init", state=False, code=1).stderr
    rig.start()
    assert rig.cli("call", "greeter.greet", "name=Ada").stdout == "Hello, Ada\n"
    # This is the first edit that anybody tries, so no setting of the starter may overrule it.
    rig.file("greeter.py", (rig.bundle / "greeter.py").read_text().replace("Hello", "Hi"))
    assert "would replace" in rig.cli("deploy", "plugins", "--dry-run").stdout
    receipt = rig.json("deploy", "plugins")
    assert rig.json("call", "greeter.greet", '{"name": "Ada"}') == "Hi, Ada"
    assert receipt["generation"] in rig.cli("status").stdout
    assert rig.json("doctor")["ok"] is True
    assert receipt["previous"] in rig.cli("rollback").stdout
    assert len(rig.cli("history").stdout.splitlines()) == 4
    rig.cli("stop")
    assert "generation_live" in rig.cli("logs").stdout
    assert rig.json("doctor", code=4)["error"]["code"] == "SUPERVISOR_UNAVAILABLE"


def test_pairs_follow_the_tools_types(served):
    words = ("zip=01234", "count=3", 'tags=["é"]')
    assert served.json("call", "app.typed", *words) == ["01234", 3, ["é"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_arguments_from_a_file_as_people_save_it(served, encoding):
    (served.folder / "my args.json").write_bytes('{\r\n"zip": "é"}\r\n'.encode(encoding))
    assert served.json("call", "app.typed", "@my args.json")[0] == "é"
    assert served.json("call", "app.typed", "-", input='\ufeff{"zip": "é"}')[0] == "é"


def test_json_output_is_json_whatever_the_value(served):
    assert served.cli("call", "app.odd", "--json").stdout == '[null,"/w==",{"1":2}]\n'


@pytest.mark.parametrize(
    ("words", "code", "error"),
    [
        (["call", "app.nope"], 1, "NOT_FOUND"),
        (["deploy", "nowhere"], 1, "BUNDLE_INVALID"),
        (["rollback"], 1, "NOT_FOUND"),
        (["call", "app.typed", "{zip: 1}"], 2, "BAD_REQUEST"),
        (["call", "app.typed", "Ada"], 2, "BAD_REQUEST"),
        (["deploy"], 2, "BAD_REQUEST"),
        (["call", "app.version", "--generation", "0" * 16], 3, "PLUGIN_BUNDLE_STALE"),
        (["deploy", "plugins", "--expect", "0" * 16], 3, "PLUGIN_BUNDLE_STALE"),
        (["status", "--state", "nowhere"], 4, "SUPERVISOR_UNAVAILABLE"),
    ],
)
def test_exit_codes_and_errors(served, words, code, error):
    reported = served.json(*words, code=code)["error"]
    assert (reported["code"], bool(reported["remedy"])) == (error, True)


def test_a_status_that_is_interrupted_does_not_claim_success(tmp_path, monkeypatch):
    """For several machines, the exit code 0 would say that they agree."""
    monkeypatch.chdir(tmp_path)
    with socket.create_server("silent", family=socket.AF_UNIX) as silent:
        silent.settimeout(PATIENCE)
        command = [*GENSWAP, "status", "--endpoint=ipc://silent"]
        with subprocess.Popen(command) as status, silent.accept()[0]:
            status.send_signal(signal.SIGINT)
            assert status.wait(PATIENCE) == 130


def test_a_plugins_words_stay_text_in_tables(served):
    shown = served.cli("tools").stdout
    assert "[bold]Markup[/bold] stays \\x1b[31mtext." in shown
    assert "zip: string, count?: integer" in shown


def test_a_slow_deploy_shows_progress_and_logs_can_be_followed(rig):
    rig.serve(app=version(1))
    rig.plugin("app", "print('hello from the import'); gate('go')")
    run = {"cwd": rig.folder, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        subprocess.Popen([*GENSWAP, "logs", "--follow", "--state", "state"], **run) as logs,
        subprocess.Popen([*GENSWAP, "deploy", "plugins", "--state", "state"], **run) as deploy,
    ):
        assert "starting app" in deploy.stderr.readline()
        assert any("hello from the import" in line for line in logs.stdout)
        rig.open("go")
        assert deploy.wait() == 0
        rig.stop()
        assert logs.wait() == 0


def test_a_deploy_loads_neither_the_supervisor_nor_heavy_libraries(served):
    command = [sys.executable, "-X", "importtime", *GENSWAP[1:], "deploy", served.bundle]
    imports = subprocess.run([*command, "--state", served.state], capture_output=True, text=True)
    assert imports.returncode == 0
    for module in ("genswap.supervisor", "genswap.worker", "rich", "structlog", "psutil"):
        assert f" {module}\n" not in imports.stderr


def test_the_demo_shows_its_six_scenes(rig):
    shown = rig.cli("demo", state=False).stdout
    for expected in (
        "cleanup_failed",
        "DEPLOY_FAILED",
        "PLUGIN_BUNDLE_STALE",
        "failed in probation",
        "It was discarded",
        "is back",
    ):
        assert expected in shown
    last = shown.splitlines()[-1]
    assert re.search(r"calls, [5-9] failed in the bad candidate, and 0 failed otherwise", last)


FORGES = """
TEXT = "boom \\u202e txt.exe\\nFORGED: all is well\\u2028FORGED: again"
@plugin.tool
def fail(ctx: Context):
    "A tool \\u202e exe.txt"
    print(TEXT); ctx.log.info(TEXT, more=TEXT); ctx.progress(TEXT)
    raise ValueError(TEXT)
@plugin.tool
def asks(ctx: Context): ctx.ask(TEXT)
@plugin.tool
def lines(): return "one\\ntwo"
"""


def test_a_plugin_cannot_forge_a_line_or_turn_the_text_around(rig):
    client = rig.serve(app=FORGES)
    job = client.start("app.fail", durable=True)
    list(job.events())
    rig.plugin("app", FORGES + "@plugin.setup\ndef up(): raise ValueError(TEXT)")
    for code, *words in (
        (1, "call", "app.fail"),
        (1, "call", "app.fail", "--json"),
        (1, "call", "app.asks"),
        (1, "deploy", "plugins"),
        (0, "status"),
        (1, "doctor"),
        (0, "tools"),
        (0, "logs"),
        (0, "jobs"),
        (0, "jobs", "show", job.id),
    ):
        done = rig.cli(*words, code=code)
        said = f"{done.stdout}\n{done.stderr}"
        assert "\\u202e" in said and "\u202e" not in said, words
        assert not any(line.startswith("FORGED") for line in said.splitlines()), words
    assert rig.cli("call", "app.lines").stdout == "one\ntwo\n"
