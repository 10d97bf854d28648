"""`hold` and `release` on the wire. `test_turns.py` has the clients."""

import pytest
from raw import Raw
from rig import alive, until, version


@pytest.mark.parametrize("ending", ["release", "leaving"])
def test_a_hold_keeps_its_generation_until_it_is_released_or_its_client_leaves(rig, ending):
    client = rig.serve(app=version(1))
    old = rig.pid("app")
    with Raw(rig.state) as raw:
        _, hold = raw.ask("hold")
        assert rig.deploy(app=version(2)).previous == hold["generation"]
        header, value = raw.ask("call", name="app.version", hold=hold["id"])
        assert (header["generation"], value) == (hold["generation"], 1)
        assert [(each.in_flight, each.holds) for each in client.status().draining] == [(0, 1)]
        _, job = raw.ask("start", name="app.version", hold=hold["id"], durable=True)
        assert client.job(job["id"]).result() == client.call("app.version") == 2
        if ending == "release":
            assert raw.ask("release", {"id": hold["id"]})[0]["ok"]
            header, _ = raw.ask("call", name="app.version", hold=hold["id"])
            assert header["error"]["code"] == "PLUGIN_BUNDLE_STALE"
    until(lambda: not alive(old))


def refusal(reply):
    error = reply[0]["error"]
    assert error["message"] and error["remedy"]
    return error["code"]


def test_an_unknown_hold_is_refused_by_every_op_that_heeds_one(rig):
    rig.serve(app="@plugin.tool\ndef run(): note('ran')")
    with Raw(rig.state) as raw:
        for op in ("call", "start", "transform", "emit", "tools", "settings"):
            assert refusal(raw.ask(op, name="app.run", hold="unknown")) == "PLUGIN_BUNDLE_STALE"
        assert refusal(raw.ask("release", {"id": "unknown"})) == "NOT_FOUND"
        for unreadable in ("", 7):
            assert refusal(raw.ask("call", name="app.run", hold=unreadable)) == "BAD_REQUEST"
    assert rig.notes() == []


def test_a_hold_that_is_badly_asked_for_takes_nothing(rig):
    client = rig.serve(app=version(1))
    with Raw(rig.state) as raw:
        assert refusal(raw.ask("hold", {"seconds": 1})) == "BAD_REQUEST"
        assert refusal(raw.ask("hold", session="unopened")) == "NOT_FOUND"
        assert refusal(raw.ask("hold", generation="0" * 16)) == "PLUGIN_BUNDLE_STALE"
        assert client.status().holds == 0


def test_only_the_connection_that_took_a_hold_releases_it_and_only_once(rig):
    client = rig.serve(app=version(1))
    with Raw(rig.state) as owner, Raw(rig.state) as other:
        id = owner.ask("hold")[1]["id"]
        rig.deploy(app=version(2))
        assert refusal(other.ask("release", {"id": id})) == "NOT_FOUND"
        assert refusal(owner.ask("release")) == "BAD_REQUEST"
        assert (other.ask("call", name="app.version", hold=id)[1], client.status().holds) == (1, 1)
        assert owner.ask("release", {"id": id})[0]["ok"]
        assert refusal(owner.ask("release", {"id": id})) == "NOT_FOUND"


def test_one_hold_too_many_is_refused_and_costs_nobody_else_theirs(rig):
    client = rig.serve(app=version(1))
    with Raw(rig.state) as raw:
        for _ in range(20):
            for _ in range(500):
                raw.send("hold")
            taken = [raw.receive()[1]["id"] for _ in range(500)]
        assert refusal(raw.ask("hold")) == "OVERLOADED"
        with client.hold():
            assert client.status().holds == 10_001
        raw.ask("release", {"id": taken[0]})
        assert raw.ask("hold")[0]["ok"]
        rig.deploy(app=version(2))
        assert rig.logged("generation_held")["holds"] == 10_000
    until(lambda: (now := client.status()).holds == 0 and not now.draining)


def test_a_raw_stream_runs_in_the_held_generation(rig):
    rig.serve(app="@plugin.tool\ndef count(): yield from 'ab'")
    with Raw(rig.state) as raw:
        hold = raw.ask("hold")[1]
        rig.deploy(app=version(2))
        raw.send("call", name="app.count", hold=hold["id"], stream=True)
        *items, (end, _) = [raw.receive() for _ in range(3)]
    assert [item for _, item in items] == [{"kind": "item", "value": each} for each in "ab"]
    assert (end["ok"], end["generation"]) == (True, hold["generation"])
