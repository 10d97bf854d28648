"""What is served after a restart, for a candidate from BUNDLE and for one that was uploaded."""

import hashlib
import os
import shutil
import signal
import sys

import pytest
from commands import GENSWAP
from raw import Raw
from rig import PRELUDE, until, version

from genswap import Client, UnauthorizedError

READS = """
@plugin.tool
def digest():
    import hashlib
    with open(os.path.join(os.path.dirname(__file__), "data"), "rb") as file:
        return hashlib.sha256(file.read()).hexdigest()
@plugin.tool
def scribble():
    with open(os.path.join(os.path.dirname(__file__), "data"), "wb") as file: file.write(b"x")
"""
# This supervisor's pruning waits for the test, once there is a second generation to think about.
SLOW_TO_PRUNE = f"""{PRELUDE}
from genswap._cli import main
from genswap.supervisor.storage.store import Store
real = Store._prune_contents
def prune(self, keep):
    if len(self._copies) > 1: note("pruning"); gate("prune")
    return real(self, keep)
Store._prune_contents = prune
main()
"""


def canary(rig, number, **options):
    rig.plugin("app", version(number))
    return rig.client.deploy(rig.bundle, canary=1, **options)


def restarted(rig, ending="stop", *words, **options):
    getattr(rig, ending)()
    return rig.start(*words, **options).call("app.version")


def write_data(rig, size):
    data = os.urandom(size)
    (rig.bundle / "data").write_bytes(data)
    return hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_candidate_in_the_bundle_is_not_served_until_somebody_deploys_it(rig, ending):
    client = rig.serve(app=version(1))
    made = canary(rig, 2)
    for count in (1, 2):
        assert (restarted(rig, ending), client.status().candidate) == (1, None)
        assert rig.logged("candidate_not_resumed", count)["generation"] == made.generation
    rig.deploy()
    assert restarted(rig, ending) == 2


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_promoted_candidate_is_served_and_can_be_rolled_back(rig, ending):
    client = rig.serve(app=version(1))
    canary(rig, 2)
    client.promote()
    assert (restarted(rig, ending), rig.log("candidate_not_resumed")) == (2, [])
    client.rollback()
    assert restarted(rig, ending) == 1


def test_a_discarded_candidate_in_the_bundle_is_not_served_but_a_later_edit_is(rig):
    client = rig.serve(app=version(1))
    canary(rig, 2)
    client.discard()
    assert restarted(rig) == 1
    rig.plugin("app", version(3))
    assert restarted(rig) == 3


def test_a_candidate_from_elsewhere_is_not_served_once_it_is_copied_to_the_bundle(rig):
    client = rig.serve(app=version(1))
    rig.plugin("app", version(2), rig.folder / "next")
    client.deploy(rig.folder / "next", canary=0)
    shutil.copy(rig.folder / "next/app.py", rig.bundle)
    assert restarted(rig, "kill") == 1


def test_an_older_generation_that_is_tried_again_is_not_served(rig):
    rig.serve(app=version(1))
    rig.deploy(app=version(2))
    canary(rig, 1)
    assert restarted(rig, "kill") == 2


def test_a_candidate_in_the_bundle_stays_out_while_others_come_from_elsewhere(rig):
    client = rig.serve(app=version(1))
    canary(rig, 2)
    for number in range(3, 16):
        rig.plugin("app", version(number), rig.folder / "next")
        client.deploy(rig.folder / "next", canary=0)
        client.promote()
    assert restarted(rig) == 15


def test_a_kill_in_the_setup_of_a_candidate_does_not_make_it_live(rig):
    rig.serve(app=version(1))
    rig.plugin("app", version(2, "if not os.path.exists('once'): note('began'); gate('never')"))
    with Raw(rig.state) as raw:
        raw.send("deploy", {"path": str(rig.bundle), "canary": 0.1})
        rig.noted("began")
        rig.open("once")
        assert restarted(rig, "kill") == 1


def test_sighup_makes_the_candidate_in_the_bundle_live(rig):
    client = rig.serve(app=version(1))
    made = canary(rig, 2)
    rig.process.send_signal(signal.SIGHUP)
    until(lambda: client.status().generation == made.generation)
    assert restarted(rig) == 2


