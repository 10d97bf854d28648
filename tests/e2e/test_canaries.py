"""A candidate is made, gets its share, and is promoted or discarded. Bad input changes nothing."""

import asyncio
import math

import pytest
from load import Load
from msgspec.structs import astuple
from raw import Raw
from rig import alive, until, version

import genswap
from genswap import AsyncClient, BadRequestError, Client, NotFoundError, PluginBundleStaleError

BAD_SHARES = (-0.1, 1.01, 10, math.nan, math.inf, "0.1", "10%", True, False, [0.1])


def app(number):
    rest = f"""
    @plugin.tool
    def slow(): note("began"); gate("go"); return {number}
    @plugin.tool
    def pid(): return os.getpid()
    @plugin.cleanup
    def down(ctx: Context): note(f"{number} ends for {{ctx.reason}}")
    """
    return version(number, rest)


@pytest.fixture
def client(rig):
    return rig.serve(app=app(1), other=version("other"))


def canary(rig, share, source=None, **options):
    rig.plugin("app", source or app(2))
    return rig.client.deploy(rig.bundle, canary=share, **options)


def taken(client, calls=100):
    return [client.call("app.version") for _ in range(calls)].count(2)


def test_a_candidate_gets_its_share_and_is_not_live(rig, client):
    live = client.status().generation
    receipt = canary(rig, 0.2)
    assert (receipt.previous, receipt.canary) == (live, 0.2)
    assert (receipt.started, receipt.kept) == (["app"], ["other"])
    assert 15 <= (count := taken(client)) <= 25
    status = client.status()
    assert astuple(status.candidate) == (receipt.generation, 0.2, count, 0)
    assert [status.generation] == [each.generation for each in client.history()] == [live]
    assert (status.draining, rig.problems()) == ([], set())
    ready = rig.logged("candidate_ready")
    assert (ready["generation"], ready["live"], ready["share"]) == (receipt.generation, live, 0.2)


def test_a_change_of_share_changes_only_the_share(rig, client):
    made = canary(rig, 0)
    assert taken(client) == 0
    for share, least, most in ((1, 100, 100), (0.5, 45, 55), (0, 0, 0)):
        receipt = client.promote(canary=share, expect=made.generation)
        assert (receipt.generation, receipt.canary) == (made.generation, share)
        assert least <= taken(client) <= most
        assert client.status().generation == made.previous
    assert rig.logged("candidate_share", 2)["share"] == 0.5


def test_a_pin_chooses_its_side_whatever_the_share(rig, client):
    made = canary(rig, 0)
    with Client(rig.state, generation=made.generation) as tester:
        assert (taken(tester, 5), tester.start("app.version").result()) == (5, 2)
    client.promote(canary=1)
    with Client(rig.state, generation=made.previous) as pinned:
        assert taken(pinned, 5) == 0


def test_a_promotion_makes_the_very_same_workers_live(rig, client):
    made = canary(rig, 1)
    pid = client.call("app.pid")
    receipt = client.promote(expect=made.generation)
    assert (receipt.generation, receipt.previous) == (made.generation, made.previous)
    assert (receipt.changed, receipt.canary, rig.pid("app")) == (True, None, pid)
    status = client.status()
    assert (status.generation, status.candidate) == (made.generation, None)
    assert [each.generation for each in client.history()] == [made.generation, made.previous]
    assert rig.logged("candidate_promoted")["calls"] == 1
    rig.noted("1 ends for swap")
    assert (client.rollback().generation, client.call("app.version")) == (made.previous, 1)


def test_a_discard_lets_calls_and_turns_finish_and_no_new_one_begin(rig, client):
    made = canary(rig, 1)
    assert client.call("app.version") == 2
    slow = client.start("app.slow")
    with client.hold() as turn:
        assert astuple(client.discard()) == (made.generation, 1, 1, 0)
        assert (taken(client, 5), turn.call("app.version")) == (0, 2)
        with client.hold() as later:
            assert later.generation == made.previous
        assert [each.generation for each in client.status().draining] == [made.generation]
    rig.open("go")
    assert slow.result() == 2
    rig.noted("2 ends for rejected")
    assert rig.logged("candidate_discarded")["generation"] == made.generation
    assert (client.call("other.version"), len(client.history())) == ("other", 1)


