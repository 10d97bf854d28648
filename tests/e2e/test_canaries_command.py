"""A canary as an operator meets it: the command, `status`, `doctor` and the metrics."""

import contextlib
import http.client

import pytest
from prometheus_client.parser import text_string_to_metric_families
from rig import until, version

import genswap

TYPED = "@plugin.tool\ndef look_up(zip: str): return zip"


@pytest.fixture
def client(rig):
    client = rig.serve(app=version(1))
    rig.plugin("app", version(2, TYPED))
    return client


def test_each_step_tells_a_person_what_it_did(rig, client):
    live = client.status().generation
    made = rig.cli("deploy", "plugins", "--canary", "0.1").stdout
    id = client.status().candidate.generation
    assert f"{id} is the candidate beside {live}, with 10% of the calls" in made
    assert f"{id} gets 100%" in rig.cli("promote", "--canary", "1").stdout
    client.call("app.version")
    assert "with 100% of the calls. Of its 1 so far, 0 failed." in rig.cli("status").stdout
    assert f"Discarded {id}. Of its 1 calls, 0 failed." in rig.cli("discard").stdout
    client.deploy(rig.bundle, canary=0)
    assert f"{id} is live" in rig.cli("promote").stdout


def test_each_step_gives_a_script_one_json_value(rig, client):
    made = rig.json("deploy", "plugins", "--canary", "0")
    id = made["generation"]
    assert (made["canary"], rig.json("call", "app.version", "--generation", id)) == (0, 2)
    assert rig.json("promote", "--canary", "0.5", "--expect", id)["canary"] == 0.5
    expected = {"generation": id, "share": 0.5, "calls": 1, "failures": 0}
    assert rig.json("status")["candidate"] == rig.json("discard", "--expect", id) == expected
    promoted = rig.json("deploy", "plugins", "--canary", "0.5", "--probation", "0.01")
    assert (promoted["generation"], promoted["canary"]) == (client.status().generation, None)


def test_each_refusal_has_its_exit_code_and_changes_nothing(rig, client):
    for word in ("promote", "discard"):
        assert rig.json(word, code=1)["error"]["code"] == "NOT_FOUND"
    made = client.deploy(rig.bundle, canary=0.25)
    for word in ("promote", "discard"):
        error = rig.json(word, "--expect", made.previous, code=3)["error"]
        assert error["details"] == {"loaded": made.previous, "deployed": made.generation}
    for share in ("10", "10%"):
        assert "--canary" in rig.cli("promote", "--canary", share, code=2).stderr
    assert "--canary" in rig.cli("deploy", "plugins", "--canary", "-0.1", code=2).stderr
    assert "from 0 to 1" in rig.cli("promote", "--canary", "nan", code=1).stderr
    assert client.status().candidate.share == 0.25
    rig.stop()
    assert rig.json("promote", code=4)["error"]["code"] == "SUPERVISOR_UNAVAILABLE"


def test_a_smoke_test_reads_its_arguments_as_the_candidates_tool_wants_them(rig, client):
    id = client.deploy(rig.bundle, canary=0).generation
    assert rig.json("call", "app.look_up", "zip=12345", "--generation", id) == "12345"
    held = rig.cli("hold", "--generation", id, "--", "sh", "-c", "echo $GENSWAP_GENERATION")
    assert held.stdout.split() == [id]


def test_a_bundle_that_is_the_candidate_is_not_called_undeployed(rig, client):
    rig.cli("build", "plugins", state=False)
    client.deploy(rig.bundle, canary=0.1)
    assert (client.status().undeployed, rig.problems()) == (None, set())


def test_doctor_finds_a_candidate_whose_worker_keeps_dying(rig, client):
    dies = "@plugin.tool\ndef die(): os._exit(1)\nassert not os.path.exists('cursed')"
    rig.plugin("app", dies)
    client.deploy(rig.bundle, canary=1)
    rig.open("cursed")
    with pytest.raises(genswap.WorkerCrashedError):
        client.call("app.die")
    rig.logged("worker_backoff", 2)
    assert any("discard" in each["remedy"] for each in rig.findings())


def test_a_deploy_says_that_it_has_discarded_the_candidate(rig, client):
    id = client.deploy(rig.bundle, canary=0.1).generation
    rig.plugin("app", version(1))
    shown = rig.cli("deploy", "plugins")
    assert id in shown.stdout + shown.stderr


def test_the_metrics_follow_the_candidate_the_holds_and_what_is_warm(rig):
    def metrics():
        link = http.client.HTTPConnection("127.0.0.1", rig.logged("serving_http")["port"])
        with contextlib.closing(link):
            link.request("GET", "/metrics")
            families = text_string_to_metric_families(link.getresponse().read().decode())
        return {
            (sample.name.removeprefix("genswap_"), *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }

    rig.config("keep_warm = 600")
    rig.plugin("app", version(1))
    client = rig.start("--http", "127.0.0.1:0")
    rig.plugin("app", version(2, "@plugin.tool\ndef fail(): 1 / 0"))
    made = client.deploy(rig.bundle, canary=1)
    with client.hold() as turn, pytest.raises(genswap.PluginError):
        turn.call("app.version")
        assert metrics()["holds",] == 1
        turn.call("app.fail")
    now = metrics()
    for field, value in (("share", 1), ("calls", 2), ("failures", 1)):
        assert now[f"candidate_{field}", made.generation] == value
    assert now["generation_info", made.previous] == 1
    client.discard()
    client.deploy(rig.bundle, canary=0)
    client.promote()
    now = until(lambda: (it := metrics())["holds",] == 0 and it)
    assert now["candidates_total", "promoted"] == now["candidates_total", "discarded"] == 1
    assert now["warm_generations",] == 1 and ("candidate_share", made.generation) not in now
