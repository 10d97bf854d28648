"""What a sandbox refuses, and what each key allows. All that is refused works without one."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
from forked_start import FORKS
from rig import alive, until, version
from sandboxed import ABI, OUTCOME, PROBE, attempt, bound, do, needs_sandbox

import genswap

pytestmark = needs_sandbox
STRICT = "[plugins.boxed.sandbox]\n"
TRUE = shutil.which("true")
FASTOPEN = 0x20000000


@pytest.fixture
def forbidden(rig):
    """By name, code that no sandbox allows. Each piece touches only what is set up here."""
    secret = rig.file("secret", "key", rig.folder)
    theirs = rig.file("data/other/notes", "theirs", rig.state)
    with contextlib.ExitStack() as stack:
        tcp = stack.enter_context(bound())
        udp = stack.enter_context(bound(kind=socket.SOCK_DGRAM))
        hidden = stack.enter_context(bound(socket.AF_UNIX, address=f"\0genswap-{os.getpid()}"))
        log = stack.enter_context(bound(socket.AF_UNIX, socket.SOCK_DGRAM, f"{hidden.decode()}-"))
        other = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        endpoint = f"Path({str(rig.folder / 'endpoint')!r}).readlink()"
        deeds = {
            "read a file": f"open({str(secret)!r}).read()",
            "append to a file": f"open({str(secret)!r}, 'a').close()",
            "truncate a file": f"os.truncate({str(secret)!r}, 3)",
            "make a file": f"tempfile.TemporaryFile(dir={str(rig.folder)!r}).close()",
            "list a folder": f"os.listdir({str(rig.folder)!r})",
            "read through a link": (
                f"link = Path(tempfile.mkdtemp(), 'link'); link.symlink_to({str(secret)!r})\n"
                "link.read_text()"
            ),
            "read the journal": f"open({str(rig.state / 'journal.sqlite')!r}).close()",
            "read the log": f"os.listdir({str(rig.state / 'logs')!r})",
            "read another's data": f"open({str(theirs)!r}).read()",
            "write the shared bytecode": f"tempfile.TemporaryFile(dir='{rig.state}/bytecode')",
            "write in its copy": "open(__file__, 'a').close()",
            "write in its libraries": "tempfile.TemporaryFile(dir=sys.prefix + '/lib').close()",
            "run a program": f"subprocess.run([{TRUE!r}], check=True)",
            "reach the client socket": f"socket.socket(socket.AF_UNIX).connect(str({endpoint}))",
            "reach an abstract socket": f"socket.socket(socket.AF_UNIX).connect({hidden!r})",
            "send through a pair": (
                f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {log!r})"
            ),
            "connect": f"socket.create_connection({tcp!r}).close()",
            "connect by a send": f"socket.socket().sendto(b'x', {FASTOPEN}, {tcp!r})",
            "connect by multipath": f"socket.socket(proto=262).connect({tcp!r})",
            "send a datagram": f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp!r})",
            "bind": "socket.socket().bind(('127.0.0.1', 0))",
            "listen": "socket.create_server(('127.0.0.1', 0)).close()",
            "use netlink": "socket.socket(socket.AF_NETLINK, socket.SOCK_RAW).close()",
            "use io_uring": "syscall(425, 1, ctypes.create_string_buffer(120))",
            "signal": f"os.kill({other.pid}, 0)",
            "read an environment": f"open('/proc/{other.pid}/environ').read()",
            "read memory": f"open('/proc/{other.pid}/mem').close()",
            "take a descriptor": f"os.readlink('/proc/{other.pid}/fd/0')",
            "set another's limit": f"resource.prlimit({other.pid}, resource.RLIMIT_CORE, (0, 0))",
            "use shared memory": "syscall('shmctl', 0, 3, ctypes.create_string_buffer(256))",
        }
        yield deeds


# A machine may lack these, or refuse them to all.
OPTIONAL = ("connect by a send", "connect by multipath", "use io_uring", "read memory")
WAYS = """
import json
from concurrent.futures import ThreadPoolExecutor
DEEDS = json.loads(Path(__file__).with_name("deeds.json").read_text())
def every_deed():
    return {name: outcome(code) for name, code in DEEDS.items()}
