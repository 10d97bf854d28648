"""The worker checks the generation stamp again, should the supervisor ever misroute a call."""

import pytest

from genswap import Plugin
from genswap.protocol import messages, values
from genswap.worker.activity import Home
from genswap.worker.runner import Runner, examine


@pytest.mark.parametrize(
    ("stamp", "generation", "runs"),
    [(1, "A", True), (1, "B", False), (2, "B", False), (3, "A", False)],
    ids=["admitted", "another ID", "another revision", "unknown stamp"],
)
def test_a_run_needs_a_generation_that_has_the_workers_revision(stamp, generation, runs):
    plugin, ran, replies = Plugin(), [], []

    @plugin.tool
    def tool():
        ran.append(True)

    home, signatures = Home("app", {}, "", None), examine(plugin)[1]
    runner = Runner(
        home,
        "mine",
        signatures,
        failures=None,
        submit=lambda work: work(),
        spawn=None,
        reply=replies.append,
        send_soon=None,
        has_one_thread=False,
    )
    runner.admit(messages.Admit(1, "A", "mine", values.EMPTY_MAP, []))
    runner.admit(messages.Admit(2, "B", "other", values.EMPTY_MAP, [1]))
    runner.start(messages.Run(1, stamp, generation, "tool", values.NIL, "id", 1, None))
    (reply,) = replies
    assert bool(ran) == runs
    assert runs or reply.error["details"] == {"loaded": generation, "deployed": "A"}
