"""Every wait has an end, whichever process is frozen."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from forked_start import FORKS
from rig import alive, frozen, until, version

import genswap
from genswap._client import asynchronous, blocking, child, connection

WAITS = """
@plugin.tool
def waits(ctx: Context, word: str = ""):
    note("in")
    try: gate("go", ctx.sleep)
    finally: note("out")
"""


@pytest.fixture
def quick_ticks(monkeypatch):
    """A client counts silence in ticks, so this makes half a minute last three seconds."""
    for module in (connection, blocking, asynchronous):
        monkeypatch.setattr(module, "TICK", 0.1)


def test_each_way_to_call_with_a_time_out_ends_under_a_frozen_supervisor(rig):
    rig.cli("keygen", "keys", "--client", "app", state=False)
    rig.plugin("app", WAITS)
    client = rig.start("--listen", "tcp://127.0.0.1:*", "--keys", "keys")
    remote = ("--endpoint", rig.logged("listening")["endpoint"], "--key", "keys/app.key_secret")
    job = client.start("app.waits", durable=True)
    with frozen(rig.process.pid):
        for words in ((), ("word=x",), remote):
            said = rig.json(
                "call", "app.waits", "--timeout=0.1", *words, state=words != remote, code=1
            )
            assert said["error"]["code"] == "TIMEOUT"
        with pytest.raises(genswap.CallTimeoutError):
            client.start("app.waits", timeout=0.1).result()
        (done,) = client.start("app.waits", timeout=0.1).events()
        assert (done.state, done.reason) == ("failed", "timeout")
        with genswap.Client(rig.state) as fresh, pytest.raises(genswap.CallTimeoutError):
            fresh.start("app.waits", timeout=0.1)
        with pytest.raises(TimeoutError):
            job.result(timeout=0.1)
    rig.open("go")
    assert job.result() is None


def test_a_frozen_supervisor_is_not_called_absent(rig):
    rig.serve(app=version(1))
    with frozen(rig.process.pid), ThreadPoolExecutor() as pool:
        commands = [("status",), ("doctor",), ("deploy", "plugins")]
        for done in pool.map(lambda words: rig.cli(*words, code=4), commands):
            said = done.stdout + done.stderr
            assert f"(pid {rig.process.pid})" in said and "does not answer" in said


def test_a_wait_with_no_time_out_outlasts_a_slow_call_but_not_a_frozen_supervisor(rig, quick_ticks):
    client = rig.serve(app=WAITS)
    call = client.start("app.waits")
    with pytest.raises(TimeoutError):
        call.result(timeout=4)  # That is more ticks than any silence may last.

    async def wait_and_freeze(stack):
        async with genswap.AsyncClient(rig.state) as other:
            started = await other.start("app.waits")
            await other.status()
            stack.enter_context(frozen(rig.process.pid))
            await started.result()

    with contextlib.ExitStack() as stack:
        for wait in (lambda: asyncio.run(wait_and_freeze(stack)), call.result):
            with pytest.raises(genswap.SupervisorUnavailableError) as caught:
                wait()
            assert caught.value.details == {"sent": True, "pid": rig.process.pid}
    rig.noted("out", 2)  # A call that was given up on does not go on unheard.
    assert client.status().generation


def test_a_child_supervisor_that_is_frozen_is_killed_at_its_stop(rig, quick_ticks, monkeypatch):
    rig.plugin("app", version(1))
    with genswap.Supervisor(rig.bundle, state=rig.state) as supervisor:
        monkeypatch.setattr(child, "_LOOK_EVERY", 0.1)
        family = [supervisor.pid, rig.pid("app")]
        os.kill(supervisor.pid, signal.SIGSTOP)
    until(lambda: not any(map(alive, family)))


def test_a_child_supervisor_that_freezes_before_it_has_a_socket_is_killed(rig, monkeypatch):
    monkeypatch.setattr(child, "_LOOK_EVERY", 0.01)
    rig.file("libs/sitecustomize.py", "import time; time.sleep(600)", rig.folder)
    monkeypatch.setenv("PYTHONPATH", str(rig.folder / "libs"))
    with pytest.raises(genswap.SupervisorUnavailableError, match="ended before it served"):
        genswap.Supervisor(rig.bundle, state=rig.state).__enter__()


@pytest.mark.parametrize("title", ["template", "spare"] if FORKS else ["spare"])
def test_a_suspended_template_or_spare_fails_no_deploy(rig, title):
    rig.config("start_timeout = 20")
    client = rig.serve(app=version(0))
    until(lambda: rig.titled("spare"))
    victim = rig.titled(title)[0]
    os.kill(victim, signal.SIGSTOP)
    until(lambda: not alive(victim))
    for number in range(1, 5):
        rig.deploy(app=version(number))
        assert client.call("app.version") == number


@pytest.mark.skipif(not FORKS, reason="needs templates")
def test_a_fork_that_is_suspended_before_its_hello_fails_no_deploy(rig):
    stops = """
    import os, signal, sys
    def stop(event, arguments):
        if event == "mmap.__new__" and os.path.exists("stop"):
            os.unlink("stop"); os.kill(os.getpid(), signal.SIGSTOP)
    sys.addaudithook(stop)
    """
    rig.file("library.py", stops, rig.folder / "libs")
    rig.config("start_timeout = 20\n[plugins.app]\npreload = ['library']")
    rig.plugin("app", version(0))
    client = rig.start(env={"PYTHONPATH": str(rig.folder / "libs")})
    rig.open("stop")
    for number in range(1, 5):
        rig.deploy(app=version(number))
        assert client.call("app.version") == number
    assert not (rig.folder / "stop").exists()


@pytest.mark.skipif(not FORKS, reason="needs templates")
def test_a_template_that_hangs_fails_one_deploy_and_is_replaced(rig):
    hangs = """
    import os, time
    def hang():
        if os.path.exists("hang"):
            os.unlink("hang"); time.sleep(600)
    os.register_at_fork(before=hang)
    """
    rig.file("library.py", hangs, rig.folder / "libs")
    rig.config("start_timeout = 4\n[plugins.app]\npreload = ['library']")
    rig.plugin("app", version(0))
    client = rig.start(env={"PYTHONPATH": str(rig.folder / "libs")})
    until(lambda: rig.titled("spare"))
    rig.open("hang")
    failures = 0
    for number in range(1, 6):
        try:
            rig.deploy(app=version(number))
        except genswap.DeployFailedError:
            failures += 1
    assert (failures, client.call("app.version")) == (1, 5)


def test_a_suspended_worker_is_shown_by_doctor_and_replaced_after_a_time_out(rig):
    client = rig.serve(app=version(1))
    pid = rig.pid("app")
    with frozen(pid):
        assert rig.problems() == {"plugin"}
        with pytest.raises(genswap.CallTimeoutError):
            client.call("app.version", timeout=0.1)
        until(lambda: not alive(pid))
    assert client.call("app.version") == 1


def test_a_suspended_warden_is_woken(rig):
    rig.serve(app=version(1))
    warden = psutil.Process(*rig.titled("warden"))
    switches = warden.num_ctx_switches()
    warden.suspend()
    until(lambda: warden.num_ctx_switches() != switches and warden.status() != "stopped")


FORKER = """
import asyncio, os, sys, threading, genswap
client = getattr(genswap, sys.argv[1])("state")
def run(result): return asyncio.run(result) if asyncio.iscoroutine(result) else result
print(run(client.call("app.version")), flush=True)
inherited = run(client.start("app.waits"))
if os.fork() == 0:
    try: run(inherited.result())
    except genswap.BadRequestError as error: print("fork" in error.message)
    print(run(client.call("app.version")), flush=True)
    run(client.close())
    os._exit(0)
os.wait()
print(run(client.call("app.version")))
"""


@pytest.mark.parametrize("kind", ["Client", "AsyncClient"])
def test_a_client_works_on_both_sides_of_a_fork(rig, kind):
    rig.serve(app=version(1, WAITS))
    said = subprocess.check_output([sys.executable, "-c", FORKER, kind], cwd=rig.folder, timeout=60)
    assert said.split() == [b"1", b"True", b"1", b"1"]
