"""Exclusive plugins, probation, compatibility and `max_memory`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from load import Load
from rig import alive, until, version

import genswap

HOLDS = """
import fcntl, socket
held = {}
@plugin.setup
def take(ctx: Context):
    held["lock"] = open(ctx.data_dir / "lock", "w")
    fcntl.flock(held["lock"], fcntl.LOCK_EX | fcntl.LOCK_NB)
    saved = ctx.data_dir / "saved"
    port, held["count"] = map(int, saved.read_text().split()) if saved.exists() else (0, 0)
    held["server"] = socket.create_server(("127.0.0.1", port))
@plugin.cleanup
def save(ctx: Context):
    ctx.write_atomic("saved", f"{held['server'].getsockname()[1]} {held['count']}")
@plugin.tool
def count():
    held["count"] += 1
    return held["count"]
@plugin.tool
def waits(ctx: Context): note("waiting"); gate("go", ctx.sleep); return version()
"""


@pytest.fixture
def client(rig):
    rig.config("[plugins.bot]\nexclusive = true")
    relay = (
        "@plugin.tool\ndef later(ctx): note('later'); gate('go'); return ctx.call('bot.version')"
    )
    return rig.serve(bot=version(0, HOLDS), relay=relay)


def test_a_port_a_lock_and_a_count_are_handed_over_with_no_call_failed(rig, client):
    with Load(rig.state, "bot.count", callers=1) as load:
        for number in range(1, 8):
            rig.deploy(bot=version(number, HOLDS))
        with pytest.raises(genswap.DeployFailedError, match="no luck"):
            rig.deploy(bot=version(8, HOLDS + "@plugin.setup\ndef no(): raise OSError('no luck')"))
        assert client.call("bot.version") == 7
    (counts,) = load.replies
    assert (load.failures, counts) == ([], list(range(1, len(counts) + 1)))


def test_a_successor_that_does_not_import_never_disturbs_the_old_worker(rig, client):
    pid = rig.pid("bot")
    with pytest.raises(genswap.DeployFailedError):
        rig.deploy(bot=version(1, HOLDS), relay="@plugin.setup\ndef no(): 1 / 0")
    assert rig.pid("bot") == pid


def test_a_call_that_does_not_end_fails_the_handover_unless_it_is_forced(rig, client):
    running = client.start("bot.waits")
    rig.noted("waiting")
    rig.config("[plugins.bot]\nexclusive = true\nhandover_timeout = 0.3")
    with Load(rig.state, "bot.version") as load:
        with pytest.raises(genswap.DeployFailedError) as caught:
            rig.deploy(bot=version(1, HOLDS))
        assert (caught.value.details["phase"], running.info().state) == ("handover", "running")
        client.deploy(rig.bundle, force=True)
    assert load.failures == []
    with pytest.raises(genswap.CallInterruptedError):
        running.result()


def test_a_draining_generations_nested_call_goes_to_the_new_worker(rig, client):
    old = client.start("relay.later")
    rig.noted("later")
    rig.deploy(bot=version(1, HOLDS))
    rig.open("go")
    assert old.result() == 1


def test_a_steady_stream_of_hooks_does_not_starve_a_handover(rig):
    gate = "@plugin.hook('before_call')\ndef check(call): time.sleep(0.03)"
    rig.config("handover_timeout = 20\n[plugins.bot]\nexclusive = true")
    rig.serve(bot=version(0, gate), app=version(0))
    with Load(rig.state, "app.version", callers=8) as load:
        for number in (1, 2):
            assert rig.deploy(bot=version(number, gate)).started == ["bot"]
    assert load.failures == []


def test_while_a_call_is_awaited_nested_calls_pass_and_a_held_one_is_gated_once(rig, client):
    rig.deploy(
        audit="@plugin.hook('before_call', tools='bot.count')\ndef log(call): note('gate')",
        relay="@plugin.tool\ndef now(ctx): return ctx.call('bot.version')",
    )
    running = client.start("bot.waits")
    rig.noted("waiting")
    rig.config("[plugins.bot]\nexclusive = true\nhandover_timeout = 60")
    rig.plugin("bot", version(1, HOLDS))
    with ThreadPoolExecutor() as pool:
        deploy = pool.submit(client.deploy, rig.bundle, on_progress=lambda text: rig.open(text))
        until((rig.folder / "handing over bot").exists)
        held = client.start("bot.count")
        until(lambda: client.status().plugins["bot"].queued)
        assert client.call("relay.now") == 0
        rig.open("go")
        assert (running.result(), held.result(), deploy.result().started) == (0, 1, ["bot"])
    assert rig.notes().count("gate") == 1


def test_a_nested_call_that_waits_for_a_later_one_does_not_fail_the_handover(rig):
    bot = """
    @plugin.tool
    def waits(name: str): note(name); gate(name)
    @plugin.tool
    def opens(name: str): open(name, "w").close()
    """
    relay = "@plugin.tool\ndef to(tool, name, ctx): ctx.call(tool, {'name': name})"
    rig.config("handover_timeout = 60\n[plugins.bot]\nexclusive = true")
    client = rig.serve(bot=version(0, bot), relay=relay)
    first = client.start("bot.waits", {"name": "first"})
    rig.noted("first")
    rig.plugin("bot", version(1, bot))
    with ThreadPoolExecutor() as pool:
        deploy = pool.submit(client.deploy, rig.bundle, on_progress=rig.open)
        until((rig.folder / "handing over bot").exists)
        second = client.start("relay.to", {"tool": "bot.waits", "name": "second"})
        rig.noted("second")
        rig.open("first")
        first.result()
        client.call("relay.to", {"tool": "bot.opens", "name": "second"})
        assert (second.result(), deploy.result().started) == (None, ["bot"])


WORKS = "@plugin.tool\ndef work(): {}\n@plugin.tool\ndef never_worked(): 1 / 0\n"


@pytest.mark.parametrize(("body", "calls"), [("os._exit(1)", 1), ("raise ValueError", 5)])
def test_probation_rolls_back_a_generation_that_crashes_or_keeps_failing(rig, body, calls):
    client = rig.serve(app=version(1, WORKS.format("pass")))
    client.call("app.work")
    old = rig.deploy(app=version("1", WORKS.format("pass"))).generation  # It is never called.
    rig.plugin("app", version(2, WORKS.format(body)))
    with ThreadPoolExecutor() as pool:
        deploy = pool.submit(client.deploy, rig.bundle, probation=60)
        until(lambda: client.call("app.version") == 2)
        for tool, args in [("never_worked", {}), ("work", {"bad": 1})] * 6 + [("work", {})] * calls:
            assert client.call("app.version") == 2
            with pytest.raises(genswap.GenswapError):
                client.call(f"app.{tool}", args)
        details = deploy.exception().details
    assert (details["phase"], details["serving"]) == ("probation", old)
    assert rig.logged("rolled_back")["generation"] == old
    rig.kill()
    assert rig.start().call("app.version") == "1"


@pytest.mark.parametrize("change", ["gate", "removal", "draining worker"])
def test_probation_also_sees_what_fails_outside_a_new_handler(rig, change):
    waits = "@plugin.tool\ndef waits(): gate('go')\n@plugin.tool\ndef work(): os._exit(1)"
    client = rig.serve(app=version(1, WORKS.format("pass")))
    client.call("app.work")
    old = client.status().generation
    if change == "gate":
        rig.plugin("gate", "@plugin.hook('before_call')\ndef check(call): raise KeyError")
    elif change == "removal":
        rig.plugin("app", version(2))
    else:
        rig.deploy(app=waits)
        client.start("app.waits")
        client.rollback()
    with ThreadPoolExecutor() as pool:
        deploy = pool.submit(client.deploy, rig.bundle, probation=60)
        until(lambda: client.status().generation != old)
        for _ in range(1 if change == "draining worker" else 5):
            with pytest.raises(genswap.GenswapError):
                client.call("app.work")
        assert deploy.exception().details["serving"] == old


def test_probation_passes_with_time_or_with_a_later_deploy(rig):
    client = rig.serve(app=version(1))
    rig.plugin("app", version(2))
    with ThreadPoolExecutor() as pool:
        deploy = pool.submit(client.deploy, rig.bundle, probation=600)
        until(lambda: client.call("app.version") == 2)
        rig.plugin("app", version(3))
        assert (
            rig.json("deploy", "plugins", "--probation", "0.1")["previous"]
            == deploy.result().generation
        )
        rig.plugin("app", version(4))
        deploy = pool.submit(client.deploy, rig.bundle, probation=600)
        until(lambda: client.call("app.version") == 4)
        assert (rig.deploy().changed, deploy.result().changed) == (False, True)


def test_breaking_changes_are_reported_and_can_be_refused(rig):
    changes = {
        "gone(): ...": None,
        "retyped(a: int): ...": "retyped(a: str): ...",
        "stricter(a: int = 0): ...": "stricter(a: int): ...",
        "fewer(a: int, b: int = 0): ...": "fewer(a: int): ...",
        "narrower(a: Literal['x', 'y']): ...": "narrower(a: Literal['x']): ...",
        "deep(a: list[int]): ...": "deep(a: list[bool]): ...",
        "result() -> int: ...": "result() -> int | None: ...",
        "dated(a: str): ...": "dated(a: datetime): ...",
        "binary(a: str): ...": "binary(a: bytes): ...",
        "bare(a: list): ...": "bare(a: list[int]): ...",
        "pair(a: tuple[int, int]): ...": "pair(a: tuple[int, str]): ...",
        "closed(**more): ...": "closed(): ...",
        "vague() -> list[int]: ...": "vague() -> list: ...",
        "fine2(a: Literal[1, 'a', None]): ...": "fine2(a: int | str | None): ...",
        "fine4(a: str) -> Path: ...": "fine4(a: Path) -> str: ...",
        "fine3(a: list[int], b: datetime): ...": "fine3(a: list, b: datetime, **more): ...",
        "fine(a: int, b: str) -> int | None: ...": "fine(a: float, b: str | None, c=0) -> int: ...",
    }

    def source(signatures):
        tools = "".join(f"@plugin.tool\ndef {each}\n" for each in signatures if each)
        imports = (
            "from datetime import datetime\nfrom pathlib import Path\nfrom typing import Literal\n"
        )
        return f"{imports}{tools}@plugin.setup\ndef up(): note('setup')"

    client = rig.serve(app=source(changes))
    rig.plugin("app", source(changes.values()))
    assert "breaking app.gone: was removed" in rig.cli("deploy", "plugins", "--dry-run").stdout
    with pytest.raises(genswap.DeployFailedError) as caught:
        client.deploy(rig.bundle, allow_breaking=False)
    assert (caught.value.details["phase"], rig.notes()) == ("compatibility", ["setup"])
    broken = [each.partition(":")[0][4:] for each in rig.deploy().breaking]
    assert broken == [each.partition("(")[0] for each in changes if each[:4] != "fine"]


def test_a_worker_over_max_memory_is_replaced_with_no_call_failed(rig):
    leaks = "kept = []\n@plugin.tool\ndef leak(): kept.append(b'x' * 200_000_000)"
    rig.config('[plugins.app]\nmax_memory = "150MiB"')
    client = rig.serve(app=version(1, leaks + "\n@plugin.cleanup\ndef down(ctx): note(ctx.reason)"))
    before = client.status().plugins["app"]
    assert 0 < before.memory < 150 * 2**20 and before.cpu_percent is not None
    with Load(rig.state, "app.version", callers=1) as load:
        client.call("app.leak")
        until(lambda: not alive(before.pid))
    assert (load.failures, rig.notes()) == ([], ["replaced"])
    assert "max_memory" in rig.logged("worker_replaced")["reason"]
