"""What the loop does for one request does not grow with what others have queued or sent."""

import sys

import pytest
from simulation import World

from genswap.protocol import values
from genswap.supervisor.deploys.schema_fit import MOST_PROBLEMS, misfits


def steps_of(action):
    """The number of lines of Python that `action` runs, which unlike its time never varies."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return count


def world_with_jobs(count, bundle="a1"):
    world = World()
    world.serve(bundle)
    for _ in range(count):
        world.job("a.work")
    world.settle()
    return world


def test_ending_a_session_costs_the_same_however_many_other_jobs_there_are():
    def cost(jobs):
        world = world_with_jobs(jobs)
        world.begin(world.core.sessions.start("chat"))
        world.settle()
        mine = world.call("a.work", session="chat")
        queries = []
        world.db.set_progress_handler(lambda: queries.append(None), 1)

        def end():
            world.begin(world.core.sessions.end("chat", "deleted"))
            world.commit()

        steps = steps_of(end)
        assert mine.state == "cancelled"
        return steps, len(queries)

    cost(10)  # The first time fills some caches.
    assert cost(2000) == cost(10)


def test_a_swap_moves_queued_jobs_a_page_at_a_time_and_none_starts_on_the_old_code():
    world = world_with_jobs(1200)
    (old,) = world.processes
    world.deploy("a2")
    world.commit()
    while world.core.routing.live.id != "a2":  # No timer fires here, so the loop has not turned.
        world.step(list(world.processes)[-1])
    (draining,) = world.core.routing.draining
    assert 0 < 1200 - len(draining.leases) <= 500
    for _, run in [each for each in world.running() if each[0] is old]:
        world.finish(old, run)
    world.settle()
    assert {run.generation for _, run in world.running()} == {"a2"}
    assert (len(draining.leases), len(world.core.routing.live.leases)) == (0, 1198)


def test_jobs_keep_their_order_through_swaps_that_come_while_they_are_being_moved():
    world = world_with_jobs(1200)
    for name in ("a2", "a3"):
        world.deploy(name)
        world.commit()
        while world.core.routing.live.id != name:
            world.step(list(world.processes)[-1])
        world.job("a.work")
        while world.transactions:
            world.commit()
    world.settle()
    queued = world.core.calls.dispatcher.waiting_for(world.core.routing.live.seats["a"])
    assert [job.id for job in queued] == list(world.core.jobs.open)[-len(queued) :]
    assert len(queued) > 1190


def test_a_gate_costs_the_loop_the_same_for_a_large_payload_as_for_a_small_one():
    def cost(rows):
        world = world_with_jobs(0, "a1 h1")
        args = {"rows": [{"id": 1, "tags": []}] * rows}
        packed, whole = values.pack(args), values.pack({"name": "a.work", "args": args})

        def pass_both_gates():
            call = world.call("a.work", payload=packed)
            for reply in (whole, packed, packed):  # `before_call`, the tool and `after_call`.
                world.finish(*world.running()[0], value=reply)
            assert call.outcome.value == packed

        return steps_of(pass_both_gates)

    cost(1)
    assert cost(20_000) == cost(1)


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def expressions(count, last_type="integer", **more):
    """A tool that takes a tree of `count` kinds of node, each of which may hold any other."""
    names = [f"Node{number}" for number in range(count)]

    def node(name):
        fields = {side: {"anyOf": [ref(each) for each in names]} for side in ("left", "right")}
        fields[name.lower()] = {"type": last_type if name == names[-1] else "integer"}
        return {"type": "object", "title": name, "properties": fields, "required": list(fields)}

    parameters = {"tree": {"anyOf": [ref(each) for each in names]}, **more}
    return {"type": "object", "properties": parameters, "$defs": {it: node(it) for it in names}}


@pytest.mark.parametrize("count", [3, 40])
def test_types_that_contain_each_other_are_compared_in_polynomial_time(count):
    old, new = expressions(count), expressions(count, extra={"type": "string"})
    assert misfits(old, new, is_input=True) == []
    assert steps_of(lambda: misfits(old, new, is_input=True)) < 500 * count**3


@pytest.mark.parametrize("count", [3, 40])
def test_a_break_among_types_that_contain_each_other_is_still_found(count):
    found = misfits(expressions(count), expressions(count, "string"), is_input=True)
    assert found
    assert all(each.endswith(f".node{count - 1} changed from integer to string") for each in found)


def test_a_break_that_very_many_paths_lead_to_is_reported_a_bounded_number_of_times():
    def chain(last):
        links = {
            f"T{depth}": {"properties": {"a": ref(f"T{depth + 1}"), "b": ref(f"T{depth + 1}")}}
            for depth in range(50)
        }
        return {**ref("T0"), "$defs": {**links, "T50": {"type": last}}}

    assert len(misfits(chain("integer"), chain("string"), is_input=True)) == MOST_PROBLEMS
