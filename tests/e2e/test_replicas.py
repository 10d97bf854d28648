"""Replicas: one plugin in several processes, which share its calls and fail one at a time."""

import contextlib
import http.client
import os
import shutil
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from load import Load
from rig import REPO, alive, until, version

import genswap

APP = """
@plugin.setup
def up(ctx: Context):
    if os.path.exists(f"broken {ctx.replica}"): raise OSError("no such device")
    if os.path.exists(f"slow {ctx.replica}"): gate("ready")
    note(f"setup {version()} {ctx.replica}")

@plugin.cleanup
def down(ctx: Context): note(f"cleanup {version()} {ctx.replica} {ctx.reason}")

@plugin.tool
def where(ctx: Context): return ctx.replica

@plugin.tool
def who(ctx: Context): return [ctx.replica, os.getpid()]

@plugin.tool
def nested(ctx: Context): return ctx.call("app.where")

@plugin.tool
def streamed(ctx: Context): yield ctx.replica

@plugin.tool
def waits(ctx: Context):
    note(f"waits {ctx.replica}")
    gate("go", ctx.sleep)
    return ctx.replica

@plugin.tool(retry_on_crash=True)
def safe(): return version()

kept = []
@plugin.tool
def leak(ctx: Context):
    kept.append(b"x" * 200_000_000)
    return ctx.replica
"""
ECHO = REPO / "tests/support/mcp_echo.py"
HOOKS = """
@plugin.hook("settings")
def settings(value): note("settings")

@plugin.hook("saved")
def saved(value, ctx: Context):
    note("saved")
    return ctx.replica

for name in ("session_start", "session_end"):
    @plugin.hook(name)
    def hear(value, ctx: Context, name=name): note(f"{name} {value['session']} {ctx.replica}")
"""


def serve(rig, replicas=3, more="", extra="", words=(), **options):
    rig.config(f"[plugins.app]\nreplicas = {replicas}\n{more}")
    rig.plugin("app", version(1, APP + extra))
    return rig.start(*words, **options)


def pids(rig):
    return rig.client.status().plugins["app"].pids


def notes(rig, word):
    return sorted(each for each in rig.notes() if each.startswith(word))


def kill_and_await_successor(rig, replica):
    old = pids(rig)
    os.kill(old[replica], signal.SIGKILL)
    until(lambda: len(now := pids(rig)) == len(old) and old[replica] not in now)


@pytest.mark.parametrize("fork", ["1", "0"])
def test_each_replica_is_a_process_with_its_own_number_setup_and_cleanup(rig, fork):
    client = serve(rig, env={"GENSWAP_FORK": fork})
    status = client.status().plugins["app"]
    assert (status.replicas, len(set(status.pids)), status.pid) == (3, 3, status.pids[0])
    assert dict(client.call("app.who") for _ in range(3)) == dict(enumerate(status.pids))
    rig.deploy(app=version(2, APP))
    assert notes(rig, "setup") == [f"setup {v} {n}" for v in (1, 2) for n in range(3)]
    until(lambda: not any(map(alive, status.pids)))
    rig.stop()
    assert notes(rig, "cleanup") == [
        f"cleanup {v} {n} {why}" for v, why in ((1, "swap"), (2, "shutdown")) for n in range(3)
    ]


def test_the_default_is_one_replica_with_the_number_0(rig):
    client = rig.serve(app=version(1, APP))
    status = client.status().plugins["app"]
    assert (status.replicas, status.pids, client.call("app.where")) == (1, [status.pid], 0)


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
@pytest.mark.parametrize("count", [1, 2])
def test_cpus_means_those_that_the_supervisor_may_use(rig, count):
    allowed = sorted(os.sched_getaffinity(0))[:count]
    serve(rig, '"cpus"', prefix=["taskset", "-c", ",".join(map(str, allowed))])
    assert len(pids(rig)) == len(allowed)


def test_a_bad_number_is_refused_by_name_and_changes_nothing(rig):
    client = serve(rig, 1, "exclusive = true")
    before = client.status().generation, pids(rig)
    for value in ("0", "-1", "257", "2.0", "true", '"2"', '"CPUS"', "[2]", "2\nexclusive = true"):
        rig.config(f"[plugins.app]\nreplicas = {value}")
        with pytest.raises(genswap.BundleInvalidError, match="replicas") as caught:
            rig.deploy()
        assert "plugins.app" in caught.value.message
    assert (client.status().generation, pids(rig)) == before


