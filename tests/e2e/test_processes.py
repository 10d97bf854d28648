"""Crashes, restarts, signals and orphans: guarantee 6, and what a restart serves."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time

import psutil
import pytest
from commands import GENSWAP
from rig import alive, can_unshare, until, version

import genswap
from genswap import Supervisor

SLEEPERS = """
import subprocess
@plugin.tool
def sleepers():
    ways = [{}, {"process_group": 0, "env": {}}, {"start_new_session": True}]
    ways += [{"start_new_session": True, "env": {}}] * (sys.platform == "linux")
    pids = [subprocess.Popen(["/bin/sleep", "600"], **way).pid for way in ways]
    return pids + [daemon(1), daemon(2), *[daemon(2, TITLED)] * (sys.platform == "linux")]
TITLED = "import setproctitle as it, time; it.setproctitle('x' * 9999); print(); time.sleep(600)"
def daemon(forks, program=None):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.setsid()
        if forks == 2 and os.fork(): os._exit(0)
        os.write(writer, f"{os.getpid()}".encode() + b"\\n" * (program is None))
        os.dup2(writer, 1)
        if program: os.execv(sys.executable, [sys.executable, "-u", "-c", program])
        time.sleep(600)
    if forks == 2: os.waitpid(child, 0)
    return int(open(reader).readline())
"""
HOLDS_GIL = """
@plugin.tool
def hog(seconds: int):
    import ctypes
    note("hogging")
    ctypes.PyDLL(None).sleep(seconds)
    return os.getpid()
