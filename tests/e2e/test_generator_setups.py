"""What follows the `yield` of a setup is its cleanup."""

import pytest
from rig import version

from genswap import DeployFailedError

KINDS = {
    "plain": ("", "", "with"),
    "async": ("", "async ", "async with"),
    "context manager": ("@contextlib.contextmanager", "", "with"),
    "async context manager": ("@contextlib.asynccontextmanager", "async ", "async with"),
}


def setup(kind, name="pool", after="note(ctx.reason)"):
    decorator, prefix, with_ = KINDS[kind]
    return f"""
import contextlib
@plugin.setup
{decorator}
{prefix}def {name}(ctx):
    {with_} contextlib.{"Async" if prefix else ""}ExitStack() as stack:
        note("open {name}")
        stack.callback(note, "close {name}")
        yield
        {after}
"""


@pytest.mark.parametrize("kind", KINDS)
def test_the_rest_runs_at_a_swap_and_at_a_stop_with_a_cleanups_context(rig, kind):
    source = setup(kind, after="note(f'{ctx.reason} {ctx.remaining <= 2}')")
    rig.serve(app=version(1, source))
    assert rig.notes() == ["open pool"]
    rig.deploy(app=version(2, source))
    rig.noted("close pool")
    rig.stop()
    assert rig.notes() == ["open pool"] * 2 + [
        "swap True",
        "close pool",
        "shutdown True",
        "close pool",
    ]


def test_it_takes_its_place_among_the_cleanups_and_its_failure_harms_no_other(rig):
    between = "@plugin.cleanup\ndef between(): note('between')"
    rig.serve(app=setup("plain", "a", "pass") + between + setup("async", "b", "1 / 0"))
    rig.stop()
    assert rig.notes() == ["open a", "open b", "close b", "between", "close a"]
    assert [each["cleanup"] for each in rig.log("cleanup_failed")] == ["b"]


@pytest.mark.parametrize("threads", [1, 16])
def test_a_task_group_stays_open_while_the_plugin_serves(rig, threads):
    rig.config(f"[plugins.app]\nthreads = {threads}")
    client = rig.serve(
        app="""
        import anyio, contextvars
        name = contextvars.ContextVar("name")
        @plugin.setup
        async def serve():
            global group
            token = name.set("set up")
            async with anyio.create_task_group() as group:
                yield
                group.cancel_scope.cancel()
            name.reset(token)
            note("closed")
        @plugin.tool
        async def begin():
            group.start_soon(anyio.sleep_forever)
            return name.get()
        """
    )
    assert client.call("app.begin") == "set up"
    rig.stop()
    assert rig.notes() == ["closed"] and not rig.log("cleanup_failed")


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_later_setups_failure_closes_what_it_has_opened(rig, kind):
    client = rig.serve(app=version(1))
    failing = "@plugin.cleanup\ndef never(): note('never')\n@plugin.setup\ndef fail(): 1 / 0\n"
    with pytest.raises(DeployFailedError, match="ZeroDivisionError"):
        rig.deploy(app=setup(kind) + failing + setup(kind, "later"))
    assert rig.notes() == ["open pool", "rejected", "close pool"]
    assert client.call("app.version") == 1


def test_a_generator_that_hangs_then_does_not_hide_that_failure(rig):
    rig.serve(app=version(1))
    with pytest.raises(DeployFailedError, match="ZeroDivisionError"):
        rig.deploy(app=setup("plain", after="gate('never')") + "@plugin.setup\ndef fail(): 1 / 0")


def test_it_must_yield_exactly_once(rig):
    rig.serve(app=setup("plain", after="yield"))
    with pytest.raises(DeployFailedError, match="didn't yield"):
        rig.deploy(app="@plugin.setup\ndef empty(): yield from ()")
    rig.stop()
    assert "didn't stop" in rig.logged("cleanup_failed")["error"]
