"""How much of each thing a chaos run has exercised, going by the same facts as the ledger."""

import math
from collections import Counter
from itertools import pairwise

from chaos_features import CAN_CONFINE
from ledger import MOST_AHEAD, grouped

# A run with no kills is not asked for these.
OF_KILLS = (
    "crashes of one replica of several",
    "streams broken by a crash",
    "generator jobs resumed after SIGKILL",
)


def tally(facts):
    return _replicas(facts) | _streams(facts) | _turns_and_candidates(facts)


def tally_of_features(facts):
    """The same for `chaos_features.py`."""
    visits = {(name, edition) for name, _, edition in facts["visit"]}
    editions = Counter(name for name, _ in visits)
    changed = [tag for tag, _, _, number, *_ in facts["saw"] if number]
    return {
        "changes of overlay, env file and library": len(facts["surroundings"]),
        "requests after such a change": len(changed),
        "editions of the exclusive plugin": editions["exclusive"],
        "editions of the wrapped server": editions["wrapped"],
        "periodic runs": len(facts["periodic"]),
        "deploys that passed probation": len(facts["probation"]),
        **({"requests in a sandbox": len(facts["confined"])} if CAN_CONFINE else {}),
    }


def _replicas(facts):
    seats = grouped(facts.runs, lambda run: (run.seat, run.version))
    killed = {pid: until for pid, _, until in facts["killed"]}
    crashes = sessions = 0
    for runs in seats.values():
        last = {run.replica: run.at for run in runs}
        for pid, replica in {(run.pid, run.replica) for run in runs if run.pid in killed}:
            crashes += any(at > killed[pid] for other, at in last.items() if other != replica)
        if len(last) > 1:
            counts = Counter(run.session for run in runs if run.session)
            sessions += sum(count > 2 for count in counts.values())
    return {"sessions on a seat of several replicas": sessions, OF_KILLS[0]: crashes}


def _streams(facts):
    streams = [each for each in facts.requests if each.is_stream and each.items]
    far_ahead, last_item = dict(facts["far ahead"]), dict(facts["last item"])
    results = dict(facts["items"])
    sigkills = [until for _, until, how in facts["outage"] if how == "kill"]
    resumed = {
        tag
        for tag, attempts in grouped(facts["saver"], lambda each: each[0]).items()
        for (*_, before), (_, checkpoint, after) in pairwise(attempts)
        if checkpoint and any(before < at < after for at in sigkills)
    }
    return {
        "items": sum(len(each.items) for each in facts.requests),
        "streams of plain generators": sum("plain" in each.tool for each in streams),
        "streams of async generators": sum("coroutine" in each.tool for each in streams),
        "streams through a gate": sum(each.gates > 0 for each in streams),
        "nested streams": sum(len(each.tools) > 1 for each in streams),
        "streams held back by a slow reader": sum(
            len(each.items) > MOST_AHEAD
            and far_ahead.get(each.tag, math.inf) < each.woke < last_item.get(each.tag, 0)
            for each in streams
        ),
        "streams left early": sum(each.has_left for each in streams),
        "streams that abort after an item": sum(map(_shows_its_abort, streams)),
        "streams failed by their tool or gate": sum(
            each.error in ("PLUGIN_ERROR", "DENIED") for each in streams
        ),
        OF_KILLS[1]: sum(each.error == "WORKER_CRASHED" for each in streams),
        "generator jobs": len(results),
        OF_KILLS[2]: len(resumed & results.keys()),
    }


def _shows_its_abort(stream):
    """A stream that is left or cut off right at its abort cannot tell whether a retry followed."""
    fault, at = stream.order["fault"], stream.order["at"]
    return fault == "abort" and at > 0 and (stream.error == "ABORTED" or len(stream.items) > at)


def _turns_and_candidates(facts):
    fates = list(facts.fates())
    across = 0
    for requests in facts.turns.values():
        if answered := [each for each in requests if each.items]:
            first, last = answered[0].ended, facts.began[answered[-1].tag]
            across += any(first < since and until < last for _, since, until in facts["deployed"])
    ready = {version: at for _, version, at in facts["candidate"]}
    ended = {version: at for version, at, _ in fates}

    def on_trial(request):
        return any(
            version in ready and request.ended < ended.get(version, 0)
            for version in request.versions
        )

    tried = [each for each in facts.requests if on_trial(each)]
    answered = {each.tag for each in facts.requests if each.items}
    endings = Counter(how for *_, how in fates)
    return {
        "turns": len(facts.turns),
        "turns across a deploy": across,
        "candidates": len(ready),
        "requests in a candidate's share": sum(not each.is_pinned for each in tried),
        "streams in a turn on a candidate's replica": sum(
            each.is_stream and each.turn is not None for each in tried
        ),
        "changes of share": len(facts["share"]),
        **{
            f"candidates ended by {how}": endings[how]
            for how in ("a promotion", "a discard", "another deploy", "a restart")
        },
        "warm rollbacks": sum(tag in answered for (tag,) in facts["warm rollback"]),
    }
