"""What the core counts as it goes, counted again from scratch."""

from collections import Counter

from genswap.supervisor.model.states import Phase, SeatState


def check(world):
    core = world.core
    seats = {seat for each in core.routing.generations for seat in each.seats.values()}
    check_leases(core)
    for worker in world.processes:
        check_slots(core, worker)
    for seat in (each for each in seats if each.state is not SeatState.CLOSED):
        check_homes(core, seat)
        check_keepers(core, seat)
        if is_at_rest(world):
            check_backlog(core, seat)
    readers = [call for call in core.calls.open.values() if call.items and call.items.reader]
    assert core.calls.streams.open == len(readers)


def is_at_rest(world):
    """A freed slot may be given out by a timer, or at a request for room that is on its way."""
    is_asking = any(world.must_ask(*running) for running in world.running())
    return world.core.timers.due > world.now and not is_asking


def threads_at_work(process):
    """The handlers that neither wait for the supervisor nor have been told to stop."""
    return sum(
        bool(handling.room) and not handling.requests
        for attempt, handling in process.handling.items()
        if attempt not in process.halted and process.runs[attempt].key != "watched"
    )


def check_leases(core):
    leases = {lease for each in core.routing.generations for lease in each.leases}
    held = {call.lease for call in core.calls.open.values() if call.lease}
    # A job whose end is still being stored may outlast its generation.
    held = {lease for lease in held if lease.generation.phase is not Phase.RETIRED}
    assert leases == held | set(core.routing.holds.values())


def check_slots(core, worker):
    attempts = core.calls.dispatcher.attempts_in(worker)
    taken = Counter(each.handler.coroutine for each in attempts if each.has_slot)
    assert worker.busy == [taken[False], taken[True]]
    assert worker.active == sum(not each.halted for each in attempts)
    assert worker.at_gates.keys() <= {each.id for each in attempts if each.call.plan_scope}
    assert worker.resuming.keys() <= {each.id for each in attempts}


def check_homes(core, seat):
    homes = seat._homes
    assert +Counter({each: each.sessions for each in seat.replicas}) == Counter(homes.values())
    assert all(id in core.routing.sessions or id in core.routing.session_calls for id in homes)


def check_keepers(core, seat):
    """An open seat is needed by some generation, and an exclusive one is never merely warm."""
    phases = {each.phase for each in core.routing.generations if each.seats.get(seat.name) is seat}
    assert phases != {Phase.WARM} or not seat.spec.config.exclusive


def check_backlog(core, seat):
    """No call waits while a worker that may take it has room."""
    backlog = core.calls.dispatcher._backlogs.get(seat)
    if backlog is None or backlog.pauses:
        return
    for call, (coroutine, _) in backlog.waiting.items():
        if call.job is None and call.retries.crashes < 2:
            home = seat._homes.get(call.session)
            workers = home.serving if home and home.serving else seat.serving
            for worker in workers:
                is_kept = call.parent is None and worker.is_spoken_for(coroutine)
                assert is_kept or not worker.has_room(coroutine), "a call waits in vain"
