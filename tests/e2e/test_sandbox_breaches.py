"""A confined plugin may replace the worker's own code. Whatever it then sends ends only itself."""

import os
import textwrap

import psutil
import pytest
from rig import until, version
from sandboxed import PROBE, do, needs_sandbox

import genswap

pytestmark = needs_sandbox
STRICT = "[plugins.boxed.sandbox]\n"
ROGUE = (
    PROBE
    + """
import gc, struct
from genswap.protocol import messages as m, values
from genswap.worker.sandbox.link import PairLink
(link,) = (each for each in gc.get_objects() if type(each) is PairLink)

@plugin.tool
def big(): return bytes(60_000_000)
"""
)
BREACHES = {
    "garbage": "os.write(link.fileno(), struct.pack('<II', 3, 0) + b'abc')",
    "a huge record": "os.write(link.fileno(), struct.pack('<II', 2**31, 0))",
    "another's answer": "link.send(m.Returned(attempt - 1, values.pack('forged')))",
    "two values as one": "link.send(m.Returned(attempt, b'\\x01\\x02'))",
    "another's log line": "link.send(m.Log('info', 'plugin_log', {'plugin': 'other'}))",
    "the supervisor's event": "link.send(m.Log('info', 'stopped', {}))",
    "a second hello": "link.send(m.Hello(os.getppid()))",
    "a new hook": "link.send(m.Loaded([m.Handler('a', 'before_call', True, False, 1)]))",
    "a fresh start": "link.send(m.Outdated('no reason'))",
    "a pause": "link.send(m.Paused('abcdef', attempt, 'here'))",
    "a flood of items": "for _ in range(5000): link.send(m.Yielded(attempt, values.NIL))",
    "a flood of files": """
        for turn in range(11):
            link.send(m.LibrariesLoaded({b'/%d/%d' % (turn, n): None for n in range(10_000)}))
    """,
    "answers left unread": """
        link.receive = lambda: time.sleep(60)
        for number in range(1000, 1020):
            link.send(m.Request(attempt, number, "call", "twin.big", values.EMPTY_MAP))
    """,
}


@pytest.fixture(scope="module")
def client(shared_rig):
    shared_rig.config(f"{STRICT}call = ['twin.big']")
    waits = "@plugin.tool\ndef waits(name): note(name); gate(name + '.open'); return 'its own'"
    big = "@plugin.tool\ndef big(): return bytes(60_000_000)"
    return shared_rig.serve(boxed=ROGUE, other=waits, twin=big)


@pytest.mark.parametrize("name", BREACHES)
def test_a_breach_ends_that_worker_and_no_other(shared_rig, client, name):
    rig = shared_rig
    # A worker that keeps dying would have to wait for its restart, so each case has a new one.
    rig.deploy(boxed=f"{ROGUE}# {name}")
    before, rogue, other = len(rig.log("sandbox_breach")), rig.pid("boxed"), rig.pid("other")
    waiting = client.start("other.waits", {"name": name})
    rig.noted(name)
    code = f"attempt = ctx._activity.run.attempt\n{textwrap.dedent(BREACHES[name])}\ntime.sleep(60)"
    with pytest.raises(genswap.WorkerCrashedError):
        do(client, "boxed", code)
    assert rig.logged("sandbox_breach", before + 1)["plugin"] == "boxed"
    rig.open(f"{name}.open")
    assert waiting.result() == "its own" and rig.pid("other") == other
    assert do(client, "boxed", "result = os.getpid()") != rogue


def test_a_breach_at_import_fails_the_deploy(rig):
    rig.config(STRICT)
    client = rig.serve(boxed=version(1))
    with pytest.raises(genswap.DeployFailedError, match=r"failed in sandbox: .* no message"):
        rig.deploy(boxed=f"{ROGUE}\n{BREACHES['garbage']}")
    assert client.call("boxed.version") == 1


