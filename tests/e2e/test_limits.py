"""Running out of descriptors, processes or memory is a refusal that names the limit."""

import contextlib
import http.client
import os
import resource
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
from raw import Raw
from rig import PATIENCE, can_unshare, frozen, limited, until, version

import genswap

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@contextlib.contextmanager
def flood(count, address, wait=True):
    """So many connections that say nothing, or as many as the system lets queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < count + 500:
        pytest.skip("needs a higher limit on descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count + 500), hard))
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
            link = stack.enter_context(socket.socket(family))
            link.setblocking(wait and isinstance(address, str))
            link.connect_ex(address)
        yield


def answers_a_new_client(address, **options):
    with genswap.Client(address, **options) as client, contextlib.suppress(genswap.GenswapError):
        return client.call("app.version")


@linux_only
def test_the_soft_limit_is_raised(rig):
    rig.plugin("app", version(1))
    rig.start(prefix=limited("-S -n 256"))
    soft, hard = psutil.Process(rig.process.pid).rlimit(psutil.RLIMIT_NOFILE)
    assert soft == min(hard, 65_536)


@pytest.mark.parametrize("limit", [256, 4096], ids=["through the relay", "accepted by ZeroMQ"])
def test_a_flood_of_clients_is_refused_and_leaves_room_for_a_swap(rig, limit):
    rig.plugin("app", version(1))
    client = rig.start(prefix=limited(f"-n {limit}"))
    with flood(limit + 50, str(rig.socket_file())):
        assert rig.logged("connections_refused")["descriptor_limit"] == limit
        with (
            genswap.Client(rig.state) as late,
            pytest.raises(
                genswap.SupervisorUnavailableError,
                match=r"closed the connection|connections waiting",
            ),
        ):
            while late.call("app.version"):  # A request may slip in before the hang-up.
                pass
        rig.deploy(app=version(2))
        assert client.call("app.version") == 2
    assert until(lambda: answers_a_new_client(rig.state)) == 2
    until(lambda: rig.problems() == set())


@linux_only
def test_a_supervisor_whose_queue_of_connections_is_full_is_not_called_absent(rig):
    rig.serve(app=version(1))
    with contextlib.ExitStack() as connections, frozen(rig.process.pid):
        connections.enter_context(flood(1100, str(rig.socket_file()), wait=False))
        assert "too many connections waiting" in rig.cli("status", code=4).stderr
    assert until(lambda: answers_a_new_client(rig.state)) == 1


def test_through_the_relay_large_values_disconnects_and_the_last_reply_all_arrive(rig):
    waits = "@plugin.tool\ndef waits(ctx):\n try: note('in'); ctx.sleep(600)\n finally: note('out')"
    rig.plugin("app", f"{waits}\n@plugin.tool\ndef echo(value): return value")
    client = rig.start(prefix=limited("-n 256"))
    value = os.urandom(20_000_000)
    assert client.call("app.echo", {"value": value}) == value
    with Raw(rig.state) as raw:
        raw.send("call", name="app.waits")
        rig.noted("in")
    rig.noted("out")
    rig.stop()


def test_a_flood_on_the_remote_port_and_on_the_probes_starves_nobody(rig):
    rig.cli("keygen", "keys", "--client", "app", state=False)
    rig.plugin("app", version(1))
    words = ("--listen", "tcp://127.0.0.1:*", "--keys", "keys", "--http", "127.0.0.1:0")
    rig.start(*words, prefix=limited("-n 256"))
    endpoint, probes = rig.logged("listening")["endpoint"], rig.logged("serving_http")["port"]
    with flood(300, ("127.0.0.1", probes)):
        link = http.client.HTTPConnection("127.0.0.1", probes, timeout=30)
        with contextlib.closing(link):
            link.request("GET", "/healthz")
            assert link.getresponse().status == 200
        assert answers_a_new_client(rig.state) == 1
    with flood(300, ("127.0.0.1", int(endpoint.rpartition(":")[2]))):
        rig.logged("connections_refused")
        rig.deploy(app=version(2))
        assert answers_a_new_client(rig.state) == 2
    key = rig.folder / "keys/app.key_secret"
    assert until(lambda: answers_a_new_client(endpoint, key=key)) == 2


def deploy_too_many(rig, count):
    """The error, once it is clear that the old generation serves on and can still be swapped."""
    for number in range(count):
        rig.plugin(f"p{number}", version(number))
    with pytest.raises(genswap.DeployFailedError) as caught:
        rig.deploy()
    assert caught.value.details["phase"] == "start" and "Fix the plugin" not in str(caught.value)
    assert rig.client.call("app.version") == 1
    for path in rig.bundle.glob("p*.py"):
        path.unlink()
    until(lambda: len(rig.family()) <= 4)
    rig.deploy(app=version(2))
    assert answers_a_new_client(rig.state) == 2
    return caught.value


def test_too_many_plugins_for_the_descriptors(rig):
    rig.plugin("app", version(1))
    rig.start(prefix=limited("-n 256"))
    error = deploy_too_many(rig, 80)
    assert "256" in error.message and "ulimit -n" in error.remedy


@pytest.fixture
def few_processes(rig):
    """A limit of 40 that counts only this supervisor's. It does not bind root."""
    if os.getuid() == 0 and shutil.which("setpriv"):
        rights = ("--inh-caps=+dac_override", "--ambient-caps=+dac_override")
        prefix = ["setpriv", f"--reuid={60_000 + os.getpid() % 5000}", *rights]
    elif os.getuid() != 0 and can_unshare("-r"):
        prefix = ["unshare", "-r"]
    else:
        pytest.skip("needs setpriv or a user namespace")
    if subprocess.run([*prefix, sys.executable, "-V"], capture_output=True).returncode:
        pytest.skip("cannot change the user")
    return [*prefix, *limited("-u 40")]


