"""Under `keep_warm`, replaced workers stay set up, so that a rollback is only a switch."""

import os
import signal

import pytest
from rig import PRELUDE, alive, until, version

import genswap
from genswap import Client

WARM = "keep_warm = 600\n"


def app(number, extra=""):
    lifecycle = f"""
    @plugin.setup
    def up(): note("{number} is set up")
    @plugin.cleanup
    def down(ctx: Context): note(f"{number} ends for {{ctx.reason}}")
    """
    return version(number, lifecycle) + extra


@pytest.fixture
def client(rig):
    rig.config(WARM)
    return rig.serve(app=app(1), other=version("other"))


def swap(rig, **plugins):
    """Returns once the generation that it replaced has drained."""
    receipt = rig.deploy(**plugins)
    until(lambda: not rig.client.status().draining)
    return receipt


def warm(client):
    return [each.generation for each in client.status().warm]


@pytest.mark.parametrize("way", ["a rollback", "a deploy", "a canary"])
def test_the_same_worker_comes_back_with_no_setup_and_no_cleanup_by(rig, client, way):
    pid, swapped = rig.pid("app"), swap(rig, app=app(2))
    rig.plugin("app", app(1))
    if way == "a canary":
        client.deploy(rig.bundle, canary=0.5)
        receipt = client.promote()
    else:
        receipt = client.rollback() if way == "a rollback" else rig.deploy()
    assert (receipt.started, rig.pid("app"), client.call("app.version")) == ([], pid, 1)
    until(lambda: not client.status().draining)
    assert (warm(client), rig.notes()) == ([swapped.generation], ["1 is set up", "2 is set up"])


def test_status_and_the_log_show_what_is_kept(rig, client):
    first = swap(rig, app=app(2)).previous
    second = swap(rig, app=app(3)).previous
    assert warm(client) == [second, first]
    assert all(500 < each["seconds_left"] <= 600 for each in rig.json("status")["warm"])
    assert f"Generation {first} is kept warm for" in rig.cli("status").stdout
    kept = rig.logged("generation_warm")
    assert (kept["generation"], kept["seconds"], rig.problems()) == (first, 600, set())
    assert client.rollback(first).started == []


def test_a_warm_generation_takes_no_call_and_no_hook(rig, client):
    hook = "@plugin.hook('session_end')\ndef end(value): note('a session ends')"
    old = swap(rig, app=app(2, hook)).generation
    client.open_session()
    swap(rig, app=app(3))
    with Client(rig.state, generation=old) as pinned:
        for act in (pinned.hold, lambda: pinned.call("app.version")):
            with pytest.raises(genswap.PluginBundleStaleError):
                act()
    rig.stop()
    assert "a session ends" not in rig.notes()


def test_the_cleanup_waits_until_the_time_is_up_and_a_rollback_is_then_cold(rig):
    rig.config("keep_warm = 0.2")
    client = rig.serve(app=app(1))
    rig.deploy(app=app(2))
    rig.noted("1 ends for swap")
    assert (warm(client), client.rollback().started) == ([], ["app"])


def test_a_worker_that_has_come_back_outlives_the_generation_that_kept_it(rig, client):
    pid = rig.pid("app")
    swap(rig, app=app(2))
    rig.config("")
    rig.deploy(app=app(1))
    rig.noted("2 ends for swap")
    assert (warm(client), rig.pid("app"), client.call("app.version")) == ([], pid, 1)


def test_a_warm_workers_own_thread_runs_on(rig, client):
    thread = """
import threading
threading.Thread(target=lambda: (gate("go"), note("still running")), daemon=True).start()
"""
    swap(rig, app=app(2, thread))
    swap(rig, app=app(3))
    rig.open("go")
    rig.noted("still running")


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_nothing_is_kept_past_the_supervisor(rig, client, ending):
    pid = rig.pid("app")
    swap(rig, app=app(2))
    getattr(rig, ending)()
    until(lambda: not alive(pid))
    assert ("1 ends for shutdown" in rig.notes()) == (ending == "stop")
    assert (warm(rig.start()), client.rollback().started) == ([], ["app"])


