"""`hold` and `release` on the wire. `core/test_holds.py` has the decisions."""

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
