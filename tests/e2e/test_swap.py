"""The swap, with real processes: guarantees 1 to 4."""

import gzip
import os
import shutil
import signal
import threading

import psutil
import pytest
from load import Load
from raw import Raw
from rig import alive, until, version

import genswap
from genswap import Client, DeployFailedError, PluginBundleStaleError

SLOW = """
@plugin.tool
def slow(ctx: Context):
    note("running")
    gate("go", ctx.sleep)
    return [version(), ctx.generation]
"""
LIFE = """
@plugin.setup
def up():
    note(f"setup {version()}")
@plugin.cleanup
def down(ctx: Context):
    note(f"cleanup {version()} {ctx.reason}")
"""


def test_no_call_fails_and_none_goes_back_during_swaps(rig):
    rig.serve(app=version(0))
    with Load(rig.state, "app.version") as load:
        for number in range(1, 31):
            rig.deploy(app=version(number))
            assert rig.client.call("app.version") == number
    assert load.failures == []
    assert all(replies == sorted(replies) for replies in load.replies)


def test_the_receipt_names_what_started_stayed_and_went(rig):
    client = rig.serve(a=version(1), b=version(1), c=version(1))
    before = client.status()
    (rig.bundle / "c.py").unlink()
    receipt = rig.deploy(a=version(2), d=version(1))
    assert (receipt.started, receipt.kept, receipt.removed) == (["a", "d"], ["b"], ["c"])
    assert (receipt.previous, receipt.changed, receipt.added) == (before.generation, True, ["d"])
    assert rig.pid("b") == before.plugins["b"].pid
    again = rig.deploy()
    assert (again.changed, again.started, again.generation) == (False, [], receipt.generation)
    assert client.deploy(rig.bundle, force=True).started == ["a", "b", "d"]
    assert rig.pid("b") != before.plugins["b"].pid


def test_a_shared_file_restarts_all_and_a_table_only_its_plugin(rig):
    rig.serve(a=version(1), b=version(1))
    rig.config("retire_after = 100\n[plugins.a]\nconfig = { x = 1 }")
    assert rig.deploy().started == ["a"]
    rig.file("data.txt", "new")
    assert rig.deploy().started == ["a", "b"]


def test_the_new_worker_is_set_up_before_the_old_is_cleaned_up(rig):
    rig.serve(app=version(1, LIFE), other=version("other", LIFE))
    (rig.bundle / "other.py").unlink()
    rig.deploy(app=version(2, LIFE))
    rig.noted("cleanup 1 swap")
    rig.noted("cleanup other removed")
    assert rig.notes()[2] == "setup 2"


@pytest.fixture(scope="module")
def two_plugins(shared_rig):
    shared_rig.serve(good=version(1), bad=version(1))
    return shared_rig


@pytest.mark.parametrize(
    ("source", "phase", "said"),
    [
        ("def broken(:", "import", "SyntaxError"),
        ("import no_such_library", "import", "no_such_library"),
        ("os._exit(7)", "import", "code 7"),
        ("sys.exit('bye')", "import", "SystemExit"),
        ("plugin = 5", "import", "not a genswap.Plugin"),
        ("@plugin.tool\ndef f(x: os.stat_result): ...", "import", "cannot be checked"),
        ("@plugin.tool\nasync def f(ctx: Context): ...", "import", "AsyncContext"),
        ("import good", "import", "ctx.call"),
        ("@plugin.setup\ndef up(): raise ValueError('no db')", "setup", "no db"),
        ("@plugin.setup\nasync def up(): raise KeyboardInterrupt", "setup", "KeyboardInterrupt"),
        ("@plugin.setup\ndef up(): os.abort()", "setup", "signal 6"),
        ("@plugin.setup\ndef up(ctx): ctx.call('good.version')", "setup", "cannot be used"),
    ],
)
def test_one_broken_plugin_changes_nothing(two_plugins, source, phase, said):
    rig, client = two_plugins, two_plugins.client
    failures = len(rig.log("deploy_failed"))
    before = client.status()
    with pytest.raises(DeployFailedError, match=said) as caught:
        rig.deploy(good=version(2), bad=source)
    details = caught.value.details
    assert (details["plugin"], details["phase"]) == ("bad", phase)
    assert details["serving"] == before.generation
    assert str(rig.state) not in details["traceback"]
    assert (client.call("good.version"), client.call("bad.version")) == (1, 1)
    assert client.status().last_deploy.ok is False
    assert rig.pid("good") == before.plugins["good"].pid
    assert rig.logged("deploy_failed", failures + 1)["plugin"] == "bad"