def test_too_many_plugins_for_the_limit_on_processes(rig, few_processes):
    rig.plugin("app", version(1))
    rig.start(prefix=few_processes)
    error = deploy_too_many(rig, 20)
    assert "no process or thread" in error.message and "ulimit -u" in error.remedy


def test_a_limit_that_is_too_low_to_start_under_is_named(rig, few_processes):
    rig.plugin("app", version(1))
    for option in ("-n 24", "-n 70", "-u 7", "-u 12"):
        assert rig.launch(prefix=[*few_processes, *limited(option)]).wait(PATIENCE) == 1
        assert f"ulimit {option[:2]}" in rig.stderr().splitlines()[-1]


def test_a_worker_that_can_have_no_more_threads_refuses_calls_and_still_cleans_up(
    rig, few_processes
):
    hogs = """
    import threading
    @plugin.tool
    def hog():
        try:
            while True: threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        except RuntimeError: pass
    @plugin.tool
    async def later(): pass
    @plugin.cleanup
    def down(): note("cleaned")
    """
    rig.plugin("app", hogs)
    client = rig.start(prefix=few_processes)
    until(lambda: rig.titled("spare"))

    def is_refused():
        client.call("app.hog")
        return "processes" in rig.problems()

    until(is_refused)
    with pytest.raises(genswap.OverloadedError, match="ulimit -u"):
        client.call("app.later")
    rig.stop()
    assert rig.notes() == ["cleaned"]


def test_a_client_that_has_no_descriptor_left_names_the_limit(rig):
    rig.serve(app=version(1))
    hoards = """
    import asyncio, genswap
    async def main():
        clients = []
        try:
            while True:
                clients.append(genswap.AsyncClient("state"))
                await clients[-1].status()
        except genswap.GenswapError as error:
            print(error)
    asyncio.run(main())
    """
    command = [*limited("-n 64"), sys.executable, rig.file("hoards.py", hoards, rig.folder)]
    assert "ulimit -n" in subprocess.check_output(command, cwd=rig.folder, text=True)


