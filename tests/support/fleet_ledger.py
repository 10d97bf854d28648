"""Compares what a fleet's callers were told with what its tools wrote down."""

import collections
import math
from dataclasses import dataclass, field

Note = collections.namedtuple("Note", "token what at machine attempt generation version")
ENDINGS = {"hopeless": "ABORTED", "wrong": "PLUGIN_ERROR"}
ENDINGS |= {"declined": "DECLINED", "cancelled": "CANCELLED"}


@dataclass
class Asked:
    kind: str
    stamp: str | None
    began: float
    ended: float = math.inf
    value: object = None
    code: str | None = None
    message: str = ""
    questions: list = field(default_factory=list)


@dataclass
class Span:
    what: str
    began: float
    ended: float = math.inf


@dataclass
class Books:
    calls: dict = field(default_factory=dict)
    runs: list = field(default_factory=list)  # The tools' notes, in the order of their writing.
    versions: dict = field(default_factory=dict)  # The version of the code in each generation.
    agreed: list = field(default_factory=list)  # From when all machines had each version.
    served: list = field(default_factory=list)  # When a machine surely served a generation.
    mishaps: list = field(default_factory=list)  # When each machine was down.


def audit(books):
    notes = collections.defaultdict(list)
    for each in map(Note._make, books.runs):
        notes[each.token].append(each)
    return [
        f"call {token} ({asked.kind}): {fault}"
        for token, asked in books.calls.items()
        for check in (_ending, _code, _repeats, _checkpoints, _answers)
        for fault in check(books, token, asked, notes[token])
    ]


def _ending(books, token, asked, notes):
    if asked.code == "PLUGIN_BUNDLE_STALE" and asked.stamp:
        spans = [each for each in books.served if each.what == asked.stamp]
        if any(each.began < asked.began and asked.ended < each.ended for each in spans):
            yield "it was called stale, though a machine served its stamp all along"
    elif asked.code == "ABORTED" and "lost its machine" in asked.message:
        if len(_mishaps_during(books, asked)) < 5:
            yield "it was given up, though fewer than five machines were lost"
    elif asked.code != ENDINGS.get(asked.kind):
        yield f"it ended with {asked.code}: {asked.message}"
    elif asked.code is None:
        steps = [0, 1, 2, 3] if asked.kind == "steps" else []
        if not notes or asked.value != [*steps, [token, notes[-1].version]]:
            yield f"its result is {asked.value}"
    if any(each.what.startswith("began") and each.at > asked.ended for each in notes):
        yield "it ran again after its end"


def _code(books, token, asked, notes):
    oldest = max((version for at, version in books.agreed if at < asked.began), default=0)
    for each in notes:
        if books.versions.get(each.generation) != each.version:
            yield f"version {each.version} ran as generation {each.generation}"
        if asked.stamp not in (None, each.generation):
            yield f"it ran in {each.generation}, and is stamped {asked.stamp}"
        if each.version < oldest:
            yield f"old code ran: version {each.version} after {oldest} was deployed"


def _repeats(books, token, asked, notes):
    """Each attempt but the last needs a cause: an abort, or a mishap on its machine."""
    mishaps = _mishaps_during(books, asked)
    attempts = [each for each in notes if each.what.startswith("began")]
    aborted = [each.attempt for each in notes if each.what == "aborted"]
    for each in attempts[:-1]:
        if each.attempt not in aborted and each.machine not in mishaps:
            yield f"attempt {each.attempt} was repeated for no cause"
    if len(aborted) > 3 + len(mishaps):
        yield f"it was retried after {len(aborted) - 1} aborts"
    if asked.kind == "hopeless" and "after attempt" in asked.message and len(aborted) < 3:
        yield "it was given up too soon"
    if [each.attempt for each in notes] != sorted(each.attempt for each in notes):
        yield "two of its attempts overlapped"


def _checkpoints(books, token, asked, notes):
    saved = 0
    for what, _, step in (each.what.partition(" ") for each in notes):
        if what == "saved":
            saved = int(step)
        elif what == "began" and int(step) < saved:
            yield f"it resumed from step {step}, and had saved step {saved}"


def _answers(books, token, asked, notes):
    if asked.questions not in ([], [token]):
        yield f"its caller was asked {asked.questions}"
    was_allowed = asked.kind == "allowed" and asked.questions
    if not was_allowed and any(each.what == "allowed" for each in notes):
        yield "it went on without an approval"


def _mishaps_during(books, asked):
    """The machine of each."""
    return [it.what for it in books.mishaps if it.began < asked.ended and asked.began < it.ended]
