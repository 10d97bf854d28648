"""Checks a chaos run from what the clients were told and what the plugins wrote down.

It imports nothing of genswap, and believes none of its logs.
"""

import json
from collections import defaultdict

_REMEMBERED = 200  # The history is bounded, so only the newest deploys can be looked for.


def check(book, path, jobs, history, processes_left):
    facts = defaultdict(list)
    for kind, *entry in [*book, *map(json.loads, path.read_text().splitlines())]:
        facts[kind].append(entry)
    checks = (
        one_reply_each,
        one_generation_each,
        true_bytes,
        nothing_lost,
        stops_are_final,
        sessions_end,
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
    finished = {tag for tag, *_ in facts["versions"]}
    for tag, id in facts["job"]:
        if jobs.get(id) not in ("completed", "failed", "cancelled", "declined"):
            yield f"the acknowledged job {tag} is {jobs.get(id, 'lost')}"
        elif jobs[id] == "completed" and tag not in finished:
            yield f"the job {tag} completed without running"
    remaining = iter(history)
    for (generation,) in facts["deployed"][-_REMEMBERED:]:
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
    ended = {session for session, _ in facts["session_end"]}
    for (session,) in facts["session"]:
        if session not in ended:
            yield f"the session {session} never ended"