@pytest.mark.parametrize("by", ["force", "a forced canary", "a bundle without keep_warm"])
def test_all_that_are_kept_are_ended_by(rig, client, by):
    swap(rig, app=app(2))
    rig.plugin("app", app(3))
    if by == "a bundle without keep_warm":
        rig.config("")
    client.deploy(rig.bundle, force="force" in by, canary=0 if "canary" in by else None)
    if "canary" in by:
        client.promote()
    assert warm(client) == []
    rig.noted("1 ends for swap")
    rig.noted("2 ends for swap")


def test_the_deploy_that_brings_keep_warm_keeps_the_generation_before_it(rig):
    client = rig.serve(app=app(1))
    rig.config(WARM)
    swap(rig, app=app(2))
    assert client.rollback().started == []
    rig.noted("2 ends for swap")


def test_a_failed_deploy_and_a_discarded_candidate_are_not_kept_and_end_nothing(rig, client):
    first = swap(rig, app=app(2)).previous
    with pytest.raises(genswap.DeployFailedError):
        rig.deploy(app=app(3), other="@plugin.setup\ndef fail(): 1 / 0")
    rig.plugin("other", version("other"))
    for number in (1, 4):
        rig.plugin("app", app(number))
        client.deploy(rig.bundle, canary=1)
        client.discard()
    rig.noted("4 ends for rejected")
    assert (warm(client), client.rollback().started) == ([first], [])


def test_no_more_are_kept_than_a_rollback_can_reach(rig, client):
    for number in range(2, 13):
        rig.deploy(app=app(number))
    rig.noted("1 ends for swap")
    rig.noted("2 ends for swap")
    kept = warm(client)
    assert (len(kept), client.rollback(kept[-1]).started) == (9, [])
    assert client.call("app.version") == 3


def test_a_removed_plugin_and_all_replicas_are_kept(rig):
    rig.config(WARM + "[plugins.app]\nreplicas = 2")
    client = rig.serve(app=app(1), other=version(1))
    pids = client.status().plugins["app"].pids
    (rig.bundle / "app.py").unlink()
    rig.config(WARM)
    swap(rig)
    assert (client.rollback().started, client.status().plugins["app"].pids) == ([], pids)


def test_an_exclusive_worker_is_never_kept(rig):
    rig.config(WARM + "[plugins.port]\nexclusive = true")
    client = rig.serve(app=app(1), port=app("old port"))
    swap(rig, app=app(2), port=app("new port"))
    assert "old port ends for swap" in rig.notes()
    assert client.rollback().started == ["port"]
    (rig.bundle / "port.py").unlink()
    rig.config(WARM)
    rig.deploy()
    rig.noted("old port ends for removed")


def test_a_warm_worker_that_dies_is_started_only_by_a_rollback(rig, client):
    pid = rig.pid("app")
    swap(rig, app=app(2))
    os.kill(pid, signal.SIGKILL)
    rig.logged("worker_crashed")
    assert (client.rollback().started, client.call("app.version")) == (["app"], 1)
    assert (rig.notes().count("1 is set up"), rig.log("worker_restarted")) == (2, [])


def test_a_worker_that_has_come_back_is_restarted_like_any_other(rig, client):
    pid = rig.pid("app")
    swap(rig, app=app(2))
    client.rollback()
    os.kill(pid, signal.SIGKILL)
    rig.logged("worker_restarted")
    assert client.call("app.version") == 1