def test_the_switch_waits_for_the_last_setup(rig):
    client = serve(rig)
    rig.open("slow 2")
    rig.plugin("app", version(2, APP))
    with ThreadPoolExecutor(1) as pool:
        deploy = pool.submit(rig.deploy)
        until(lambda: len(notes(rig, "setup 2")) == 2)
        assert {client.call("app.version") for _ in range(9)} == {1}
        rig.open("ready")
        deploy.result()
    assert {client.call("app.version") for _ in range(9)} == {2}


def test_one_setup_that_fails_fails_the_deploy_and_names_its_replica(rig):
    client = serve(rig)
    before = pids(rig)
    rig.open("broken 1")
    with pytest.raises(genswap.DeployFailedError, match="no such device") as caught:
        rig.deploy(app=version(2, APP))
    until(lambda: sorted(rig.titled("worker")) == sorted(before))
    assert (pids(rig), client.call("app.version")) == (before, 1)
    assert all(each.endswith("rejected") for each in notes(rig, "cleanup"))
    assert "replica 1" in caught.value.message.lower()


def test_replicas_that_want_one_lock_are_told_of_replicas(rig):
    locks = """
    import fcntl
    @plugin.setup
    def take():
        fcntl.flock(os.open("lock", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    """
    serve(rig, 2)
    with pytest.raises(genswap.DeployFailedError) as caught:
        rig.deploy(app=locks)
    assert "replica" in caught.value.remedy


def test_a_deploy_may_change_the_number_with_no_call_failed(rig):
    serve(rig, 1)
    with Load(rig.state, "app.where") as load:
        for count in (4, 2, 1):
            rig.config(f"[plugins.app]\nreplicas = {count}")
            rig.deploy()
            assert len(pids(rig)) == count
    assert load.failures == []
    until(lambda: rig.titled("worker") == pids(rig))


def test_replicas_run_at_once_though_each_has_one_thread(rig):
    client = serve(rig, more="threads = 1")
    calls = [client.start("app.waits") for _ in range(4)]
    until(lambda: notes(rig, "waits") == ["waits 0", "waits 1", "waits 2"])
    assert [call.info().state for call in calls] == [*["running"] * 3, "queued"]
    rig.open("go")
    assert {call.result() for call in calls} == {0, 1, 2}


def test_a_call_goes_to_the_replica_with_the_least_to_do(rig):
    client = serve(rig)
    calls = [client.start("app.waits") for _ in range(5)]
    until(lambda: len(notes(rig, "waits")) == 5)
    busy = Counter(int(each[-1]) for each in notes(rig, "waits"))
    assert sorted(busy.values()) == [1, 2, 2]
    assert {client.call("app.where") for _ in range(10)} == {min(busy, key=busy.get)}
    assert client.status().plugins["app"].in_flight == len(calls)


def test_the_only_thread_can_call_its_own_plugin_on_another_replica(rig):
    assert serve(rig, 2, "threads = 1").call("app.nested", timeout=30) in (0, 1)


def test_a_hook_runs_once(rig):
    client = serve(rig, extra=HOOKS)
    assert list(client.emit("saved", 0)) == ["app"]
    client.transform("saved", 0)
    assert (notes(rig, "settings"), notes(rig, "saved")) == (["settings"], ["saved"] * 2)


def test_sessions_are_spread_evenly_and_keep_their_calls_and_hooks_at_home(rig):
    client = serve(rig, extra=HOOKS)
    sessions = [client.open_session(f"s{n}") for n in range(6)]
    homes = [session.call("app.where") for session in sessions]
    assert Counter(homes) == {0: 2, 1: 2, 2: 2}
    sessions[0].start("app.waits")  # Its replica is now the busiest.
    for session, home in zip(sessions, homes, strict=True):
        assert home == session.call("app.where") == session.call("app.nested")
        assert home == session.transform("saved", -1) == session.emit("saved", -1)["app"].value
        assert home == session.start("app.where", durable=True).result()
        assert [home] == list(session.stream("app.streamed"))
    sessions[1].end()
    assert client.open_session("s6").call("app.where") == homes[1]
    rig.stop()
    for name in ("session_start", "session_end"):
        expected = [f"{name} s{n} {home}" for n, home in enumerate([*homes, homes[1]])]
        assert notes(rig, name) == expected