@contextlib.contextmanager
def growing_under(megabytes, rig):
    def peak():
        with open(f"/proc/{rig.process.pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1000

    before = peak()
    yield
    assert peak() - before < megabytes


@linux_only
def test_a_bundle_is_not_held_in_memory_at_a_deploy_or_a_rollback(rig):
    size = "@plugin.tool\ndef size(): return os.path.getsize(os.path.dirname(__file__) + '/d/149')"
    client = rig.serve(app=size)
    (rig.bundle / "d").mkdir()
    for number in range(150):
        (rig.bundle / f"d/{number}").write_bytes(number.to_bytes() * 10**6)
    with growing_under(75, rig):
        rig.deploy()
        shutil.rmtree(rig.bundle / "d")
        rig.deploy()
        until(lambda: len(os.listdir(rig.state / "generations")) == 2)
        client.rollback()
        assert client.call("app.size") == 10**6


@linux_only
@pytest.mark.parametrize("is_gated", [False, True], ids=["plain", "behind a slow gate"])
def test_queued_jobs_keep_their_arguments_on_disk_and_their_order(rig, is_gated):
    rig.config("[plugins.app]\nthreads = 1\n[plugins.gate]\nthreads = 1")
    hook = "@plugin.hook('before_call', timeout=None)\ndef check(call, ctx): gate('go', ctx.sleep)"
    takes = """
    @plugin.tool
    def take(data: bytes, ctx: Context):
        gate("go", ctx.sleep); note(data[0]); return len(data)
    """
    client = rig.serve(app=takes, gate=hook if is_gated else "")
    with growing_under(75, rig):
        sizes = [10**6] * 150 + [1]
        jobs = [
            client.start("app.take", {"data": number.to_bytes() * size}, durable=True)
            for number, size in enumerate(sizes)
        ]
    assert jobs[100].cancel()
    rig.kill()
    rig.start()
    rig.logged("jobs_restored")
    assert psutil.Process(rig.process.pid).memory_info().rss < 130 * 10**6
    rig.deploy(app=version(2, takes))
    rig.open("go")
    del jobs[100], sizes[100]
    assert [job.result() for job in jobs] == sizes
    # The first was running in the old worker, and so may end at any time.
    assert [it for it in map(int, rig.notes()) if it] == [*range(1, 100), *range(101, 151)]


def test_a_coroutines_job_does_not_wait_behind_a_long_queue_of_plain_ones(rig):
    rig.config("[plugins.app]\nthreads = 2")
    holds = "@plugin.tool\ndef hold(data, ctx): gate('go', ctx.sleep)"
    client = rig.serve(app=f"{holds}\n@plugin.tool\nasync def quick(): return 1")
    for _ in range(15):
        client.start("app.hold", {"data": bytes(2**20)}, durable=True)
    assert client.start("app.quick", durable=True).result() == 1
    assert client.status().plugins["app"].queued == 13


def test_a_plugins_own_error_is_not_taken_for_the_limit_on_processes(rig):
    rig.serve(app=version(1))
    with pytest.raises(genswap.DeployFailedError, match="failed in import"):
        rig.deploy(app="raise RuntimeError('lock: Resource temporarily unavailable')")


@linux_only
def test_a_plugin_cannot_talk_faster_than_the_supervisor_reads(rig):
    floods = """
    import os, signal, threading
    @plugin.tool
    def flood(ctx):
        sent, sent_while_frozen = 0, []
        def thaw():
            sent_while_frozen.append(sent)
            os.kill(os.getppid(), signal.SIGCONT)
        os.kill(os.getppid(), signal.SIGSTOP)
        (timer := threading.Timer(0.5, thaw)).start()
        for sent in range(200): ctx.progress("x" * 100_000)
        timer.join()
        return sent_while_frozen[0]
    """
    assert rig.serve(app=floods).call("app.flood") < 50


@linux_only
def test_a_log_record_is_capped_whole_and_so_is_a_flood_of_them(rig):
    shouts = """
    @plugin.tool
    def once(ctx): ctx.log.info("huge", **{f"f{n}": "x" * 30_000 for n in range(5000)})
    @plugin.tool
    def often(ctx):
        for _ in range(2000): ctx.log.info("x" * 30_000, a="x" * 30_000, b="x" * 30_000)
    """
    client = rig.serve(app=shouts)
    with growing_under(100, rig):
        client.call("app.once")
        record = rig.logged("plugin_log")
        client.call("app.often")
    assert (list(record["fields"]), record["cut"]) == (
        ["f0", "f1", "f2"],
        "4,997 more fields were cut",
    )
