"""A scope cancels its tasks, and hears of their failures."""

import pytest

from genswap import CallCancelledError, GenswapError, NotFoundError
from genswap.supervisor.tasks.promises import Promise
from genswap.supervisor.tasks.scopes import Scope


@pytest.fixture
def heard():
    return []


@pytest.fixture
def root(heard):
    return Scope("root", lambda name, error: heard.append((name, type(error))))


async def wait_for(promise, story=None):
    try:
        return await promise
    finally:
        if story is not None:
            story.append("closed")


async def fail_after(promise, error):
    await promise
    raise error


def test_a_cancel_closes_every_task_below_before_any_waiter_hears(root):
    story, deploy = [], root.child("deploy")
    first = deploy.run(wait_for(Promise(), story))
    deploy.child("inner").start(wait_for(Promise(), story))
    first.then(lambda _: story.append("heard"))
    deploy.cancel()
    assert story == ["closed", "closed", "heard"]
    assert isinstance(first.error, CallCancelledError)
    assert list(root.walk()) == [root]


def test_a_cancelled_task_is_not_resumed(root, heard):
    gate = Promise()
    root.start(fail_after(gate, ValueError()))
    root.cancel()
    gate.keep(None)
    assert heard == []


def test_a_task_that_cancels_its_own_scope_ends_at_its_next_wait(root):
    story = []

    async def task():
        root.cancel(NotFoundError("Gone."))
        story.append("went on")
        await wait_for(Promise(), story)

    assert root.run(task()).error.message == "Gone."
    assert story == ["went on", "closed"]


def test_nothing_starts_in_a_cancelled_scope(root, heard):
    root.cancel()
    assert root.child("late").run(fail_after(None, ValueError())).error.code == "CANCELLED"
    assert heard == []


def test_the_error_of_a_background_task_is_reported_and_its_siblings_go_on(root, heard):
    gate, jobs = Promise(), root.child("jobs")
    sibling = jobs.run(wait_for(Promise()))
    jobs.start(fail_after(gate, NotFoundError("No.")))
    gate.keep(None)
    assert (heard, sibling.done) == ([("jobs", NotFoundError)], False)


def test_tasks_that_fail_together_end_with_the_first_error(root, heard):
    gate, deploy = Promise(), root.child("deploy", fails_together=True)
    sibling = deploy.run(wait_for(Promise()))
    deploy.start(fail_after(gate, NotFoundError("No.")))
    gate.keep(None)
    assert (heard, sibling.error.message) == ([], "No.")


def test_a_bug_is_reported_and_its_waiter_is_answered(root, heard):
    gate = Promise()
    result = root.run(fail_after(gate, KeyError()))
    gate.keep(None)
    assert (heard, type(result.error)) == ([("root", KeyError)], GenswapError)
