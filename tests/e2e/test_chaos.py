"""The short form of `make chaos`."""

import re
import subprocess
import sys

import chaos
import ledger
import pytest
from chaos import Storm
from chaos_tally import tally


def test_the_ledger_balances(tmp_path):
    storm = Storm(tmp_path, seed=1, swaps=50, kills=12)
    assert storm.run() == []
    assert {"job", "stopped", "replies", "result", "deployed"} <= {each[0] for each in storm.book}
    assert all(storm.tally.values())


def test_the_ledger_balances_through_freezes_flips_floods_and_a_full_disk(tmp_path):
    options = ["--swaps=30", "--kills=0", "--rounds=1", f"--folder={tmp_path}"]
    done = subprocess.run(
        [sys.executable, chaos.__file__, *options], capture_output=True, text=True
    )
    assert done.returncode == 0 and "The ledger balances." in done.stdout, done.stdout + done.stderr
    assert re.search(r"[1-9]\d* nested streams\n", done.stdout)


def test_a_run_fails_if_a_kind_of_thing_never_happened(tmp_path, monkeypatch):
    monkeypatch.setattr(chaos, "OVERTIME", 0)
    storm = Storm(tmp_path, seed=1, swaps=1, kills=0, needs={"streams broken by a crash": 1})
    assert storm.run() == ["the run had too few streams broken by a crash"]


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


@pytest.mark.parametrize(
    ("indexes", "error", "count"),
    [([0], "ABORTED", 1), ([0, 0, 1], None, 1), ([0], "SUPERVISOR_UNAVAILABLE", 0)],
)
def test_an_abort_counts_only_if_its_reader_saw_what_came_of_it(tmp_path, indexes, error, count):
    order = {"count": 2, "fault": "abort", "at": 1, "inner": None}
    items = [[index, 1, "tag"] for index in indexes]
    book = [("request", ledger.Request("tag", "a.plain", order, items=items, error=error))]
    counts = tally(ledger.Facts(book, tmp_path / "ledger"))
    assert counts["streams that abort after an item"] == count


def test_the_ledger_knows_a_mixed_turn_by_its_code_when_every_stamp_is_right(tmp_path):
    complaints = complaints_about(tmp_path, "false-stamp", "turns across a deploy", times=3)
    assert any(re.match(r"the turn \d+ mixed the code", each) for each in complaints), complaints
    assert not any("ran under the stamps" in each for each in complaints)


def test_the_ledger_sees_a_session_leave_a_replica_that_lives(tmp_path):
    occasion = "sessions on a seat of several replicas"
    complaints = complaints_about(tmp_path, "wandering-session", occasion, times=3)
    assert complaints and all("left replica" in each for each in complaints), complaints


@pytest.mark.parametrize(
    ("indexes", "error", "killed", "said"),
    [
        ([0, 1, 2], None, None, None),
        ([0, 2, 1], None, None, "reordered its items"),
        ([0, 1], None, None, "lost item 2"),
        ([0, 1], "WORKER_CRASHED", 100, None),
        ([0, 2], "WORKER_CRASHED", 100, "lost item 1"),
        ([0, 1], "WORKER_CRASHED", 200, "no known cause"),
        ([0, 1], "SUPERVISOR_UNAVAILABLE", 100, "no known cause"),
        ([0, 1], "INTERRUPTED", None, "no known cause"),
    ],
)
def test_a_stream_may_be_cut_short_only_by_what_befell_it(tmp_path, indexes, error, killed, said):
    order = {"count": 3, "fault": None, "at": 0, "inner": None}
    items = [[index, 1, "tag"] for index in indexes]
    book = [
        ("began", "tag", 10.0),
        ("ran", *ledger.Run("tag", 10.1, 1, "stamp", 100, "seat", 0, None)),
        ("killed", killed, 10.2, 10.3) if killed else ("nothing",),
        ("request", ledger.Request("tag", "a.plain", order, items=items, error=error, ended=10.4)),
    ]
    complaints = ledger.check(ledger.Facts(book, tmp_path / "ledger"), {}, [], [])
    assert [said in each for each in complaints] == ([True] if said else []), complaints
