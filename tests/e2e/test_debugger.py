"""`breakpoint()` and `genswap debug`. `core/test_breakpoints.py` has the clocks."""

import os
import signal
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from rig import PATIENCE, until, version

from genswap import CallCancelledError, CallTimeoutError, PluginError, WorkerCrashedError

APP = """
@plugin.tool
def plain(word="one"):
    breakpoint()
    word += "!"
    note("went on")
    return word
@plugin.tool(timeout=2)
async def coroutine(word="one"):
    async def in_task():
        breakpoint()
        return word + "!"
    return await asyncio.create_task(in_task())
@plugin.tool(timeout=2)
def hasty(): return plain()
@plugin.tool(timeout=2, stall_timeout=2)
def outer(ctx: Context): return ctx.call("app.hasty")
@plugin.tool
def traced(): return sys.gettrace() is not None
"""


@pytest.fixture(scope="module")
def served(shared_rig):
    shared_rig.plugin("app", APP)
    shared_rig.plugin("clock", "@plugin.tool\ndef stay(ctx: Context): ctx.sleep(600)")
    shared_rig.start("--debug")
    return shared_rig


def paused(rig, count=1):
    return until(lambda: len(found := rig.client.status().breakpoints) == count and found)


def sockets(rig):
    folder = rig.socket_file().parent
    assert stat.S_IMODE(os.stat(folder).st_mode) == 0o700
    return [name for name in os.listdir(folder) if name.startswith("pdb-")]


def test_it_is_pdb_on_the_users_own_file(served):
    call = served.client.start("app.plain")
    (where,) = paused(served)
    assert where.call_id == call.id and where.place.startswith(f"{served.bundle}/app.py, line")
    assert f"genswap debug {where.id}" in served.cli("status").stdout
    until(
        lambda: any(f"genswap debug {where.id}" in it["remedy"] for it in served.log("breakpoint"))
    )
    assert len(sockets(served)) == 1
    said = served.cli(
        "debug", input="p word\nprint('\\x1b')\nlist\n!word = 'two'\nnext\nc\n"
    ).stdout
    assert f"> {served.bundle}/app.py(" in said and "(Pdb) 'one'\n(Pdb) \\x1b\n" in said
    assert 'word += "!"' in said and "generations" not in said
    assert call.result() == "two!" and sockets(served) == []


def test_no_time_out_ends_it_not_even_the_callers(served):
    client = served.client
    with ThreadPoolExecutor() as pool:
        results = [
            pool.submit(client.call, "app.outer", timeout=2),
            pool.submit(client.start("app.coroutine", timeout=2).result),
            pool.submit(next, client.stream("app.hasty", timeout=2)),
        ]
        paused(served, len(results))
        with pytest.raises(CallTimeoutError):  # By now even the client's own deadlines have passed.
            client.call("clock.stay", timeout=3.5)
        for each in client.status().breakpoints:
            served.cli("debug", each.id, input="continue\n")
    assert [each.result() for each in results] == ["one!"] * 3


@pytest.mark.parametrize(
    "typed", ["", "next\n" * 20, "break 1\ncontinue\n", "break note\ncontinue\n"], ids=repr
)
def test_however_the_user_leaves_the_call_ends_and_no_tracing_is_left(served, typed):
    call = served.client.start("app.plain")
    paused(served)
    served.cli("debug", input=typed)
    assert call.result(PATIENCE) == "one!" and not served.client.status().breakpoints
    assert not any(served.client.call("app.traced") for _ in range(10))


@pytest.mark.parametrize("folder", ["absolute", "relative"])
def test_break_takes_the_users_own_path(served, folder):
    path = served.bundle / "app.py"
    line = path.read_text().splitlines().index('    note("went on")') + 1
    call = served.client.start("app.plain")
    paused(served)
    name = path if folder == "absolute" else "plugins/app.py"
    assert "'one!'" in served.cli("debug", input=f"break {name}:{line}\nc\np word\n").stdout
    assert call.result(PATIENCE) == "one!"