@pytest.mark.parametrize("size", [100, 2_000_000], ids=["a small file", "a large file"])
def test_a_promotion_stores_what_was_deployed_though_source_and_copy_have_changed(rig, size):
    client = rig.serve(app=version(1))
    rig.plugin("app", version(2, READS))
    digest = write_data(rig, size)
    client.deploy(rig.bundle, canary=1)
    shutil.rmtree(rig.bundle)
    client.call("app.scribble")
    client.promote()
    rig.kill()
    shutil.rmtree(rig.state / "generations")
    assert rig.start(bundle=False).call("app.digest") == digest


@pytest.mark.parametrize("size", [100, 2_000_000], ids=["a small file", "a large file"])
def test_a_candidate_keeps_the_files_that_it_shares_with_a_pruned_generation(rig, size):
    digest = write_data(rig, size)
    client = rig.serve(app=version(1, READS))
    for number in range(2, 12):
        rig.plugin("app", version(number), rig.folder / f"v{number}")
    for number in range(2, 11):
        client.deploy(rig.folder / f"v{number}")
    with Raw(rig.state) as raw:  # Nothing is pruned between two deploys that wait in line.
        raw.send("deploy", {"path": str(rig.folder / "v11")})
        raw.send("deploy", {"path": str(rig.bundle), "canary": 0}, id="2")
        assert raw.receive()[0]["ok"] and raw.receive()[0]["ok"]
    for _ in range(8):  # However fast they come, so many deploys are followed by a pruning.
        client.deploy(rig.folder / "v11", dry_run=True)
    client.promote()
    rig.kill()
    shutil.rmtree(rig.bundle)
    shutil.rmtree(rig.state / "generations")
    assert rig.start(bundle=False).call("app.digest") == digest


def test_a_pruning_that_began_before_a_promotion_keeps_the_promoted_generation(rig):
    rig.plugin("app", version(1))
    client = rig.start(program=[sys.executable, "-c", SLOW_TO_PRUNE])
    canary(rig, 2)
    rig.noted("pruning")
    client.promote()
    rig.open("prune")
    client.deploy(rig.bundle, dry_run=True)  # This waits for the pruning.
    shutil.rmtree(rig.bundle)
    assert restarted(rig, bundle=False) == 2


@pytest.fixture
def remote(rig):
    """Clients with a `deploy` key and with a `call` key."""
    for role in ("deploy", "call"):
        rig.cli("keygen", "keys", "--client", role, "--role", role, state=False)
    rig.plugin("app", version(1))
    rig.start("--listen", "tcp://127.0.0.1:*", "--keys", "keys")
    endpoint, keys = rig.logged("listening")["endpoint"], rig.folder / "keys"
    with (
        Client(endpoint, key=keys / "deploy.key_secret") as deployer,
        Client(endpoint, key=keys / "call.key_secret") as caller,
    ):
        yield deployer, caller


def test_a_call_key_may_hold_a_candidate_but_not_decide_on_it(rig, remote):
    deployer, caller = remote
    rig.plugin("app", version(2))
    made = deployer.deploy(rig.bundle, canary=1)
    for act in (
        caller.promote,
        caller.discard,
        lambda: caller.promote(canary=0),
        lambda: caller.deploy(rig.bundle, canary=0),
    ):
        with pytest.raises(UnauthorizedError, match="only call"):
            act()
    with caller.hold() as turn:
        assert deployer.discard().generation == turn.generation == made.generation
        assert (turn.call("app.version"), caller.call("app.version")) == (2, 1)
    until(lambda: not caller.status().draining)


def test_a_script_under_a_remote_hold_needs_no_key_of_its_own(rig, remote):
    address = ("--endpoint", rig.logged("listening")["endpoint"], "--key", "keys/call.key_secret")
    done = rig.cli("hold", *address, "--", *GENSWAP, "call", "app.version", state=False)
    assert done.stdout == "1\n"


def test_an_uploaded_candidate_is_promoted_and_outlasts_pruning_and_a_restart(rig, remote):
    deployer, _ = remote
    rig.plugin("app", version(2, READS))
    digest = write_data(rig, 2_000_000)
    made = deployer.deploy(rig.bundle, canary=0)
    deployer.close()
    for number in range(3):  # Each of these leaves something behind that is cleared away.
        rig.plugin("app", version(number), rig.folder / "tried")
        rig.client.deploy(rig.folder / "tried", dry_run=True)
    rig.client.promote()
    for number in range(3, 6):
        rig.plugin("app", version(number), rig.folder / "later")
        rig.client.deploy(rig.folder / "later")
    shutil.rmtree(rig.bundle)
    assert restarted(rig, "kill", bundle=False) == 5
    rig.client.rollback(made.generation)
    assert (rig.client.call("app.digest"), rig.problems()) == (digest, set())
