"""`@plugin.every`, with real workers. `core/test_schedule.py` has its clock."""

import pytest
from rig import until, version

from genswap import DeployFailedError, NotFoundError


def ticking(number, body="pass", options="0.01", prefix=""):
    return version(
        number,
        f"""
        @plugin.every({options})
        {prefix}def tick(ctx):
            note("tick {number}")
            {body}
        """,
    )


@pytest.mark.parametrize("prefix", ["", "async "])
def test_it_runs_on_one_replica_and_is_no_tool(rig, prefix):
    rig.config("[plugins.app]\nreplicas = 3")
    client = rig.serve(app=ticking(1, "note(f'on {ctx.replica}')", prefix=prefix))
    rig.noted("tick 1", 10)
    assert set(rig.notes()) == {"tick 1", "on 0"}
    assert [tool.name for tool in client.tools()] == ["app.version"]
    for name in ("app.tick", "app.every#tick"):
        with pytest.raises(NotFoundError):
            client.call(name)


def test_a_run_is_a_call(rig):
    body = "note(ctx.call('app.version')); ctx.spawn('app.version'); ctx.ask('May I?')"
    client = rig.serve(app=ticking(7, body))
    assert rig.logged("every_failed")["code"] == "DECLINED"
    assert "7" in rig.notes() and client.jobs()


@pytest.mark.parametrize(
    ("body", "code"),
    [("1 / 0", "PLUGIN_ERROR"), ("ctx.sleep(600)", "TIMEOUT"), ("os._exit(1)", "WORKER_CRASHED")],
)
def test_a_failure_is_logged_and_the_next_run_happens(rig, body, code):
    timeout = 0.05 if code == "TIMEOUT" else 60
    rig.serve(app=ticking(1, body, f"0.01, timeout={timeout}"))
    failure = rig.logged("every_failed")
    assert (failure["plugin"], failure["function"], failure["code"]) == ("app", "tick", code)
    rig.noted("tick 1", 3)


@pytest.mark.parametrize("table", ["", "keep_warm = 600", "[plugins.app]\nexclusive = true"])
def test_a_run_that_does_not_end_is_cut_short_before_the_new_code_runs(rig, table):
    rig.config(f"drain_budget = 0.5\nhandover_timeout = 600\n{table}")
    body = "try: ctx.sleep(600)\n            finally: note('left')"
    rig.serve(app=ticking(1, body))
    rig.noted("tick 1")
    rig.deploy(app=ticking(2))
    rig.noted("tick 2")
    assert rig.notes()[:3] == ["tick 1", "left", "tick 2"]
    assert rig.logged("every_failed")["code"] == "INTERRUPTED"


def test_neither_a_candidate_nor_a_warm_worker_runs_it(rig):
    rig.config("keep_warm = 600")
    client = rig.serve(app=ticking(1))
    rig.plugin("app", ticking(2))
    client.deploy(rig.bundle, canary=1)
    rig.noted("tick 1", len(rig.notes()) + 5)
    assert "tick 2" not in rig.notes()
    client.promote()
    rig.noted("tick 2", 5)
    notes = rig.notes()
    assert notes == sorted(notes) and client.status().warm
    client.rollback()
    until(lambda: rig.notes()[-1] == "tick 1")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("@plugin.every\ndef tick(): pass", r"every\(SECONDS\)"),
        ("@plugin.every(0)\ndef tick(): pass", "above 0"),
        ("@plugin.every(1)\ndef tick(name): pass", "requires 'name'"),
        ("@plugin.every(1)\ndef tick(): yield", "is a generator"),
        ("@plugin.every(1)\n@plugin.every(2)\ndef tick(): pass", "rename one"),
    ],
)
def test_a_wrong_use_fails_the_deploy(shared_rig, source, words):
    if shared_rig.process is None:
        shared_rig.serve(app=version(1))
    with pytest.raises(DeployFailedError, match=words):
        shared_rig.deploy(app=source)