def test_a_session_waits_for_its_busy_replica_and_holds_up_no_other(rig):
    client = serve(rig, 2, "threads = 1")
    session = client.open_session()
    first, second = session.start("app.waits"), session.start("app.where")
    other = client.call("app.where", timeout=30)
    assert second.info().state == "queued"
    rig.open("go")
    assert first.result() == second.result() == 1 - other


def test_a_session_keeps_its_process_when_another_plugin_is_swapped(rig):
    client = serve(rig)
    sessions = [client.open_session() for _ in range(3)]
    before = [session.call("app.who") for session in sessions]
    rig.deploy(other=version(1))
    assert [session.call("app.who") for session in reversed(sessions)] == before[::-1]


def test_a_crash_fails_only_the_calls_in_that_process(rig):
    client = serve(rig)
    before, calls = pids(rig), [client.start("app.waits") for _ in range(3)]
    until(lambda: len(notes(rig, "waits")) == 3)
    kill_and_await_successor(rig, 1)
    rig.open("go")
    survivors = []
    for call in calls:
        with contextlib.suppress(genswap.WorkerCrashedError):
            survivors.append(call.result())
    assert (sorted(survivors), pids(rig)[::2]) == ([0, 2], before[::2])
    assert rig.logged("worker_crashed")["replica"] == rig.logged("worker_restarted")["replica"] == 1
    assert notes(rig, "setup") == ["setup 1 0", "setup 1 1", "setup 1 1", "setup 1 2"]


def test_crashes_under_load_refuse_no_call(rig):
    serve(rig, 2)
    with Load(rig.state, "app.version") as plain, Load(rig.state, "app.safe") as safe:
        for replica in (0, 1, 0, 0, 1, 1):
            kill_and_await_successor(rig, replica)
    assert {error.code for error in plain.failures} <= {"WORKER_CRASHED"} and safe.failures == []


def test_one_replica_that_cannot_come_back_costs_nobody_a_call(rig):
    client = serve(rig, 2, words=("--http", "127.0.0.1:0"))
    sessions = [client.open_session() for _ in range(2)]
    assert {session.call("app.where") for session in sessions} == {0, 1}
    rig.open("broken 0")
    lost, other = pids(rig)
    os.kill(lost, signal.SIGKILL)
    assert rig.logged("worker_backoff", 2)["replica"] == 0
    assert {caller.call("app.where") for caller in (client, *sessions) * 5} == {1}
    status = client.status().plugins["app"]
    assert (status.state, status.pid, status.pids, status.replicas) == ("ready", other, [other], 2)
    assert "(1 of 2)" in rig.cli("status").stdout
    link = http.client.HTTPConnection("127.0.0.1", rig.logged("serving_http")["port"])
    with contextlib.closing(link):
        link.request("GET", "/metrics")
        assert b'genswap_plugin_replicas{plugin="app"} 1.0' in link.getresponse().read()
    assert any("app" in each["message"] for each in rig.findings())
    (rig.folder / "broken 0").unlink()
    until(lambda: len(pids(rig)) == 2)
    assert {session.call("app.where") for session in sessions} == {1}


def test_the_plugin_is_unavailable_only_once_every_replica_is_down(rig):
    client = serve(rig, 2)
    for replica, pid in enumerate(pids(rig)):
        rig.open(f"broken {replica}")
        os.kill(pid, signal.SIGKILL)
    until(lambda: {each["replica"] for each in rig.log("worker_backoff")} == {0, 1})
    with pytest.raises(genswap.PluginUnavailableError):
        client.call("app.where", timeout=30)
    (rig.folder / "broken 1").unlink()
    assert client.start("app.where", durable=True).result() == 1


def test_max_memory_is_for_each_process_and_replaces_only_the_one_that_passes_it(rig):
    client = serve(rig, 2, 'max_memory = "150MiB"')
    before = pids(rig)
    with Load(rig.state, "app.version", callers=1) as load:
        leaky = client.call("app.leak")
        until(lambda: not alive(before[leaky]))
    assert (load.failures, pids(rig)[1 - leaky]) == ([], before[1 - leaky])
    assert notes(rig, "cleanup") == [f"cleanup 1 {leaky} replaced"]


def test_each_replica_of_a_command_has_a_server_of_its_own(rig):
    rig.config(f"[plugins.app]\nreplicas = 2\ncommand = {[sys.executable, str(ECHO)]!r}")
    client = rig.start()
    assert [len(psutil.Process(pid).children()) for pid in pids(rig)] == [1, 1]
    kill_and_await_successor(rig, 0)
    for _ in range(4):
        client.call("app.act")