def test_ctrl_c_gives_a_new_prompt_or_else_leaves_and_ends_the_pause(served):
    call = served.client.start("app.plain")
    paused(served)
    debugger = served.begin("debug", stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def await_prompt():
        said = ""
        while not said.endswith("(Pdb) "):
            said += debugger.stdout.read(1) or pytest.fail(said)

    def press_ctrl_c():
        # Python notices a signal late if it comes just before a blocking read.
        until(lambda: psutil.Process(debugger.pid).status() == psutil.STATUS_SLEEPING)
        debugger.send_signal(signal.SIGINT)

    await_prompt()
    press_ctrl_c()
    await_prompt()
    assert call.info().state == "running"
    print("note('busy'); gate('idle')", file=debugger.stdin, flush=True)
    served.noted("busy")
    press_ctrl_c()
    debugger.communicate(timeout=PATIENCE)
    until(lambda: not served.client.status().breakpoints)
    served.open("idle")
    assert call.result(PATIENCE) == "one!"


def test_quit_fails_the_call_as_it_would_a_script(served):
    call = served.client.start("app.plain")
    paused(served)
    served.cli("debug", input="quit\n")
    with pytest.raises(PluginError, match="BdbQuit"):
        call.result(PATIENCE)


@pytest.mark.parametrize("is_attached", [False, True])
def test_a_cancel_ends_the_pause_and_the_rest_does_not_run(served, is_attached):
    before, call = served.notes(), served.client.start("app.plain")
    paused(served)
    if is_attached:
        debugger = served.begin("debug", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert "app.py" in debugger.stdout.readline()
        assert "Another debugger" in served.cli("debug", code=1).stderr
    call.cancel()
    with pytest.raises(CallCancelledError):
        call.result()
    until(lambda: not (served.client.status().breakpoints or sockets(served)))
    if is_attached:
        debugger.communicate("next\n", PATIENCE)
        assert debugger.returncode == 0
    assert served.client.call("app.traced") is False and served.notes() == before


def test_each_of_several_is_chosen_by_its_id(served):
    calls = {word: served.client.start("app.plain", {"word": word}) for word in "ab"}
    ids = {each.call_id: each.id for each in paused(served, 2)}
    for word in "ba":
        assert f"'{word}'" in served.cli("debug", ids[calls[word].id], input="p word\n").stdout
        assert calls[word].result(PATIENCE) == f"{word}!"
    assert "run --debug" in served.cli("debug", code=1).stderr


@pytest.mark.parametrize("source", ["breakpoint()", "@plugin.setup\ndef start(): breakpoint()"])
def test_an_import_and_a_setup_can_be_debugged(rig, source):
    rig.plugin("app", version(1))
    client = rig.start("--debug")
    rig.plugin("app", version(2, f"word = 'here'\n{source}"))
    deploy = rig.begin("deploy", rig.bundle)
    paused(rig)
    assert client.call("app.version") == 1
    assert "'here'" in rig.cli("debug", input="p word\nbreak version\nc\n").stdout
    assert deploy.wait(PATIENCE) == 0 and client.call("app.version") == 2
    assert not client.status().breakpoints


def test_no_socket_outlives_its_worker_or_a_restart(rig):
    rig.plugin("app", APP)
    call = rig.start("--debug").start("app.plain")
    paused(rig)
    os.kill(rig.pid("app"), 9)
    with pytest.raises(WorkerCrashedError):
        call.result()
    assert sockets(rig) == [] and not rig.client.status().breakpoints
    rig.client.start("app.plain")
    paused(rig)
    rig.kill()
    rig.start()
    assert sockets(rig) == []


def test_without_the_flag_it_warns_once_and_goes_on(rig):
    client = rig.serve(app=APP)
    assert [client.call("app.plain") for _ in range(2)] == ["one!"] * 2
    assert sockets(rig) == []
    rig.stop()
    (warning,) = rig.log("breakpoint_ignored")
    assert "--debug" in warning["remedy"] and "app.py, line" in warning["place"]


def test_pythonbreakpoint_still_decides(rig):
    rig.plugin("app", APP)
    assert rig.start("--debug", env={"PYTHONBREAKPOINT": "0"}).call("app.plain") == "one!"
