import copy

import fleet_chaos
import pytest
from fleet_ledger import audit

pytestmark = pytest.mark.anyio


@pytest.mark.timeout(900)
async def test_a_thousand_calls_balance_and_doctored_books_do_not(fleet):
    books, tally = await fleet_chaos.run(fleet, calls=1000, seed=1)
    assert audit(books) == []
    assert not [record for each in fleet.machines for record in each.log("temporal_error")]
    assert tally.keys() >= {*fleet_chaos.MISHAPS, *fleet_chaos.DEPLOYS, "DECLINED", "CANCELLED"}

    def faults_with(kind, change):
        doctored = copy.deepcopy(books)
        token, asked = next(
            (token, it)
            for token, it in doctored.calls.items()
            if it.kind == kind and it.code in (None, "DECLINED")
        )
        last = [each for each in doctored.runs if each[0] == token][-1]
        if what := change(asked):
            doctored.runs.append([token, what, asked.ended + 1, *last[3:]])
        return " ".join(audit(doctored))

    assert "without an approval" in faults_with("declined", lambda asked: "allowed")
    assert "again after its end" in faults_with("declined", lambda asked: "began 0")
    assert "resumed from step 1" in faults_with("steps", lambda asked: "began 1")
    assert "its result is" in faults_with("steps", lambda asked: asked.value.insert(0, 0))
    assert "is stamped" in faults_with("plain", lambda asked: setattr(asked, "stamp", "0" * 16))