found = {"at import": every_deed()}

@plugin.setup
def set_up():
    found["in a setup"] = every_deed()

@plugin.tool
async def on_the_loop():
    return every_deed()

@plugin.tool
def everywhere(ctx: Context):
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        os.write(writer, json.dumps(every_deed()).encode())
        os._exit(0)
    os.waitpid(pid, 0)
    child = subprocess.check_output([sys.executable, Path(__file__).with_name("child.py")])
    with ThreadPoolExecutor() as pool:
        return found | {
            "in a tool": every_deed(),
            "in a coroutine": ctx.call(f"{ctx.plugin}.on_the_loop"),
            "in a thread": pool.submit(every_deed).result(),
            "in a fork": json.loads(os.read(reader, 65536)),
            "in a child": json.loads(child),
        }
"""
CHILD = """
import json
deeds = json.loads(Path(__file__).with_name("deeds.json").read_text())
print(json.dumps({name: outcome(code) for name, code in deeds.items()}))
"""


def serve_both(rig, forbidden, env=None, table=""):
    rig.file("deeds.json", json.dumps(forbidden))
    rig.file("child.py", OUTCOME + CHILD)
    rig.config(STRICT + table)
    rig.plugin("free", version(1))
    rig.plugin("boxed", version(1))
    client = rig.start(env=env)
    (rig.folder / "endpoint").symlink_to(rig.socket_file())
    rig.deploy(free=PROBE + WAYS, boxed=PROBE + WAYS)
    return client


def assert_all_refused(client, forbidden):
    found = client.call("boxed.everywhere")
    assert len(found) == 7
    assert found == dict.fromkeys(found, dict.fromkeys(forbidden, "PermissionError"))


@pytest.mark.parametrize(
    "env",
    [{}, {"GENSWAP_FORK": "0"}, *({"GENSWAP_LANDLOCK_ABI": abi} for abi in "689")],
    ids=lambda env: "=".join(*env.items()) if env else "as it is",
)
def test_the_strictest_table_refuses_what_a_plugin_can_do_without_one(rig, forbidden, env):
    client = serve_both(rig, forbidden, env)
    for results in client.call("free.everywhere").values():
        assert {name for name, it in results.items() if it != "ok"} <= set(OPTIONAL)
    assert_all_refused(client, forbidden)

    os.kill(crashed := rig.pid("boxed"), 9)
    until(lambda: rig.pid("boxed") not in (None, crashed), "it is restarted")
    assert_all_refused(client, forbidden)

    rig.stop()
    assert_all_refused(rig.start(env=env), forbidden)


def test_a_port_opens_nothing_but_that_port_and_look_ups(rig, forbidden):
    with bound() as allowed:
        client = serve_both(rig, forbidden, table=f"connect = [{allowed[1]}]")
        assert attempt(client, "boxed", f"socket.create_connection({allowed!r})") == "ok"
        by_name = f"socket.create_connection(('localhost', {allowed[1]}))"
        assert attempt(client, "boxed", by_name) == "ok"
    # Connecting a datagram socket sends nothing.
    look_up = "socket.socket(type=socket.SOCK_DGRAM).connect(('127.0.0.1', 53))"
    assert attempt(client, "boxed", look_up) == "ok"
    found = client.call("boxed.attempt", {"deeds": forbidden})
    still_open = {} if ABI >= 10 else {"send a datagram": "ok"}
    assert found == dict.fromkeys(forbidden, "PermissionError") | still_open


def test_the_defaults_allow_what_ordinary_code_needs(rig):
    rig.file("prices.csv", "1,2")
    rig.file("helper.py", "VALUE = 7")
    rig.config(STRICT)
    client = rig.serve(boxed=PROBE)
    deeds = {
        "its copy": "import helper; assert Path(__file__).with_name('prices.csv').read_text()",
        "its data": "ctx.write_atomic('a/b', 'x').rename(ctx.data_dir / 'c')",
        "a database": "import sqlite3; sqlite3.connect(ctx.data_dir / 'db').execute('vacuum')",
        "its home": "assert Path(tempfile.mkdtemp()).parent == Path.home()",
        "a library": "import numpy, ssl, decimal; ssl.create_default_context()",
        "devices": "open(os.devnull, 'w').write('x'); open('/dev/urandom', 'rb').read(1)",
        "itself": "open('/proc/self/environ').read(); os.kill(os.getpid(), 0)",
        "a child": "subprocess.Popen([sys.executable, '-c', 'input()'], stdin=-1).kill()",
        "the system": "import mimetypes, pwd; mimetypes.init(); pwd.getpwuid(0); os.cpu_count()",
        "an event loop": "asyncio.run(asyncio.sleep(0))",
    }
    assert client.call("boxed.attempt", {"deeds": deeds}) == dict.fromkeys(deeds, "ok")
    status = Path(f"/proc/{rig.pid('boxed')}/status").read_text()
    assert {"CapPrm:\t" + "0" * 16, "NoNewPrivs:\t1", "Seccomp:\t2"} <= set(status.splitlines())


def test_each_key_lifts_the_refusal_whose_remedy_names_it(rig):
    docs, out = rig.file("docs/a", "a", rig.folder).parent, rig.folder / "out"
    out.mkdir()
    rig.config(STRICT)
    rig.plugin("boxed", PROBE)
    rig.plugin("geo", version(1))
    client = rig.start(env={"WEATHER_KEY": "k"})
    with bound() as server:
        keys = {
            "read": (f"['{docs}']", f"open('{docs}/a').read()"),
            "write": (f"['{out}']", f"open('{out}/b', 'w').write('b')"),
            "connect": (f"[{server[1]}]", f"socket.create_connection({server!r})"),
            "run": ("['true']", "subprocess.run(['true'], check=True)"),
            "env": ("['WEATHER_KEY']", "os.environ['WEATHER_KEY']"),
            "call": ("['geo.*']", "ctx.call('geo.version')"),
        }
        for key, (_, code) in keys.items():
            with pytest.raises(genswap.GenswapError) as caught:
                do(client, "boxed", code)
            assert f"`{key}`" in caught.value.remedy, caught.value
            assert "[plugins.boxed.sandbox] in genswap.toml" in caught.value.remedy
        deeds = {key: code for key, (_, code) in keys.items()}
        for key, (value, _) in keys.items():
            rig.config(f"{STRICT}{key} = {value}")
            rig.deploy()
            found = client.call("boxed.attempt", {"deeds": deeds})
            assert [name for name in found if found[name] == "ok"] == [key]
    rig.config(f"{STRICT}read = ['{docs}']")
    rig.deploy()
    with pytest.raises(genswap.PluginError, match="add it to `write`"):
        do(client, "boxed", f"open('{docs}/a', 'w')")
    with pytest.raises(genswap.PluginError, match='add "/dev/shm" to `write`'):
        do(client, "boxed", "import multiprocessing; multiprocessing.Lock()")
    with pytest.raises(genswap.PluginError, match="Add that port to `connect`"):
        do(client, "boxed", f"asyncio.run(asyncio.open_connection(*{server!r}))")
    for code, words in {
        "open('beside.log', 'w')": "No `write` may hold the state folder",
        "open(__file__ + '.log', 'w')": "write in its copy",
        "socket.create_server(('127.0.0.1', 0))": "No sandbox lets a plugin listen",
        "import ssl; ssl.create_default_context(cafile='stderr')": "certificate's file to `read`",
    }.items():
        with pytest.raises(genswap.PluginError, match=words):
            do(client, "boxed", code)
    with pytest.raises(genswap.PluginError, match="no key for listening"):
        do(client, "boxed", "socket.socket(socket.AF_UNIX)")
    with pytest.raises(
        genswap.DeployFailedError, match=r"failed in import: PermissionError.*`read`"
    ):
        rig.deploy(boxed=f"open('{out}/b')")


def test_it_gets_only_the_variables_that_are_listed(rig):
    rig.file(".env", "LISTED_FILE=1\nUNLISTED_FILE=2", rig.folder)
    rig.config(f"[plugins.boxed]\nenv = {{OWN = '3'}}\n{STRICT}env = ['LISTED', 'LISTED_FILE']")
    for name in ("free", "boxed"):
        rig.plugin(name, PROBE)
    env = {"LISTED": "4", "UNLISTED": "5", "TZ": "UTC", "LANG": "C.UTF-8"}
    client = rig.start("--env-file", ".env", env=env)
    assert {"UNLISTED", "UNLISTED_FILE"} <= set(do(client, "free", "result = [*os.environ]"))
    assert set(do(client, "boxed", "result = [*os.environ]")) == {
        *("PATH", "LANG", "TZ", "HOME", "TMPDIR", "GENSWAP_WORKER"),
        *("OWN", "LISTED", "LISTED_FILE"),
    }


def test_it_may_call_only_its_own_tools_and_those_that_are_listed(rig):
    rig.config(f"{STRICT}call = ['geo.*', 'bank.balance']")
    bank = "@plugin.tool\ndef balance(): pass\n@plugin.tool\ndef pay(): note('paid')"
    client = rig.serve(boxed=PROBE + version(1), free=PROBE, geo=version(1), bank=bank)
    for way in ("ctx.call('{}')", "list(ctx.stream('{}'))", "ctx.spawn('{}')"):
        for name in ("boxed.version", "geo.version", "bank.balance"):
            assert attempt(client, "boxed", way.format(name)) == "ok"
        for name in ("bank.pay", "bank.absent"):
            with pytest.raises(genswap.DeniedError, match="does not let it call"):
                do(client, "boxed", way.format(name))
    with pytest.raises(genswap.NotFoundError):
        do(client, "boxed", "ctx.call('boxed.' + 'x' * 5_000_000)")
    assert rig.notes() == []
    do(client, "free", "ctx.call('bank.pay')")
    assert rig.notes() == ["paid"]


def test_a_hook_that_is_not_listed_fails_the_deploy(rig):
    hook = "@plugin.hook('{}')\ndef sees(value): return value + '!'\n"
    rig.config(f"{STRICT}hooks = ['prompt']")
    client = rig.serve(boxed=hook.format("prompt"))
    assert client.transform("prompt", "Hi") == "Hi!"
    rig.plugin("boxed", hook.format("prompt") + hook.format("before_call"))
    for options in ({}, {"dry_run": True}):
        with pytest.raises(genswap.DeployFailedError, match=r"'before_call'.*`hooks`") as caught:
            client.deploy(rig.bundle, **options)
        assert caught.value.details["phase"] == "sandbox"
    assert client.transform("prompt", "Hi") == "Hi!"


def test_a_worker_is_kept_from_its_siblings_and_from_other_copies(rig):
    builtins = rig.folder / "builtins"
    rig.plugin("gate", PROBE, builtins)
    rig.config(f"[plugins.boxed]\nreplicas = 2\n{STRICT}")
    rig.plugin("boxed", PROBE)
    client = rig.start("--builtins", builtins)
    others = [*rig.titled("template"), *client.status().plugins["boxed"].pids, rig.process.pid]
    can_signal = "outcome(f'os.kill({pid}, 0)') == 'ok'"
    signals = f"result = [pid == os.getpid() for pid in {others} if {can_signal}]"
    assert do(client, "boxed", signals) == [True]
    read = f"open({do(client, 'gate', 'result = __file__')!r})"
    assert attempt(client, "boxed", read) == ("PermissionError" if ABI >= 8 else "ok")


def test_a_folder_that_holds_the_state_folder_is_readable_but_for_that(rig):
    rig.file("deep/a", "a", rig.folder)
    rig.file("prod.toml", "", rig.folder)
    rig.config(f"{STRICT}read = ['.']")
    rig.plugin("boxed", PROBE)
    client = rig.start("--overlay", "prod.toml")
    deeds = {name: f"open({name!r})" for name in ("deep/a", "state/endpoint", "prod.toml")}
    found = client.call("boxed.attempt", {"deeds": deeds})
    assert [*found.values()] == ["ok", "PermissionError", "PermissionError"]


def test_a_new_worker_can_read_a_granted_file_that_was_replaced(rig):
    prices = rig.file("prices", "1", rig.folder)
    rig.config(f"{STRICT}read = ['prices']")
    client = rig.serve(boxed=PROBE)
    until(lambda: rig.titled("spare"))
    rig.file("draft", "2", rig.folder).replace(prices)
    assert "prices, which its sandbox allows, has been replaced" in str(rig.findings())
    assert rig.deploy().started == ["boxed"]
    assert do(client, "boxed", "result = open('prices').read()") == "2"
    assert rig.deploy().started == []


def test_a_swap_follows_a_granted_link_to_its_new_target(rig):
    for name in ("old", "new"):
        rig.file(f"{name}/prices", name, rig.folder)
    (link := rig.folder / "current").symlink_to("old")
    rig.config(f"{STRICT}read = ['current']")
    client = rig.serve(boxed=PROBE)
    link.unlink()
    link.symlink_to("new")
    rig.deploy(boxed=PROBE + "# An edit.")
    assert do(client, "boxed", "result = open('current/prices').read()") == "new"
    assert attempt(client, "boxed", "open('old/prices')") == "PermissionError"


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_works_in_a_folder_that_is_granted(rig):
    rig.file("repo/file", "text", rig.folder)
    rig.config(f"{STRICT}run = ['git']\nwrite = ['repo']")
    client = rig.serve(boxed=PROBE)
    git = ["git", "-C", "repo", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"], ["gc", "-q"]):
        assert (
            do(client, "boxed", f"result = subprocess.run({git + words}, stderr=-1).stderr") == b""
        )
    log = [*git, "log", "--format=%s"]
    assert do(client, "boxed", f"result = subprocess.check_output({log})") == b"First\n"


def test_a_deploy_or_a_rollback_that_takes_a_sandbox_away_says_so(rig):
    client = rig.serve(boxed=version(1))
    rig.config(STRICT)
    assert "none in this one" not in str(rig.deploy().warnings)
    assert "none in this one" in str(client.rollback().warnings)


def test_a_receipt_warns_if_a_plugin_may_write_the_bundles_source(rig):
    rig.serve(boxed=version(1))
    (rig.folder / "plug").mkdir()
    for table, warns in (("write = ['plug']\nread = ['plugins']", 0), ("write = ['plugins']", 1)):
        rig.config(STRICT + table)
        assert sum("holds the bundle's source" in it for it in rig.deploy().warnings) == warns


@pytest.mark.parametrize("alarm", ["TimeoutError", "RuntimeError"])
def test_a_signal_handler_may_raise_while_the_worker_sends(rig, alarm):
    source = f"""
        import signal
        def ring(*_): raise {alarm}
        @plugin.tool
        def chatter(ctx: Context):
            signal.signal(signal.SIGALRM, ring)
            for _ in range(10):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.01)
                    while True:
                        ctx.progress("x" * 3_000_000)
                except {alarm}:
                    pass
            return "done"
    """
    rig.config(f"[plugins.boxed]\nthreads = 1\n{STRICT}")
    assert rig.serve(boxed=source).call("boxed.chatter", timeout=60) == "done"


@pytest.fixture(scope="module")
def unconfined(shared_rig):
    shared_rig.serve(boxed=version(1))
    (shared_rig.folder / "out").mkdir()
    (shared_rig.folder / "out/link").symlink_to(shared_rig.bundle)
    return shared_rig


@pytest.mark.parametrize(
    ("table", "error", "words"),
    [
        ("raed = []", genswap.BundleInvalidError, "sandbox.raed`. Did you mean 'read'"),
        ("read = '/srv'", genswap.BundleInvalidError, "as a list"),
        ("connect = [70000]", genswap.BundleInvalidError, "<= 65535"),
        ("connect = ['443']", genswap.BundleInvalidError, "without quotes"),
        ("env = ['A=1']", genswap.BundleInvalidError, "names of variables"),
        ("call = ['geo']", genswap.BundleInvalidError, '"geo.\\*" for a plugin'),
        ("connect = ['example.com:443']", genswap.BundleInvalidError, "only ports"),
        ("read = ['absent']", genswap.DeployFailedError, "absent cannot be found"),
        ("run = ['absent']", genswap.DeployFailedError, "absent cannot be found"),
        ("read = ['state/logs']", genswap.DeployFailedError, "the supervisor's own"),
        ("write = ['.']", genswap.DeployFailedError, "holds the supervisor's own"),
        (
            "write = ['out']\nread = ['out/link']",
            genswap.DeployFailedError,
            "a plugin may have made",
        ),
    ],
)
def test_a_table_that_cannot_be_met_is_refused(unconfined, table, error, words):
    rig, client = unconfined, unconfined.client
    rig.config(STRICT + table)
    with pytest.raises(error, match=words):
        rig.deploy(boxed=version(2))
    assert client.call("boxed.version") == 1


@pytest.mark.parametrize(
    ("abi", "missing", "still_refused"),
    [
        (5, "signals to other processes", {"read a file", "connect", "reach the client socket"}),
        (3, "TCP ports", {"truncate a file", "read an environment", "listen"}),
        (1, "the truncation of files", {"read a file", "run a program"}),
        (0, "files, programs", {"reach the client socket", "listen"}),
    ],
)
def test_an_old_kernel_fails_the_deploy_unless_best_effort_is_asked_for(
    rig, forbidden, abi, missing, still_refused
):
    client = serve_both(rig, forbidden, {"GENSWAP_LANDLOCK_ABI": str(abi)}, "best_effort = true")
    found = client.call("boxed.attempt", {"deeds": forbidden})
    assert {found[name] for name in still_refused} == {"PermissionError"}
    assert found["signal"] == "ok"
    (warning,) = (it for it in rig.deploy(boxed=PROBE).warnings if "sandbox" in it)
    assert missing in warning
    assert missing in " ".join(client.status().plugins["boxed"].sandbox.not_enforced)
    assert missing in rig.cli("status").stdout
    assert [missing in it["message"] for it in rig.findings() if it["check"] == "sandbox"] == [True]

    rig.config(STRICT)
    with pytest.raises(genswap.DeployFailedError, match=f"{missing}.*best_effort"):
        rig.deploy(boxed="note('ran')")
    assert rig.notes() == []


def test_status_and_doctor_show_what_is_enforced(rig):
    rig.config(f"{STRICT}connect = [443]")
    rig.plugin("free", version(1))
    rig.plugin("boxed", version(1))
    rig.start(env={"GENSWAP_LANDLOCK_ABI": "6"})
    plugins = rig.json("status")["plugins"]
    assert plugins["free"]["sandbox"] is None
    copies, udp = plugins["boxed"]["sandbox"].pop("not_enforced")
    assert "copies" in copies and "UDP" in udp
    expected = {"table": {"connect": [443]}, "from_overlay": False, "landlock_abi": 6}
    assert plugins["boxed"]["sandbox"] == expected
    assert (
        "boxed is in its own sandbox (Landlock ABI 6), with connect 443."
        in rig.cli("status").stdout
    )
    assert "The sandbox of boxed does not restrict reading other" in rig.cli("doctor").stdout


def test_replicas_streams_jobs_and_large_values_work(rig):
    rig.config(f"[plugins.boxed]\nreplicas = 2\n{STRICT}")
    source = """
        @plugin.tool
        def count(to: int): yield from range(to)
        @plugin.tool
        async def echo(value, ctx: AsyncContext):
            await ctx.progress(value)
            await ctx.checkpoint(value)
            ctx.log.info("echoed", size=len(value))
            return value
        @plugin.tool
        def nested(value, ctx: Context):
            ctx.ask("May I?")
            total = sum(ctx.stream("boxed.count", {"to": 3000}))
            return ctx.call("boxed.echo", {"value": value}), total
        @plugin.tool
        def refuse(): raise __import__("genswap").ToolError("No", kind="no", data={"id": 7})
        @plugin.cleanup
        def leave(ctx: Context): ctx.write_atomic(f"left-{ctx.replica}", "")
    """
    gate = "@plugin.hook('after_call', tools='boxed.count')\ndef passes(value): pass"
    client = rig.serve(boxed=source)
    assert list(client.stream("boxed.count", {"to": 5000})) == list(range(5000))
    for size in (1, 16_000, 65_536, 5_000_000):
        value = os.urandom(size)
        calls = [client.start("boxed.echo", {"value": value}) for _ in range(8)]
        assert all(call.result() == value for call in calls)
    assert client.start("boxed.echo", {"value": "job"}, durable=True).result() == "job"
    with pytest.raises(genswap.ToolError, match="kind: no"):
        client.call("boxed.refuse")
    rig.deploy(gate=gate)
    assert client.call("boxed.count", {"to": 50}) == list(range(50))
    answer = client.call("boxed.nested", {"value": value}, on_ask=lambda _: True)
    assert answer == [value, sum(range(3000))]
    rig.stop()
    assert sorted(os.listdir(rig.state / "data/boxed")) == ["left-0", "left-1"]
    assert rig.log("sandbox_breach") == []


@pytest.mark.skipif(not FORKS, reason="needs a template")
def test_swaps_are_warm_and_leave_nothing_behind(rig):
    rig.file("lib/__init__.py", "import os\nLOADED_BY = os.getpid()")
    rig.config(f"[plugins.boxed]\npreload = ['lib']\n{STRICT}")
    source = "import lib\n@plugin.tool\ndef is_warm(): return lib.LOADED_BY != os.getpid()\n"
    client, supervisor = rig.serve(boxed=source, other=version(1)), psutil.Process(rig.process.pid)

    def swap(number):
        until(
            lambda: (len(rig.titled("spare")), len(rig.titled("worker"))) == (2, 2), "all is calm"
        )
        held = supervisor.num_fds()
        rig.deploy(boxed=f"{source}# {number}")
        assert client.call("boxed.is_warm")
        return held

    counts = [swap(number) for number in range(12)]
    assert min(counts[6:]) <= max(counts[:6])
    (rig.bundle / "boxed.py").unlink()
    rig.config("")
    rig.deploy()
    until(lambda: not os.listdir(rig.state / "sandboxes"), "its temporary folder is gone")


def test_a_library_that_is_edited_is_not_run_from_its_old_bytecode(rig):
    library = rig.file("libraries/rates.py", "RATE = 1", rig.folder)
    subprocess.run([sys.executable, "-m", "compileall", "-q", library], check=True)
    rig.config(f"[plugins.boxed]\nenv = {{PYTHONPATH = '{library.parent}'}}\n{STRICT}")
    rig.plugin("boxed", PROBE)
    client = rig.start()
    with pytest.raises(genswap.PluginError, match=r"libraries'. If the module is there.*`read`"):
        do(client, "boxed", "import rates")
    rig.config((rig.bundle / "genswap.toml").read_text() + "read = ['libraries']")
    rig.deploy(boxed="import rates\n" + PROBE)
    before = library.stat()
    library.write_text("RATE = 2")
    os.utime(library, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rig.deploy().started == ["boxed"]
    assert do(client, "boxed", "result = rates.RATE") == 2


def test_a_process_that_hides_from_its_family_ends_with_the_supervisor(rig):
    hide = """
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.setsid()
            resource.setrlimit(10, (0, 0))
            outcome("resource.setrlimit(resource.RLIMIT_RSS, (0, 0))")
            if os.fork() == 0:
                os.write(writer, str(os.getpid()).encode())
                os.execve(sys.executable, [sys.executable, "-c", "import time; time.sleep(60)"], {})
            os._exit(0)
        os.waitpid(child, 0)
        result = int(os.read(reader, 20))
    """
    rig.config(STRICT)
    pid = do(rig.serve(boxed=PROBE), "boxed", textwrap.dedent(hide))
    assert alive(pid)
    rig.kill()
    until(lambda: not alive(pid), "it has been ended")