def test_a_plugin_that_was_set_up_in_vain_is_cleaned_up(rig):
    rig.serve(good=version(1))
    waits = "@plugin.setup\ndef up():\n    gate('notes')\n    raise ValueError"
    with pytest.raises(DeployFailedError) as caught:
        rig.deploy(good=version(2, LIFE), bad=waits)
    assert f'"{rig.bundle}/bad.py", line' in caught.value.details["traceback"]
    rig.noted("cleanup 2 rejected")


def test_a_setup_that_hangs_fails_with_its_stack(rig):
    rig.serve(app=version(1))
    rig.config("start_timeout = 3")
    with pytest.raises(DeployFailedError, match="start_timeout") as caught:
        rig.deploy(app="@plugin.setup\ndef stuck_here(): time.sleep(600)")
    assert "stuck_here" in caught.value.details["traceback"]


@pytest.mark.parametrize(
    ("body", "event"),
    [
        ("raise ValueError('boom')", "cleanup_failed"),
        ("os._exit(3)", "cleanup_failed"),
        ("time.sleep(600)", "drain_budget_exceeded"),
    ],
)
def test_old_code_cannot_hurt_new_code(rig, body, event):
    rig.config("drain_budget = 1")
    client = rig.serve(app=version(1, f"@plugin.cleanup\ndef down(): {body}"))
    old = rig.pid("app")
    rig.deploy(app=version(2))
    assert rig.logged(event)["plugin"] == "app"
    until(lambda: not alive(old))
    assert client.call("app.version") == 2


def test_cleanups_run_in_reverse_and_despite_each_other(rig):
    rig.serve(
        app="""
        @plugin.cleanup
        def first(): note("first")
        @plugin.cleanup
        async def second(): note("second"); raise ValueError
        @plugin.cleanup
        def third(): note("third"); sys.exit(1)
        """
    )
    rig.stop()
    assert rig.notes() == ["third", "second", "first"]
    assert len(rig.log("cleanup_failed")) == 2


def test_a_running_call_finishes_on_its_generation_with_its_nested_calls(rig):
    outer = """
    @plugin.tool
    def outer(ctx: Context):
        note("running")
        gate("go")
        return ctx.call("inner.version"), ctx.generation
    """
    client = rig.serve(outer=outer, inner=version(1))
    old = client.status()
    call = client.start("outer.outer")
    rig.noted("running")
    rig.deploy(inner=version(2))
    assert client.call("inner.version") == 2
    assert [each.generation for each in client.status().draining] == [old.generation]
    rig.open("go")
    assert call.result() == [1, old.generation]
    until(lambda: not alive(old.plugins["inner"].pid))


def test_retire_after_interrupts_what_is_left(rig):
    rig.config("retire_after = 0.2")
    call = rig.serve(app=version(1, SLOW)).start("app.slow")
    rig.noted("running")
    rig.deploy(app=version(2))
    with pytest.raises(genswap.CallInterruptedError) as caught:
        call.result()
    assert caught.value.details["reason"] == "swap"


def test_a_rollback_takes_back_the_worker_that_is_still_draining(rig):
    client = rig.serve(app=version(1, SLOW))
    pid, call = rig.pid("app"), client.start("app.slow")
    rig.noted("running")
    rig.deploy(app=version(2))
    assert client.rollback().kept == ["app"]
    rig.open("go")
    assert call.result()[0] == client.call("app.version") == 1
    assert rig.pid("app") == pid


