"""The short form of `make chaos`."""

import pytest
from chaos import Storm


def test_the_ledger_balances(tmp_path):
    storm = Storm(tmp_path, seed=1, swaps=50, kills=12)
    assert storm.run() == []
    assert {"job", "stopped", "replies", "result", "deployed"} <= {each[0] for each in storm.book}


@pytest.mark.parametrize(
    ("bug", "said"),
    [("mixed-generations", "mixed generations"), ("forgotten-decline", "ran again")],
)
def test_the_ledger_catches_a_planted_bug(tmp_path, bug, said):
    complaints = Storm(tmp_path, seed=1, swaps=30, kills=0, plant=bug).run()
    assert any(said in each for each in complaints), complaints
