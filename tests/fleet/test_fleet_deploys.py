"""One command for many machines. It talks to their supervisors, so these need no Temporal."""

import re
import signal
import subprocess

import pytest
from commands import GENSWAP
from fleet_rig import Fleet
from rig import until, version

SETUP = """
@plugin.setup
def start():
    here = os.environ["MACHINE"]
    note(f"setup on {here}")
    if os.path.exists(f"slow on {here}"):
        gate("go")
    if os.path.exists(f"broken on {here}"):
        raise RuntimeError(f"No GPU on {here}")
"""


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path)
    fleet.plugin("app", version(1))
    yield fleet
    fleet.close()


@pytest.fixture
def three(fleet):
    for _ in range(3):
        fleet.machine().start()
    return fleet


def outcomes(printed):
    return [each["outcome"] for each in printed["machines"]]


def versions(fleet):
    assert not any(each.client.status().candidate for each in fleet.machines)
    return [each.client.call("app.version") for each in fleet.machines]


def begin_deploy(fleet):
    command = [*GENSWAP, "deploy", fleet.bundle, *fleet.endpoints()]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_no_machine_switches_before_all_are_ready(three):
    three.plugin("app", version(2, SETUP))
    three.open("slow on c")
    deploying = begin_deploy(three)
    until(lambda: all(each.client.status().candidate for each in three.machines[:2]))
    assert [each.client.call("app.version") for each in three.machines] == [1, 1, 1]
    three.open("go")
    said = deploying.communicate()[0]
    assert deploying.returncode == 0 and "All 3 machines agree" in said
    assert all(each.endpoint in said for each in three.machines)
    assert versions(three) == [2, 2, 2] and len(three.notes()) == 3
    again = three.command("deploy", three.bundle)
    assert again["agree"] and not any(each["receipt"]["changed"] for each in again["machines"])


def test_a_failure_on_one_machine_discards_it_everywhere(three):
    old = three.machines[0].generation
    three.plugin("app", version(9))
    three.command("deploy", three.bundle, "--canary", "0.5")
    three.plugin("app", version(2, SETUP))
    three.open("broken on b")
    printed = three.command("deploy", three.bundle, code=1)
    assert outcomes(printed) == ["discarded", "failed", "discarded"]
    assert printed["error"]["code"] == "DEPLOY_FAILED" and printed["generation"] == old
    assert versions(three) == [1, 1, 1]
    done = three.cli("deploy", three.bundle, *three.endpoints(), state=False, code=1)
    assert "No GPU on b" in done.stderr and done.stdout.count("discarded") == 2


def test_a_machine_that_is_down_beforehand_keeps_all_untouched(three):
    endpoints = three.endpoints()
    three.machines[1].kill()
    three.plugin("app", version(2, SETUP))
    printed = three.json("deploy", three.bundle, *endpoints, state=False, code=1)
    assert outcomes(printed) == ["untouched", "failed", "untouched"] and three.notes() == []


def test_a_machine_that_dies_between_the_two_steps_is_named(three):
    a, b, c = three.machines
    three.plugin("app", version(2, SETUP))
    three.open("slow on c")
    deploying = begin_deploy(three)
    until(lambda: b.client.status().candidate)
    b.logged("candidate_ready")  # The log is written after the reply.
    b.kill()
    three.open("go")
    said = deploying.communicate()[0]
    assert deploying.returncode == 1 and "do not agree" in said and "failed on 1 of 3" in said
    assert re.findall(r"(?m)^ipc://\S+ +(\w+)", said) == ["live", "failed", "live"]
    b.start(bundle=False)
    assert versions(three) == [2, 1, 2]
    assert outcomes(three.command("deploy", three.bundle)) == ["live"] * 3
    assert a.generation == b.generation == c.generation


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_preparing_discards_it_everywhere(three, number):
    three.plugin("app", version(2, SETUP))
    three.open("slow on c")
    deploying = begin_deploy(three)
    until(lambda: len(three.notes()) == 3)
    deploying.send_signal(number)
    assert any("Interrupted" in line for line in deploying.stdout)
    three.open("go")
    assert deploying.stdout.read().count("discarded") == 3 and deploying.wait() == 130
    assert versions(three) == [1, 1, 1]


def test_an_edit_during_the_deploy_cannot_split_the_fleet(three):
    a, b, c = three.machines
    three.plugin("app", version(2, SETUP), folder=three.folder / "other")
    three.open("slow on c")
    earlier = subprocess.Popen([*GENSWAP, "deploy", three.folder / "other", "--state", c.state])
    until(three.notes)
    three.plugin("app", version(3))
    deploying = begin_deploy(three)
    until(lambda: a.client.status().candidate and b.client.status().candidate)
    three.plugin("app", version(4))
    three.open("go")
    assert "changed during the deploy" in deploying.communicate()[0]
    assert (earlier.wait(), deploying.returncode) == (0, 1) and versions(three) == [1, 1, 2]


def test_an_exclusive_plugin_goes_machine_by_machine_and_stops_at_a_failure(fleet):
    fleet.config("[plugins.app]\nexclusive = true")
    for _ in range(3):
        fleet.machine().start()
    fleet.plugin("app", version(2, SETUP))
    fleet.open("broken on b")
    assert (
        outcomes(fleet.command("deploy", fleet.bundle, "--canary", "0.5", code=1)) == ["failed"] * 3
    )
    printed = fleet.command("deploy", fleet.bundle, code=1)
    assert outcomes(printed) == ["live", "failed", "untouched"] and not printed["agree"]
    assert versions(fleet) == [2, 1, 1] and fleet.notes() == ["setup on a", "setup on b"]
    (fleet.folder / "broken on b").unlink()
    assert fleet.command("deploy", fleet.bundle)["agree"] and versions(fleet) == [2, 2, 2]