def test_a_pinned_client_is_refused_even_while_its_generation_drains(rig):
    old = rig.serve(app=version(1, SLOW)).status().generation
    with Client(rig.state, generation=old) as pinned:
        call = pinned.start("app.slow")
        rig.noted("running")
        new = rig.deploy(app=version(2)).generation
        for method in (pinned.call, pinned.start, pinned.transform, pinned.emit):
            with pytest.raises(PluginBundleStaleError, match="re-pin") as caught:
                method("app.version")
            assert caught.value.details == {"loaded": old, "deployed": new}
        rig.open("go")
        assert call.result() == [1, old]
        assert pinned.rollback().generation == old
        assert pinned.call("app.version") == 1


def test_expect_guards_deploys_and_rollbacks(rig):
    client = rig.serve(app=version(1))
    rig.plugin("app", version(2))
    with pytest.raises(PluginBundleStaleError, match="never live"):
        client.deploy(rig.bundle, expect="0" * 16)
    receipt = client.deploy(rig.bundle, expect=client.status().generation)
    with pytest.raises(PluginBundleStaleError):
        client.rollback(expect=receipt.previous)
    assert client.call("app.version") == 2


def test_rollbacks_walk_back_and_need_no_source(rig):
    client = rig.serve(app=version("A"))
    rig.deploy(app=version("B"))
    c = rig.deploy(app=version("C")).generation
    shutil.rmtree(rig.bundle)
    for expected in "BA":
        client.rollback()
        assert client.call("app.version") == expected
    with pytest.raises(genswap.NotFoundError):
        client.rollback()
    client.rollback(c)
    assert client.call("app.version") == "C"
    assert [each.kind for each in client.history()] == ["rollback"] * 3 + ["deploy"] * 3
    assert rig.logged("rolled_back", 3)["generation"] == c


def test_only_the_last_ten_generations_are_kept(rig):
    client = rig.serve(app=version(0))
    ids = [rig.deploy(app=version(number)).generation for number in range(1, 13)]
    with pytest.raises(genswap.NotFoundError, match="last 10"):
        client.rollback(ids[1])
    client.rollback(ids[2])
    assert client.call("app.version") == 3
    until(lambda: len(os.listdir(rig.state / "generations")) == 2)  # The live one and the spare.


def test_a_dry_run_imports_and_runs_no_setup(rig):
    client = rig.serve(app=version(1))
    rig.plugin("app", version(2, LIFE))
    receipt = client.deploy(rig.bundle, dry_run=True)
    assert (receipt.changed, receipt.started, client.call("app.version")) == (True, ["app"], 1)
    rig.plugin("app", "import no_such_library")
    with pytest.raises(DeployFailedError):
        client.deploy(rig.bundle, dry_run=True)
    assert (rig.notes(), len(client.history()), client.status().last_deploy.ok) == ([], 1, True)


def test_overlapping_deploys_run_in_order_and_outlast_their_clients(rig):
    client = rig.serve(app=version(1))
    slow, fast = rig.folder / "slow", rig.folder / "fast"
    rig.plugin("app", version(2, "@plugin.setup\ndef up(): note('setup'); gate('go')"), slow)
    rig.plugin("app", version(3), fast)
    with Raw(rig.state) as leaver:
        leaver.send("deploy", {"path": str(slow)})
        rig.noted("setup")
    rig.plugin("app", "an edit during the deploy", slow)
    with Raw(rig.state) as hook:
        hook.send("deploy", {"path": str(fast)})
        assert client.call("app.version") == 1
        rig.open("go")
        receipt = hook.receive()[1]
    assert [each.generation for each in client.history()[:2]] == [
        receipt["generation"],
        receipt["previous"],
    ]
    assert (len(client.history()), client.call("app.version")) == (3, 3)