def test_a_client_that_is_pinned_to_a_discarded_candidate_is_told_so(rig, client):
    with Client(rig.state, generation=canary(rig, 0).generation) as tester:
        client.discard()
        with pytest.raises(PluginBundleStaleError, match="discarded"):
            tester.call("app.version")


@pytest.mark.parametrize("by", ["a deploy", "the live content", "a rollback", "another candidate"])
def test_a_candidate_is_discarded_by(rig, client, by):
    rig.deploy(app=app(3))
    made = canary(rig, 1)
    if by == "a rollback":
        client.rollback()
    elif by == "another candidate":
        canary(rig, 1, app(4))
    else:
        rig.deploy(app=app(4 if by == "a deploy" else 3))
    assert client.call("app.version") == {"a rollback": 1, "the live content": 3}.get(by, 4)
    assert rig.logged("candidate_discarded")["generation"] == made.generation
    rig.noted("2 ends for rejected")


@pytest.mark.parametrize("share", [None, 0.5])
def test_a_deploy_of_the_candidates_own_content_keeps_its_workers(rig, client, share):
    made = canary(rig, 1)
    pid = client.call("app.pid")
    assert client.deploy(rig.bundle, canary=share).started == []
    until(lambda: not client.status().draining)
    with Client(rig.state, generation=made.generation) as pinned:
        assert pinned.call("app.pid") == pid


def test_what_fails_or_is_only_tried_leaves_the_candidate(rig, client):
    made = canary(rig, 1)
    for share in (None, 0.5):
        with pytest.raises(genswap.DeployFailedError):
            canary(rig, share, "1 / 0")
        with pytest.raises(PluginBundleStaleError):
            canary(rig, share, app(3), expect="0" * 16)
        with pytest.raises(genswap.DeployFailedError, match="break callers"):
            canary(rig, share, version(3), allow_breaking=False)
        assert canary(rig, share, app(3), dry_run=True).canary == share
    with pytest.raises(NotFoundError):
        client.rollback()
    assert astuple(client.status().candidate) == (made.generation, 1, 0, 0)
    assert client.promote().generation == made.generation


def test_the_live_content_makes_no_candidate_unless_it_is_forced(rig, client):
    receipt, old = canary(rig, 1, app(1)), rig.pid("app")
    assert (receipt.changed, receipt.canary, client.status().candidate) == (False, None, None)
    assert canary(rig, 1, app(1), force=True).canary == 1
    client.promote()
    until(lambda: not alive(old))
    assert client.call("app.version") == 1


def test_a_discard_and_a_change_of_share_wait_for_no_deploy(rig, client):
    canary(rig, 1)
    rig.plugin("app", version(3, "note('importing'); gate('go')"))
    with Raw(rig.state) as raw:
        raw.send("deploy", {"path": str(rig.bundle)})
        rig.noted("importing")
        client.promote(canary=0.5)
        assert (client.discard().share, taken(client, 5)) == (0.5, 0)
        rig.open("go")
        assert raw.receive()[0]["ok"]


def test_a_promotion_that_waits_never_promotes_a_later_candidate(rig, client):
    made = canary(rig, 0)
    rig.plugin("app", version(3, "note('importing'); gate('go')"))
    with Raw(rig.state) as deployer, Raw(rig.state) as promoter:
        deployer.send("deploy", {"path": str(rig.bundle), "canary": 0})
        rig.noted("importing")
        promoter.send("promote")
        promoter.ask("ping", id="2")
        rig.open("go")
        assert deployer.receive()[0]["ok"] and not promoter.receive()[0]["ok"]
    assert client.status().generation == made.previous


