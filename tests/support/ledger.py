"""Checks a chaos run from what the clients were told and what the plugins wrote down.

It imports nothing of genswap, and believes none of its logs. All times are those of the monotonic
clock, which every process shares.
"""

import itertools
import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

ENDED = ("completed", "failed", "cancelled", "declined")
RETIRE_AFTER = 2
MOST_AHEAD = 1024  # A generator may be so many items ahead of its reader.
SECRET = "chaos-secret"
_REMEMBERED = 200  # The history is bounded, so only the newest deploys can be looked for.
_LONGEST_BACKOFF = 10


@dataclass
class Request:
    """A call or a stream of one of the tools that give items, as its client saw it."""

    tag: str
    tool: str
    order: dict
    is_stream: bool = True
    naps: float = 0  # The reader waits this long after the first item, until `woke`.
    leaves_after: int | None = None
    turn: str | None = None
    has_session: bool = False
    is_pinned: bool = False

    items: list = field(default_factory=list)
    error: str | None = None
    message: str = ""
    woke: float = math.inf
    ended: float = math.inf

    @property
    def tools(self):
        return [self.tool, self.order["inner"]] if self.order["inner"] else [self.tool]

    @property
    def gates(self):
        return sum("gated" in each for each in self.tools)

    @property
    def has_left(self):
        return len(self.items) == self.leaves_after

    @property
    def versions(self):
        return {version for item in self.items for version in item[1:-1]}


class Run(NamedTuple):
    """A function began to run for a request. `version` is its code's, and `generation` a stamp."""

    tag: str
    at: float
    version: int
    generation: str
    pid: int
    seat: str
    replica: int
    session: str | None


class Facts(defaultdict):
    """The entries of the clients' book and of the plugins' file, by their kind."""

    def __init__(self, book, path):
        super().__init__(list)
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        for kind, *entry in [*book, *map(json.loads, lines)]:
            self[kind].append(entry)
        self.requests = [request for (request,) in self["request"]]
        self.began = dict(self["began"])
        # A turn's requests are routed when it begins, however much later they are made.
        self.routed = self.began | {it.tag: self.began[it.turn] for it in self.requests if it.turn}
        self.runs = sorted((Run(*each) for each in self["ran"]), key=lambda run: run.at)
        self.runs_of = grouped(self.runs, lambda run: run.tag)
        self.turns = grouped([it for it in self.requests if it.turn], lambda it: it.turn)

    def versions_of(self, request):
        return request.versions | {run.version for run in self.runs_of[request.tag]}

    def fates(self):
        """For each candidate's version: what ended its trial, and by when that was so."""
        ends = [(at, "a discard") for (at,) in self["discarded"]]
        ends += [(at, "another deploy") for *_, at in self["deployed"] + self["candidate"]]
        ends += [(at, "a restart") for _, at, how in self["outage"] if how != "flood"]
        promoting = dict(self["promoting"])
        for generation, version, ready in self["candidate"]:
            own = [(promoting[generation], "a promotion")] if generation in promoting else []
            if later := [end for end in ends + own if end[0] > ready]:
                yield version, *min(later)


def grouped(things, key):
    groups = defaultdict(list)
    for each in things:
        groups[key(each)].append(each)
    return groups


def check(facts, jobs, history, processes_left):
    checks = (
        one_reply_each,
        one_generation_each,
        true_bytes,
        nothing_lost,
        stops_are_final,
        sessions_end,
        whole_streams,
        whole_jobs,
        errors_have_causes,
        turns_do_not_mix,
        true_stamps,
        discards_are_final,
        sessions_stay,
        cleanups_are_final,
        nothing_stale,
        meta_travels,
        sandboxes_hold,
        one_at_a_time,
    )
    complaints = [complaint for each in checks for complaint in each(facts, jobs, history)]
    return complaints + [f"process {pid} is left" for pid in processes_left]


def one_reply_each(facts, jobs, history):
    for tag, count, supervisor_died in facts["replies"]:
        if count > 1 or not (count or supervisor_died):
            yield f"request {tag} got {count} replies"
    for tag, result in facts["result"]:
        if result != tag:
            yield f"request {tag} got the result of {result}"


def one_generation_each(facts, jobs, history):
    for tag, *versions in facts["versions"]:
        if len(set(versions)) > 1:
            yield f"an attempt of {tag} mixed generations: {versions}"
    seen = set()
    for tag, number in facts["attempt"]:
        if (tag, number) in seen:
            yield f"attempt {number} of {tag} ran twice"
        seen.add((tag, number))


def true_bytes(facts, jobs, history):
    for tag, version, *contents in facts["files"]:
        if contents != [f"version {version}", "same", "ends"]:
            yield f"an attempt of {tag} in version {version} read damaged files: {contents}"
    if len(facts["damaged result"]) > len(facts["flipped a result"]):
        yield f"more results are called damaged than were: {facts['damaged result']}"