def test_a_flood_of_sound_messages_holds_up_nobody_else(rig):
    flood = """
        from genswap.protocol.sandbox.records import pieces_of
        (record,) = pieces_of(m.Log("info", "plugin_log", {"message": "noise"}))
        ctx.write_atomic("begun", "")
        while not (ctx.data_dir / "enough").exists() and ctx.remaining > 240:
            os.write(link.fileno(), record * 10_000)
    """
    rig.config(STRICT)
    client = rig.serve(boxed=ROGUE, other=version(1))
    supervisor = psutil.Process(rig.process.pid)
    before = supervisor.memory_info().rss
    flooding = client.start("boxed.do", {"code": textwrap.dedent(flood)})
    until((rig.state / "data/boxed/begun").exists)
    assert [client.call("other.version") for _ in range(20)] == [1] * 20
    rig.deploy(other=version(2))
    assert client.call("other.version") == 2
    assert client.status().plugins["boxed"].in_flight == 1
    assert supervisor.memory_info().rss - before < 100 * 2**20
    (rig.state / "data/boxed/enough").touch()
    flooding.result()


def test_it_can_have_only_so_much_under_way(rig):
    source = """
        @plugin.tool
        async def pester(ctx: AsyncContext):
            await asyncio.gather(*(ctx.ask(number) for number in range(4100)))
        @plugin.tool
        async def hoard(ctx: AsyncContext, value: bytes = b""):
            if value:
                await ctx.sleep(60)
            args = {"value": bytes(2**24)}
            await asyncio.gather(*(ctx.call("boxed.hoard", args) for _ in range(18)))
        @plugin.tool
        def lecture(ctx: Context):
            ctx.ask("x" * 2**21)
    """
    rig.config(STRICT)
    client = rig.serve(boxed=source)
    with pytest.raises(genswap.OverloadedError, match="limit in a sandbox"):
        client.start("boxed.pester").result()
    with pytest.raises(genswap.OverloadedError, match="limit in a sandbox"):
        client.call("boxed.hoard")
    with pytest.raises(genswap.TooLargeError, match="at most 1 MiB"):
        client.call("boxed.lecture")


def test_the_files_that_it_names_are_not_deleted_for_it(rig):
    """The supervisor removes the bytecode of a library that has changed, by the library's name."""
    lure = f"""
        (ctx.data_dir / "__pycache__").symlink_to({str(rig.folder)!r})
        link.send(m.LibrariesLoaded({{bytes(ctx.write_atomic("precious.py", "")): None}}))
    """
    precious = rig.file("precious.txt", "", rig.folder)
    rig.config(STRICT)
    do(rig.serve(boxed=ROGUE), "boxed", textwrap.dedent(lure))
    assert rig.deploy().started == ["boxed"]
    assert precious.exists()


def test_it_is_known_by_the_pid_that_the_kernel_gives(rig):
    liar = "from genswap.protocol import messages as m\nm.Hello = lambda pid, real=m.Hello: real(1)"
    rig.file("liar/__init__.py", liar)
    rig.config(f"[plugins.boxed]\npreload = ['liar']\n{STRICT}")
    client = rig.serve(boxed=PROBE)
    assert rig.pid("boxed") == do(client, "boxed", "result = os.getpid()")


def test_a_black_box_that_it_has_emptied_does_no_harm(rig):
    empty = """
        for fd in map(int, os.listdir("/proc/self/fd")):
            outcome(f"os.ftruncate({fd}, 0)")
        os._exit(3)
    """
    rig.config(STRICT)
    client = rig.serve(boxed=PROBE)
    with pytest.raises(genswap.WorkerCrashedError):
        do(client, "boxed", textwrap.dedent(empty))
    assert do(client, "boxed", "result = os.getpid()") not in (None, os.getpid())


def test_an_odd_schema_or_path_of_its_own_spoils_no_command(rig):
    odd = """
        from genswap.protocol.system.files import Mark
        from genswap.worker import lifecycle
        link.send(m.LibrariesLoaded({b"/absent/\\xff": Mark(1, 1, 1, 1, 1)}))
        def examine(plugin, real=lifecycle.examine):
            handlers, signatures = real(plugin)
            handlers[0].input_schema = {"properties": 5}
            return handlers, signatures
        lifecycle.examine = examine
    """
    rig.config(STRICT)
    rig.serve(boxed=ROGUE + textwrap.dedent(odd), other=version(1))
    assert "other.version" in rig.cli("tools").stdout
    assert rig.problems() == {"libraries"}