def test_a_bad_share_names_the_range_and_changes_nothing(rig, client):
    made = canary(rig, 0.25)
    for share in BAD_SHARES:
        with pytest.raises(BadRequestError, match="from 0 to 1"):
            canary(rig, share, app(3))
        with pytest.raises(BadRequestError, match="from 0 to 1"):
            client.promote(canary=share)
    status = client.status()
    assert astuple(status.candidate) == (made.generation, 0.25, 0, 0)
    assert (status.generation, status.last_deploy.ok) == (made.previous, True)


def test_promote_and_discard_refuse_no_candidate_and_the_wrong_one(rig, client):
    acts = (client.promote, client.discard, lambda **more: client.promote(canary=1, **more))
    for act in acts:
        with pytest.raises(NotFoundError, match=r"no candidate.*--canary"):
            act()
    made = canary(rig, 0)
    for act in acts:
        with pytest.raises(PluginBundleStaleError, match=f"candidate is {made.generation}"):
            act(expect=made.previous)
    assert astuple(client.status().candidate) == (made.generation, 0, 0, 0)


def test_a_deploy_that_expects_the_candidate_is_pointed_to_promote(rig, client):
    made = canary(rig, 0)
    with pytest.raises(PluginBundleStaleError, match="promote"):
        client.deploy(rig.bundle, expect=made.generation)


def test_the_first_generation_cannot_be_a_candidate(rig):
    rig.launch(bundle=False)
    rig.logged("waiting_for_deploy")
    with pytest.raises(BadRequestError, match="without `canary`"):
        canary(rig, 0.5)
    assert rig.deploy().previous is None


def test_a_candidate_may_share_an_exclusive_plugin_but_not_change_it(rig):
    exclusive = "[plugins.port]\nexclusive = true\n"
    rig.config(exclusive)
    client = rig.serve(app=app(1), port=version(1))
    pid, made = rig.pid("port"), canary(rig, 1)
    for config, source, name in (
        (exclusive, version(2), "port"),
        ("", version(1), "port"),
        (exclusive + "[plugins.app]\nexclusive = true", version(1), "app"),
    ):
        rig.config(config)
        rig.plugin("port", source)
        with pytest.raises(BadRequestError, match=f"{name} is exclusive.*without `canary`"):
            canary(rig, 1)
    assert client.call("port.version") == 1
    assert (client.promote().generation, rig.pid("port")) == (made.generation, pid)


def test_no_step_of_a_canary_fails_a_call(rig, client):
    with Load(rig.state, "app.version") as load:
        for number in range(2, 8):
            canary(rig, 0.3, app(number))
            until(lambda: client.status().candidate.calls > 5)
            client.promote(canary=0.8)
            client.promote() if number % 2 else client.discard()
    assert load.failures == []


def test_the_async_client_has_every_step(rig, client):
    async def main():
        async with AsyncClient(rig.state) as host:
            rig.plugin("app", app(2))
            made = await host.deploy(rig.bundle, canary=0)
            assert (await host.promote(canary=1)).canary == 1
            assert await host.call("app.version") == 2
            assert (await host.discard(expect=made.generation)).calls == 1
            await host.deploy(rig.bundle, canary=0)
            assert (await host.promote()).generation == (await host.status()).generation

    asyncio.run(main())


def test_the_wire_has_every_step(rig, client):
    rig.plugin("app", app(2))
    with Raw(rig.state) as raw:
        id = raw.ask("deploy", {"path": str(rig.bundle), "canary": 0})[1]["generation"]
        header, value = raw.ask("call", name="app.version", generation=id)
        assert (header["generation"], value) == (id, 2)
        assert raw.ask("promote", {"share": 0.5})[0]["error"]["code"] == "BAD_REQUEST"
        assert raw.ask("promote", {"canary": 0.5})[1]["canary"] == 0.5
        assert raw.ask("discard")[1] == {"generation": id, "share": 0.5, "calls": 1, "failures": 0}
        raw.ask("deploy", {"path": str(rig.bundle), "canary": 0})
        assert raw.ask("promote")[0]["generation"] == id
