"""The short form of `make chaos`."""

import subprocess
import sys

import chaos
import pytest
from chaos import Storm


def test_the_ledger_balances(tmp_path):
    storm = Storm(tmp_path, seed=1, swaps=50, kills=12)
    assert storm.run() == []
    assert {"job", "stopped", "replies", "result", "deployed"} <= {each[0] for each in storm.book}


def test_the_ledger_balances_through_freezes_flips_floods_and_a_full_disk(tmp_path):
    options = ["--swaps=30", "--kills=0", "--rounds=1", f"--folder={tmp_path}"]
    done = subprocess.run(
        [sys.executable, chaos.__file__, *options], capture_output=True, text=True
    )
    assert done.returncode == 0 and "The ledger balances." in done.stdout, done


@pytest.mark.parametrize(
    ("bug", "mishap", "said"),
    [
        ("unchecked-files", "large file flips", "read damaged files"),
        ("unchecked-results", "result flips", "got the result of"),
    ],
)
def test_the_ledger_catches_damage_that_goes_unnoticed(tmp_path, bug, mishap, said):
    complaints = Storm(tmp_path, 1, swaps=30, kills=0, rounds=1, plant=bug, others=[mishap]).run()
    assert any(said in each for each in complaints), complaints


@pytest.mark.parametrize(
    ("bug", "said"),
    [("mixed-generations", "mixed generations"), ("forgotten-decline", "ran again")],
)
def test_the_ledger_catches_a_planted_bug(tmp_path, bug, said):
    complaints = Storm(tmp_path, seed=1, swaps=30, kills=0, plant=bug).run()
    assert any(said in each for each in complaints), complaints
