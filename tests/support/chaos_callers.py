"""The clients of a chaos run. Each actor is called again and again, and books what it is told."""

import contextlib
import time
from collections import Counter

import zmq
from ledger import MOST_AHEAD, Request
from raw import Raw
from rig import alive

import genswap
from genswap import GenswapError

LONG = MOST_AHEAD + 500


def caller(storm, dice, client):
    tag, session = storm.begin(), None
    if dice.random() < 0.1:
        session = _open_session(storm, client)
    with contextlib.suppress(GenswapError):
        result = (session or client).call("a.work", _work(tag, dice), meta={"tag": tag})
        storm.book.append(("result", tag, result))
    storm.over.wait(0.005)


def raw_caller(storm, dice, client):
    """Counts replies on the wire, where no client library could hide a second one."""
    pid = client.status().pid
    with Raw(storm.rig.state, reconnect_ivl=2**30, rcvtimeo=200) as raw:
        try:
            raw.ask("ping")
        except zmq.Again:
            return  # During a flood a new connection is refused, and is owed nothing.
        tags = [storm.begin() for _ in range(20)]
        for tag in tags:
            raw.send("call", _work(tag, dice), name="a.work", id=tag, meta={"tag": tag})
        replies, deadline = Counter(), time.monotonic() + 60
        while "last" not in replies and alive(pid) and time.monotonic() < deadline:
            with contextlib.suppress(zmq.Again):
                replies[raw.receive()[0]["id"]] += 1
                if replies.total() == len(tags):
                    raw.send("ping", id="last")
    storm.book += [("replies", tag, replies[tag], not alive(pid)) for tag in tags]
    storm.over.wait(0.1)


def owner(storm, dice, client):
    tag, asks = storm.begin(), dice.random() < 0.5
    job = client.start(
        "a.work", {**_work(tag, dice), "asks": asks}, durable=True, meta={"tag": tag}
    )
    storm.book.append(("job", tag, job.id))
    if asks and next(each for each in job.events() if each.kind != "retry").kind == "ask":
        allow = dice.random() < 0.5
        with contextlib.suppress(genswap.BadRequestError):
            job.answer(allow)
            if not allow:
                storm.book.append(("stopped", tag, "declined", job.info().attempt))
    elif dice.random() < 0.5:
        storm.over.wait(dice.uniform(0, 0.03))
        if job.cancel():
            storm.book.append(("stopped", tag, "cancelled", job.info().attempt))
    storm.over.wait(0.04)


def saver(storm, dice, client):
    """Keeps a generator's job running, so that a kill finds one between two checkpoints."""
    fault = dice.choice([None, "abort"])
    request = _request(storm, dice.choice(["a.saver", "a.gated_saver"]), 20, 0.04, fault, at=7)
    job = client.start(
        request.tool, {"order": request.order}, durable=True, meta={"tag": request.tag}
    )
    storm.book += [("job", request.tag, job.id), ("generator job", request)]
    while not storm.over.is_set():
        try:
            storm.book.append(("items", request.tag, job.result()))
            return
        except genswap.SupervisorUnavailableError:
            storm.over.wait(0.05)
        except GenswapError:
            return  # Its end is read once more after the run, and judged then.


def reader(storm, dice, client):
    client.status()  # While there is no supervisor, this waits instead of filling the book.
    perform(storm, client, any_request(storm, dice))
    storm.over.wait(0.01)


def slow_reader(storm, dice, client):
    """Reads on only when the generator has got as far ahead as it may."""
    client.status()
    sign, request = storm.rig.folder / "far-ahead", steady_stream(storm, LONG)
    request.tool = dice.choice(["a.plain", "a.coroutine"])
    request.order["tells"], request.naps = True, 0.1
    sign.unlink(missing_ok=True)
    perform(storm, client, request, lambda: storm.wait_for(sign.exists, 3, 0.02))
    storm.over.wait(2)


