"""Which replica gets a call, and how each is restarted, on a fake clock."""

from collections import Counter

from genswap.protocol import messages


def serve(world, bundle):
    world.serve(bundle)
    return world.core.routing.live.seats["a"]


def replica_of(world, call):
    running = world.run_of(call)
    return running and running[0].replica.index


def answered_by(world, session=None):
    call = world.call("a.work", session=session)
    world.settle()
    index = replica_of(world, call)
    world.finish(*world.run_of(call))
    world.settle()
    return index


def open_sessions(world, *ids):
    for id in ids:
        world.begin(world.core.sessions.start(id))
    world.settle()


def crash(world, seat, index):
    world.exit(seat.replicas[index].serving[0], -11)


def crash_into_backoff(world, seat, index):
    crash(world, seat, index)
    world.settle()
    crash(world, seat, index)


def calls_itself(world, call):
    """The nested call, which is None if it was refused at once."""
    before = set(call.children or ())
    world.request(*world.run_of(call), "call", "a.work")
    return next(iter(set(call.children or ()) - before), None)


def refusals(world):
    said = [message for process in world.processes.values() for message in process.said]
    return [it.error["code"] for it in said if isinstance(it, messages.Answer) and it.error]


def test_the_switch_waits_for_the_last_replica(world):
    serve(world, "a1")
    deploy = world.deploy("a2*3")
    world.commit()
    *early, _ = [worker for worker in world.processes if worker.generation == "a2*3"]
    for worker in early * 2:
        world.step(worker)
    assert (deploy.done, world.core.routing.live_id) == (False, "a1")
    world.settle()
    assert deploy.value.generation == "a2*3"


def test_one_replica_that_fails_to_start_fails_the_deploy_and_ends_the_others(world):
    seat = serve(world, "a1")
    deploy = world.deploy("a2*3")
    world.core.receive([*world.processes][-1], messages.StartFailed("setup", "broken", ""))
    world.pass_time(2)
    assert (deploy.error.code, list(world.processes)) == ("DEPLOY_FAILED", seat.serving)


def test_idle_replicas_take_turns(world):
    serve(world, "a1*3")
    assert [answered_by(world) for _ in range(6)] == [0, 1, 2, 0, 1, 2]


def test_a_call_goes_to_the_replica_with_the_least_to_do(world):
    serve(world, "a1*3")
    calls = [world.call("a.work") for _ in range(3)]
    world.finish(*world.run_of(calls[1]))
    assert [answered_by(world) for _ in range(3)] == [1, 1, 1]


def test_a_crash_fails_only_the_calls_of_its_replica(world):
    seat = serve(world, "a1*2")
    calls = [world.call("a.work") for _ in range(5)]
    crash(world, seat, 0)
    assert [call.state for call in calls] == ["failed", "running", "failed", "running", "queued"]


def test_each_replica_has_a_backoff_of_its_own(world):
    seat = serve(world, "a1*2")
    for _ in range(5):
        crash(world, seat, 0)
        world.pass_time(1)
    crash(world, seat, 0)
    crash(world, seat, 1)
    world.settle()
    delays = [(each["replica"], each["delay"]) for each in world.logged("worker_backoff")]
    assert delays == [(0, 0.1), (0, 0.2), (0, 0.4), (0, 0.8), (0, 1.6)]
    assert (seat.state, answered_by(world), answered_by(world)) == ("ready", 1, 1)


def test_a_call_waits_while_any_replica_is_starting(world):
    seat = serve(world, "a1*2")
    crash_into_backoff(world, seat, 0)
    crash(world, seat, 1)
    assert (seat.state, answered_by(world)) == ("restarting", 1)


def test_calls_are_refused_only_once_every_replica_keeps_dying(world):
    seat = serve(world, "a1*2")
    crash_into_backoff(world, seat, 0)
    crash_into_backoff(world, seat, 1)
    assert (seat.state, world.call("a.work").outcome.error.code) == (
        "backoff",
        "PLUGIN_UNAVAILABLE",
    )
    world.pass_time(1)
    assert seat.is_whole


def test_sessions_are_spread_evenly_and_an_ended_one_frees_its_place(world):
    serve(world, "a1*3")
    open_sessions(world, *"abcdefg")
    homes = {id: answered_by(world, id) for id in "abcdef"}
    assert Counter(homes.values()) == {0: 2, 1: 2, 2: 2}
    world.begin(world.core.sessions.end("e", "idle"))
    world.settle()
    assert answered_by(world, "g") == homes["e"]


def test_a_session_waits_for_its_own_replica_and_holds_up_nobody_else(world):
    serve(world, "a1*2/1")
    open_sessions(world, "chat")
    first, second = (world.call("a.work", session="chat") for _ in range(2))
    assert (second.state, answered_by(world)) == ("queued", 1)
    world.finish(*world.run_of(first))
    assert replica_of(world, second) == 0


def test_a_sessions_waiting_calls_move_in_order_when_its_replica_dies_and_it_stays_there(world):
    seat = serve(world, "a1*2/1")
    open_sessions(world, "chat")
    _, *waiting = (world.call("a.work", session="chat") for _ in range(3))
    crash(world, seat, 0)
    world.settle()
    for call in waiting:
        assert replica_of(world, call) == 1
        world.finish(*world.run_of(call))
    assert answered_by(world, "chat") == 1


def test_a_session_keeps_its_replica_when_an_unfit_worker_is_replaced(world):
    seat = serve(world, "a1*2")
    open_sessions(world, "chat")
    assert answered_by(world, "chat") == 0
    seat.serving[0].unfit.keep("it leaks")
    assert [answered_by(world, "chat") for _ in range(2)] == [0, 0]


def test_a_single_thread_may_call_its_own_plugin_until_every_replica_waits(world):
    serve(world, "a1*2/1")
    nested = calls_itself(world, world.call("a.work"))
    assert (replica_of(world, nested), refusals(world)) == (1, [])
    assert (calls_itself(world, nested), refusals(world)) == (None, ["DEADLOCK"])


def test_of_two_single_threads_that_need_each_other_only_the_second_is_refused(world):
    serve(world, "a1*2/1")
    one, other = world.call("a.work"), world.call("a.work")
    nested = calls_itself(world, one)
    assert (nested.state, calls_itself(world, other)) == ("queued", None)
    world.finish(*world.run_of(other))
    assert replica_of(world, nested) == 1


def test_a_session_cannot_call_its_own_single_thread_though_another_replica_is_idle(world):
    serve(world, "a1*2/1")
    open_sessions(world, "chat")
    calls_itself(world, world.call("a.work", session="chat"))
    assert refusals(world) == ["DEADLOCK"]