"""
CLEANS = "@plugin.cleanup\ndef down(ctx): note(f'cleanup {ctx.reason}')"


def test_a_crash_fails_its_call_once_and_the_worker_comes_back(rig):
    client = rig.serve(app=version(1, "@plugin.tool\ndef die(): note('effect'); os._exit(9)"))
    with pytest.raises(genswap.WorkerCrashedError) as caught:
        client.call("app.die")
    assert caught.value.details == {"plugin": "app", "exit_code": 9}
    assert (client.call("app.version"), rig.notes()) == (1, ["effect"])
    assert client.status().plugins["app"].restarts == 1
    assert rig.logged("worker_crashed")["exit_code"] == 9


def test_a_crash_loop_backs_off_refuses_at_once_and_recovers(rig):
    flaky = """
    import threading
    @plugin.setup
    def up():
        if os.path.exists("flag"):
            threading.Timer(0.2, os._exit, [1]).start()
    """
    client = rig.serve(app=version(1, flaky))
    rig.open("flag")
    os.kill(rig.pid("app"), signal.SIGKILL)
    rig.logged("worker_backoff", 5)
    assert [each["delay"] for each in rig.log("worker_backoff")[:5]] == [0.1, 0.2, 0.4, 0.8, 1.6]
    with pytest.raises(genswap.PluginUnavailableError):
        client.call("app.version")
    assert client.status().plugins["app"].state == "backoff"
    (rig.folder / "flag").unlink()
    until(lambda: client.status().plugins["app"].state == "ready")
    assert client.call("app.version") == 1


@pytest.mark.parametrize("end", ["swap", "stop", "worker killed", "supervisor killed"])
def test_no_descendant_is_left(rig, end):
    client = rig.serve(app=SLEEPERS, other=SLEEPERS)
    doomed, spared = client.call("app.sleepers"), client.call("other.sleepers")
    if end == "swap":
        rig.deploy(app=version(2))
    elif end == "worker killed":
        os.kill(rig.pid("app"), signal.SIGKILL)
    else:
        doomed, spared = rig.family(), []
        rig.stop() if end == "stop" else rig.kill()
    until(lambda: not any(map(alive, doomed)))
    assert all(map(alive, spared))


def test_a_daemon_that_a_preloaded_library_starts_ends_with_the_supervisor(rig):
    starts = "import subprocess as it\nPID = it.Popen(['sleep', '600'], start_new_session=True).pid"
    rig.file("library.py", starts, rig.folder / "libs")
    rig.config("[plugins.app]\npreload = ['library']")
    rig.plugin("app", "@plugin.tool\ndef pid(): return sys.modules['library'].PID")
    pid = rig.start(env={"PYTHONPATH": str(rig.folder / "libs")}).call("app.pid")
    for template in rig.titled("template"):
        os.kill(template, signal.SIGKILL)  # So that the daemon has no parent to be found by.
    rig.stop()
    until(lambda: not alive(pid))


def test_a_killed_supervisor_takes_along_workers_that_import_or_hold_the_gil(rig):
    client = rig.serve(app=HOLDS_GIL)
    call = client.start("app.hog", {"seconds": 600})
    rig.noted("hogging")
    rig.plugin("slow", "note('importing'); time.sleep(600)")
    deploy = subprocess.Popen([*GENSWAP, "deploy", rig.bundle, "--state", rig.state])
    rig.noted("importing")
    family = rig.family()
    rig.kill()
    until(lambda: not any(map(alive, family)))
    with pytest.raises(genswap.SupervisorUnavailableError) as caught:
        call.result()
    assert caught.value.details == {"sent": True}
    assert deploy.wait() == 4


def test_busy_is_not_dead(rig):
    client = rig.serve(app=HOLDS_GIL)
    pid, call = rig.pid("app"), client.start("app.hog", {"seconds": 15})
    rig.noted("hogging")
    assert client.status().plugins["app"].in_flight == 1
    assert call.result() == pid


def test_a_second_supervisor_is_refused_and_a_restart_after_a_kill_works(rig):
    client = rig.serve(app=version(1))
    refused = rig.cli("run", rig.bundle, code=1)
    assert f"pid {rig.process.pid}" in refused.stderr
    assert client.call("app.version") == 1
    rig.kill()
    users_own = rig.file("sockets/notes.txt", "", rig.state)  # `--state` may name any folder.
    assert rig.start().call("app.version") == 1 and users_own.exists()


def test_a_request_to_an_absent_supervisor_is_never_delivered_later(rig):
    client = rig.serve(app=version(1))
    rig.plugin("app", version(2), rig.folder / "next")
    for end in (rig.stop, rig.kill):
        client.events()  # An open request must not hide the loss.
        end()
        assert rig.json("deploy", "next", code=4)["error"]["details"] == {"sent": False}
        with pytest.raises(genswap.SupervisorUnavailableError) as caught:
            client.deploy(rig.folder / "next")
        assert caught.value.details == {"sent": False}
        assert rig.start().call("app.version") == 1


def test_a_restart_undoes_no_deploy_or_rollback_and_takes_up_an_edit(rig):
    client = rig.serve(app=version(1))
    rig.plugin("app", version(2), rig.folder / "next")
    client.deploy(rig.folder / "next")
    shutil.rmtree(rig.folder / "next")
    rig.kill()
    assert rig.start().call("app.version") == 2
    rig.deploy(app=version(3))
    client.rollback()
    rig.kill()
    assert rig.start().call("app.version") == 2
    rig.stop()
    assert rig.serve(app=version(4)).call("app.version") == 4
    rig.stop()
    assert rig.start(bundle=False).call("app.version") == 4


def test_a_deploy_that_was_answered_as_failed_is_not_live_after_a_kill(rig):
    client = rig.serve(app=version(1))
    rig.plugin("app", version(2, "assert os.path.exists('ok')"), rig.folder / "next")
    with pytest.raises(genswap.DeployFailedError):
        client.deploy(rig.folder / "next")
    rig.kill()
    rig.open("ok")
    assert rig.start().call("app.version") == 1


def test_a_broken_bundle_at_start_serves_the_last_good_one_or_exits(rig):
    rig.plugin("app", "raise ValueError('broken')")
    assert "broken" in rig.cli("run", rig.bundle, code=1).stderr
    rig.serve(app=version(1))
    rig.stop()
    client = rig.serve(app="raise ValueError('broken')")
    assert (client.call("app.version"), client.status().last_deploy.ok) == (1, False)
    assert "broken" in rig.logged("serving_last_good")["error"]
    assert "broken" in rig.cli("doctor", code=1).stdout


def test_a_restart_does_not_take_a_half_saved_plugin_for_a_removal(rig):
    rig.serve(app=version(1), other=version(1))
    rig.stop()
    rig.file("app.py", "")
    client = rig.start()
    assert client.call("app.version") == 1
    assert client.status().last_deploy.error["code"] == "BUNDLE_INVALID"


def test_a_child_supervisor_serves_its_bundle_or_with_none_what_was_live(rig):
    rig.plugin("app", version(1))
    rig.plugin("app", version(2), rig.folder / "later")
    with Supervisor(rig.bundle, state=rig.state):
        rig.client.deploy(rig.folder / "later")
    for bundle, served, deploys in ((None, 2, 2), (rig.bundle, 1, 3), (rig.bundle, 1, 3)):
        with Supervisor(bundle, state=rig.state) as supervisor, supervisor.client() as client:
            assert (client.call("app.version"), len(client.history())) == (served, deploys)


def test_a_newer_state_folder_is_refused_and_left_alone(rig):
    rig.serve(app=version(1))
    rig.stop()
    with sqlite3.connect(rig.state / "journal.sqlite") as db:
        db.execute("PRAGMA user_version = 99")
    db.close()
    before = (rig.state / "journal.sqlite").read_bytes()
    assert "Upgrade genswap" in rig.cli("run", rig.bundle, code=1).stderr
    assert (rig.state / "journal.sqlite").read_bytes() == before


def test_ctrl_c_to_the_whole_group_is_a_clean_stop(rig):
    waits = "\n@plugin.tool\ndef wait(ctx): note('job'); gate('go', ctx.sleep); return ctx.attempt"
    job = rig.serve(app=CLEANS + waits).start("app.wait", durable=True)
    rig.noted("job")
    os.killpg(rig.process.pid, signal.SIGINT)
    assert rig.process.wait() == 0
    assert rig.notes() == ["job", "cleanup shutdown"]
    assert "Traceback" not in rig.stderr() and not rig.log("worker_restarted")
    rig.open("go")
    rig.start()
    assert job.result() == 2


def test_a_second_signal_stops_at_once(rig):
    rig.config("drain_budget = 600")
    rig.serve(app="@plugin.cleanup\ndef down(): note('cleaning'); time.sleep(600)")
    family = rig.family()
    rig.process.terminate()
    rig.noted("cleaning")
    rig.process.terminate()
    assert rig.process.wait(20) == 0
    assert not any(map(alive, family))


def test_sighup_deploys_the_bundle_again(rig):
    client = rig.serve(app=version(1))
    rig.plugin("app", version(2))
    rig.process.send_signal(signal.SIGHUP)
    until(lambda: client.call("app.version") == 2)


def test_the_host_gets_its_environment_and_gives_its_exit_code(rig):
    rig.plugin("app", version(7, CLEANS))
    host = (
        "import os, genswap\n"
        "client = genswap.Client(generation=os.environ['GENSWAP_GENERATION'])\n"
        "raise SystemExit(client.call('app.version'))"
    )
    rig.cli("run", rig.bundle, "--", sys.executable, "-c", host, code=7)
    assert rig.notes() == ["cleanup shutdown"]
    assert "cannot be started" in rig.cli("run", rig.bundle, "--", "no-such-host", code=1).stderr


def test_at_a_stop_the_host_gets_sigterm_first_and_can_still_call(rig):
    rig.config("drain_budget = 20")
    rig.plugin("app", CLEANS + "\n@plugin.tool\ndef say(text): note(text)")
    host = (
        "import signal, genswap\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n"
        "genswap.Client().call('app.say', {'text': 'hello'})\n"
        "signal.sigwait([signal.SIGTERM])\n"
        "genswap.Client().call('app.say', {'text': 'goodbye'})"
    )
    rig.start("--", sys.executable, "-c", host)
    rig.noted("hello")
    rig.stop("restart")
    assert rig.notes() == ["hello", "goodbye", "cleanup restart"]


def test_a_child_supervisor_outlives_its_thread_and_raises_for_a_broken_bundle(rig):
    rig.plugin("app", version(1))
    supervisor = Supervisor(rig.bundle, state=rig.state)
    thread = threading.Thread(target=supervisor.__enter__)
    thread.start()
    thread.join()
    pid = supervisor.pid
    assert supervisor.client().call("app.version") == 1
    with pytest.raises(genswap.StorageFailedError, match="already running"):
        Supervisor(rig.bundle, state=rig.state).__enter__()
    supervisor.stop()
    assert not alive(pid)
    rig.plugin("app", "raise ValueError")
    with pytest.raises(genswap.DeployFailedError), supervisor:
        pass


def test_a_child_supervisor_ends_with_a_killed_host(rig):
    rig.plugin("app", CLEANS)
    host = (
        "import genswap, os\n"
        "print(genswap.Supervisor('plugins').__enter__().pid, flush=True)\n"
        "os.kill(os.getpid(), 9)"
    )
    pid = subprocess.run(
        [sys.executable, "-c", host], cwd=rig.folder, stdout=subprocess.PIPE
    ).stdout
    until(lambda: not alive(int(pid)))
    assert rig.notes() == ["cleanup shutdown"]


@pytest.mark.skipif(not can_unshare("-rpf", "--mount-proc"), reason="needs PID namespaces")
def test_as_the_first_process_of_a_namespace_it_reaps_and_drains(rig):
    orphans = "\n@plugin.tool\ndef orphans(): os.system('(sleep 0; echo done >> notes) & exit')"
    rig.plugin("app", CLEANS + orphans)
    client = rig.start(prefix=["unshare", "-rpf", "--mount-proc", "--kill-child"])
    assert client.status().pid == 1
    (supervisor,) = psutil.Process(rig.process.pid).children()
    client.call("app.orphans")
    rig.noted("done")
    until(lambda: all(map(alive, rig.family())))
    supervisor.terminate()
    assert rig.process.wait() == 0
    assert rig.notes() == ["done", "cleanup shutdown"]


def test_a_log_that_nobody_reads_holds_nothing_up(rig):
    rig.plugin("app", "@plugin.tool\ndef chatter(): print('x' * 1000); return time.time()")
    command = [*GENSWAP, "run", rig.bundle, "--state", rig.state]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while json.loads(process.stderr.readline())["event"] != "generation_live":
            pass
        assert all(rig.client.call("app.chatter") <= time.time() for _ in range(3000))
        rig.client.stop()
        assert process.wait(20) == 0


def test_a_job_never_runs_twice_at_once_across_a_kill(rig):
    locks = """
    @plugin.tool(retries=0)
    def alone(ctx: Context):
        import fcntl, subprocess
        lock = open("lock", "w")
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if ctx.attempt < 4:
            subprocess.Popen(["sleep", "600"], pass_fds=[lock.fileno()], start_new_session=True)
            note("running")
            __import__("ctypes").PyDLL(None).sleep(600)
        return ctx.attempt
    """
    job = rig.serve(app=locks).start("app.alone", durable=True)
    for count in (1, 2, 3):
        rig.noted("running", count)
        rig.kill()
        rig.start()
    assert job.result() == 4


def test_disk_use_stays_bounded_through_failed_deploys_and_kills(rig):
    for name in (".venv/lib", ".git/pack", "env/pyvenv.cfg"):
        os.truncate(rig.file(name, ""), 2**30)
    rig.serve(app=version(0))
    for number in range(30):
        # One file that rides in the journal and one that does not, both new each time.
        (rig.bundle / "small").write_bytes(os.urandom(1_000_000))
        (rig.bundle / "large").write_bytes(os.urandom(4_000_000))
        if number % 3:
            rig.deploy(app=version(number))
        else:
            with pytest.raises(genswap.DeployFailedError):
                rig.deploy(app="raise ValueError")
        if number % 7 == 6:
            rig.kill()
            rig.start(bundle=False)

    def used():
        return int(subprocess.run(["du", "-sk", rig.state], capture_output=True).stdout.split()[0])

    until(lambda: used() * 1024 < 13 * 5_000_000)  # Ten stored, the live copy, the spare, the log.
    assert rig.client.call("app.version") == 29


def test_a_stop_from_another_thread_ends_the_wait_for_the_start(rig):
    rig.plugin("app", '@plugin.setup\ndef slow():\n    gate("never")')
    supervisor, errors = Supervisor(rig.bundle, state=rig.state), []

    def enter():
        try:
            supervisor.__enter__()
        except genswap.GenswapError as error:
            errors.append(error.code)

    threading.Thread(target=enter, daemon=True).start()
    until((rig.state / "endpoint").exists)
    supervisor.stop()
    assert until(lambda: errors) == ["SUPERVISOR_UNAVAILABLE"]
