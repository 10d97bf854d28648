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
    ("indexes", "error", "count"),
    [([0], "ABORTED", 1), ([0, 0, 1], None, 1), ([0], "SUPERVISOR_UNAVAILABLE", 0)],
)
def test_an_abort_counts_only_if_its_reader_saw_what_came_of_it(tmp_path, indexes, error, count):
    order = {"count": 2, "fault": "abort", "at": 1, "inner": None}
    items = [[index, 1, "tag"] for index in indexes]
    book = [("request", ledger.Request("tag", "a.plain", order, items=items, error=error))]
    counts = tally(ledger.Facts(book, tmp_path / "ledger"))
    assert counts["streams that abort after an item"] == count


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


@pytest.mark.parametrize(
    ("limits", "message", "is_excused"),
    [
        ([None, 256], "closed the connection at once", True),
        ([256, None], "closed the connection at once", False),
        ([None, 256], "went away", False),
    ],
)
def test_a_new_client_may_be_refused_only_under_a_low_limit(tmp_path, limits, message, is_excused):
    order = {"count": 1, "fault": None, "at": 0, "inner": None}
    failure = {"error": "SUPERVISOR_UNAVAILABLE", "message": message, "ended": 10.1}
    book = [("start", at, limit) for at, limit in enumerate(limits)]
    book += [("began", "tag", 10), ("request", ledger.Request("tag", "a.plain", order, **failure))]
    complaints = ledger.check(ledger.Facts(book, tmp_path / "ledger"), {}, [], [])
    assert (complaints == []) == is_excused, complaints