def test_a_link_to_the_bundle_is_resolved_at_each_deploy(rig):
    client, current = rig.serve(app=version(0)), rig.folder / "current"
    for number in (1, 2):
        rig.plugin("app", version(number), rig.folder / f"release-{number}")
        current.unlink(missing_ok=True)
        current.symlink_to(f"release-{number}")
        client.deploy(current)
        assert client.call("app.version") == number


def test_a_half_saved_plugin_is_not_taken_for_a_removal(rig):
    client = rig.serve(app=version(1), other=version(1))
    rig.file("app.py", "")
    with pytest.raises(genswap.BundleInvalidError, match="no longer has"):
        rig.deploy()
    assert client.call("app.version") == 1


def test_late_imports_and_restarts_come_from_the_generations_own_copy(rig):
    rig.file("helper.py", "WORD = 'old'")
    late = "@plugin.tool\ndef word():\n    import helper\n    return helper.WORD, helper.__file__"
    client = rig.serve(app=late)
    rig.file("helper.py", "WORD = 'new'")
    with pytest.raises(DeployFailedError):
        rig.deploy(app="raise ValueError")
    word, copy = client.call("app.word")
    assert word == "old"
    shutil.rmtree(os.path.dirname(copy))
    os.kill(rig.pid("app"), signal.SIGKILL)
    assert client.call("app.word")[0] == "old"


def test_what_a_plugin_writes_into_its_copy_reaches_no_other_generation(rig):
    rig.file("data.txt", "pure")
    scribble = """
    @plugin.tool
    def scribble():
        here = os.path.dirname(__file__)
        seen = sorted(os.listdir(here)), open(here + "/data.txt").read()
        open(here + "/data.txt", "w").write("soiled"); open(here + "/litter", "w").close()
        return seen
    """
    client = rig.serve(app=version(0, scribble))
    for number in range(1, 5):
        assert client.call("app.scribble") == [["app.py", "data.txt"], "pure"]
        old = rig.pid("app")
        rig.deploy(app=version(number, scribble))
        until(lambda old=old: not alive(old) and len(os.listdir(rig.state / "generations")) == 2)


def test_a_held_port_fails_the_deploy_and_the_remedy_names_exclusive(rig):
    binds = """
    import socket
    server = socket.socket()
    @plugin.setup
    def bind(ctx: Context):
        path = ctx.data_dir / "port"
        server.bind(("127.0.0.1", int(path.read_text()) if path.exists() else 0))
        server.listen()
        path.write_text(str(server.getsockname()[1]))
    """
    client = rig.serve(app=version(1, binds))
    with pytest.raises(DeployFailedError) as caught:
        rig.deploy(app=version(2, binds))
    assert "exclusive" in caught.value.remedy
    assert client.call("app.version") == 1


def test_workers_are_named_in_ps(rig):
    generation = rig.serve(greeter=version(1)).status().generation
    title = " ".join(psutil.Process(rig.pid("greeter")).cmdline()).strip()
    assert title == f"genswap: worker greeter {generation}"


def test_a_client_is_safe_on_many_threads(rig):
    client = rig.serve(app="@plugin.tool\ndef echo(value): return value")
    results = {}

    def work(number):
        results[number] = [client.call("app.echo", {"value": [number, n]}) for n in range(200)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: [[number, n] for n in range(200)] for number in range(8)}


def test_a_workers_exit_closes_its_files_and_runs_its_exit_handlers(rig):
    leaves_open = """
    import atexit, gzip
    text, packed = open("text", "w"), gzip.open("packed", "wt")
    sys.held_by_a_library = open("held", "w")
    for file in (text, packed, sys.held_by_a_library):
        file.write("whole")
    del file
    atexit.register(note, "at exit")
    """
    rig.serve(app=leaves_open)
    rig.stop()
    assert (rig.folder / "text").read_text() == (rig.folder / "held").read_text() == "whole"
    assert gzip.decompress((rig.folder / "packed").read_bytes()) == b"whole"
    assert rig.notes() == ["at exit"]
