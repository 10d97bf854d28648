"""A state folder that a release wrote opens whole."""

import shutil
import sqlite3
import time

import pytest
from rig import REPO

import genswap
from genswap.supervisor.tables.migrations import FORMAT


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_format(rig, number):
    shutil.copytree(REPO / f"tests/fixtures/format-{number}", rig.state)
    with sqlite3.connect(rig.state / "journal.sqlite") as db:
        # As if it had been written a moment ago: ended jobs are pruned after seven days.
        db.execute("UPDATE jobs SET not_before = 0, ended = ended * 0 + ?", (time.time(),))
    db.close()
    rig.open("go")
    client = rig.start(bundle=False)
    jobs = {each.key.partition("-")[0]: client.job(each.id) for each in client.jobs()}
    assert len(jobs) == 8
    assert jobs["waiting"].info().ask.question == "Sure?"
    jobs["waiting"].answer(True)
    for kind in ("completed", "waiting", "retrying", "queued"):
        assert jobs[kind].result() == [kind, None]
    assert jobs["running"].result() == ["running", "half"]
    for kind, error in (
        ("failed", "as planned"),
        ("cancelled", "CANCELLED"),
        ("declined", "DECLINED"),
    ):
        with pytest.raises(genswap.GenswapError, match=error):
            jobs[kind].result()
    assert client.start("app.job", durable=True, key="completed-0").id == jobs["completed"].id
    rig.noted("left-open unknown")
    assert (client.call("app.version"), client.call("app.size")) == (2, [2**20 + 1, "kept"])
    client.rollback()
    assert client.call("app.version") == 1
    assert rig.problems() == {"bundle"}  # The source that it names is not on this machine.
