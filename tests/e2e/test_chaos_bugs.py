"""The ledger can fail: each of these storms has a planted bug. `make chaos-bugs` runs them."""

import re

import pytest
from chaos import Storm

pytestmark = pytest.mark.chaos_bugs


@pytest.mark.parametrize(
    ("bug", "mishap", "said"),
    [
        ("unchecked-files", "large file flips", "read damaged files"),
        ("unchecked-results", "result flips", "got the result of"),
    ],
)
def test_the_ledger_catches_damage_that_goes_unnoticed(tmp_path, bug, mishap, said):
    storm = Storm(tmp_path, 1, swaps=30, kills=0, rounds=1, plant=bug, others=[mishap], needs={})
    complaints = storm.run()
    assert any(said in each for each in complaints), complaints


@pytest.mark.parametrize(
    ("bug", "said"),
    [("mixed-generations", "mixed generations"), ("forgotten-decline", "ran again")],
)
def test_the_ledger_catches_a_planted_bug(tmp_path, bug, said):
    complaints = Storm(tmp_path, seed=1, swaps=30, kills=0, plant=bug, needs={}).run()
    assert any(said in each for each in complaints), complaints


def complaints_about(tmp_path, bug, occasion, times=1):
    """The run lasts until the bug has had its occasion, however slow the machine is."""
    return Storm(tmp_path, seed=1, swaps=1, kills=0, plant=bug, needs={occasion: times}).run()


@pytest.mark.parametrize(
    ("bug", "occasion", "said"),
    [
        ("dropped-item", "streams held back by a slow reader", r"the stream .* lost item \d+"),
        ("retried-stream", "streams that abort after an item", r"the stream .* repeated item 0"),
        ("unsaved-items", "generator jobs resumed after SIGKILL", r"the job .* lost item \d+"),
        ("lingering-candidate", "candidates ended by a discard", r"the candidate .* discarded .*"),
        ("resumed-candidate", "candidates ended by a restart", r"the candidate .* by a restart"),
    ],
)
def test_the_ledger_names_a_planted_bug_and_nothing_else(tmp_path, bug, occasion, said):
    complaints = complaints_about(tmp_path, bug, occasion)
    assert complaints and all(re.fullmatch(said, each) for each in complaints), complaints


def test_the_ledger_knows_a_mixed_turn_by_its_code_when_every_stamp_is_right(tmp_path):
    complaints = complaints_about(tmp_path, "false-stamp", "turns across a deploy", times=3)
    assert any(re.match(r"the turn \d+ mixed the code", each) for each in complaints), complaints
    assert not any("ran under the stamps" in each for each in complaints)


def test_the_ledger_sees_a_session_leave_a_replica_that_lives(tmp_path):
    occasion = "sessions on a seat of several replicas"
    complaints = complaints_about(tmp_path, "wandering-session", occasion, times=3)
    assert complaints and all("left replica" in each for each in complaints), complaints


@pytest.mark.parametrize(
    ("bug", "said"),
    [
        ("stale-surroundings", ["saw the overlay", "saw the env file", "saw the library"]),
        ("leaks", ["more descriptors", "more files in state/generations"]),
    ],
)
def test_the_ledger_catches_a_bug_with_everything_on(tmp_path, bug, said):
    needs = {"changes of overlay, env file and library": 1}
    complaints = Storm(tmp_path, 1, 1, 0, plant=bug, needs=needs, has_everything=True).run()
    assert all(any(words in each for each in complaints) for words in said), complaints