def agent(storm, dice, client):
    """A few requests in a row: in a turn, in a session, or in a session's turn."""
    has_session, has_turn = dice.choice([(True, False), (False, True), (True, True)])
    via = session = _open_session(storm, client) if has_session else client
    with contextlib.ExitStack() as stack:
        turn = None
        if has_turn:
            try:
                via, turn = stack.enter_context(held(storm, session))
            except genswap.NotFoundError:
                return  # A restart has ended the session.
        for _ in range(4):
            request = any_request(storm, dice) if dice.random() < 0.5 else single(storm)
            perform(storm, via, request, turn=turn, has_session=has_session)
            storm.over.wait(dice.uniform(0, 0.08))
    if has_session:
        try:
            session.end()
        except genswap.NotFoundError:
            pass  # A restart has ended it.
        except genswap.SupervisorUnavailableError as error:
            if error.details["sent"]:
                storm.book.append(("unanswered_end", session.id))
            raise


@contextlib.contextmanager
def held(storm, via):
    """A turn, and its tag."""
    tag = storm.begin()
    with via.hold() as turn:
        storm.book.append(("turn", tag, turn.generation))
        yield turn, tag


def single(storm):
    request = _request(storm, "a.single", 1)
    request.is_stream = False
    return request


def steady_stream(storm, count, pause=0):
    return _request(storm, "a.plain", count, pause)


def any_request(storm, dice):
    """Some generator, read in some way."""

    def tool(plugin, suffix=""):
        gate = "gated_" if count < LONG and dice.random() < 0.3 else ""
        return f"{plugin}.{gate}{dice.choice(['plain', 'coroutine'])}{suffix}"

    count, pause = dice.choices([(0, 0), (8, 0), (8, 0.005), (LONG, 0)], [1, 8, 8, 0.5])[0]
    is_nested = dice.random() < 0.3
    name, inner = (tool("a", "_relay"), tool("b")) if is_nested else (tool("a"), None)
    fault = dice.choice([None, None, None, "raise", "abort", "deny"])
    request = _request(storm, name, count, pause, fault, dice.randrange(count or 1), inner)
    request.is_stream = dice.random() < 0.85
    if request.is_stream and count:
        request.naps = 0.15 if count == LONG else dice.choice([0, 0, 0.02])
        request.leaves_after = dice.randint(1, count) if dice.random() < 0.2 else None
    return request


def perform(storm, via, request, after_first=None, **circumstances):
    """Make the request, and book all that came of it."""
    vars(request).update(circumstances)
    arguments, meta = {"order": request.order}, {"tag": request.tag}
    try:
        if not request.is_stream:
            request.items = via.call(request.tool, arguments, meta=meta)
        else:
            with via.stream(request.tool, arguments, meta=meta) as items:
                _read(request, items, after_first)
    except GenswapError as error:
        request.error, request.message = error.code, error.message
    request.ended = time.monotonic()
    storm.book.append(("request", request))


def _read(request, items, after_first):
    for item in items:
        request.items.append(item)
        if len(request.items) == request.leaves_after:
            return
        if len(request.items) == 1:
            if after_first is not None:
                after_first()
            time.sleep(request.naps)
            request.woke = time.monotonic()


def kill_under_stream(storm, client, kill):
    """Have `kill` end the very replica that pours a session's stream, and go on in that session."""
    with held(storm, _open_session(storm, client)) as (turn, tag):
        pid, where = turn.call("a.pid"), {"turn": tag, "has_session": True}
        perform(storm, turn, steady_stream(storm, 100, 0.005), lambda: kill(pid), **where)
        for _ in range(2):
            perform(storm, turn, single(storm), **where)


def _request(storm, tool, count, pause=0, fault=None, at=0, inner=None):
    tag = storm.begin()
    order = {"tag": tag, "count": count, "pause": pause, "fault": fault, "at": at, "inner": inner}
    return Request(tag, tool, order)


def _open_session(storm, client):
    session = client.open_session(tag := storm.begin())
    storm.book.append(("session", tag))
    return session


def _work(tag, dice):
    return {"tag": tag, "pause": dice.choice([0, 0.01, 0.06]), "flaky": dice.random() < 0.1}


ACTORS = [raw_caller, caller, owner, owner, saver, reader, slow_reader, agent]