def nothing_lost(facts, jobs, history):
    finished = {tag for tag, *_ in facts["versions"] + facts["last item"]}
    for tag, id in facts["job"]:
        if jobs.get(id) not in ENDED:
            yield f"the acknowledged job {tag} is {jobs.get(id, 'lost')}"
        elif jobs[id] == "completed" and tag not in finished:
            yield f"the job {tag} completed without running"
    remaining = iter(history)
    for generation, *_ in facts["deployed"][-_REMEMBERED:]:
        if generation not in remaining:
            yield f"the acknowledged deploy {generation} is lost, or out of order"
            return


def stops_are_final(facts, jobs, history):
    ids, allowed = dict(facts["job"]), {tag for (tag,) in facts["allowed"]}
    latest = defaultdict(int)
    for tag, number in facts["attempt"]:
        latest[tag] = max(latest[tag], number)
    for tag, state, attempts in facts["stopped"]:
        if (
            latest[tag] > attempts
            or jobs[ids[tag]] != state
            or (state == "declined" and tag in allowed)
        ):
            yield f"the job {tag} was {state}, and ran again"


def sessions_end(facts, jobs, history):
    """A kill may come between the storing of an end and its hook, and then it has no answer."""
    ended = {session for session, *_ in (*facts["session_end"], *facts["unanswered_end"])}
    for (session,) in facts["session"]:
        if session not in ended:
            yield f"the session {session} never ended"


def whole_streams(facts, jobs, history):
    """One that ended cleanly has every item, and any other has a prefix of them."""
    for request in facts.requests:
        name, order = f"the stream {request.tag} of {request.tool}", request.order
        owed = 0 if request.error or request.has_left else order["count"]
        if request.is_stream and _is_as_ordered(request):
            owed = order["at"]  # An error comes after the items that came before it.
        yield from _faults_in(name, request, request.items, owed)
        if len(request.versions) > 1:
            yield f"{name} mixed generations: {sorted(request.versions)}"


def whole_jobs(facts, jobs, history):
    """A generator's job may change generation between attempts, and still has each item once."""
    results = grouped(facts["items"], lambda each: each[0])
    ids, errors = dict(facts["job"]), dict(facts["job error"])
    for (request,) in facts["generator job"]:
        name = f"the job {request.tag} of {request.tool}"
        for _, items in results[request.tag]:  # It is read when it ends, and again after a kill.
            yield from _faults_in(name, request, items, request.order["count"])
        if jobs.get(ids[request.tag]) == "failed":
            # It has retries to spare. Only five deaths of the supervisor in a row can end it, or
            # a checkpoint that finds the disk full.
            error = errors.get(request.tag, "")
            if not ("times in a row" in error or (facts["shortage"] and "disk is full" in error)):
                yield f"{name} failed with no known cause: {error}"


def _faults_in(name, request, items, owed):
    indexes, signatures = [item[0] for item in items], len(request.tools) + request.gates
    if strangers := {item[-1] for item in items} - {request.tag}:
        yield f"{name} got the result of {min(strangers)}"
    elif len(set(indexes)) < len(indexes):
        again = next(index for place, index in enumerate(indexes) if index in indexes[:place])
        yield f"{name} repeated item {again}"
    elif indexes != sorted(indexes):
        yield f"{name} reordered its items"
    elif lost := set(range(max(owed, len(items)))) - set(indexes):
        yield f"{name} lost item {min(lost)}"
    elif any(len(item[1:-1]) != signatures for item in items):
        yield f"{name} has an item that did not pass each gate once"


def errors_have_causes(facts, jobs, history):
    served = [(facts.began[it.tag], it.ended) for it in facts.requests if it.error is None]
    for request in facts.requests:
        if request.error and not (_is_as_ordered(request) or _has_cause(request, facts, served)):
            error = f"{request.error}: {request.message}"
            yield f"request {request.tag} of {request.tool} failed with no known cause: {error}"


def _is_as_ordered(request):
    fault, at = request.order["fault"], request.order["at"]
    code = {"raise": "PLUGIN_ERROR", "deny": "DENIED", "abort": at and "ABORTED"}.get(fault)
    return request.error is not None and request.error == code