def test_a_new_machine_with_nothing_live_joins(fleet):
    fleet.machine().start()
    empty = fleet.machine()
    empty.launch(bundle=False, env={"MACHINE": "b"})
    empty.logged("waiting_for_deploy")
    assert not fleet.command("status", code=1)["agree"]
    fleet.plugin("app", version(2, SETUP))
    fleet.open("broken on b")
    assert outcomes(fleet.command("deploy", fleet.bundle, code=1)) == ["discarded", "failed"]
    (fleet.folder / "broken on b").unlink()
    assert fleet.command("deploy", fleet.bundle)["agree"] and versions(fleet) == [2, 2]


def test_status_shows_whether_they_agree(three):
    a, b, c = three.machines
    printed = three.command("status")
    assert (printed["agree"], printed["generation"]) == (True, a.generation)
    assert [each["status"]["pid"] for each in printed["machines"]] == [
        each.process.pid for each in three.machines
    ]
    endpoints = three.endpoints()
    b.deploy(app=version(2))
    c.kill()
    done = three.cli("status", *endpoints, state=False, code=1)
    assert "do not agree" in done.stdout and a.generation in done.stdout
    assert b.generation in done.stdout and "SUPERVISOR_UNAVAILABLE" in done.stdout


def test_a_dry_run_a_canary_its_promotion_and_a_rollback(three):
    three.plugin("app", version(2))
    assert outcomes(three.command("deploy", three.bundle, "--dry-run")) == ["checked"] * 3
    assert outcomes(three.command("deploy", three.bundle, "--canary", "0.5")) == ["candidate"] * 3
    assert [each.client.status().candidate.share for each in three.machines] == [0.5] * 3
    assert three.command("status")["agree"]
    three.machines[1].client.discard()
    assert not three.command("status", code=1)["agree"]
    assert outcomes(three.command("promote", code=1)) == ["untouched", "failed", "untouched"]
    assert outcomes(three.command("discard")) == ["discarded", "untouched", "discarded"]
    assert versions(three) == [1, 1, 1]
    three.command("deploy", three.bundle, "--canary", "0")
    assert outcomes(three.command("promote")) == ["live"] * 3 and versions(three) == [2, 2, 2]
    pids = [each.pid("app") for each in three.machines]
    assert outcomes(three.command("deploy", three.bundle, "--force")) == ["live"] * 3
    assert not {each.pid("app") for each in three.machines} & {*pids}
    assert three.command("rollback")["agree"] and versions(three) == [1, 1, 1]
    three.command("deploy", three.bundle, "--expect", "0" * 16, code=1)
    three.command("deploy", three.bundle, "--probation", "5", code=2)
    assert versions(three) == [1, 1, 1]


def test_a_rollback_takes_all_to_one_generation_or_changes_nothing(three):
    a, b, _ = three.machines
    first = a.generation
    only_there = a.deploy(app=version(2)).generation
    assert three.command("rollback", code=1)["error"]["code"] == "NOT_FOUND"
    three.plugin("app", version(3))
    three.command("deploy", three.bundle)
    three.command("rollback", code=1)
    assert outcomes(three.command("rollback", only_there, code=1)) == ["untouched", *["failed"] * 2]
    assert versions(three) == [3, 3, 3]
    assert three.command("rollback", first)["generation"] == b.generation == first
    three.command("rollback", code=1)  # That would be a step forward.


def test_remote_machines_with_one_key_or_a_key_each(fleet):
    words = {}
    for keys in ("shared", "shared", "own"):
        if not (fleet.folder / keys).exists():
            fleet.cli("keygen", keys, "--client", "ci", "--role", "deploy", state=False)
        machine = fleet.machine()
        machine.start("--listen", "tcp://127.0.0.1:*", "--keys", keys)
        words[machine.logged("listening")["endpoint"]] = ["--key", f"{keys}/ci.key_secret"]
    a, b, c = (["--endpoint", each] for each in words)
    shared, _, own = words.values()
    fleet.plugin("app", version(2))
    fleet.json("deploy", "plugins", *a, *b, *shared, state=False)
    assert versions(fleet) == [2, 2, 1]
    refused = fleet.json("deploy", "plugins", *a, *c, *shared, state=False, code=1)
    assert refused["error"]["code"] == "UNAUTHORIZED"
    fleet.json("deploy", "plugins", *a, *b, *c, *shared, *own, state=False, code=2)
    fleet.json("deploy", "plugins", *a, *shared, *c, *own, state=False)
    assert versions(fleet) == [2, 2, 2]

    # One machine may go by two names.
    fleet.plugin("app", version(3))
    local = ["--endpoint", fleet.machines[0].endpoint]
    assert (
        outcomes(fleet.json("deploy", "plugins", *a, *local, *shared, state=False)) == ["live"] * 2
    )


def test_a_command_for_one_machine_says_which_one_it_takes(three):
    done = three.cli("history", *three.endpoints(), state=False)
    assert three.machines[-1].endpoint in done.stderr
    state = three.machines[0].state
    assert str(state) in three.cli("status", "--state", state).stderr
