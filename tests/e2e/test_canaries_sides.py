"""Each side of a canary is a whole generation, with its own settings, gates, hooks and files."""

import pytest
from rig import alive, until, version

import genswap
from genswap import Client

FRONT = """
@plugin.tool
def relay(ctx: Context): return [ctx.call("app.version"), ctx.settings.get("side"), ctx.generation]
@plugin.tool
def spawn(ctx: Context): return ctx.spawn("app.version")
"""
SESSIONS = [f"s{number}" for number in range(24)]


def app(number, extra=""):
    hooks = f"""
    @plugin.tool
    def only_in_{number}(): return {number}
    @plugin.hook("stamp")
    def stamp(value): return {number}
    @plugin.hook("session_start")
    def start(value): note(f"{number} starts {{value['session']}}")
    @plugin.hook("session_end")
    def end(value): note(f"{number} ends {{value['session']}}")
    """
    return version(number, hooks) + extra


@pytest.fixture
def client(rig):
    rig.config("[settings]\nside = 'live'")
    return rig.serve(app=app(1), front=FRONT)


def canary(rig, share, extra=""):
    rig.plugin("app", app(2, extra))
    return rig.client.deploy(rig.bundle, canary=share)


def sides(sessions):
    return {session.id: session.call("app.version") for session in sessions}


def test_a_shared_worker_has_the_settings_and_the_nested_calls_of_each_side(rig, client):
    rig.config("[settings]\nside = 'candidate'")
    made = canary(rig, 0.5)
    assert made.kept == ["front"]
    seen = {tuple(client.call("front.relay")) for _ in range(10)}
    assert seen == {(1, "live", made.previous), (2, "candidate", made.generation)}
    assert client.status().candidate.calls in (4, 5, 6)  # Nested calls are not counted.
    assert {client.transform("stamp") for _ in range(10)} == {1, 2}
    assert {client.emit("stamp")["app"].value for _ in range(10)} == {1, 2}


def test_tools_and_settings_are_the_live_ones_except_in_a_turn_on_the_candidate(rig, client):
    rig.config("[settings]\nside = 'candidate'")
    canary(rig, 1)
    with client.hold() as turn:
        for asker, side, number in ((client, "live", 1), (turn, "candidate", 2)):
            assert asker.settings() == {"side": side}
            assert f"app.only_in_{number}" in [each.name for each in asker.tools()]


def test_a_tool_that_the_candidate_lacks_stays_live_unless_the_caller_chose_a_side(rig, client):
    made = canary(rig, 1)
    assert client.call("app.only_in_1") == client.open_session().call("app.only_in_1") == 1
    with client.hold() as turn, Client(rig.state, generation=made.generation) as tester:
        for caller in (turn, tester):
            with pytest.raises(genswap.NotFoundError, match=made.generation):
                caller.call("app.only_in_1")


def test_a_gate_guards_only_its_own_side(rig, client):
    gates = """
@plugin.hook("before_call", tools="front.spawn")
def refuse(call): raise Deny("not here")
@plugin.hook("after_call", tools="app.version")
def mark(call): return {**call, "result": f"checked {call['result']}"}
"""
    canary(rig, 0.5, gates)
    assert {client.call("app.version") for _ in range(10)} == {1, "checked 2"}
    client.promote(canary=1)
    with pytest.raises(genswap.DeniedError):
        client.call("front.spawn")
    client.promote(canary=0)
    assert client.call("front.spawn")


def test_built_in_plugins_serve_and_guard_both_sides_and_outlive_a_discard(rig):
    policy = """
    @plugin.hook("before_call", tools="app.only_*")
    def refuse(call): raise Deny("built in")
    @plugin.hook("settings")
    def insist(settings): return {**settings, "side": "built in"}
    """
    rig.plugin("policy", policy, rig.folder / "builtins")
    rig.plugin("front", FRONT, rig.folder / "builtins")
    rig.plugin("app", app(1))
    client = rig.start("--builtins", "builtins")
    pid, made = rig.pid("policy"), canary(rig, 1)
    assert client.call("front.relay") == [2, "built in", made.generation]
    with pytest.raises(genswap.DeniedError):
        client.call("app.only_in_2")
    client.discard()
    until(lambda: not client.status().draining)
    assert client.call("front.relay") == [1, "built in", made.previous]
    assert rig.pid("policy") == pid


def test_jobs_stay_with_the_live_generation(rig, client):
    made = canary(rig, 1)
    with client.hold() as turn:
        for starter in (client, client.open_session(), turn):
            assert starter.start("app.version", durable=True).result() == 1
    assert client.job(client.call("front.spawn")).result() == 1
    with pytest.raises(genswap.NotFoundError):
        client.start("app.only_in_2", durable=True)
    tester = Client(rig.state, generation=made.generation)
    with tester, pytest.raises(genswap.PluginBundleStaleError, match=r"only the candidate.*jobs"):
        tester.start("app.version", durable=True)