def _has_cause(request, facts, served):
    """Whether something was done to the system, at that time, which explains this very error."""
    began, routed, ended = facts.began[request.tag], facts.routed[request.tag], request.ended
    outages = [(until, how) for since, until, how in facts["outage"] if since < ended]
    # An outage lasts until some request that began after it has been served.
    last = max((until for until, _ in outages), default=None)
    is_down = last is not None and not any(last < since and to < routed for since, to in served)
    has_expired = ended - routed >= RETIRE_AFTER
    kills = [(pid, until) for pid, since, until in facts["killed"] if since < ended]
    match request.error:
        case "SUPERVISOR_UNAVAILABLE":
            # The low limit of a flood lasts until the next start. While many generations are
            # draining, their processes alone can leave no room for a new client.
            limit = next((it for at, it in reversed(facts["start"]) if at < ended), None)
            return is_down or (limit is not None and "connection at once" in request.message)
        case "INTERRUPTED":
            return has_expired or any(how == "stop" and until > began for until, how in outages)
        case "PLUGIN_BUNDLE_STALE":
            is_let_go = (has_expired or is_down) if request.turn else request.is_pinned
            return is_let_go and not request.items
        case "NOT_FOUND":
            return request.has_session and "session" in request.message and last is not None
        case "WORKER_CRASHED":
            # A crash fails only the calls in that process. But one that was killed before its
            # function could write anything down is not known by its ID.
            victims = {pid for pid, until in kills if until > began - 1}
            is_known = request.items and not request.gates
            pids = {run.pid for run in facts.runs_of[request.tag]}
            return bool(victims & pids if is_known else victims)
        case "PLUGIN_UNAVAILABLE":
            # One death is not enough: the worker must die again, or be unable to start.
            hardships = [until for since, until in facts["shortage"] if since < ended]
            hardships += [until for _, until in kills]
            return sum(until > began - _LONGEST_BACKOFF for until in hardships) > 1
    return False


def turns_do_not_mix(facts, jobs, history):
    stamps = dict(facts["turn"])
    for turn, requests in facts.turns.items():
        versions = set().union(*map(facts.versions_of, requests))
        seen = {run.generation for each in requests for run in facts.runs_of[each.tag]}
        if len(versions) > 1:
            yield f"the turn {turn} mixed the code of versions {sorted(versions)}"
        if seen - {stamps[turn]}:
            yield f"the turn {turn} held {stamps[turn]}, and ran under the stamps {sorted(seen)}"


def true_stamps(facts, jobs, history):
    for generation, runs in grouped(facts.runs, lambda run: run.generation).items():
        if len(versions := {run.version for run in runs}) > 1:
            yield f"the stamp {generation} is on the code of versions {sorted(versions)}"


def discards_are_final(facts, jobs, history):
    runs = grouped(facts.runs, lambda run: run.version)
    for version, at, how in facts.fates():
        late = [run.tag for run in runs[version] if facts.routed[run.tag] > at]
        if late and how != "a promotion":
            yield f"the candidate {version} answered {late[0]}, after it was discarded by {how}"


def sessions_stay(facts, jobs, history):
    """A session leaves only a worker that is gone, so that one gets no later request of anybody."""
    newest = _newest_requests(facts)
    homes = grouped(facts.runs, lambda run: (run.session, run.seat, run.version))
    for (session, *_), runs in homes.items():
        for old, new in itertools.pairwise(runs if session else ()):
            if old.replica != new.replica and newest[old.pid, old.version] > new.at:
                yield f"the session {session} left replica {old.replica}, which served on"
                break


def cleanups_are_final(facts, jobs, history):
    """Above all, a rollback must not bring back a warm worker that has been let go."""
    newest = _newest_requests(facts)
    for pid, version, at in facts["cleanup"]:
        if newest[pid, version] > at:
            yield f"the worker {pid} of version {version} served after its cleanup"


def nothing_stale(facts, jobs, history):
    """What a swap need not reload is still never older than the code or the last deploy."""
    for name, edition, met in facts["visit"]:
        if met != edition:
            yield f"a turn in edition {edition} met edition {met} of the {name} plugin"
    for tag, edition, met, *numbers in facts["saw"]:
        if met != edition:
            yield f"request {tag} in edition {edition} met edition {met} of the preloaded package"
        owed = max((it for it, at in facts["surroundings"] if at < facts.routed[tag]), default=0)
        for name, number in zip(("overlay", "env file", "library"), numbers, strict=True):
            if number < owed:
                yield f"request {tag} saw the {name} {number}, after {owed} was deployed"


def meta_travels(facts, jobs, history):
    for tag, meta in facts["wrong meta"]:
        yield f"request {tag} ran with the meta {meta}"


def sandboxes_hold(facts, jobs, history):
    for tag, could_read in facts["confined"]:
        if could_read:
            yield f"request {tag} could read a file that its sandbox hides"


def one_at_a_time(facts, jobs, history):
    """An exclusive plugin and an `every` function never overlap themselves."""
    for (pid,) in facts["lock taken"]:
        yield f"the exclusive worker {pid} was set up while another held its lock"
    never_live = {version for version, _, how in facts.fates() if how != "a promotion"}
    for plugin, runs in grouped(facts["periodic"], lambda run: run[0]).items():
        for (*_, ended), (_, version, began, _) in itertools.pairwise(runs):
            if began < ended:
                yield f"the periodic run of {plugin} in version {version} overlapped another"
            if version in never_live:
                yield f"the candidate {version} had a periodic run of {plugin}"


def _newest_requests(facts):
    """For each worker, when the last of the requests that it ran was made."""
    newest = defaultdict(float)
    for run in facts.runs:
        newest[run.pid, run.version] = max(newest[run.pid, run.version], facts.began[run.tag])
    return newest