def test_a_warm_worker_whose_library_has_changed_does_not_come_back(rig):
    libs = rig.folder / "libs"
    rig.config(WARM)
    rig.file("shelf.py", "WORD = 'old'", libs)
    rig.file("app.py", PRELUDE + "import shelf\n@plugin.tool\ndef word(): return shelf.WORD")
    client = rig.start(env={"PYTHONPATH": str(libs)})
    pid = rig.pid("app")
    swap(rig, app=app(2))
    rig.file("shelf.py", "WORD = 'newer'", libs)
    assert (client.rollback().started, client.call("app.word")) == (["app"], "newer")
    until(lambda: not alive(pid))


@pytest.mark.parametrize("uses", ["", "[plugins.app]\nuses = ['word.txt']"], ids=["all", "uses"])
def test_a_warm_worker_keeps_its_files_and_gets_its_settings_back(rig, uses):
    reads = """
    @plugin.tool
    def read(ctx: Context):
        with open(os.path.join(os.path.dirname(__file__), "word.txt")) as file:
            return [file.read(), ctx.settings["word"], ctx.generation]
    """
    rig.plugin("app", reads)
    for word in ("first", "second", "third", "fourth"):
        rig.config(f"{WARM}{uses}\n[settings]\nword = '{word}'")
        rig.file("word.txt", word)
        swap(rig) if rig.process else rig.start()
    for word in ("third", "second", "first"):
        receipt = rig.client.rollback()
        assert receipt.started == []
        assert rig.client.call("app.read") == [word, word, receipt.generation]


def test_a_failed_probation_goes_back_to_the_warm_worker(rig, client):
    pid = rig.pid("app")
    dies = "import threading\nthreading.Thread(target=lambda: (gate('go'), os._exit(1))).start()"
    rig.plugin("app", app(2, dies))
    with pytest.raises(genswap.DeployFailedError, match="probation"):
        client.deploy(
            rig.bundle, probation=600, on_progress=lambda it: "probation" in it and rig.open("go")
        )
    assert rig.pid("app") == pid


def test_a_turn_outlasts_keep_warm(rig):
    rig.config("keep_warm = 0.01")
    client = rig.serve(app=app(1))
    with client.hold() as turn:
        rig.deploy(app=app(2))
        until(lambda: not warm(client))
        assert turn.call("app.version") == 1


def test_keep_warm_outlasts_retire_after_but_prolongs_no_turn(rig):
    rig.config(WARM + "retire_after = 0.01")
    client = rig.serve(app=app(1))
    with client.hold() as turn:
        swap(rig, app=app(3))
        with pytest.raises(genswap.PluginBundleStaleError):
            turn.call("app.version")
    assert client.rollback().started == []


def test_a_bad_keep_warm_is_named_and_changes_nothing(rig, client):
    first = swap(rig, app=app(2)).previous
    bad = [f"keep_warm = {value}" for value in ("-1", "nan", "inf", "true", "'60s'")]
    for config in (*bad, "[plugins.app]\nkeep_warm = 60"):
        rig.config(config)
        with pytest.raises(genswap.BundleInvalidError, match="keep_warm"):
            rig.deploy()
    assert warm(client) == [first]


def test_the_pytest_plugins_swap_does_not_wait_for_keep_warm(rig, serve_bundle):
    saves = "@plugin.cleanup\ndef save(ctx: Context): (ctx.data_dir / 'saved').touch()"
    rig.config(WARM)
    rig.plugin("app", version(1, saves))
    served = serve_bundle(rig.bundle)
    rig.plugin("app", version(2))
    served.swap()
    assert (served.data_dir("app") / "saved").exists() and warm(served.client) == []


def test_a_held_worker_from_before_a_forced_deploy_never_goes_live_again(rig):
    rig.file("outside", "old", rig.folder)
    source = "SEEN = open('outside').read()\n@plugin.tool\ndef seen(): return SEEN\n"
    client = rig.serve(app=source)
    with client.hold():
        rig.file("outside", "new", rig.folder)
        client.deploy(rig.bundle, force=True)
        forced = rig.pid("app")
        rig.deploy(app=source + "# An edit.\n")
        until(lambda: not alive(forced))
        client.rollback()
        assert client.call("app.seen") == "new"