def test_a_session_moves_only_with_the_share_and_back_at_a_discard(rig, client):
    sessions = [client.open_session(id) for id in SESSIONS]
    canary(rig, 0.4)
    few = sides(sessions)
    assert set(few.values()) == {1, 2} and sides(sessions) == few
    for session in sessions:
        with session.hold() as turn:
            assert turn.call("app.version") == session.transform("stamp") == few[session.id]
    client.promote(canary=0.8)
    assert all(side >= few[id] for id, side in sides(sessions).items())
    client.promote(canary=0.4)
    assert sides(sessions) == few
    client.discard()
    assert set(sides(sessions).values()) == {1}


@pytest.mark.parametrize("ending", ["their own end", "a stop"])
def test_the_hooks_of_a_session_run_once_on_its_side(rig, client, ending):
    canary(rig, 0.5)
    sessions = [client.open_session(id) for id in SESSIONS]
    found = sides(sessions)
    assert set(found.values()) == {1, 2}
    for session in sessions if ending == "their own end" else ():
        session.end()
    rig.stop()
    expected = [f"{side} {hook} {id}" for id, side in found.items() for hook in ("starts", "ends")]
    assert sorted(rig.notes()) == sorted(expected)


@pytest.mark.parametrize("side", [1, 2])
def test_the_session_of_a_pinned_client_has_its_hooks_where_its_calls_go(rig, client, side):
    made = canary(rig, 2 - side)
    with Client(rig.state, generation=(made.previous, made.generation)[side - 1]) as pinned:
        pinned.open_session("ended").end()
        assert pinned.open_session("left").call("app.version") == side
    rig.stop()
    hooks = ["starts ended", "ends ended", "starts left", "ends left"]
    assert rig.notes() == [f"{side} {each}" for each in hooks]


def test_a_turn_stays_on_its_side_through_a_change_of_share_and_a_promotion(rig, client):
    canary(rig, 0)
    with client.hold() as old:
        client.promote(canary=1)
        with client.hold() as new:
            for step in (lambda: client.promote(canary=0), client.promote, client.rollback):
                step()
                assert (old.call("app.version"), new.call("app.version")) == (1, 2)


def test_each_side_sees_its_own_version_of_what_a_plugin_uses(rig):
    reads = """
    @plugin.tool
    def read(): return open(os.path.join(os.path.dirname(__file__), "word.txt")).read()
    """
    rig.config("[plugins.app]\nuses = ['word.txt']\n[plugins.other]\nuses = []")
    rig.file("word.txt", "live")
    client = rig.serve(app=reads, other=version(1))
    for word in ("first", "second", "third"):  # Folders are used again from the third on.
        rig.file("word.txt", word)
        receipt = client.deploy(rig.bundle, canary=0.5)
        assert (receipt.started, receipt.kept) == (["app"], ["other"])
        rig.file("word.txt", "only tried")
        client.deploy(rig.bundle, dry_run=True)
        assert {client.call("app.read") for _ in range(10)} == {"live", word}
    client.promote()
    assert client.call("app.read") == "third"


@pytest.mark.parametrize("end", ["in time", "too late"])
def test_a_gated_stream_in_a_turn_on_a_replica_of_a_candidate_meets_a_stop(rig, client, end):
    tokens = """
@plugin.tool
def tokens(ctx: Context):
    try:
        yield from ([number, ctx.replica, os.getpid()] for number in range(3))
        gate("go", ctx.sleep)
        yield [3, ctx.replica, os.getpid()]
    finally:
        note("closed")
@plugin.cleanup
def down(ctx: Context): note(f"replica {ctx.replica} ends for {ctx.reason}")
"""
    mark = "@plugin.hook('after_call')\ndef mark(c): return {**c, 'result': [*c['result'], 'ok']}"
    rig.plugin("guard", mark)
    rig.config(f"drain_budget = {20 if end == 'in time' else 3}\n[plugins.app]\nreplicas = 2")
    rig.deploy()
    canary(rig, 1, tokens)
    with client.open_session("s").hold() as turn, turn.stream("app.tokens") as stream:
        items = [next(stream) for _ in range(3)]
        _, replica, pid, _ = items[0]
        rig.process.terminate()
        rig.logged("stopping")
        if end == "in time":
            rig.open("go")
            items += stream
        else:
            with pytest.raises(genswap.CallInterruptedError):
                next(stream)
    assert items == [[number, replica, pid, "ok"] for number in range(3 + (end == "in time"))]
    assert (rig.process.wait(30), alive(pid)) == (0, False)
    cleanups = [f"replica {each} ends for shutdown" for each in (0, 1)]
    assert sorted(rig.notes()) == ["2 ends s", "2 starts s", "closed", *cleanups]
